//! What a node remembers across restarts: its cards, and who holds them. On disk it is the ledger.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    health::{Fault, Health, RepairAction},
    model::{
        allocation::Allocation, gpu::Inventory, id::Uuid, mig::Partition, pci::PciCard,
        policy::NodePolicy,
    },
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Checkpoint {
    /// The boot in which the driver last gave `inventory`, unless it has failed since.
    pub proven_in_boot: Option<String>,
    /// Kept through a driver failure, so that the node's capacity and labels hold still.
    pub inventory: Option<Inventory>,
    /// The last one seen, for a start with the API server away.
    pub policy: NodePolicy,
    pub allocations: Vec<Allocation>,
    pub health: Health,
    /// The recipe of the driver that the controller has last ordered for the node.
    pub driver_order: Option<String>,
    /// The boot in which pods may have opened the driver that is loaded.
    pub served_in_boot: Option<String>,
    /// The socket of another device plugin that serves the cards.
    pub other_plugin: Option<String>,
    /// Whether the agent has made the shim the default runtime.
    pub has_edited_runtime: bool,
    /// Whether a scheduler may still allocate the cards to claims, which keeps them from the device plugin.
    pub has_slice: bool,
    /// The MIG instances that the agent has made on demand, or is about to make, by card. It destroys no other.
    pub made: BTreeMap<Uuid, BTreeSet<Partition>>,
}

impl Checkpoint {
    /// A card that NVML has lost stays listed while it is on the bus or has a fault that no admin has released,
    /// unless another has taken its slot. So it shows as faulty, and the node's capacity holds still.
    pub fn record_inventory(&mut self, mut inventory: Inventory, bus: &[PciCard]) {
        for mut known in self.inventory.take().into_iter().flat_map(|known| known.gpus) {
            let is_expected = (self.health.faults.contains_key(&known.uuid)
                && !self.health.excused.contains_key(&known.uuid))
                || bus.iter().any(|card| card.address == known.pci);
            if is_expected
                && inventory.gpus.iter().all(|gpu| gpu.uuid != known.uuid && gpu.pci != known.pci)
            {
                // After a reboot, NVML counts without it.
                if inventory.gpus.iter().any(|gpu| gpu.index == known.index) {
                    known.index = inventory.gpus.iter().map(|gpu| gpu.index + 1).max().unwrap_or(0);
                }
                inventory
                    .gpus
                    .insert(inventory.gpus.partition_point(|gpu| gpu.index < known.index), known);
                inventory.unreadable.pop();
            }
        }
        self.health.forget_all_but(|card| inventory.gpu(card).is_some());
        self.inventory = Some(inventory);
    }

    /// Takes from another record the shares of pods that hold none here.
    pub fn recover_shares(&mut self, other: impl IntoIterator<Item = Allocation>) {
        let own =
            Vec::from_iter(self.allocations.iter().filter(|it| it.is_by_scheduler()).cloned());
        let is_lost = |it: &Allocation| {
            it.is_by_scheduler() && own.iter().all(|share| share.source != it.source)
        };
        self.replace(
            Allocation::is_by_scheduler,
            other.into_iter().filter(is_lost).chain(own.clone()),
        );
    }

    /// Takes from an older record the cards that are to be replaced. Any other fault may have been cured
    /// since, and shows again if it has not.
    pub fn recover_faults(&mut self, other: impl IntoIterator<Item = (Uuid, Fault)>) {
        self.health
            .faults
            .extend(other.into_iter().filter(|(_, fault)| fault.repair == RepairAction::Replace));
    }

    pub fn shares(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations.iter().filter(|it| it.is_share())
    }

    pub fn is_shared(&self, card: &str) -> bool {
        self.shares().any(|share| *share.card == *card)
    }

    /// Whether pods have parts of it that the kubelet knows nothing of: shares, or instances that were made for them.
    pub fn is_divided(&self, card: &str) -> bool {
        self.allocations
            .iter()
            .any(|it| *it.card == *card && (it.is_share() || it.partition().is_some()))
    }

    pub fn is_held(&self, card: &Uuid) -> bool {
        self.allocations.iter().any(|it| it.card == *card)
    }

    pub(super) fn replace(
        &mut self,
        is_old: impl Fn(&Allocation) -> bool,
        new: impl IntoIterator<Item = Allocation>,
    ) {
        self.allocations.retain(|it| !is_old(it));
        self.allocations.extend(new);
        // The kubelet's order is random, and would rewrite the file at every poll.
        self.allocations.sort();
        self.allocations.dedup();
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        fixtures::ready_node,
        health::{RepairAction, Symptom},
        model::cause,
    };

    #[test]
    fn a_faulty_card_that_has_left_the_machine_is_listed_until_it_is_released() {
        let mut checkpoint = ready_node(2).checkpoint;
        let mut left = checkpoint.inventory.clone().unwrap();
        let gone = left.gpus.pop().unwrap().uuid;
        let lost = Symptom::new(cause::GPU_FALLEN_OFF_BUS.found("seen"), RepairAction::Reboot);
        for is_released in [false, true] {
            if is_released {
                checkpoint.health.release(&gone, 1);
            }
            checkpoint.health.suffer(&gone, lost.clone(), 1);
            checkpoint.record_inventory(left.clone(), &[]);
            assert_eq!(checkpoint.health.faults.is_empty(), is_released);
        }
    }
}
