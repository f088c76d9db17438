//! The ledger, which is a node's checkpoint on disk. `core` says what each field means.

use std::collections::{BTreeMap, BTreeSet};

use gpuyard_core::{
    health,
    model::{gpu, mig, policy, version::Version},
    node::checkpoint::Checkpoint,
};
use serde::{Deserialize, Serialize};

use crate::{
    Convert,
    v1alpha1::{
        DriverPolicy, ExtraDevice, Fault, Grant, HealthRules, Offering, Partition, Profile, Sharing,
    },
};

/// New fields take a default; any other change needs a new format and a migration.
pub const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stored {
    version: u32,
    #[serde(flatten)]
    ledger: Ledger,
    /// False in a file from before cards had to pass the self-test.
    #[serde(default)]
    has_proofs: bool,
}

impl Convert<Stored> for Checkpoint {
    fn convert(self) -> Stored {
        Stored { version: FORMAT, ledger: self.convert(), has_proofs: true }
    }
}

impl Convert<Checkpoint> for Stored {
    fn convert(self) -> Checkpoint {
        let mut checkpoint: Checkpoint = self.ledger.convert();
        // Cards that were in service stay so, since their driver has not changed.
        if let (false, Some(inventory)) = (self.has_proofs, &checkpoint.inventory) {
            let driver = inventory.driver_version.to_string();
            for gpu in &inventory.gpus {
                checkpoint.health.record_proof(&gpu.uuid, &driver, None, 0);
            }
        }
        checkpoint
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Ledger {
    proven_in_boot: Option<String>,
    inventory: Option<Inventory>,
    policy: NodePolicy,
    grants: Vec<Grant>,
    health: Health,
    driver_order: Option<String>,
    served_in_boot: Option<String>,
    rival: Option<String>,
    has_edited_runtime: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    has_slice: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    made: BTreeMap<String, BTreeSet<Partition>>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct NodePolicy {
    extra_devices: Vec<ExtraDevice>,
    sharing: Sharing,
    health: HealthRules,
    offering: Offering,
    driver: DriverPolicy,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Health {
    boot: Option<String>,
    is_examined: bool,
    next_line: Option<u64>,
    faults: BTreeMap<String, Fault>,
    hung: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    contained: BTreeMap<String, u64>,
    isolated: BTreeMap<String, String>,
    cured: BTreeMap<String, (u64, u32)>,
    excused: BTreeMap<String, Option<BTreeSet<String>>>,
    proofs: BTreeMap<String, Proof>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Proof {
    driver: String,
    failure: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Inventory {
    driver_version: Version,
    cuda_version: Option<Version>,
    gpus: Vec<Gpu>,
    links: Vec<Link>,
    unreadable: Vec<String>,
}

/// Also what `gpuyard gpus` prints.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    index: u32,
    uuid: String,
    name: String,
    minor: u32,
    #[serde(rename = "memoryMiB")]
    memory_mib: Option<u64>,
    #[serde(rename = "reservedMiB")]
    reserved_mib: Option<u64>,
    pci: String,
    compute_capability: Option<Version>,
    mig_enabled: Option<bool>,
    clique: Option<String>,
    #[serde(default)]
    brand: Option<String>,
    #[serde(default)]
    mig_instances: Vec<MigInstance>,
    #[serde(default, skip_serializing_if = "Geometry::is_empty")]
    mig: Geometry,
    #[serde(default, skip_serializing_if = "ComputeMode::is_default")]
    compute_mode: ComputeMode,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum ComputeMode {
    #[default]
    Default,
    ExclusiveProcess,
    Prohibited,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct MigInstance {
    index: u32,
    uuid: String,
    gpu_instance: u32,
    compute_instance: u32,
    #[serde(default)]
    profile: String,
    #[serde(default)]
    shape: MigShape,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct MigShape {
    #[serde(rename = "memoryMiB")]
    memory_mib: u64,
    multiprocessors: u32,
    gpu_slices: u32,
    compute_slices: u32,
    copy_engines: u32,
    decoders: u32,
    encoders: u32,
    jpeg_engines: u32,
    ofa_engines: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Link {
    between: [u32; 2],
    pcie: PciePath,
    nvlinks: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum PciePath {
    Sockets,
    NumaNode,
    HostBridge,
    Switches,
    OneSwitch,
    Board,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Geometry {
    profiles: Vec<Profile>,
    gpu_instances: Vec<GpuInstance>,
    is_switch_pending: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct GpuInstance {
    id: u32,
    partition: Partition,
}

impl Geometry {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

convert!(Geometry = mig::Geometry { profiles, gpu_instances, is_switch_pending });
convert!(GpuInstance = mig::GpuInstance { id, partition });

impl ComputeMode {
    fn is_default(&self) -> bool {
        *self == Self::Default
    }
}

convert!(
    Ledger = Checkpoint {
        proven_in_boot,
        inventory,
        policy,
        grants: allocations,
        health,
        driver_order,
        served_in_boot,
        rival: other_plugin,
        has_edited_runtime,
        has_slice,
        made
    }
);
convert!(NodePolicy = policy::NodePolicy { extra_devices, sharing, health, offering, driver });
convert!(
    Health = health::Health {
        boot,
        is_examined,
        next_line,
        faults,
        hung,
        contained,
        isolated,
        cured: repaired,
        excused,
        proofs
    }
);
convert!(Proof = health::Proof { driver, failure });
convert!(Inventory = gpu::Inventory { driver_version, cuda_version, gpus, links, unreadable });
convert!(
    Gpu = gpu::Gpu {
        index,
        uuid,
        name,
        minor,
        memory_mib: memory,
        reserved_mib: reserved,
        pci,
        compute_capability,
        mig_enabled,
        clique,
        brand,
        mig_instances,
        mig,
        compute_mode
    }
);
convert!(enum ComputeMode = gpu::ComputeMode { Default, ExclusiveProcess, Prohibited });
convert!(
    MigInstance = gpu::MigInstance { index, uuid, gpu_instance, compute_instance, profile, shape }
);
convert!(
    MigShape = gpu::MigShape {
        memory_mib: memory,
        multiprocessors,
        gpu_slices,
        compute_slices,
        copy_engines,
        decoders,
        encoders,
        jpeg_engines,
        ofa_engines
    }
);
convert!(Link = gpu::Link { between, pcie, nvlinks });
convert!(enum PciePath = gpu::PciePath { Sockets, NumaNode, HostBridge, Switches, OneSwitch, Board });
