//! What a node remembers across restarts: its cards, and who holds them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{gpu::Inventory, policy::NodePolicy};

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
}

// A card is offered one way at a time.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Offer {
    Whole,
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
}

impl Ledger {
    /// Replaces the whole-card grants, of which the kubelet is the source.
    pub fn record_whole_grants(&mut self, grants: impl IntoIterator<Item = Grant>) {
        self.grants.retain(|grant| grant.kind != Offer::Whole);
        self.grants.extend(grants);
        // The kubelet's order is random, and would rewrite the file at every poll.
        self.grants.sort();
        self.grants.dedup();
    }
}
