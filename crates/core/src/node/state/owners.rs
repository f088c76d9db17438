//! Which pods a card and its processes belong to.

use super::{NodeState, RunningPod};
use crate::{
    container::cgroup::Membership,
    model::{
        gpu::Gpu,
        id::{PodName, PodUid, Uuid},
    },
    request::PodRequest,
};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProcessOwner {
    pub pod: PodName,
    /// Absent for the moment until the pod's status names it.
    pub container: Option<String>,
}

impl NodeState {
    pub fn owner(&self, membership: &Membership) -> Option<ProcessOwner> {
        let uid = membership.pod_uid.as_ref()?;
        let RunningPod { request, names, .. } =
            self.observed.pods.iter().flatten().find(|pod| pod.request.uid == *uid)?;
        let named = membership.container_id.as_ref().and_then(|id| names.get(id));
        let only_share = request.containers.first().filter(|_| request.containers.len() == 1);
        Some(ProcessOwner { pod: request.pod_name(), container: named.or(only_share).cloned() })
    }

    /// The pods that hold the card, or a part of it.
    pub fn holders(&self, card: &Uuid) -> Vec<PodName> {
        let held = Vec::from_iter(self.checkpoint.allocations.iter().filter(|it| it.card == *card));
        self.pods()
            .filter(|pod| held.iter().any(|it| pod.holds(it)))
            .map(PodRequest::pod_name)
            .collect()
    }

    /// The pods that may use the card, once that is known.
    pub fn entitled(&self, gpu: &Gpu) -> Option<Vec<PodUid>> {
        let is_known = self.observed.kubelet.has_listed && !self.is_excluded(gpu);
        let pods = self.observed.pods.as_ref().filter(|_| is_known)?;
        // The kubelet never lists an init container's cards.
        let unlisted = pods.iter().filter(|pod| pod.is_pending && pod.request.resources.whole > 0);
        let holders = self.holders(&gpu.uuid).into_iter().map(|pod| pod.uid);
        Some(holders.chain(unlisted.map(|pod| pod.request.uid.clone())).collect())
    }
}
