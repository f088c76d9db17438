//! Installs a driver's user-space files, with the names and dependencies that driver 580 has.

use std::{
    env::consts::ARCH,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{library::TRAILER_BYTES, link, put, stub};

/// The version on its first line, then every installed path.
const MANIFEST: &str = "var/lib/nvidia/installed";

/// Name, SONAME suffix (none means the driver's version), and dependencies.
const LIBRARIES: &[(&str, Option<&str>, &[&str])] = &[
    ("libcuda", Some("1"), &[]),
    ("libcudadebugger", Some("1"), &[]),
    ("libEGL_nvidia", Some("0"), &["libnvidia-glsi"]),
    ("libGLESv1_CM_nvidia", Some("1"), &[]),
    ("libGLESv2_nvidia", Some("2"), &[]),
    ("libGLX_nvidia", Some("0"), &["libnvidia-glsi", "libnvidia-tls", "libnvidia-glcore"]),
    ("libnvcuvid", Some("1"), &[]),
    ("libnvidia-allocator", Some("1"), &[]),
    ("libnvidia-cfg", Some("1"), &[]),
    ("libnvidia-eglcore", None, &["libnvidia-glsi", "libnvidia-gpucomp"]),
    ("libnvidia-encode", Some("1"), &["libnvcuvid"]),
    ("libnvidia-fbc", Some("1"), &[]),
    ("libnvidia-glcore", None, &["libnvidia-tls", "libnvidia-gpucomp"]),
    ("libnvidia-glsi", None, &[]),
    ("libnvidia-glvkspirv", None, &[]),
    ("libnvidia-gpucomp", None, &[]),
    ("libnvidia-ml", Some("1"), &[]),
    ("libnvidia-nvvm", Some("4"), &[]),
    ("libnvidia-opencl", Some("1"), &[]),
    ("libnvidia-opticalflow", Some("1"), &["libnvcuvid"]),
    ("libnvidia-pkcs11", None, &[]),
    ("libnvidia-pkcs11-openssl3", None, &[]),
    ("libnvidia-ptxjitcompiler", Some("1"), &[]),
    ("libnvidia-rtcore", None, &[]),
    ("libnvidia-tls", None, &[]),
    ("libnvoptix", Some("1"), &[]),
    ("libvdpau_nvidia", Some("1"), &[]),
];
const IDLE_PROGRAMS: [&str; 4] = [
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-debugdump",
    "nvidia-persistenced",
];

/// The built halves of the simulator.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Binaries {
    pub nvml: PathBuf,
    pub cuda: PathBuf,
    /// Answers as `nvidia-smi` and `modprobe`.
    pub tools: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Layout {
    Ubuntu,
    Debian,
    Rhel,
    UsrLocal,
    Gke,
    Container,
}

impl Layout {
    pub const ALL: [Self; 6] =
        [Self::Ubuntu, Self::Debian, Self::Rhel, Self::UsrLocal, Self::Gke, Self::Container];

    /// The prefix, and under it the folders of libraries, programs, firmware and shared files.
    fn folders(self) -> (&'static str, [String; 4]) {
        let multiarch = format!("usr/lib/{ARCH}-linux-gnu");
        let system = |libraries: &str, programs: &str| {
            [libraries, programs, "lib/firmware", "usr/share"].map(Into::into)
        };
        let flat = ["lib64", "bin", "firmware", "share"].map(Into::into);
        match self {
            Self::Ubuntu => ("", system(&multiarch, "usr/bin")),
            Self::Debian => {
                ("", system(&format!("{multiarch}/nvidia/current"), "usr/lib/nvidia/current"))
            }
            Self::Rhel => ("", system("usr/lib64", "usr/bin")),
            Self::UsrLocal => ("usr/local/nvidia", flat),
            Self::Gke => ("home/kubernetes/bin/nvidia", flat),
            Self::Container => ("run/nvidia/driver", system(&multiarch, "usr/bin")),
        }
    }
}

impl FromStr for Layout {
    type Err = serde_json::Error;

    fn from_str(name: &str) -> serde_json::Result<Self> {
        serde_json::from_value(name.into())
    }
}

/// The installed version, which is the one that the next `modprobe` loads.
pub fn version(root: &Path) -> Option<String> {
    Some(fs::read_to_string(root.join(MANIFEST)).ok()?.lines().next()?.to_owned())
}

/// Replaces the installed driver. As with a package upgrade, a loaded module stays loaded.
pub fn install(root: &Path, binaries: &Binaries, layout: Layout, version: &str) -> Result<()> {
    uninstall(root)?;
    let (prefix, folders) = layout.folders();
    let [libraries, programs, firmware, share] =
        folders.map(|folder| Path::new(prefix).join(folder));
    let read =
        |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let soname = |name: &str| {
        let suffix =
            LIBRARIES.iter().find(|library| library.0 == name).and_then(|library| library.1);
        format!("{name}.so.{}", suffix.unwrap_or(version))
    };

    let (mut files, mut links) =
        (Vec::<(PathBuf, Vec<u8>)>::new(), Vec::<(PathBuf, PathBuf)>::new());
    for &(name, suffix, needed) in LIBRARIES {
        let mut bytes = match name {
            "libnvidia-ml" => read(&binaries.nvml)?,
            "libcuda" => read(&binaries.cuda)?,
            _ => stub::library(
                &soname(name),
                &needed.iter().map(|name| soname(name)).collect::<Vec<_>>(),
            ),
        };
        bytes.extend(format!("{version:TRAILER_BYTES$}").bytes());
        let in_vdpau = name == "libvdpau_nvidia" && prefix.is_empty() && layout != Layout::Debian;
        let folder = libraries.join(if in_vdpau { "vdpau" } else { "" });
        let file = format!("{name}.so.{version}");
        files.push((folder.join(&file), bytes));
        links.extend(suffix.map(|_| (folder.join(soname(name)), file.into())));
    }
    files.push((programs.join("nvidia-smi"), read(&binaries.tools)?));
    files.extend(
        IDLE_PROGRAMS.map(|name| {
            (programs.join(name), b"#!/bin/sh\necho not simulated >&2\nexit 1\n".into())
        }),
    );
    files.extend(
        ["gsp_ga10x.bin", "gsp_tu10x.bin"]
            .map(|name| (firmware.join("nvidia").join(version).join(name), version.into())),
    );
    let (vulkan, glx) = match layout {
        Layout::Rhel => (format!("nvidia_icd.{ARCH}.json"), "/usr/lib64/libGLX_nvidia.so.0"),
        _ => ("nvidia_icd.json".into(), "libGLX_nvidia.so.0"),
    };
    for (name, library) in [
        ("glvnd/egl_vendor.d/10_nvidia.json", "libEGL_nvidia.so.0"),
        (&format!("vulkan/icd.d/{vulkan}"), glx),
    ] {
        let icd = format!(
            r#"{{"file_format_version": "1.0.0", "ICD": {{"library_path": "{library}"}}}}"#
        );
        files.push((share.join(name), icd.into()));
    }
    files.push((share.join("nvidia/nvoptix.bin"), version.into()));
    match layout {
        // Absolute links, which mean the machine's root and not the onlooker's.
        Layout::Debian => {
            let libcuda = format!("usr/lib/{ARCH}-linux-gnu/libcuda.so.1");
            for (name, public, real) in [
                ("nvidia-smi", "usr/bin/nvidia-smi", &programs),
                ("libcuda.so.1", &libcuda, &libraries),
            ] {
                let alternative = format!("etc/alternatives/nvidia--{name}");
                links.push((public.into(), format!("/{alternative}").into()));
                links.push((alternative.into(), Path::new("/").join(real).join(name)));
            }
        }
        // A 32-bit twin.
        Layout::Rhel => {
            let mut twin = stub::library("libcuda.so.1", &[]);
            twin[4] = 1;
            files.push((format!("usr/lib/libcuda.so.{version}").into(), twin));
        }
        _ => {}
    }

    let paths = files.iter().map(|(path, _)| path).chain(links.iter().map(|(path, _)| path));
    put(
        &root.join(MANIFEST),
        paths.fold(version.to_owned(), |text, path| format!("{text}\n{}", path.display())),
    )?;
    // NVML, by which a driver is recognised, comes last.
    files.sort_by_key(|(path, _)| path.to_string_lossy().contains("libnvidia-ml"));
    for (path, bytes) in files {
        let (path, draft) = (root.join(&path), root.join(path.with_file_name(".unpacking")));
        put(&draft, bytes)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
        fs::rename(draft, path)?;
    }
    links.iter().try_for_each(|(path, target)| link(&root.join(path), target))
}

/// The files of NVIDIA's cuda-compat package of that version: each one's SONAME, name and bytes.
pub fn compat_libraries(
    binaries: &Binaries,
    version: &str,
) -> Result<[(String, String, Vec<u8>); 2]> {
    let compiler = "libnvidia-ptxjitcompiler";
    let libraries = [
        ("libcuda", fs::read(&binaries.cuda)?),
        (compiler, stub::library(&format!("{compiler}.so.1"), &[])),
    ];
    Ok(libraries.map(|(name, mut bytes)| {
        bytes.extend(format!("{version:TRAILER_BYTES$}").bytes());
        (format!("{name}.so.1"), format!("{name}.so.{version}"), bytes)
    }))
}

pub fn uninstall(root: &Path) -> Result<()> {
    let Ok(manifest) = fs::read_to_string(root.join(MANIFEST)) else { return Ok(()) };
    // A test may have taken some away already.
    manifest.lines().skip(1).for_each(|path| _ = fs::remove_file(root.join(path)));
    Ok(fs::remove_file(root.join(MANIFEST))?)
}
