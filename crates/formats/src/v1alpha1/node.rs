//! The status of a `GpuNode`.

use std::{collections::BTreeMap, ops::Not};

use gpuyard_core::{driver::installer, model::version::Version, node::status};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Fault, Finding, Grant, Offer, OnDemand};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(transform = super::bound_integers)]
pub struct GpuNodeStatus {
    /// The driver that last worked.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub driver_version: Option<Version>,
    /// The newest CUDA that this driver runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub cuda_version: Option<Version>,
    /// How many cards are offered to pods, granted ones included.
    pub offered: u32,
    /// Absent while the node cannot apply shares; the findings say why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sharing: Option<SharingStatus>,
    /// The cards are offered through DRA, as the node's ResourceSlice lists them.
    #[serde(skip_serializing_if = "Not::not")]
    pub dra: bool,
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
    /// The generation of the spec that the agent has seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The UIDs of pods on faulty cards that have asked to be evicted from one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fault_evictions: Vec<String>,
    /// The UIDs of pods that hold more than their shares, where the policy has those evicted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub overruns: Vec<String>,
    /// When each idle pod was warned, in seconds since 1970, by its UID.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub idle_pods: BTreeMap<String, u64>,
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
    /// Pods hold it in a way that the policy no longer offers. It takes no new pod until they have ended.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub draining: bool,
    /// The policy keeps it out, or another plugin serves it. It is never remedied.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub excluded: bool,
    /// The UUIDs of the cards that a reset of this one takes along.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reset_with: Vec<String>,
    /// The reservation pod that makes it count as taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved_by: Option<String>,
    /// Present on a card that makes MIG instances as pods ask for them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_demand: Option<OnDemand>,
    /// It is withdrawn, to get its declared MIG layout.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub reshaping: bool,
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

/// How a node stands with its driver.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Installation {
    pub phase: Phase,
    pub platform: Platform,
    /// Whether the machine has a driver that is not gpuyard's, sound or not. Beside gpuyard's, only
    /// one with a kernel module counts.
    pub has_own: bool,
    /// The last spec.driver that the agent has seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ordered: Option<String>,
    /// The recipe of the driver container that is up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Platform {
    /// As the images' tags have it: ubuntu24.04, rhel9.
    pub os: String,
    pub kernel: String,
}

// Missing is the only one in which a node is given its first driver.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    Missing,
    Draining,
    Installing,
    #[default]
    Validating,
    Ready,
    Failed,
}

convert!(
    GpuNodeStatus = status::NodeStatus {
        driver_version,
        cuda_version,
        offered,
        sharing,
        dra,
        cards,
        grants: allocations,
        findings,
        installation,
        pool,
        policy_generation,
        observed_generation,
        overruns,
        idle_pods,
        fault_evictions,
        farewell: uninstall_report
    }
);
convert!(
    Card = status::CardStatus {
        index,
        uuid,
        name,
        minor,
        memory_mib: memory,
        reserved_mib: reserved,
        pci,
        numa_node,
        offer,
        fault,
        foreign_mib: foreign,
        pieces: advertised,
        instances_mib: instances,
        unshared,
        draining,
        excluded,
        reset_with,
        reserved_by,
        on_demand,
        reshaping
    }
);
convert!(SharingStatus = status::SharingStatus { via, agent });
convert!(enum Via = status::Via { Nri, Shim });
convert!(Installation = installer::Installation { phase, platform, has_own, ordered, running });
convert!(Platform = installer::Platform { os, kernel });
convert!(enum Phase = installer::Phase { Missing, Draining, Installing, Validating, Ready, Failed });
