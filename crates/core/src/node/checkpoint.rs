//! What a node remembers across restarts: its cards, and who holds them.

use serde::{Deserialize, Serialize};

use crate::{
    health::Health,
    model::{
        allocation::{Grant, Share},
        device::Offer,
        gpu::Inventory,
        pci::PciCard,
        policy::NodePolicy,
    },
};

/// The format's version. New fields take a default; any other change needs a migration.
pub const FORMAT: u32 = 1;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Checkpoint {
    /// The boot in which the driver last gave `inventory`, unless it has failed since.
    pub proven_in_boot: Option<String>,
    /// Kept through a driver failure, so that the node's capacity and labels hold still.
    pub inventory: Option<Inventory>,
    /// The last one seen, for a start with the API server away.
    pub policy: NodePolicy,
    pub grants: Vec<Grant>,
    pub health: Health,
    /// The recipe of the driver that the controller has last ordered for the node.
    pub driver_order: Option<String>,
    /// The boot in which pods may have opened the driver that is loaded.
    pub served_in_boot: Option<String>,
    /// The socket of another device plugin that serves the cards.
    pub rival: Option<String>,
    /// Whether the agent has made the shim the default runtime.
    pub has_edited_runtime: bool,
    /// False in one that was written before cards had to be proven.
    pub has_proofs: bool,
}

impl Checkpoint {
    /// Cards that were in service before there were proofs stay so: their driver has not changed.
    pub fn migrate(&mut self) {
        if let (false, Some(inventory)) =
            (std::mem::replace(&mut self.has_proofs, true), &self.inventory)
        {
            for gpu in &inventory.gpus {
                self.health.record_proof(
                    &gpu.uuid,
                    &inventory.driver_version.to_string(),
                    Ok(()),
                    0,
                );
            }
        }
    }

    /// A card that NVML has lost stays listed while it is on the bus or has a fault, unless another has
    /// taken its slot. So it shows as faulty, and the node's capacity holds still.
    pub fn record_inventory(&mut self, mut inventory: Inventory, bus: &[PciCard]) {
        for mut known in self.inventory.take().into_iter().flat_map(|known| known.gpus) {
            let is_expected = self.health.faults.contains_key(&known.uuid)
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

    /// Replaces the grants of which the kubelet is the source: all but shares.
    pub fn record_whole_grants(&mut self, grants: impl IntoIterator<Item = Grant>) {
        self.record(false, grants);
    }

    pub fn record_shares(&mut self, grants: impl IntoIterator<Item = Grant>) {
        self.record(true, grants);
    }

    /// Takes from another record the shares of pods that hold none here.
    pub fn recover_shares(&mut self, grants: impl IntoIterator<Item = Grant>) {
        let own = Vec::from_iter(self.grants.iter().filter(|grant| grant.share.is_some()).cloned());
        let is_lost = |slice: &Share| {
            own.iter().flat_map(|grant| &grant.share).all(|own| own.pod_uid != slice.pod_uid)
        };
        let lost = grants.into_iter().filter(|grant| grant.share.as_ref().is_some_and(is_lost));
        self.record_shares(lost.chain(own.clone()));
    }

    pub fn is_shared(&self, card: &str) -> bool {
        self.grants.iter().any(|grant| grant.kind == Offer::Shared && grant.card == card)
    }

    fn record(&mut self, are_shares: bool, grants: impl IntoIterator<Item = Grant>) {
        self.grants.retain(|grant| grant.share.is_some() != are_shares);
        self.grants.extend(grants);
        // The kubelet's order is random, and would rewrite the file at every poll.
        self.grants.sort();
        self.grants.dedup();
    }
}
