//! The hardware: built-in machines, or one read from a capture.

use std::{
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io::Read,
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::{capture, health::Health, mig::GpuInstance, readings::Readings};

pub const DEFAULT_DRIVER: &str = "580.178.04";
pub const MAX_GPUS: u32 = 32;
const MODELS: &str = "p4, v100, t4, rtx4090, a100, h100, b200, gb10 or rubin";
const MAX_CAPTURE_BYTES: u64 = 32 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// The driver that it comes with.
    pub driver_version: String,
    /// As CUDA counts: 13000 is 13.0.
    pub cuda_version: Option<i32>,
    pub gpus: Vec<Gpu>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub uuid: String,
    pub minor: u32,
    pub pci: Pci,
    /// Absent on a card that uses the machine's own memory.
    pub memory_mib: Option<u64>,
    pub reserved_mib: Option<u64>,
    pub compute_capability: (i32, i32),
    /// Absent on a card that has no MIG.
    pub mig_enabled: Option<bool>,
    pub mig_instances: Vec<MigInstance>,
    pub gpu_instances: Vec<GpuInstance>,
    pub is_mig_switch_pending: bool,
    /// NVML's number for it.
    pub brand: u32,
    /// All of them lead to NVSwitches.
    pub nvlinks: u32,
    pub numa_node: Option<u32>,
    /// Cards with the same number share a PCIe switch.
    pub pcie_switch: u32,
    /// The cluster's UUID and the clique's id.
    pub fabric: Option<(String, u32)>,
    pub health: Health,
    pub readings: Readings,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MigInstance {
    pub uuid: String,
    pub gpu_instance: u32,
    pub compute_instance: u32,
    /// As NVML orders them: multiprocessors; engines to copy, decode and encode, for JPEG and for optical
    /// flow; the slices of the GPU instance and of the compute instance.
    pub counts: [u32; 8],
    pub memory_mib: u64,
    pub used_mib: u64,
}

impl Gpu {
    /// Whether it runs under a libcuda that is newer than the kernel module.
    pub fn is_forward_compatible(&self) -> bool {
        matches!(self.brand, 1 | 2 | 7..=14)
    }
}

impl MigInstance {
    /// The minors of its two capability nodes. The driver numbers every possible instance of every card.
    pub fn capability_minors(&self, card_minor: u32) -> [u32; 2] {
        capability_minors(card_minor, self.gpu_instance, self.compute_instance)
    }
}

pub(crate) fn capability_minors(
    card_minor: u32,
    gpu_instance: u32,
    compute_instance: u32,
) -> [u32; 2] {
    let first = 3 + card_minor * 135 + gpu_instance * 9;
    [first, first + 1 + compute_instance]
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Pci {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
    pub product: u32,
    pub is_vga: bool,
}

impl Pci {
    /// As sysfs spells it.
    pub fn address(&self) -> String {
        format!("{:04x}:{:02x}:{:02x}.0", self.domain, self.bus, self.device)
    }
}

impl Machine {
    /// `spec` is `t4*2`, `none` or the path of a capture. Built-in machines take their UUIDs from `seed`.
    pub fn from_spec(spec: &str, seed: &str) -> Result<Self> {
        let (model, count) = spec.split_once('*').unwrap_or((spec, "1"));
        let gpus = match (model.to_lowercase().as_str(), count.parse()) {
            ("none", _) => Vec::new(),
            (model, count) if let Some(model) = built_in(model) => match count {
                Ok(count @ 1..=MAX_GPUS) => {
                    (0..count).map(|index| seat(&model, index, count, seed)).collect()
                }
                _ => bail!("{spec}: the count must be 1 to {MAX_GPUS}"),
            },
            _ => return Self::from_file(spec),
        };
        Ok(Self { driver_version: DEFAULT_DRIVER.into(), cuda_version: Some(13000), gpus })
    }

    fn from_file(path: &str) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path).and_then(|file| file.take(MAX_CAPTURE_BYTES + 1).read_to_end(&mut bytes)).with_context(|| {
            format!("{path} is neither a machine (none, or {MODELS} with a count, as in t4*2) nor a readable capture")
        })?;
        ensure!(
            bytes.len() as u64 <= MAX_CAPTURE_BYTES,
            "{path} is larger than 32 MiB, which no capture is"
        );
        let mut machine = capture::parse(&bytes)
            .with_context(|| format!("{path} is not the output of `nvidia-smi -q -x`"))?;
        machine.gpus.iter_mut().for_each(Gpu::place_captured_instances);
        Ok(machine)
    }
}

fn built_in(model: &str) -> Option<Gpu> {
    let (name, product, memory, reserved, compute_capability, nvlinks) = match model {
        "p4" => ("Tesla P4", 0x1bb3, 7680, 73, (6, 1), 0),
        "v100" => ("Tesla V100-SXM3-32GB", 0x1db8, 32768, 268, (7, 0), 6),
        "rtx4090" => ("NVIDIA GeForce RTX 4090", 0x2684, 24564, 482, (8, 9), 0),
        "b200" => ("NVIDIA B200", 0x2901, 183_359, 717, (10, 0), 18),
        "gb10" => ("NVIDIA GB10", 0x2e12, 0, 0, (12, 1), 0),
        // Only its number of links is from NVIDIA's headers.
        "rubin" => ("NVIDIA Rubin", 0x3000, 294_912, 1024, (10, 7), 36),
        "t4" => ("Tesla T4", 0x1eb8, 15360, 448, (7, 5), 0),
        "a100" => ("NVIDIA A100-SXM4-40GB", 0x20b0, 40960, 518, (8, 0), 12),
        "h100" => ("NVIDIA H100 80GB HBM3", 0x2330, 81559, 480, (9, 0), 18),
        _ => return None,
    };
    Some(Gpu {
        name: name.into(),
        pci: Pci { product, ..Pci::default() },
        memory_mib: (memory > 0).then_some(memory),
        reserved_mib: (memory > 0).then_some(reserved),
        compute_capability,
        mig_enabled: (compute_capability.0 >= 8 && nvlinks > 0).then_some(false),
        nvlinks,
        brand: brand(match model {
            "p4" | "v100" => "Tesla",
            "rtx4090" => "GeForce",
            _ => "NVIDIA",
        }),
        // From Hopper on, cards report their fabric. That of one machine has no name.
        fabric: (compute_capability.0 >= 9 && nvlinks > 0).then(|| ("0".into(), 0)),
        health: Health::sound(compute_capability.0 >= 8),
        readings: Readings::idle(compute_capability.0 >= 8),
        ..Gpu::default()
    })
}

/// Two cards a switch, four a socket, and minors that are not the indexes.
fn seat(model: &Gpu, index: u32, count: u32, seed: &str) -> Gpu {
    Gpu {
        uuid: made_up_uuid((seed, index)),
        minor: (index + 1) % count,
        pci: Pci { bus: 0x1a + index * 7, ..model.pci },
        numa_node: Some(index / 4),
        pcie_switch: index / 2,
        ..model.clone()
    }
}

pub(crate) fn brand(name: &str) -> u32 {
    let brands = [
        ("Quadro", 1),
        ("Tesla", 2),
        ("GeForce", 5),
        ("NVIDIA RTX Virtual Workstation", 10),
        ("NVIDIA RTX", 13),
        ("NVIDIA", 14),
    ];
    brands.iter().find(|brand| brand.0 == name).map_or(0, |brand| brand.1)
}

pub(crate) fn made_up_uuid(seed: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    let mut half = || {
        seed.hash(&mut hasher);
        hasher.finish()
    };
    let hex = format!("{:016x}{:016x}", half(), half());
    format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-"))
}

/// The bytes of a UUID, with or without a prefix such as `GPU-`.
pub fn uuid_bytes(uuid: &str) -> [u8; 16] {
    u128::from_str_radix(&uuid.trim_start_matches("GPU").replace('-', ""), 16)
        .unwrap_or(0)
        .to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn minors_are_not_indexes_and_nodes_differ() {
        let [a, b] = ["a", "b"].map(|seed| Machine::from_spec("T4*3", seed).unwrap());
        assert!(a.gpus.iter().map(|gpu| gpu.minor).eq([1, 2, 0]));
        assert_ne!(a.gpus[0].uuid, b.gpus[0].uuid);
    }

    #[test]
    fn a_bad_spec_says_what_a_good_one_is() {
        let error = |spec| Machine::from_spec(spec, "").unwrap_err().to_string();
        assert!(error("t4*0").contains("1 to 32") && error("t5*2").contains("as in t4*2"));
    }
}
