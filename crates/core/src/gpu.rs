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
    /// As `NVIDIA_REQUIRE_*` spells it: `tesla`, `geforce`, `nvidiartx`.
    #[serde(default)]
    pub brand: Option<String>,
    #[serde(default)]
    pub mig_instances: Vec<MigInstance>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MigInstance {
    pub index: u32,
    pub uuid: String,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

/// What a container can be given: a card, or a MIG instance on it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Device<'a> {
    pub gpu: &'a Gpu,
    pub mig: Option<&'a MigInstance>,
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

impl Gpu {
    /// Before Hopper, a card does not tell whether its NVSwitch fabric is up.
    pub fn hides_its_fabric(&self) -> bool {
        self.compute_capability.as_ref().is_some_and(|version| version.number(0) < 9)
    }

    /// How findings call it.
    pub fn label(&self) -> String {
        format!("GPU {} ({})", self.index, self.uuid)
    }

    /// What shares can have of it.
    pub fn sellable_mib(&self) -> u64 {
        self.memory_mib.unwrap_or(0).saturating_sub(self.reserved_mib.unwrap_or(0))
    }
}

impl Device<'_> {
    /// By index, then by UUID.
    pub fn names(&self) -> [String; 2] {
        match self.mig {
            Some(mig) => [format!("{}:{}", self.gpu.index, mig.index), mig.uuid.clone()],
            None => [self.gpu.index.to_string(), self.gpu.uuid.clone()],
        }
    }
}

impl Inventory {
    /// Each card, followed by its MIG instances.
    pub fn devices(&self) -> impl Iterator<Item = Device<'_>> {
        self.gpus.iter().flat_map(|gpu| {
            let instances = gpu.mig_instances.iter().map(Some);
            [None].into_iter().chain(instances).map(move |mig| Device { gpu, mig })
        })
    }

    pub fn gpu(&self, uuid: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }
}
