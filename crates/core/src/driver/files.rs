//! A driver's files: which they are, what they serve, and the folder that they are staged in.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use gpuyard_hook::{CHOSEN_COMPAT, LIBRARIES};

use crate::model::version::Version;

pub const NVML: &str = "libnvidia-ml.so.1";
pub const CUDA: &str = "libcuda.so.1";
pub const ALLOCATOR: &str = "libnvidia-allocator.so.1";

/// The user-space half of the loaded driver. All paths are the host's, with no symlink in them.
#[derive(Debug, Clone, PartialEq)]
pub struct Driver {
    pub version: Version,
    pub root: PathBuf,
    pub files: Vec<DriverFile>,
    pub sockets: Vec<SocketFolder>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct DriverFile {
    pub path: PathBuf,
    pub role: Role,
    /// The inode, which tells a reinstalled file from the one that was staged.
    pub identity: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Role {
    Library {
        soname: String,
    },
    Program {
        name: &'static str,
    },
    Firmware {
        name: String,
    },
    /// Graphics and OpenCL loaders read it at a fixed path.
    Fixed {
        target: &'static str,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub struct SocketFolder {
    pub path: PathBuf,
    pub target: &'static str,
    pub writable: bool,
}

pub const PROGRAMS: &[&str] = &[
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
    "nvidia-xconfig",
    "nv-fabricmanager",
];

/// Where each goes in a container. A host has it under `/etc` or `/usr/share`, or by its name alone
/// beside the libraries.
pub const FIXED_FILES: &[&str] = &[
    "/etc/OpenCL/vendors/nvidia.icd",
    "/etc/vulkan/icd.d/nvidia_icd.json",
    "/etc/vulkan/icd.d/nvidia_layers.json",
    "/etc/vulkan/implicit_layer.d/nvidia_layers.json",
    "/usr/share/X11/xorg.conf.d/10-nvidia.conf",
    "/usr/share/X11/xorg.conf.d/nvidia-drm-outputclass.conf",
    "/usr/share/egl/egl_external_platform.d/10_nvidia_wayland.json",
    "/usr/share/egl/egl_external_platform.d/09_nvidia_wayland2.json",
    "/usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json",
    "/usr/share/egl/egl_external_platform.d/20_nvidia_xcb.json",
    "/usr/share/egl/egl_external_platform.d/20_nvidia_xlib.json",
    "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
    "/usr/share/nvidia/nvoptix.bin",
    "/usr/lib/xorg/modules/drivers/nvidia_drv.so",
    "/usr/lib/xorg/modules/extensions/libglxserver_nvidia.so",
];

/// Names by which linkers and other libraries ask for a library, beside its SONAME.
pub const ALIASES: &[(&str, &str)] = &[
    ("libcuda.so", CUDA),
    ("libnvidia-ml.so", NVML),
    ("libnvcuvid.so", "libnvcuvid.so.1"),
    ("libnvidia-encode.so", "libnvidia-encode.so.1"),
    ("libnvidia-opticalflow.so", "libnvidia-opticalflow.so.1"),
    ("libGLX_indirect.so.0", "libGLX_nvidia.so.0"),
];

/// Whether a file in a library folder belongs to this version of the driver.
pub fn is_library(name: &str, version: &Version) -> bool {
    let Some((stem, suffix)) = name.split_once(".so.") else { return false };
    // These ship with the driver, under version numbers of their own.
    let independent =
        stem.starts_with("libnvidia-egl-") || ["libnvidia-nvvm70", "libnvidia-api"].contains(&stem);
    stem != "libglxserver_nvidia"
        && Version::parse(suffix).is_some_and(|own| independent || own == *version)
}

/// The driver version in a name such as `libnvidia-ml.so.550.107.02`.
pub fn version_in(name: &str) -> Option<Version> {
    let suffix =
        name.strip_prefix("libnvidia-ml.so.").or_else(|| name.strip_prefix("libcuda.so."))?;
    Version::parse(suffix).filter(|version| !version.part(1).is_empty())
}

/// What a path in the staged folder holds.
#[derive(Debug, Clone, PartialEq)]
pub enum Staged {
    File(PathBuf),
    /// A symlink, as a container reads it.
    Link(String),
    Text(String),
    /// The program of `gpuyard_hook`.
    Hook,
}

pub const STAGED_LIBRARIES: &str = "lib64";
pub const STAGED_PROGRAMS: &str = "bin";
pub const STAGED_FIRMWARE: &str = "firmware";
/// One EGL profile for each set of cards that has been granted. No plan lists them.
pub const STAGED_PROFILES: &str = "gpuyard/egl";

impl Driver {
    pub fn library(&self, name: &str) -> Option<&DriverFile> {
        self.files
            .iter()
            .find(|file| matches!(&file.role, Role::Library { soname } if soname == name))
    }

    /// The file's path within the staged folder.
    pub fn staged_path(&self, file: &DriverFile) -> PathBuf {
        match &file.role {
            Role::Library { soname } => Path::new(STAGED_LIBRARIES).join(soname),
            Role::Program { name } => Path::new(STAGED_PROGRAMS).join(name),
            Role::Firmware { name } => format!("{STAGED_FIRMWARE}/{}/{name}", self.version).into(),
            Role::Fixed { target } => format!("fixed{target}").into(),
        }
    }

    /// Everything that the staged folder should hold.
    pub fn staging_plan(&self) -> BTreeMap<PathBuf, Staged> {
        let link = |name: &Path, soname: &str| {
            (Path::new(STAGED_LIBRARIES).join(name), Staged::Link(soname.to_owned()))
        };
        let aliases = ALIASES.iter().filter(|(_, soname)| self.library(soname).is_some());
        let file_names = self.files.iter().filter_map(|file| match &file.role {
            Role::Library { soname } => Some(link(file.path.file_name()?.as_ref(), soname)),
            _ => None,
        });
        let files =
            self.files.iter().map(|file| (self.staged_path(file), Staged::File(file.path.clone())));
        // Files come last, so that they win where the SONAME is the file's name.
        aliases
            .map(|(name, soname)| link(name.as_ref(), soname))
            .chain(file_names)
            .chain(files)
            .chain(loader_files(&self.version))
            .collect()
    }
}

const IS_ARM: bool = cfg!(target_arch = "aarch64");
/// The Debian family's library folder.
pub const MULTIARCH: &str =
    if IS_ARM { "/usr/lib/aarch64-linux-gnu" } else { "/usr/lib/x86_64-linux-gnu" };
/// Subfolders that the loader tries before their parent: from glibc 2.33, and until 2.36. Arm has none of the first kind.
pub(crate) const SUBFOLDERS: &[&str] =
    if IS_ARM { &["tls"] } else { &["glibc-hwcaps/x86-64-v2", "tls"] };
pub(crate) const STAGED_HOOK: &str = "gpuyard/hook";
pub(crate) const STAGED_CONFIG: &str = "gpuyard/ld.so.conf";
pub(crate) const STAGED_VERSION: &str = "gpuyard/driver-version";

/// What the folder behind `/usr/local/nvidia` holds beside the driver.
fn loader_files(driver: &Version) -> impl Iterator<Item = (PathBuf, Staged)> {
    let to_compat = SUBFOLDERS
        .iter()
        .map(|name| (Path::new(STAGED_LIBRARIES).join(name), Staged::Link(CHOSEN_COMPAT.into())));
    to_compat.into_iter().chain([
        (STAGED_HOOK.into(), Staged::Hook),
        (Path::new(STAGED_PROGRAMS).join("ldconfig"), Staged::Link(format!("../{STAGED_HOOK}"))),
        (STAGED_CONFIG.into(), Staged::Text(format!("{CHOSEN_COMPAT}\n{LIBRARIES}\n"))),
        (STAGED_VERSION.into(), Staged::Text(format!("{driver}\n"))),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::driver;

    #[test]
    fn takes_only_the_loaded_version() {
        let version = Version::parse("550.107.02").unwrap();
        for name in ["libcuda.so.550.107.02", "libnvidia-egl-gbm.so.1.1.1", "libnvidia-nvvm70.so.4"]
        {
            assert!(is_library(name, &version), "{name}");
        }
        for name in [
            "libcuda.so.535.1.02",
            "libcuda.so.1",
            "libcuda.so.550.107.02.dpkg-new",
            "libGL.so.1.7.0",
        ] {
            assert!(!is_library(name, &version), "{name}");
        }
    }

    #[test]
    fn stages_libraries_under_every_name_they_are_asked_by() {
        let plan = driver("550.107.02").staging_plan();
        let at = |path: &str| plan[Path::new(path)].clone();
        assert_eq!(
            at("lib64/libcuda.so.1"),
            Staged::File("/usr/lib64/libcuda.so.550.107.02".into())
        );
        assert_eq!(at("lib64/libcuda.so"), Staged::Link(CUDA.into()));
        assert_eq!(at("lib64/libcuda.so.550.107.02"), Staged::Link(CUDA.into()));
        assert!(matches!(at("lib64/libnvidia-glsi.so.550.107.02"), Staged::File(_)));
        assert!(!plan.contains_key(Path::new("lib64/libnvcuvid.so")));
    }
}
