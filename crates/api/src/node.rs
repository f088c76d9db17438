//! A Node, with only the fields that are watched. What else it has cannot keep it from being read.

use std::collections::BTreeMap;

use gpuyard_core::request::{placement::Taint, quantity};
use k8s_openapi::{
    api::core::v1::{self, NodeAddress, NodeCondition},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::Resource;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

#[derive(Debug, Clone, Default, Resource, Deserialize)]
#[resource(inherit = v1::Node)]
#[serde(default)]
pub struct Node {
    #[serde(deserialize_with = "crate::pod::lean")]
    pub metadata: ObjectMeta,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    pub taints: Vec<Taint>,
    pub unschedulable: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Status {
    allocatable: BTreeMap<String, String>,
    addresses: Vec<NodeAddress>,
    #[serde(deserialize_with = "readable")]
    pub conditions: Vec<NodeCondition>,
}

/// Other programs write conditions too, and Kubernetes takes times that `Time` cannot hold.
fn readable<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<NodeCondition>, D::Error> {
    Ok(Vec::<Value>::deserialize(input)?.into_iter().flat_map(serde_json::from_value).collect())
}

impl Node {
    pub fn internal_address(&self) -> Option<&str> {
        Some(&self.status.addresses.iter().find(|it| it.type_ == "InternalIP")?.address)
    }

    /// Its allocatable CPU in thousandths, and RAM in MiB.
    pub fn capacity(&self) -> (u64, u64) {
        let milli = |name| self.allocatable_milli(name).unwrap_or(0);
        (milli("cpu"), (milli("memory") / 1000) >> 20)
    }

    /// The allocatable amount of a resource, in thousandths.
    pub fn resources(&self) -> impl Iterator<Item = &str> {
        self.status.allocatable.keys().map(String::as_str)
    }

    pub fn allocatable_milli(&self, resource: &str) -> Option<u64> {
        quantity::milli(self.status.allocatable.get(resource)?)
    }
}
