//! Tells the pods that claim GPUs from those that claim other devices.

use std::collections::BTreeSet;

use gpuyard_api::{dra::ResourceClaim, pod::Pod};
use kube::{Api, ResourceExt, api::ListParams};

/// The namespace and name of each claim for a card or a MIG instance.
pub(crate) struct GpuClaims(BTreeSet<(Option<String>, String)>);

impl GpuClaims {
    /// Empty if none of the pods has a claim, or if the caller may not list them.
    pub(crate) async fn of(pods: &[Pod], api: Api<ResourceClaim>) -> Self {
        if !pods.iter().any(|pod| pod.spec.has_claims()) {
            return Self(BTreeSet::new());
        }
        let claims = api.list(&ListParams::default()).await.into_iter().flatten();
        Self(
            claims
                .filter(|it| it.claim.is_for_gpus())
                .map(|it| (it.namespace(), it.name_any()))
                .collect(),
        )
    }

    pub(crate) fn has_one_for(&self, pod: &Pod) -> bool {
        pod.claim_uses().into_iter().any(|it| self.0.contains(&(pod.namespace(), it.claim)))
    }
}
