//! What a container needs in order to use GPUs: device nodes, mounts and variables. Never a hook.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use crate::{
    devices::{self, DeviceNodes},
    driver::{self, Driver, Role},
    gpu::Gpu,
    pci::PciCard,
    policy::ExtraDevice,
};

/// Where the loader and the linker look with no `ldconfig` run, in Debian-style and RHEL-style images.
const LIBRARY_FOLDERS: [&str; 2] = [
    if cfg!(target_arch = "aarch64") {
        "/usr/lib/aarch64-linux-gnu"
    } else {
        "/usr/lib/x86_64-linux-gnu"
    },
    "/usr/lib64",
];
/// Subfolders that the loader tries first: from glibc 2.33, and until 2.36.
const LOADER_SUBFOLDERS: [&str; 2] = ["glibc-hwcaps/x86-64-v2", "tls"];
/// Linkers and build scripts look for these in the library folder itself.
const LINKED: [&str; 4] = [driver::CUDA, "libcuda.so", driver::NVML, "libnvidia-ml.so"];
/// Where GKE and CCE put the driver, and so where many images and manifests look.
const CLOUD_LIBRARIES: &str = "/usr/local/nvidia/lib64";
const CLOUD_PROGRAMS: &str = "/usr/local/nvidia/bin";
const FIRMWARE: &str = "/lib/firmware/nvidia";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Edits {
    /// Each has the same path on the host and in the container.
    pub devices: DeviceNodes,
    pub mounts: Vec<Mount>,
    pub env: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
}

/// What a machine has to give.
#[derive(Debug, Clone, PartialEq)]
pub struct Supply {
    pub driver: Driver,
    pub nodes: DeviceNodes,
    pub cards: Vec<PciCard>,
}

#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    pub gpus: &'a [&'a Gpu],
    pub extras: &'a [ExtraDevice],
    /// The staged folder. The kubelet replays these edits after a driver upgrade, so they name only
    /// paths in it that are free of the driver's version.
    pub staged: &'a Path,
}

pub fn container_edits(supply: &Supply, request: Request<'_>) -> Edits {
    let own_nodes: Vec<_> = request.gpus.iter().flat_map(|gpu| gpu_nodes(supply, gpu)).collect();
    let mut devices = supply.nodes.clone();
    devices.retain(|node, _| {
        [devices::CONTROL, devices::MODESET, devices::UVM, devices::UVM_TOOLS].contains(&&**node)
            || own_nodes.contains(node)
            || request.extras.iter().any(|extra| extra.owns(node))
    });

    let mut mounts = staged_mounts(&supply.driver, request.staged);
    // Folders, since a daemon that restarts makes a new socket.
    mounts.extend(supply.driver.sockets.iter().map(|folder| Mount {
        source: folder.path.clone(),
        target: folder.target.into(),
        writable: folder.writable,
    }));

    let env = [
        // Keeps NVIDIA's runtime, if it is still there, from injecting a second time.
        ("NVIDIA_VISIBLE_DEVICES", "void"),
        // Triton would otherwise ask `ldconfig -p`.
        ("TRITON_LIBCUDA_PATH", CLOUD_LIBRARIES),
    ];
    Edits { devices, mounts, env: env.map(|(name, value)| (name.into(), value.into())).into() }
}

fn gpu_nodes(supply: &Supply, gpu: &Gpu) -> Vec<String> {
    let drm =
        supply.cards.iter().filter(|card| card.address == gpu.pci).flat_map(|card| &card.drm_nodes);
    drm.map(|name| format!("/dev/dri/{name}")).chain([devices::card_node(gpu.minor)]).collect()
}

fn staged_mounts(driver: &Driver, staged: &Path) -> Vec<Mount> {
    let libraries = Path::new(driver::STAGED_LIBRARIES);
    let mut pairs: Vec<(PathBuf, PathBuf)> = vec![
        (libraries.into(), CLOUD_LIBRARIES.into()),
        (driver::STAGED_PROGRAMS.into(), CLOUD_PROGRAMS.into()),
    ];
    for folder in LIBRARY_FOLDERS.map(Path::new) {
        pairs.extend(LOADER_SUBFOLDERS.map(|name| (libraries.into(), folder.join(name))));
        pairs.extend(LINKED.map(|name| (libraries.join(name), folder.join(name))));
    }
    for file in &driver.files {
        let source = driver.staged_path(file);
        pairs.push(match &file.role {
            Role::Program { name } => (source, Path::new("/usr/bin").join(name)),
            Role::Fixed { target } => (source, target.into()),
            Role::Firmware { .. } => (driver::STAGED_FIRMWARE.into(), FIRMWARE.into()),
            Role::Library { soname } if soname == driver::ALLOCATOR => (source, gbm_backend()),
            Role::Library { .. } => continue,
        });
    }
    pairs.dedup();
    let mount = |(source, target)| Mount { source: staged.join(source), target, writable: false };
    pairs.into_iter().map(mount).collect()
}

/// Mesa loads NVIDIA's allocator by this path.
fn gbm_backend() -> PathBuf {
    Path::new(LIBRARY_FOLDERS[0]).join("gbm/nvidia-drm_gbm.so")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{inventory, supply};

    fn edits(version: &str, extras: &[ExtraDevice]) -> Edits {
        let staged = Path::new("/var/lib/gpuyard/driver");
        container_edits(
            &supply(version),
            Request { gpus: &[&inventory(2).gpus[0]], extras, staged },
        )
    }

    #[test]
    fn grants_a_card_by_its_minor_and_nothing_of_its_neighbour() {
        let expected = ["/dev/dri/renderD128", "/dev/nvidia-uvm", "/dev/nvidia1", "/dev/nvidiactl"];
        assert!(edits("550.107.02", &[]).devices.keys().eq(expected));
    }

    #[test]
    fn extra_devices_come_only_when_asked_for() {
        let devices = edits("550.107.02", &[ExtraDevice::Infiniband]).devices;
        assert!(devices.contains_key("/dev/infiniband/uverbs0"));
        assert!(
            !devices.contains_key("/dev/infiniband/umad0") && !devices.contains_key("/dev/gdrdrv")
        );
    }

    #[test]
    fn a_reply_is_as_good_after_a_driver_upgrade() {
        assert_eq!(edits("550.107.02", &[]), edits("580.178.04", &[]));
    }

    #[test]
    fn every_source_is_staged_and_read_only() {
        let plan = supply("550.107.02").driver.staging_plan();
        for mount in edits("550.107.02", &[]).mounts {
            let source = mount.source.strip_prefix("/var/lib/gpuyard/driver").unwrap();
            assert!(
                plan.keys().any(|path| path.starts_with(source)) && !mount.writable,
                "{mount:?}"
            );
        }
    }
}
