//! The cards of one machine, as its driver reports them.

use serde::{Deserialize, Serialize};

use crate::version::Version;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Inventory {
    pub driver_version: Version,
    pub cuda_version: Option<Version>,
    pub gpus: Vec<Gpu>,
    /// One entry a pair of cards.
    pub links: Vec<Link>,
    /// What went wrong with each card that the driver counts but cannot read.
    pub unreadable: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    /// NVML's index, which follows PCI order. It names nothing in `/dev`.
    pub index: u32,
    pub uuid: String,
    pub name: String,
    /// The `N` of `/dev/nvidiaN`.
    pub minor: u32,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: Option<u64>,
    /// The part of the memory that the driver keeps for itself.
    #[serde(rename = "reservedMiB")]
    pub reserved_mib: Option<u64>,
    /// The address as sysfs spells it: `0000:3b:00.0`.
    pub pci: String,
    pub compute_capability: Option<Version>,
    /// Absent on a card that has no MIG.
    pub mig_enabled: Option<bool>,
    /// `<cluster UUID>.<clique id>`, on a multi-node NVLink fabric.
    pub clique: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Link {
    /// The two cards' indexes.
    pub between: [u32; 2],
    pub pcie: PciePath,
    /// Direct or through NVSwitches.
    pub nvlinks: u32,
}

/// What traffic between two cards has to cross, from far to near.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PciePath {
    Sockets,
    NumaNode,
    HostBridge,
    Switches,
    OneSwitch,
    Board,
}

impl Inventory {
    pub fn gpu(&self, uuid: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }
}
