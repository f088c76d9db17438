//! The last two links: container engines, and the kubelet with its device plugin.

use std::{
    fs,
    io::ErrorKind,
    os::unix::{fs::MetadataExt, net::UnixStream},
    path::Path,
};

use gpuyard_core::{
    container::{cdi, oci::HOOK},
    diagnosis::doctor::{Diagnosis, Link, System, engines::Surroundings},
    engine::{NVIDIA_SHIM, toml::TomlFile},
    model::cause::{self, Finding},
};

use super::{Subject, unchecked};
use crate::{Root, engine, programs};

const PLUGINS: &str = "/var/lib/kubelet/device-plugins";
const DRA_DRIVER: &str = "/var/lib/kubelet/plugins/gpu.nvidia.com";
const TOOLKIT_CONFIG: &str = "/etc/nvidia-container-runtime/config.toml";

pub(super) fn surroundings(root: &Root) -> Surroundings {
    let is_nvidias =
        |name| programs::find_all(root, name).any(|path| !engine::is_ours(root, &path));
    Surroundings {
        has_toolkit: is_nvidias(HOOK)
            || is_nvidias(NVIDIA_SHIM)
            || root.exists("/usr/local/nvidia/toolkit"),
        has_cdi_spec: !crate::cdi::specs(root).is_empty(),
        has_agent: crate::shim::is_served(root),
        runs_pods: root.exists("/var/lib/kubelet"),
        has_plugin: plugin(root).is_ok(),
    }
}

pub(super) fn examine(Subject { root, .. }: Subject, system: &System, diagnosis: &mut Diagnosis) {
    let (around, (engines, unread)) = (surroundings(root), engine::survey(root));
    let mut findings = Vec::from_iter(engines.iter().filter_map(|engine| {
        Some(System { engine: engine.name, ..system.clone() }.prescribe(engine.judge(around)?))
    }));
    if root.exists("/snap/bin/docker") && !around.has_agent {
        findings = vec![
            cause::DOCKER_DESKTOP_OR_SNAP_CANNOT_SEE_DRIVER.found("Docker is installed as a snap"),
        ];
    }
    let settings = toolkit_settings(root).filter(|_| around.has_toolkit && !around.has_agent);
    findings
        .extend(settings.into_iter().chain(specs(root)).map(|finding| system.prescribe(finding)));
    findings.extend(unread.iter().map(|why| unchecked(why)));
    let names = Vec::from_iter(engines.iter().map(|engine| engine.name)).join(", ");
    // NVIDIA's plugin dies without its runtime.
    let stops_plugin = !around.has_plugin
        && findings.iter().any(|finding| finding.cause == cause::RUNTIME_NOT_DEFAULT.id);
    let detail = if names.is_empty() { "none is installed" } else { &names };
    if !diagnosis.record(Link::Engine, detail, findings) || stops_plugin {
        return;
    }
    match plugin(root) {
        _ if !around.runs_pods => diagnosis.record(Link::Kubelet, "none is installed", None),
        Ok(socket) => {
            diagnosis.record(Link::Kubelet, format!("has the device plugin {socket}"), None)
        }
        Err(finding) => diagnosis.record(Link::Kubelet, "", [finding]),
    };
}

fn toolkit_settings(root: &Root) -> Option<Finding> {
    let file =
        TomlFile::open(TOOLKIT_CONFIG.as_ref(), Some(&root.read(TOOLKIT_CONFIG).ok()?)).ok()?;
    let setting = |name| file.get(&["nvidia-container-cli", name]);
    let ldconfig = setting("ldconfig").and_then(|path| path.as_str()?.strip_prefix('@'));
    let is_script = |path: &str| root.read(path).is_ok_and(|text| text.starts_with("#!"));
    if let Some(path) = ldconfig.filter(|path| !root.exists(path) || is_script(path)) {
        return Some(
            cause::LDCONFIG_PATH_WRONG
                .found(format!("{TOOLKIT_CONFIG} names {path}, which is no program")),
        );
    }
    let driver_root = setting("root").and_then(|path| path.as_str()).filter(|path| {
        !root.exists(Path::new(path).join("usr")) && !root.exists(Path::new(path).join("lib64"))
    });
    if let Some(path) = driver_root {
        return Some(
            cause::WRONG_DRIVER_ROOT
                .found(format!("{TOOLKIT_CONFIG} has root = {path}, where there is no driver")),
        );
    }
    setting("no-cgroups")?.as_bool()?.then(|| {
        cause::NO_CGROUPS_SET_FOR_ROOTFUL.found(format!(
            "{TOOLKIT_CONFIG} has no-cgroups = true, which suits only a rootless engine"
        ))
    })
}

fn specs(root: &Root) -> impl Iterator<Item = Finding> {
    let plugins = root
        .glob("/run/cdi/k8s.device-plugin.nvidia.com*")
        .into_iter()
        .filter_map(|path| Some((root.read(&path).ok()?, path)));
    crate::cdi::specs(root)
        .into_iter()
        .map(|(path, _, text)| (text, path))
        .chain(plugins)
        .filter_map(|(text, path)| {
            if let Some(gone) = cdi::host_paths(&text).find(|path| !root.exists(path)) {
                let is_socket = gone.ends_with("nvidia-persistenced/socket");
                let stale = if is_socket {
                    cause::PERSISTENCED_SOCKET_MISSING
                } else {
                    cause::CDI_SPEC_STALE
                }
                .found(format!("{} names {gone}, which does not exist", path.display()));
                return Some(Finding { severity: cause::Severity::Error, ..stale });
            }
            let is_private = root.local(&path).metadata().is_ok_and(|file| file.mode() & 0o4 == 0);
            is_private.then(|| {
                cause::CDI_SPEC_UNREADABLE
                    .found(format!("only its owner can read {}", path.display()))
            })
        })
}

fn plugin(root: &Root) -> Result<String, Finding> {
    if fs::read_dir(root.local(PLUGINS))
        .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
    {
        return Err(unchecked("the kubelet's plugins cannot be listed"));
    }
    let is_a_gpus = |name: &str| {
        name.ends_with(".sock")
            && ["gpuyard-", "nvidia"].iter().any(|start| name.starts_with(start))
    };
    // A plugin that was killed leaves its socket behind.
    let is_live = |name: &String| {
        UnixStream::connect(root.local(PLUGINS).join(name))
            .err()
            .is_none_or(|error| error.kind() != ErrorKind::ConnectionRefused)
    };
    let dra = root.exists(DRA_DRIVER).then(|| "of NVIDIA's DRA driver".into());
    let found = root.list_where(PLUGINS, is_a_gpus).into_iter().find(is_live).or(dra);
    found.ok_or_else(|| {
        cause::DEVICE_PLUGIN_NOT_RUNNING.found(format!("no GPU plugin listens in {PLUGINS}"))
    })
}
