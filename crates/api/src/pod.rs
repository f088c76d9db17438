//! A Pod, with only the fields that placement reads. There can be a hundred thousand of them.

use gpuyard_core::{placement::books::Tenant, share::pod::PodSpec};
use k8s_openapi::{api::core::v1, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{Resource, ResourceExt};
use serde::Deserialize;

use crate::PLAN_ANNOTATION;

/// The field selector of pods that have not ended.
pub const LIVE: &str = "status.phase!=Succeeded,status.phase!=Failed";

#[derive(Debug, Clone, Default, Resource, Deserialize)]
#[resource(inherit = v1::Pod)]
#[serde(default)]
pub struct Pod {
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    pub status: Status,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    pub phase: String,
    conditions: Vec<Condition>,
    init_container_statuses: Vec<Container>,
    container_statuses: Vec<Container>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    #[serde(rename = "containerID")]
    id: String,
    state: ContainerState,
    #[serde(rename = "lastState")]
    last_state: ContainerState,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct ContainerState {
    waiting: Option<Box<Cause>>,
    terminated: Option<Box<Cause>>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Cause {
    reason: String,
    message: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    message: String,
}

impl Pod {
    pub fn tenant(&self) -> Tenant {
        let (demand, containers) = self.spec.demand(self.annotations());
        let plan = self
            .annotations()
            .get(PLAN_ANNOTATION)
            .and_then(|text| serde_json::from_str(text).ok());
        let (uid, namespace) =
            (self.uid().unwrap_or_default(), self.namespace().unwrap_or_default());
        Tenant {
            uid,
            namespace,
            name: self.name_any(),
            demand,
            containers,
            plan: plan.unwrap_or_default(),
        }
    }

    /// The runtime's id and the name of each container that has started.
    pub fn containers(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.status.init_container_statuses.iter().chain(&self.status.container_statuses);
        all.filter_map(|container| Some((container.id.split_once("://")?.1, &*container.name)))
    }

    /// Why its first container cannot be made, or has ended with an error.
    pub fn failure(&self) -> Option<String> {
        let Container { state, last_state, .. } = self.status.container_statuses.first()?;
        let is_bad = |cause: &&Cause| {
            ["Err", "Pull", "Invalid", "OOM"].iter().any(|word| cause.reason.contains(word))
        };
        let causes = [&state.waiting, &state.terminated, &last_state.terminated];
        let Cause { reason, message } =
            causes.into_iter().filter_map(Option::as_deref).find(is_bad)?;
        Some(if message.is_empty() { reason } else { message }.clone())
    }

    /// What a scheduler has said of it, if it has found it no node.
    pub fn refusal(&self) -> Option<&str> {
        let mut conditions = self.status.conditions.iter();
        Some(
            &conditions
                .find(|condition| {
                    condition.r#type == "PodScheduled" && condition.status == "False"
                })?
                .message,
        )
    }

    pub fn condition(&self, name: &str) -> Option<bool> {
        self.status
            .conditions
            .iter()
            .find(|condition| condition.r#type == name)
            .map(|condition| condition.status == "True")
    }
}
