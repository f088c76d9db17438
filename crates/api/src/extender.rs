//! What kube-scheduler sends an extender that is `nodeCacheCapable`, and expects back.

use std::{collections::BTreeMap, sync::Arc};

use gpuyard_core::model::id::PodUid;
use serde::{Deserialize, Serialize, Serializer};

use crate::pod::Pod;

/// The arguments for filter and prioritize.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Candidates<'a> {
    pub pod: Pod,
    /// There can be thousands, and no node's name needs an escape.
    #[serde(borrow)]
    pub node_names: Vec<&'a str>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Filtered<'a> {
    pub node_names: &'a [&'a str],
    /// Each node, and why.
    #[serde(serialize_with = "as_map")]
    pub failed_nodes: &'a [(&'a str, Arc<str>)],
}

fn as_map<S: Serializer>(pairs: &[(&str, Arc<str>)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(key, value)| (key, &**value)))
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Priority<'a> {
    pub host: &'a str,
    pub score: u8,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Binding {
    pub pod_name: String,
    pub pod_namespace: String,
    #[serde(rename = "PodUID")]
    pub pod_uid: PodUid,
    pub node: String,
}

/// The reply to bind, and to anything that fails.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Outcome {
    pub error: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Preemption {
    #[serde(skip_serializing)]
    pub pod: Pod,
    pub node_name_to_meta_victims: BTreeMap<String, Victims>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Victims {
    #[serde(rename = "Pods")]
    pub pods: Option<Vec<Victim>>,
    #[serde(rename = "NumPDBViolations")]
    pub budget_violations: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Victim {
    #[serde(rename = "UID")]
    pub uid: PodUid,
}
