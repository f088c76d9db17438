//! Which cards are kept from pods, and what is done next to bring them back.

use super::NodeState;
use crate::{
    health::{Action, Order, RepairAction, Stage},
    model::{
        allocation::Allocation,
        cause::{self, Finding},
        gpu::Gpu,
        id::PodUid,
    },
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RepairStep {
    /// Carries out an order, with the fault's id.
    Obey(Action, u64),
    Test,
}

impl NodeState {
    /// Why the card must not be given to a pod.
    pub fn objection(&self, gpu: &Gpu) -> Option<Finding> {
        self.checkpoint.health.objection(&gpu.uuid, &gpu.label()).or_else(|| {
            let faulty = self.gpus().iter().filter(|other| self.awaits_reset(other));
            let mut faulty = faulty.filter(|other| self.reset_peers(other).contains(&gpu));
            let (own, other) = (gpu.label(), faulty.next()?.index);
            Some(
                cause::GPU_AWAITS_PEER_RESET
                    .found(format!("{own} is to be reset together with GPU {other}"))
                    .about(&gpu.uuid),
            )
        })
    }

    /// The pods that hold a card with a lasting fault, and have asked to be evicted from such a one.
    pub(super) fn fault_evictions(&self) -> Vec<PodUid> {
        let is_faulty = |it: &&Allocation| {
            let fault = self.checkpoint.health.faults.get(&it.card);
            fault.is_some_and(|fault| fault.repair != RepairAction::Wait)
        };
        let held = self.checkpoint.allocations.iter().filter(is_faulty);
        let willing = self.observed.pods.iter().flatten().filter(|pod| pod.evicts_on_fault);
        let pods = willing.filter(|pod| held.clone().any(|it| pod.request.holds(it)));
        pods.map(|pod| pod.request.uid.clone()).collect()
    }

    pub fn reset_peers(&self, gpu: &Gpu) -> Vec<&Gpu> {
        self.checkpoint
            .inventory
            .as_ref()
            .map(|inventory| inventory.reset_peers(gpu))
            .unwrap_or_default()
    }

    /// The peers are held back only then, since under `Isolate` they would be for ever.
    fn awaits_reset(&self, gpu: &Gpu) -> bool {
        let Some(fault) = self.checkpoint.health.faults.get(&gpu.uuid) else { return false };
        let is_ordered = |order: &Order| order.action == Action::Reset && fault.is_due(order);
        match fault.stage {
            Stage::Isolated if self.desired.orders.get(&gpu.uuid).is_some_and(is_ordered) => true,
            Stage::Isolated => {
                !self.is_excluded(gpu)
                    && fault.action(self.checkpoint.policy.health.remediation)
                        == Some(Action::Reset)
            }
            stage => stage == Stage::Resetting,
        }
    }

    pub(super) fn next_repair(&self) -> Option<(Gpu, RepairStep)> {
        self.gpus().iter().find_map(|gpu| {
            let fault = self.checkpoint.health.faults.get(&gpu.uuid)?;
            let is_free = || {
                let is_held = |gpu: &Gpu| self.checkpoint.is_held(&gpu.uuid);
                self.observed.kubelet.has_listed
                    && !self.reset_peers(gpu).into_iter().chain([gpu]).any(is_held)
            };
            let task = match self.desired.orders.get(&gpu.uuid) {
                Some(order) if order.action == Action::Release && order.fault == fault.id => {
                    RepairStep::Obey(order.action, fault.id)
                }
                Some(order)
                    if fault.is_due(order) && (order.action == Action::Reboot || is_free()) =>
                {
                    RepairStep::Obey(order.action, fault.id)
                }
                _ if fault.stage == Stage::Testing => RepairStep::Test,
                _ => return None,
            };
            Some((gpu.clone(), task))
        })
    }

    /// Whether the self-test may run on the card.
    pub fn may_be_tried(&self, gpu: &Gpu) -> bool {
        let health = &self.checkpoint.health;
        let is_sound = !health.faults.contains_key(&gpu.uuid) || health.has_failed_proof(&gpu.uuid);
        is_sound
            && health.is_examined
            && !self.awaits_layout(gpu)
            && self.is_wanted(gpu)
            && !self.is_changing_driver()
    }
}
