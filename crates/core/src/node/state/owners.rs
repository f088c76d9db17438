//! Which pods a card and its processes belong to.

use super::{NodeState, RunningPod};
use crate::{
    container::cgroup::Membership,
    health::vitals::foreign_mib,
    model::{
        cause::{self, Finding},
        device::Offer,
        gpu::Gpu,
        id::{PodName, PodUid, Uuid},
        units::Mib,
    },
    request::PodRequest,
    scheduling::capacity::FreeCapacity,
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

    /// Why a new container must wait for the card. A pod that is deleted by force gives up its allocation
    /// before its processes have ended. `processes` are those on the card, with their bytes.
    pub fn leftovers(&self, gpu: &Gpu, processes: &[(Membership, u64)]) -> Option<Finding> {
        self.observed.pods.as_ref()?;
        let has_gone = |uid: &PodUid| self.pods().all(|pod| pod.uid != *uid);
        let left =
            processes.iter().filter(|(member, _)| member.pod_uid.as_ref().is_some_and(has_gone));
        let left: Mib = left.map(|(_, bytes)| Mib(bytes >> 20)).sum();
        let card = self.plan.status.cards.iter().find(|card| card.uuid == gpu.uuid)?;
        let promised = match card.offer? {
            // The driver does not tell on which instance they are, and the new container may have that one.
            _ if card.on_demand.is_some() && gpu.is_in_mig_mode() => card.sellable(),
            Offer::Whole => card.sellable(),
            Offer::Shared => {
                let shares = Vec::from_iter(self.checkpoint.shares().cloned());
                FreeCapacity::new(&card.devices(&shares), &shares).allocated()
            }
            // A replica is promised no memory, and the card's processes may be on another MIG instance.
            Offer::TimeSliced | Offer::Mig => return None,
        };
        let evidence = format!("a deleted pod still holds {left} MiB of {}", gpu.label());
        (foreign_mib(left.bytes()) > 0 && left > card.sellable().saturating_sub(promised))
            .then(|| cause::GPU_MEMORY_NOT_YET_FREE.found(evidence))
    }

    /// The pods that may use the card, once that is known.
    pub fn entitled(&self, gpu: &Gpu) -> Option<Vec<PodUid>> {
        let is_known = self.observed.kubelet.has_listed && !self.is_excluded(gpu);
        let pods = self.observed.pods.as_ref().filter(|_| is_known)?;
        // A pod's cards are listed a moment after it has got them.
        let unlisted = pods.iter().filter(|pod| pod.is_pending && pod.request.resources.whole > 0);
        let holders = self.holders(&gpu.uuid).into_iter().map(|pod| pod.uid);
        Some(holders.chain(unlisted.map(|pod| pod.request.uid.clone())).collect())
    }
}
