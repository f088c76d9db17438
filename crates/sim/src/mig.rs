//! Making and destroying MIG instances, and switching the mode.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{
    health, library,
    machine::{Gpu, MigInstance, made_up_uuid},
    put,
    state::State,
};

/// The modes that outlast a reboot.
const MODES: &str = "var/lib/simulator/mig.json";

#[derive(Debug, Clone, Copy)]
pub struct Profile {
    /// NVML lists profiles by index, and takes them by id.
    pub index: u32,
    pub id: u32,
    pub slices: u32,
    /// In slices of memory.
    pub size: u32,
    pub most: u32,
    pub multiprocessors: u32,
    pub memory_mib: u64,
    pub has_media: bool,
}

/// It has a [`MigInstance`] once it has a compute instance.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct GpuInstance {
    pub id: u32,
    pub profile: u32,
    pub start: u32,
}

pub enum Refusal {
    NotSupported,
    Invalid,
    NoRoom,
    InUse,
    Unknown,
}

impl Profile {
    pub fn starts(&self) -> Vec<u32> {
        match (self.slices, self.size) {
            (1, 1) => (0..7).collect(),
            (1, _) => vec![0, 2, 4, 6],
            (2, _) => vec![0, 2, 4],
            (3, _) => vec![0, 4],
            _ => vec![0],
        }
    }
}

impl Gpu {
    pub fn profiles(&self) -> Vec<Profile> {
        let (memory, multiprocessors) = match self.memory_mib.unwrap_or(0) {
            40960 => ([4864, 9856, 19968, 40192], [14, 14, 28, 42, 56, 98]),
            81559 => ([9984, 20096, 40448, 81152], [16, 26, 32, 60, 64, 132]),
            all => ([1, 2, 4, 8].map(|size| all * size * 122 / 1000), [16, 26, 32, 60, 64, 132]),
        };
        // Index, id, slices of compute and of memory, the most at once, and the place in `multiprocessors`.
        let table = [
            (0, 19, 1, 1, 7, 0),
            (1, 14, 2, 2, 3, 2),
            (2, 9, 3, 4, 2, 3),
            (3, 5, 4, 4, 1, 4),
            (4, 0, 7, 8, 1, 5),
            (7, 20, 1, 1, 1, 0),
            (9, 15, 1, 2, 4, 1),
        ];
        let profile =
            |(index, id, slices, size, most, at): (u32, u32, u32, u32, u32, usize)| Profile {
                index,
                id,
                slices,
                size,
                most,
                multiprocessors: multiprocessors[at],
                memory_mib: memory[size.ilog2() as usize],
                has_media: index == 7 || slices == 7,
            };
        table.into_iter().filter(|_| self.mig_enabled.is_some()).map(profile).collect()
    }

    pub fn profile(&self, id: u32) -> Result<Profile, Refusal> {
        self.profiles().into_iter().find(|profile| profile.id == id).ok_or(Refusal::Invalid)
    }

    pub fn gpu_instance(&self, id: u32) -> Result<GpuInstance, Refusal> {
        self.gpu_instances.iter().copied().find(|it| it.id == id).ok_or(Refusal::Invalid)
    }

    fn has_room(&self, profile: &Profile, start: u32) -> bool {
        let overlaps = |other: &GpuInstance| {
            let size = self.profile(other.profile).map_or(0, |it| it.size);
            other.start < start + profile.size && start < other.start + size
        };
        let alike = self.gpu_instances.iter().filter(|it| it.profile == profile.id);
        !self.gpu_instances.iter().any(overlaps) && (alike.count() as u32) < profile.most
    }

    pub fn create_gpu_instance(&mut self, profile: u32, start: u32) -> Result<u32, Refusal> {
        (self.mig_enabled == Some(true)).then_some(()).ok_or(Refusal::NotSupported)?;
        let shape = self.profile(profile)?;
        shape.starts().contains(&start).then_some(()).ok_or(Refusal::Invalid)?;
        self.has_room(&shape, start).then_some(()).ok_or(Refusal::NoRoom)?;
        // As on a real card, an id is no offset.
        let first = 8 / shape.size - 1;
        let id = (first..15)
            .chain(0..first)
            .find(|&id| self.gpu_instance(id).is_err())
            .ok_or(Refusal::NoRoom)?;
        self.gpu_instances.push(GpuInstance { id, profile, start });
        Ok(id)
    }

    pub fn create_compute_instance(&mut self, id: u32) -> Result<(), Refusal> {
        let own = self.gpu_instance(id)?;
        let Profile { slices, multiprocessors, memory_mib, has_media, .. } =
            self.profile(own.profile)?;
        (!std::mem::take(&mut self.health.fails_halfway)).then_some(()).ok_or(Refusal::Unknown)?;
        self.mig_instances
            .iter()
            .all(|mig| mig.gpu_instance != id)
            .then_some(())
            .ok_or(Refusal::NoRoom)?;
        let media = u32::from(has_media);
        self.mig_instances.push(MigInstance {
            uuid: made_up_uuid((&self.uuid, id, own.profile)).replace("GPU", "MIG"),
            gpu_instance: id,
            compute_instance: 0,
            counts: [multiprocessors, slices, slices, 0, media, media, slices, slices],
            memory_mib,
            used_mib: 13,
        });
        Ok(())
    }

    pub fn destroy_gpu_instance(&mut self, id: u32) -> Result<(), Refusal> {
        self.gpu_instance(id)?;
        self.mig_instances
            .iter()
            .all(|mig| mig.gpu_instance != id)
            .then_some(())
            .ok_or(Refusal::InUse)?;
        self.gpu_instances.retain(|it| it.id != id);
        Ok(())
    }

    /// A capture tells no offsets, so its instances get the first that are free, the largest first.
    pub(crate) fn place_captured_instances(&mut self) {
        let mut captured = self.mig_instances.clone();
        captured.sort_by_key(|mig| std::cmp::Reverse(mig.memory_mib));
        for MigInstance { gpu_instance: id, counts, memory_mib, .. } in captured {
            let alike = self.profiles().into_iter().filter(|it| it.slices == counts[6]);
            let Some(profile) = alike.min_by_key(|it| it.memory_mib.abs_diff(memory_mib)) else {
                continue;
            };
            let start = profile.starts().into_iter().find(|&start| self.has_room(&profile, start));
            let start = start.filter(|_| self.gpu_instance(id).is_err());
            self.gpu_instances.extend(start.map(|start| GpuInstance {
                id,
                profile: profile.id,
                start,
            }));
        }
    }

    /// Ampere changes its mode only at a reset, and then keeps it. Hopper does neither.
    fn is_ampere(&self) -> bool {
        self.compute_capability.0 == 8
    }

    pub(crate) fn reset_mig(&mut self) {
        let is_switched = std::mem::take(&mut self.is_mig_switch_pending);
        self.mig_enabled = self.mig_enabled.map(|mode| mode != is_switched);
        (self.mig_instances, self.gpu_instances) = Default::default();
    }
}

/// As `nvidia-smi -mig`, which even an open NVML stands in the way of.
pub fn set_mode(root: &Path, card: &str, is_on: bool) -> Result<()> {
    let mut state = State::load(root)?;
    let gpu = health::find(&mut state, card)?;
    let (mode, users) = (gpu.mig_enabled.context("Not Supported")?, library::users(root, gpu)?);
    let is_idle = users.contexts.or(users.monitors).is_none() && gpu.gpu_instances.is_empty();
    ensure!(
        mode == is_on || is_idle,
        "Unable to change MIG Mode for GPU {}: In use by another client",
        gpu.pci.address()
    );
    match gpu.is_ampere() {
        true => gpu.is_mig_switch_pending = mode != is_on,
        false => gpu.mig_enabled = Some(is_on),
    }
    let lasting = |gpu: &Gpu| {
        gpu.mig_enabled.map(|mode| gpu.is_ampere() && mode != gpu.is_mig_switch_pending)
    };
    put(
        &root.join(MODES),
        serde_json::to_vec(&Vec::from_iter(state.machine.gpus.iter().map(lasting)))?,
    )?;
    state.save(root)
}

/// A machine whose modes nobody has touched boots as it was captured.
pub(crate) fn restore_modes(root: &Path, gpus: &mut [Gpu]) {
    let modes = fs::read(root.join(MODES))
        .ok()
        .and_then(|bytes| serde_json::from_slice::<Vec<_>>(&bytes).ok());
    for (gpu, mode) in gpus.iter_mut().zip(modes.unwrap_or_default()) {
        gpu.reset_mig();
        gpu.mig_enabled = mode;
    }
}
