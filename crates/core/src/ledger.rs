//! What a node remembers across restarts: its cards, and who holds them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{gpu::Inventory, health::Health, offer::Listing, pci::PciCard, policy::NodePolicy};

/// The format's version. New fields take a default; any other change needs a migration.
pub const FORMAT: u32 = 1;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Ledger {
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

// A card is offered one way at a time.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Offer {
    Whole,
    Shared,
    TimeSliced,
    #[serde(rename = "MIG")]
    Mig,
}

/// One container's hold on one card.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    /// The card's UUID.
    pub card: String,
    /// How much of the card is held.
    pub kind: Offer,
    pub namespace: String,
    pub pod: String,
    pub container: String,
    /// Present when the kind is Shared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share: Option<Slice>,
    /// The kubelet's device, unless that is the card itself, as nvidia.com/gpu.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device: Option<Listing>,
}

impl Grant {
    /// Nothing for a share, of which the kubelet does not know.
    pub fn listing(&self) -> Option<Listing> {
        self.share
            .is_none()
            .then(|| self.device.clone().unwrap_or_else(|| Listing::whole(&self.card)))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Slice {
    pub pod_uid: String,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
    /// Percent of the card's time; 0 reserves none.
    pub compute: u32,
    pub steps: Steps,
}

/// The steps of a pod's start in which a container runs. Those that never run together reuse room.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct Steps {
    pub first: u32,
    pub last: u32,
}

impl Ledger {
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
        let is_lost = |slice: &Slice| {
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
