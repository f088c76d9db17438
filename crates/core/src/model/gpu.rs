//! The cards of one machine, as its driver reports them.

use serde::{Deserialize, Serialize};

use super::{
    id::Uuid,
    mig::{Geometry, Partition},
    units::Mib,
    version::Version,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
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
pub struct Gpu {
    /// NVML's index, which follows PCI order. It names nothing in `/dev`.
    pub index: u32,
    pub uuid: Uuid,
    pub name: String,
    /// The `N` of `/dev/nvidiaN`.
    pub minor: u32,
    /// The machine's own, on a card that has none.
    pub memory: Option<Mib>,
    /// The part of the memory that the driver keeps for itself.
    pub reserved: Option<Mib>,
    /// The address as sysfs spells it: `0000:3b:00.0`.
    pub pci: String,
    pub compute_capability: Option<Version>,
    /// Absent on a card that has no MIG.
    pub mig_enabled: Option<bool>,
    /// `<cluster UUID>.<clique id>`, on a multi-node NVLink fabric.
    pub clique: Option<String>,
    /// The brand, as `NVIDIA_REQUIRE_*` spells it: `tesla`, `geforce`, `nvidiartx`.
    pub brand: Option<String>,
    pub mig_instances: Vec<MigInstance>,
    pub mig: Geometry,
    pub compute_mode: ComputeMode,
}

/// How many processes may have a context on a card.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum ComputeMode {
    #[default]
    Default,
    ExclusiveProcess,
    Prohibited,
}

impl ComputeMode {
    pub fn is_shareable(&self) -> bool {
        *self == Self::Default
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MigInstance {
    pub index: u32,
    pub uuid: Uuid,
    pub gpu_instance: u32,
    pub compute_instance: u32,
    /// Such as `1g.5gb`. Empty where NVML does not tell the shape.
    pub profile: String,
    pub shape: MigShape,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct MigShape {
    pub memory: Mib,
    pub multiprocessors: u32,
    pub gpu_slices: u32,
    pub compute_slices: u32,
    pub copy_engines: u32,
    pub decoders: u32,
    pub encoders: u32,
    pub jpeg_engines: u32,
    pub ofa_engines: u32,
}

/// A card, or a MIG instance on it, within an inventory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DeviceRef<'a> {
    pub gpu: &'a Gpu,
    pub mig: Option<&'a MigInstance>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// The two cards' indexes.
    pub between: [u32; 2],
    pub pcie: PciePath,
    /// Direct or through NVSwitches.
    pub nvlinks: u32,
}

/// What traffic between two cards has to cross, from far to near.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PciePath {
    Sockets,
    NumaNode,
    HostBridge,
    Switches,
    OneSwitch,
    Board,
}

impl Gpu {
    pub fn is_in_mig_mode(&self) -> bool {
        self.mig_enabled == Some(true)
    }

    pub fn instance(&self, uuid: &str) -> Option<&MigInstance> {
        self.mig_instances.iter().find(|mig| *mig.uuid == *uuid)
    }

    /// The instance that has been made there, once CUDA can use it.
    pub fn instance_at(&self, partition: &Partition) -> Option<&MigInstance> {
        let id = self.mig.gpu_instances.iter().find(|it| it.partition == *partition)?.id;
        self.mig_instances.iter().find(|mig| mig.gpu_instance == id)
    }

    /// Before Hopper, a card does not tell whether its NVSwitch fabric is up.
    pub fn hides_its_fabric(&self) -> bool {
        self.compute_capability.as_ref().is_some_and(|version| version.number(0) < 9)
    }

    /// Whether it runs under a cuda-compat that is newer than its driver. Consumer cards give error 804.
    pub fn is_forward_compatible(&self) -> bool {
        const CONSUMER_BRANDS: [&str; 5] = ["geforce", "geforcertx", "titan", "titanrtx", "nvs"];
        self.brand.as_deref().is_none_or(|brand| !CONSUMER_BRANDS.contains(&brand))
    }

    /// How findings call it.
    pub fn label(&self) -> String {
        format!("GPU {} ({})", self.index, self.uuid)
    }

    /// What shares can have of it.
    pub fn sellable(&self) -> Mib {
        self.memory.unwrap_or_default().saturating_sub(self.reserved.unwrap_or_default())
    }

    /// The card, followed by its MIG instances.
    pub fn devices(&self) -> impl Iterator<Item = DeviceRef<'_>> {
        let instances = self.mig_instances.iter().map(Some);
        [None].into_iter().chain(instances).map(|mig| DeviceRef { gpu: self, mig })
    }
}

impl MigShape {
    /// The profile, as NVIDIA's tools name it, by eighths of the card's memory. `name` is NVML's for the instance.
    pub fn profile(&self, Mib(card_mib): Mib, name: &str) -> String {
        let Self { memory: Mib(memory_mib), gpu_slices, compute_slices, .. } = *self;
        let eighths = (memory_mib * 8).div_ceil(card_mib.max(1));
        let gigabytes = (eighths * card_mib.div_ceil(1024) + 4) / 8;
        let part =
            if compute_slices < gpu_slices { format!("{compute_slices}c.") } else { String::new() };
        let extras = match name.rsplit_once("gb") {
            Some((_, extras)) if extras.starts_with(['+', '-']) => extras,
            // Of the small profiles, only those with media extensions have this engine.
            _ if self.ofa_engines > 0 && eighths <= 4 && gpu_slices <= 2 => "+me",
            _ => "",
        };
        format!("{part}{gpu_slices}g.{gigabytes}gb{extras}")
    }
}

impl DeviceRef<'_> {
    /// The card's two names: its index and its UUID.
    pub fn names(&self) -> [String; 2] {
        match self.mig {
            Some(mig) => [format!("{}:{}", self.gpu.index, mig.index), mig.uuid.to_string()],
            None => [self.gpu.index.to_string(), self.gpu.uuid.to_string()],
        }
    }
}

impl Inventory {
    pub fn devices(&self) -> impl Iterator<Item = DeviceRef<'_>> {
        self.gpus.iter().flat_map(Gpu::devices)
    }

    pub fn gpu(&self, uuid: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| *gpu.uuid == *uuid)
    }

    /// The other cards that a reset of `gpu` takes along: before Ampere, all that NVLinks lead to.
    pub fn reset_peers(&self, gpu: &Gpu) -> Vec<&Gpu> {
        if gpu.compute_capability.as_ref().is_none_or(|version| version.number(0) >= 8) {
            return Vec::new();
        }
        self.nvlinked(gpu)
    }

    /// The other cards that NVLinks lead to, in any number of hops.
    pub fn nvlinked(&self, gpu: &Gpu) -> Vec<&Gpu> {
        let mut joined = vec![gpu.index];
        let leads_out = |link: &&Link, joined: &[u32]| {
            link.nvlinks > 0
                && joined.contains(&link.between[0]) != joined.contains(&link.between[1])
        };
        while let Some(link) = self.links.iter().find(|link| leads_out(link, &joined)) {
            joined.extend(link.between);
        }
        self.gpus
            .iter()
            .filter(|peer| peer.index != gpu.index && joined.contains(&peer.index))
            .collect()
    }

    /// What one of the kubelet's device ids stands for. Pods from before gpuyard may hold GKE's.
    pub fn device(&self, id: &str) -> Option<DeviceRef<'_>> {
        let name = id.split("::").next()?;
        let minor =
            name.strip_prefix("nvidia").and_then(|rest| rest.split('/').next()?.parse().ok());
        self.devices().find(|DeviceRef { gpu, mig }| match mig {
            Some(mig) => *mig.uuid == *name,
            None => *gpu.uuid == *name || Some(gpu.minor) == minor,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_cards_are_reset_with_all_that_nvlinks_lead_to() {
        let mut inventory = crate::fixtures::inventory(4);
        let link = |between, nvlinks| Link { between, pcie: PciePath::Sockets, nvlinks };
        inventory.links = vec![link([0, 1], 1), link([1, 2], 2), link([2, 3], 0)];
        assert!(inventory.reset_peers(&inventory.gpus[2]).is_empty());
        inventory.gpus[2].compute_capability = Some(Version::new(7, 0));
        assert!(inventory.reset_peers(&inventory.gpus[2]).iter().map(|gpu| gpu.index).eq([0, 1]));
    }

    #[test]
    fn mig_profiles_have_nvidias_names() {
        for (card_mib, memory_mib, [gpu_slices, compute_slices, ofa_engines], name, profile) in [
            (40960, 4864, [1, 1, 0], "", "1g.5gb"),
            (40960, 4864, [1, 1, 1], "", "1g.5gb+me"),
            (40960, 19968, [3, 1, 0], "", "1c.3g.20gb"),
            (40960, 40192, [7, 7, 1], "", "7g.40gb"),
            (81559, 9984, [1, 1, 0], "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "1g.10gb"),
            (143771, 16384, [1, 1, 0], "", "1g.18gb"),
            (97887, 24192, [1, 1, 0], "RTX PRO 6000 MIG 1g.24gb+gfx", "1g.24gb+gfx"),
        ] {
            let shape = MigShape {
                memory: Mib(memory_mib),
                gpu_slices,
                compute_slices,
                ofa_engines,
                ..MigShape::default()
            };
            assert_eq!(shape.profile(Mib(card_mib), name), profile);
        }
    }
}
