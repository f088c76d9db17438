//! `GpuNode`: a node's cards, troubles and grants, as its agent sees them.

use std::{collections::BTreeMap, ops::Not};

use gpuyard_core::{
    driver::installer::Installation,
    health::{Fault, Order},
    model::{allocation::Grant, cause::Finding, device::Offer, version::Version},
    scheduling::capacity,
};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "gpuyard.io",
    version = "v1alpha1",
    kind = "GpuNode",
    status = "GpuNodeStatus",
    derive = "PartialEq",
    doc = "The GPUs of the Node of the same name. Its agent writes the status.",
    printcolumn = r#"{"name":"Model","type":"string","jsonPath":".status.cards[0].name"}"#,
    printcolumn = r#"{"name":"Offered","type":"integer","jsonPath":".status.offered"}"#,
    printcolumn = r#"{"name":"Sharing","type":"string","jsonPath":".status.sharing.via"}"#,
    printcolumn = r#"{"name":"Driver","type":"string","jsonPath":".status.driverVersion"}"#,
    printcolumn = r#"{"name":"Problem","type":"string","jsonPath":".status.findings[?(@.severity!=\"info\")].cause"}"#,
    printcolumn = r#"{"name":"Phase","type":"string","priority":1,"jsonPath":".status.installation.phase"}"#,
    printcolumn = r#"{"name":"Pool","type":"string","priority":1,"jsonPath":".status.pool"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
pub struct GpuNodeSpec {
    /// Cards that an admin keeps from new pods: the UUID, and the reason.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub isolated: BTreeMap<String, String>,
    /// What the agent is to do about a card's fault, by the card's UUID.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub orders: BTreeMap<String, Order>,
    /// The recipe of the driver that the controller wants the node to have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuNodeStatus {
    /// The driver that last worked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver_version: Option<Version>,
    /// The newest CUDA that this driver runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cuda_version: Option<Version>,
    /// How many cards are offered to pods, granted ones included.
    pub offered: u32,
    /// Absent while the node cannot apply shares; the findings say why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sharing: Option<SharingStatus>,
    pub cards: Vec<Card>,
    pub grants: Vec<Grant>,
    /// What is wrong; a broken driver comes first.
    pub findings: Vec<Finding>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub installation: Option<Installation>,
    /// The policy's pool that the node is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// The generation of the policy that the agent has applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy_generation: Option<i64>,
    /// The UIDs of pods that hold more than their shares, where the policy has those evicted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub overruns: Vec<String>,
    /// Set once the agent has undone its work for an uninstall: empty, or what went wrong.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub farewell: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Card {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    /// The N of /dev/nvidiaN.
    pub minor: u32,
    #[serde(rename = "memoryMiB", skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u64>,
    /// The part of the memory that the driver keeps for itself.
    #[serde(rename = "reservedMiB", skip_serializing_if = "Option::is_none")]
    pub reserved_mib: Option<u64>,
    pub pci: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub numa_node: Option<u32>,
    /// How pods can have the card. Absent while they cannot; the findings say why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offer: Option<Offer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<Fault>,
    /// What processes outside all grants hold, rounded up.
    #[serde(rename = "foreignMiB", skip_serializing_if = "Option::is_none")]
    pub foreign_mib: Option<u64>,
    /// Its replicas or MIG instances, counted by resource.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pieces: BTreeMap<String, u32>,
    /// The memory of each MIG instance, by its UUID.
    #[serde(rename = "instancesMiB", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub instances_mib: BTreeMap<String, u64>,
    /// It takes no new shares.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub unshared: bool,
    /// The policy keeps it out, or another plugin serves it. It is never remedied.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub excluded: bool,
    /// The UUIDs of the cards that a reset of this one takes along.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reset_with: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SharingStatus {
    pub via: Via,
    /// The UID of the agent's pod. Shares are placed on the node only while that pod is up.
    pub agent: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Via {
    #[serde(rename = "NRI")]
    Nri,
    Shim,
}

impl Card {
    /// As placement counts it, before any grant.
    pub fn rooms(&self) -> Vec<capacity::Card> {
        let card = capacity::Card::new(&self.uuid, &self.name, self.sellable_mib());
        match self.offer {
            Some(Offer::TimeSliced | Offer::Mig) => {
                card.pieces(self.pieces.get(crate::GPU_RESOURCE).copied().unwrap_or(0))
            }
            offer => vec![
                card.offered(offer.is_some(), self.foreign_mib.unwrap_or(0))
                    .unshared(self.unshared),
            ],
        }
    }

    /// What shares can have of it.
    pub fn sellable_mib(&self) -> u64 {
        self.memory_mib.unwrap_or(0).saturating_sub(self.reserved_mib.unwrap_or(0))
    }
}
