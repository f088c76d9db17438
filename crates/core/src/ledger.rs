//! What a node remembers across restarts: its cards, and who holds them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{gpu::Inventory, health::Health, pci::PciCard, policy::NodePolicy};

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
}

// A card is offered one way at a time.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Offer {
    Whole,
    Shared,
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

    /// Replaces the whole-card grants, of which the kubelet is the source.
    pub fn record_whole_grants(&mut self, grants: impl IntoIterator<Item = Grant>) {
        self.record(Offer::Whole, grants);
    }

    pub fn record_shares(&mut self, grants: impl IntoIterator<Item = Grant>) {
        self.record(Offer::Shared, grants);
    }

    pub fn is_shared(&self, card: &str) -> bool {
        self.grants.iter().any(|grant| grant.kind == Offer::Shared && grant.card == card)
    }

    fn record(&mut self, kind: Offer, grants: impl IntoIterator<Item = Grant>) {
        self.grants.retain(|grant| grant.kind != kind);
        self.grants.extend(grants);
        // The kubelet's order is random, and would rewrite the file at every poll.
        self.grants.sort();
        self.grants.dedup();
    }
}
