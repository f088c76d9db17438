//! What a container needs in order to use GPUs: device nodes, mounts and variables.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use gpuyard_hook::{LIBRARIES as CLOUD_LIBRARIES, egl};
use serde::{Deserialize, Serialize};

use super::{capability::Capabilities, loader};
use crate::{
    driver::{
        device_nodes::{self, DeviceNodes},
        files::{self, Driver, DriverFile, Role, Staged},
        resources::DriverResources,
    },
    model::{gpu::DeviceRef, pci::PciCard, policy::ExtraDevice},
};

/// Where the loader and the linker look with no `ldconfig` run, in Debian-style and RHEL-style images.
const LIBRARY_FOLDERS: [&str; 2] = [files::MULTIARCH, "/usr/lib64"];
/// These libraries go also in the library folder itself: for linkers, for a loader that tries no subfolder, and because the RHEL
/// family's Vulkan file names its library by an absolute path.
const UNNESTED: [&str; 6] = [
    files::CUDA,
    "libcuda.so",
    files::NVML,
    "libnvidia-ml.so",
    "libnvidia-ptxjitcompiler.so.1",
    "libGLX_nvidia.so.0",
];
/// Where GKE and CCE put the driver, and so where many images and manifests look. One mount, so that
/// a pod's own volume there replaces it.
const CLOUD_FOLDER: &str = "/usr/local/nvidia";
/// The one variable of ours that a container's own value overrides.
pub const TRITON_PATH: &str = "TRITON_LIBCUDA_PATH";
const FIRMWARE: &str = "/lib/firmware/nvidia";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Edits {
    /// Each has the same path on the host and in the container.
    pub devices: DeviceNodes,
    pub mounts: Vec<Mount>,
    pub env: BTreeMap<String, String>,
    /// A mount's source that is yet to be written, and its text.
    #[serde(skip)]
    pub egl_profile: Option<(PathBuf, String)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
    /// Nothing is run from it. In a user namespace, runc 1.1 fails a mount that would lose its source's `noexec`.
    #[serde(default)]
    pub noexec: bool,
}

impl Mount {
    pub fn read_only(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        Self { source: source.into(), target: target.into(), writable: false, noexec: false }
    }

    /// Whether it is left out of a container that has a mount of its own at `own`.
    pub fn gives_way_to(&self, own: &Path) -> bool {
        let is_optional = is_optional(&self.target);
        self.target == own
            || is_optional && (self.target.starts_with(own) || own.starts_with(&self.target))
    }

    /// The mount's options, as the OCI runtime takes them.
    pub fn options(&self) -> Vec<&'static str> {
        let always =
            ["bind", "rprivate", "nosuid", "nodev", if self.writable { "rw" } else { "ro" }];
        always.into_iter().chain(self.noexec.then_some("noexec")).collect()
    }
}

/// CUDA works without these. Inside a read-only volume they would stop the container, and over one hide it.
fn is_optional(target: &Path) -> bool {
    [CLOUD_FOLDER, loader::CONFIG, loader::LDCONFIG, egl::PROFILE].map(Path::new).contains(&target)
}

/// Which of a container's mounts to take out again: the device plugin gave them without seeing its volumes.
pub fn inside_volumes<'a>(targets: &[&'a Path]) -> Vec<&'a Path> {
    let is_inside = |file: &Path| targets.iter().any(|own| *own != file && file.starts_with(own));
    // A pod may have its own volume at the folder.
    let files = targets.iter().copied().filter(|&own| is_optional(own) && own != CLOUD_FOLDER);
    files.filter(|file| is_inside(file)).collect()
}

#[derive(Debug, Clone, Copy)]
pub struct Access<'a> {
    pub devices: &'a [DeviceRef<'a>],
    pub extras: &'a [ExtraDevice],
    pub files: Files<'a>,
}

/// Where the driver's files are mounted from.
#[derive(Debug, Clone, Copy)]
pub enum Files<'a> {
    /// All of them, from the staged folder. The kubelet replays edits after a driver upgrade, so these
    /// name only paths that are free of the driver's version.
    Staged(&'a Path),
    /// Those that serve the capabilities, from where they are installed. The folder holds the
    /// [`link_plan`], which is small enough to be made for one container.
    Installed(Capabilities, &'a Path),
}

pub fn container_edits(resources: &DriverResources, request: Access<'_>) -> Edits {
    let (mut mounts, capabilities, folder, libcuda_folder) = match request.files {
        Files::Staged(staged) => {
            (staged_mounts(&resources.driver, staged), Capabilities::ALL, staged, CLOUD_LIBRARIES)
        }
        Files::Installed(wanted, links) => {
            (installed_mounts(&resources.driver, wanted), wanted, links, LIBRARY_FOLDERS[1])
        }
    };
    let gpus = || request.devices.iter().map(|device| device.gpu);
    mounts.push(Mount::read_only(folder, CLOUD_FOLDER));
    mounts.extend(
        loader::mounts(gpus().all(|gpu| gpu.is_forward_compatible()))
            .map(|(source, target)| Mount::read_only(folder.join(source), target)),
    );
    let draws = capabilities.has_any(Capabilities::GRAPHICS);

    let mut devices = resources.nodes.clone();
    devices.retain(|node, _| {
        [device_nodes::CONTROL, device_nodes::UVM, device_nodes::UVM_TOOLS].contains(&&**node)
            || (draws && node == device_nodes::MODESET)
            || request.extras.iter().any(|extra| extra.owns(node))
    });
    devices.extend(request.devices.iter().flat_map(|device| own_nodes(resources, device, draws)));

    let egl_profile = draws.then(|| {
        let mask = egl::mask(gpus().map(|gpu| gpu.minor));
        (folder.join(files::STAGED_PROFILES).join(format!("{mask:x}")), egl::profile(mask))
    });
    mounts.extend(egl_profile.iter().map(|(source, _)| Mount::read_only(source, egl::PROFILE)));

    // Folders, since a daemon that restarts makes a new socket.
    mounts.extend(resources.driver.sockets.iter().map(|folder| Mount {
        source: folder.path.clone(),
        target: folder.target.into(),
        writable: folder.writable,
        noexec: true,
    }));

    let env = [
        // Keeps NVIDIA's runtime, if it is still there, from injecting a second time.
        ("NVIDIA_VISIBLE_DEVICES", "void"),
        // Triton would otherwise ask `ldconfig -p`.
        (TRITON_PATH, libcuda_folder),
    ];
    let env = env.map(|(name, value)| (name.into(), value.into())).into();
    Edits { devices, mounts, env, egl_profile }
}

/// The folder is laid out as the staged folder, but with links to where the container has each library and program.
pub fn link_plan(driver: &Driver, wanted: Capabilities) -> BTreeMap<PathBuf, Staged> {
    let link = |file: &DriverFile| {
        let target = match &file.role {
            Role::Library { soname } => format!("{}/{soname}", LIBRARY_FOLDERS[1]),
            Role::Program { name } => format!("/usr/bin/{name}"),
            _ => return None,
        };
        Some((driver.staged_path(file), Staged::Link(target)))
    };
    let mut given = driver.clone();
    given.files.retain(|file| wanted.has_any(Capabilities::served_by(&file.role)));
    let mut plan = given.staging_plan();
    plan.retain(|_, staged| !matches!(staged, Staged::File(_)));
    plan.extend(given.files.iter().filter_map(link));
    plan
}

fn own_nodes(resources: &DriverResources, device: &DeviceRef<'_>, draws: bool) -> DeviceNodes {
    let cards = resources.cards.iter().filter(|card| draws && card.address == device.gpu.pci);
    let drm = cards.flat_map(PciCard::drm_paths).flatten();
    let names = drm.chain([device_nodes::card_node(device.gpu.minor)]);
    let mig =
        device.mig.and_then(|mig| resources.mig_nodes.get(&mig.uuid)).cloned().unwrap_or_default();
    names
        .filter_map(|name| resources.nodes.get(&name).map(|&number| (name, number)))
        .chain(mig)
        .collect()
}

fn installed_mounts(driver: &Driver, wanted: Capabilities) -> Vec<Mount> {
    let targets = |role: &Role| match role {
        Role::Library { soname } => {
            let aliases =
                files::ALIASES.iter().filter(|alias| alias.1 == soname).map(|alias| alias.0);
            let paths = aliases
                .chain([&**soname])
                .flat_map(|name| LIBRARY_FOLDERS.map(|folder| Path::new(folder).join(name)));
            let for_mesa = soname == files::ALLOCATOR && wanted.has_any(Capabilities::GRAPHICS);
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
    pairs.map(|(source, target)| Mount::read_only(source, target)).collect()
}

fn staged_mounts(driver: &Driver, staged: &Path) -> Vec<Mount> {
    let libraries = Path::new(files::STAGED_LIBRARIES);
    let plan = driver.staging_plan();
    // The mount is only for pods: `docker commit` would keep the mount point, as an ldconfig that does nothing.
    let mut pairs: Vec<(PathBuf, PathBuf)> =
        vec![(files::STAGED_HOOK.into(), loader::LDCONFIG.into())];
    for folder in LIBRARY_FOLDERS.map(Path::new) {
        pairs.extend(files::SUBFOLDERS.iter().map(|name| (libraries.into(), folder.join(name))));
        let unnested = UNNESTED.map(|name| (libraries.join(name), folder.join(name)));
        pairs.extend(unnested.into_iter().filter(|(source, _)| plan.contains_key(source)));
    }
    for file in &driver.files {
        let source = driver.staged_path(file);
        pairs.push(match &file.role {
            Role::Program { name } => (source, Path::new("/usr/bin").join(name)),
            Role::Fixed { target } => (source, target.into()),
            Role::Firmware { .. } => (files::STAGED_FIRMWARE.into(), FIRMWARE.into()),
            Role::Library { soname } if soname == files::ALLOCATOR => (source, gbm_backend()),
            Role::Library { .. } => continue,
        });
    }
    pairs.dedup();
    pairs
        .into_iter()
        .map(|(source, target)| Mount::read_only(staged.join(source), target))
        .collect()
}

/// Mesa loads NVIDIA's allocator by this path.
fn gbm_backend() -> PathBuf {
    Path::new(LIBRARY_FOLDERS[0]).join("gbm/nvidia-drm_gbm.so")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{driver_resources, inventory},
        model::gpu::Gpu,
    };

    fn edits_from(version: &str, extras: &[ExtraDevice], files: Files<'_>) -> Edits {
        let devices = &[DeviceRef { gpu: &inventory(2).gpus[0], mig: None }];
        container_edits(&driver_resources(version), Access { devices, extras, files })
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
                Files::Installed(Capabilities::parse(capabilities).unwrap(), "/links".as_ref()),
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
    fn only_cards_that_allow_it_get_a_newer_libcuda() {
        let allows = |brand: &str| {
            let gpu = &Gpu { brand: Some(brand.into()), ..inventory(2).gpus.remove(0) };
            let (devices, files) =
                (&[DeviceRef { gpu, mig: None }], Files::Staged("/staged".as_ref()));
            let edits =
                container_edits(&driver_resources("550.1"), Access { devices, extras: &[], files });
            edits.mounts.iter().any(|mount| mount.target == *gpuyard_hook::FORWARD_COMPATIBLE)
        };
        assert_eq!(
            ["tesla", "nvidia", "geforce", "titanrtx"].map(allows),
            [true, true, false, false]
        );
    }

    #[test]
    fn every_link_of_a_container_leads_to_what_it_has_mounted() {
        let (wanted, driver) = (Capabilities::DEFAULT, driver_resources("550.1").driver);
        let mounts = edits_from("550.1", &[], Files::Installed(wanted, "/links".as_ref())).mounts;
        let links =
            Vec::from_iter(link_plan(&driver, wanted).into_values().filter_map(
                |staged| match staged {
                    Staged::Link(target)
                        if target.starts_with('/') && !target.contains("compat") =>
                    {
                        Some(target)
                    }
                    _ => None,
                },
            ));
        assert_eq!(
            links,
            ["/usr/bin/nvidia-smi", "/usr/lib64/libcuda.so.1", "/usr/lib64/libnvidia-ml.so.1"]
        );
        assert!(links.iter().all(|link| mounts.iter().any(|mount| mount.target == **link)));
    }

    #[test]
    fn a_reply_is_as_good_after_a_driver_upgrade() {
        assert_eq!(edits("550.107.02", &[]), edits("580.178.04", &[]));
    }

    #[test]
    fn every_source_is_staged_and_read_only() {
        let plan = driver_resources("550.107.02").driver.staging_plan();
        let Edits { mounts, egl_profile, .. } = edits("550.107.02", &[]);
        let (profile, text) = egl_profile.unwrap();
        assert!(text.contains(r#"["EGLVisibleDGPUDevices", 0x2]"#), "{text}");
        for mount in mounts.into_iter().filter(|mount| mount.source != profile) {
            let source = mount.source.strip_prefix("/var/lib/gpuyard/driver").unwrap();
            assert!(
                plan.keys().any(|path| path.starts_with(source)) && !mount.writable,
                "{mount:?}"
            );
        }
    }
}
