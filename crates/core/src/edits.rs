//! What a container needs in order to use GPUs: device nodes, mounts and variables. Never a hook.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    capability::Capabilities,
    devices::{self, DeviceNodes},
    driver::{self, Driver, Role},
    gpu::Device,
    pci::PciCard,
    policy::ExtraDevice,
};

/// Where the loader and the linker look with no `ldconfig` run, in Debian-style and RHEL-style images.
const LIBRARY_FOLDERS: [&str; 2] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64"];
/// Subfolders that the loader tries first: from glibc 2.33, and until 2.36.
const LOADER_SUBFOLDERS: [&str; 2] = ["glibc-hwcaps/x86-64-v2", "tls"];
/// Also in the library folder itself: for linkers, for a CPU below x86-64-v2, and because the RHEL
/// family's Vulkan file names its library by an absolute path.
const UNNESTED: [&str; 6] = [
    driver::CUDA,
    "libcuda.so",
    driver::NVML,
    "libnvidia-ml.so",
    "libnvidia-ptxjitcompiler.so.1",
    "libGLX_nvidia.so.0",
];
/// Where GKE and CCE put the driver, and so where many images and manifests look. One mount, so that
/// a pod's own volume there replaces it.
const CLOUD_FOLDER: &str = "/usr/local/nvidia";
const CLOUD_LIBRARIES: &str = "/usr/local/nvidia/lib64";
/// The one variable of ours that a container's own value overrides.
pub const TRITON_PATH: &str = "TRITON_LIBCUDA_PATH";
const FIRMWARE: &str = "/lib/firmware/nvidia";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Edits {
    /// Each has the same path on the host and in the container.
    pub devices: DeviceNodes,
    pub mounts: Vec<Mount>,
    pub env: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
}

impl Mount {
    /// As the OCI runtime takes them.
    pub fn options(&self) -> [&'static str; 5] {
        ["bind", "rprivate", "nosuid", "nodev", if self.writable { "rw" } else { "ro" }]
    }
}

/// What a machine has to give.
#[derive(Debug, Clone, PartialEq)]
pub struct Supply {
    pub driver: Driver,
    pub nodes: DeviceNodes,
    pub cards: Vec<PciCard>,
    /// The nodes of each MIG instance, by its UUID.
    pub mig_nodes: BTreeMap<String, DeviceNodes>,
}

#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    pub devices: &'a [Device<'a>],
    pub extras: &'a [ExtraDevice],
    pub files: Files<'a>,
}

/// Where the driver's files are mounted from.
#[derive(Debug, Clone, Copy)]
pub enum Files<'a> {
    /// All of them, from the staged folder. The kubelet replays edits after a driver upgrade, so these
    /// name only paths that are free of the driver's version.
    Staged(&'a Path),
    /// Those that serve the capabilities, from where they are installed. Needs no state on the host.
    Installed(Capabilities),
}

pub fn container_edits(supply: &Supply, request: Request<'_>) -> Edits {
    let (mut mounts, capabilities, libcuda_folder) = match request.files {
        Files::Staged(staged) => {
            (staged_mounts(&supply.driver, staged), Capabilities::ALL, CLOUD_LIBRARIES)
        }
        Files::Installed(wanted) => {
            (installed_mounts(&supply.driver, wanted), wanted, LIBRARY_FOLDERS[1])
        }
    };
    let draws = capabilities.has_any(Capabilities::GRAPHICS);

    let mut devices = supply.nodes.clone();
    devices.retain(|node, _| {
        [devices::CONTROL, devices::UVM, devices::UVM_TOOLS].contains(&&**node)
            || (draws && node == devices::MODESET)
            || request.extras.iter().any(|extra| extra.owns(node))
    });
    devices.extend(request.devices.iter().flat_map(|device| own_nodes(supply, device, draws)));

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
        (TRITON_PATH, libcuda_folder),
    ];
    Edits { devices, mounts, env: env.map(|(name, value)| (name.into(), value.into())).into() }
}

fn own_nodes(supply: &Supply, device: &Device<'_>, draws: bool) -> DeviceNodes {
    let cards = supply.cards.iter().filter(|card| draws && card.address == device.gpu.pci);
    let drm = cards.flat_map(|card| &card.drm_nodes).map(|name| format!("/dev/dri/{name}"));
    let names = drm.chain([devices::card_node(device.gpu.minor)]);
    let mig =
        device.mig.and_then(|mig| supply.mig_nodes.get(&mig.uuid)).cloned().unwrap_or_default();
    names
        .filter_map(|name| supply.nodes.get(&name).map(|&number| (name, number)))
        .chain(mig)
        .collect()
}

fn installed_mounts(driver: &Driver, wanted: Capabilities) -> Vec<Mount> {
    let targets = |role: &Role| match role {
        Role::Library { soname } => {
            let aliases =
                driver::ALIASES.iter().filter(|alias| alias.1 == soname).map(|alias| alias.0);
            let paths = aliases
                .chain([&**soname])
                .flat_map(|name| LIBRARY_FOLDERS.map(|folder| Path::new(folder).join(name)));
            let for_mesa = soname == driver::ALLOCATOR && wanted.has_any(Capabilities::GRAPHICS);
            paths.chain(for_mesa.then(gbm_backend)).collect()
        }
        Role::Program { name } => vec![Path::new("/usr/bin").join(name)],
        Role::Firmware { name } => vec![format!("{FIRMWARE}/{}/{name}", driver.version).into()],
        Role::Fixed { target } => vec![target.into()],
    };
    let files =
        driver.files.iter().filter(|file| wanted.has_any(Capabilities::served_by(&file.role)));
    let pairs = files
        .flat_map(|file| targets(&file.role).into_iter().map(|target| (file.path.clone(), target)));
    pairs.map(|(source, target)| Mount { source, target, writable: false }).collect()
}

fn staged_mounts(driver: &Driver, staged: &Path) -> Vec<Mount> {
    let libraries = Path::new(driver::STAGED_LIBRARIES);
    let plan = driver.staging_plan();
    let mut pairs: Vec<(PathBuf, PathBuf)> = vec![("".into(), CLOUD_FOLDER.into())];
    for folder in LIBRARY_FOLDERS.map(Path::new) {
        pairs.extend(LOADER_SUBFOLDERS.map(|name| (libraries.into(), folder.join(name))));
        let unnested = UNNESTED.map(|name| (libraries.join(name), folder.join(name)));
        pairs.extend(unnested.into_iter().filter(|(source, _)| plan.contains_key(source)));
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

    fn edits_from(version: &str, extras: &[ExtraDevice], files: Files<'_>) -> Edits {
        let devices = &[Device { gpu: &inventory(2).gpus[0], mig: None }];
        container_edits(&supply(version), Request { devices, extras, files })
    }

    fn edits(version: &str, extras: &[ExtraDevice]) -> Edits {
        edits_from(version, extras, Files::Staged("/var/lib/gpuyard/driver".as_ref()))
    }

    #[test]
    fn capabilities_choose_the_files_and_the_drawing_nodes() {
        let has = |capabilities, name: &str| {
            let edits = edits_from(
                "550.1",
                &[],
                Files::Installed(Capabilities::parse(capabilities).unwrap()),
            );
            edits.mounts.iter().any(|mount| mount.target.ends_with(name))
                || edits.devices.contains_key(name)
        };
        let names = [
            "nvidia-smi",
            "libcuda.so",
            "libnvidia-glsi.so.550.1",
            "nvidia_icd.json",
            "/dev/dri/renderD128",
        ];
        assert_eq!(names.map(|name| has("utility", name)), [true, false, false, false, false]);
        assert_eq!(names.map(|name| has("compute", name)), [false, true, false, false, false]);
        assert_eq!(names.map(|name| has("graphics", name)), [false, false, true, true, true]);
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
