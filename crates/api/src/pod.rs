//! A Pod, with only the fields that placement reads. There can be a hundred thousand of them.

use std::collections::BTreeMap;

use gpuyard_core::request::{
    BindingPlan, PodRequest,
    admission::SCHEDULER,
    claim::ClaimUse,
    gpu_pod::GpuPod,
    pod::{PodClaim, PodSpec},
};
use gpuyard_core::scheduling::scheduler;
use k8s_openapi::{
    api::core::v1,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time},
    jiff::Timestamp,
};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Deserializer};

use crate::{EVICT_ON_FAULT_ANNOTATION, PLAN_ANNOTATION};

/// The field selector of pods that have not ended.
pub const LIVE: &str = "status.phase!=Succeeded,status.phase!=Failed";

#[derive(Debug, Clone, Default, Resource, Deserialize)]
#[resource(inherit = v1::Pod)]
#[serde(default)]
pub struct Pod {
    #[serde(deserialize_with = "lean")]
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    pub status: Status,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    pub phase: String,
    /// The kubelet sets it when it has admitted the pod.
    pub start_time: Option<String>,
    nominated_node_name: String,
    conditions: Vec<Condition>,
    init_container_statuses: Vec<Container>,
    container_statuses: Vec<Container>,
    resource_claim_statuses: Vec<PodClaim>,
    extended_resource_claim_status: Option<Box<ClaimOfLimits>>,
}

/// The claim that a scheduler has made of the pod's `nvidia.com/gpu`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct ClaimOfLimits {
    resource_claim_name: String,
    request_mappings: Vec<RequestMapping>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct RequestMapping {
    container_name: String,
    request_name: String,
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

/// Reads the metadata, above all without the managed fields, which are most of a pod.
pub(crate) fn lean<'de, D: Deserializer<'de>>(input: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Lean {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
        owner_references: Option<Vec<OwnerReference>>,
    }
    let lean = Lean::deserialize(input)?;
    Ok(ObjectMeta {
        name: lean.name,
        namespace: lean.namespace,
        uid: lean.uid,
        resource_version: lean.resource_version,
        creation_timestamp: lean.creation_timestamp,
        deletion_timestamp: lean.deletion_timestamp,
        labels: lean.labels,
        annotations: lean.annotations,
        owner_references: lean.owner_references,
        ..ObjectMeta::default()
    })
}

pub fn evicts_on_fault(pod: &impl ResourceExt) -> bool {
    pod.annotations()
        .get(EVICT_ON_FAULT_ANNOTATION)
        .is_some_and(|it| it.eq_ignore_ascii_case("true"))
}

impl Pod {
    pub fn request(&self) -> PodRequest {
        let (resources, containers) = self.spec.request(self.annotations());
        let plan = self
            .annotations()
            .get(PLAN_ANNOTATION)
            .and_then(|text| serde_json::from_str::<BindingPlan>(text).ok());
        let (uid, namespace) =
            (self.uid().unwrap_or_default().into(), self.namespace().unwrap_or_default());
        PodRequest {
            uid,
            namespace,
            name: self.name_any(),
            resources,
            containers,
            plan: plan.unwrap_or_default().into_iter().collect(),
        }
    }

    pub fn claim_uses(&self) -> Vec<ClaimUse> {
        let mut uses = self.spec.claim_uses(&self.status.resource_claim_statuses);
        if let Some(made) = &self.status.extended_resource_claim_status {
            uses.extend(made.request_mappings.iter().map(|mapping| ClaimUse {
                claim: made.resource_claim_name.clone(),
                container: mapping.container_name.clone(),
                request: Some(mapping.request_name.clone()),
            }));
        }
        uses
    }

    pub fn summary(&self) -> scheduler::Pod {
        let ends_at = self.metadata.deletion_timestamp.as_ref().map(|time| time.0.as_second());
        let owner = self.owner_references().iter().find(|owner| owner.controller == Some(true));
        let nominated = Some(&*self.status.nominated_node_name)
            .filter(|name| !name.is_empty() && self.spec.node_name.is_none());
        scheduler::Pod {
            request: self.request(),
            priority: self.spec.priority,
            is_bound: false,
            is_up: self.condition("Ready") == Some(true) && ends_at.is_none(),
            is_waiting: self.condition("PodScheduled") == Some(false),
            is_foreign: self.spec.scheduler_name != SCHEDULER,
            has_zero_limit: self.spec.has_zero_limit(),
            ends_at,
            created: self.creation_timestamp().map_or(0, |time| time.0.as_second()),
            nominated: nominated.map(Into::into),
            traits: self
                .spec
                .traits(self.annotations(), owner.map(|it| (&*it.kind, &*it.uid)))
                .into(),
        }
    }

    /// Nothing for a pod that asks for no GPU.
    pub fn gpu_pod(&self) -> Option<GpuPod> {
        let resources = Some(self.spec.charge(self.annotations())).filter(|it| it.wants_gpus())?;
        let request = PodRequest { resources, ..self.request() };
        let ends_at = self.metadata.deletion_timestamp.as_ref().map(|time| time.0.as_second());
        let is_refused =
            self.refusal().is_some() && !self.spec.is_gated() && self.spec.node_name.is_none();
        Some(GpuPod {
            request,
            node: self.spec.node_name.clone(),
            placement: self.spec.placement(),
            class: self.spec.class(),
            priority: self.spec.priority,
            // An autoscaler reads claims by itself.
            is_waiting: is_refused
                && !self.spec.has_claims()
                && ends_at.is_none()
                && self.status.nominated_node_name.is_empty(),
            is_foreign: self.spec.scheduler_name != SCHEDULER,
            ends_at,
            is_claim: false,
            may_get_whole_cards: false,
        })
    }

    /// In seconds since 1970.
    pub fn started(&self) -> Option<u64> {
        self.status.start_time.as_ref()?.parse::<Timestamp>().ok()?.as_second().try_into().ok()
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
