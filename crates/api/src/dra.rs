//! The objects of Dynamic Resource Allocation, with only the fields that gpuyard reads.

use gpuyard_core::request::{PodRequest, claim::Claim, gpu_pod::GpuPod, pod::CLAIM_PREFIX};
use k8s_openapi::{api::resource::v1, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{Resource, ResourceExt};
use serde::Deserialize;
use serde_json::Value;

use crate::pod::lean;

/// The label of the DeviceClasses that gpuyard has made, which go when it leaves.
pub const OWN_CLASS_LABEL: &str = "gpuyard.io/device-class";
/// The annotation in which a claim that was made from a template has the pod's name for it.
const POD_CLAIM_NAME: &str = "resource.kubernetes.io/pod-claim-name";
/// The annotation of a claim that the scheduler has made of a pod's limits.
const OF_LIMITS: &str = "resource.kubernetes.io/extended-resource-claim";

#[derive(Debug, Clone, Resource, Deserialize)]
#[resource(inherit = v1::ResourceSlice)]
pub struct ResourceSlice {
    #[serde(deserialize_with = "lean")]
    pub metadata: ObjectMeta,
    pub spec: Value,
}

#[derive(Debug, Clone, Resource, Deserialize)]
#[resource(inherit = v1::ResourceClaim)]
pub struct ResourceClaim {
    #[serde(deserialize_with = "lean")]
    pub metadata: ObjectMeta,
    #[serde(flatten)]
    pub claim: Claim,
}

impl ResourceClaim {
    /// The name of the pod whose limits it has been made of.
    fn made_for(&self) -> Option<String> {
        let annotations = self.annotations();
        let is_of_limits = annotations.contains_key(OF_LIMITS)
            || annotations.get(POD_CLAIM_NAME).is_some_and(|name| name.starts_with(CLAIM_PREFIX));
        let owner = self.owner_references().iter().find(|owner| owner.kind == "Pod");
        Some(owner.filter(|_| is_of_limits)?.name.clone())
    }

    /// What a quota weighs of it. Nothing for a claim with no card.
    pub fn gpu_pod(&self) -> Option<GpuPod> {
        let request = PodRequest {
            uid: self.uid()?.into(),
            namespace: self.namespace()?,
            name: self.made_for().unwrap_or_else(|| format!("claim/{}", self.name_any())),
            resources: Some(self.claim.request()).filter(|it| it.wants_gpus())?,
            ..PodRequest::default()
        };
        let node = self.claim.given().next().map(|given| given.pool.clone());
        Some(GpuPod {
            request,
            node,
            is_claim: true,
            may_get_whole_cards: self.claim.may_get_whole_cards(),
            ..GpuPod::default()
        })
    }
}
