//! Where engines keep their configuration.

use std::path::{Path, PathBuf};

use crate::Root;
use anyhow::Result;
use gpuyard_core::engine::toml::TomlFile;

pub(super) const CONTAINERD: &str = "/etc/containerd/config.toml";
pub(super) const DOCKER: &str = "/etc/docker/daemon.json";
pub(super) const CRIO: &str = "/etc/crio/crio.conf";
pub(super) const CRIO_DROP_IN: &str = "/etc/crio/crio.conf.d/99-gpuyard.conf";
pub(super) const MICROK8S: &str = "/var/snap/microk8s/current/args/containerd-template.toml";
pub(super) const K0S: &str = "/etc/k0s/containerd.toml";

/// What a running containerd has read, also where a distribution generates it.
pub(super) const CONTAINERD_IN_USE: [&str; 5] = [
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/var/snap/microk8s/current/args/containerd.toml",
    K0S,
    CONTAINERD,
];

/// The template that k3s or RKE2 generates its config from, which need not exist.
pub(super) fn rancher_template(root: &Root, product: &str) -> PathBuf {
    let folder = PathBuf::from(format!("/var/lib/rancher/{product}/agent/etc/containerd"));
    let newer = folder.join("config-v3.toml.tmpl");
    if root.exists(&newer) { newer } else { folder.join("config.toml.tmpl") }
}

pub(super) fn open(root: &Root, path: &Path) -> Result<TomlFile> {
    TomlFile::open(path, root.read_if_there(path)?.as_deref())
}

pub(super) fn open_all(root: &Root, paths: &[PathBuf]) -> Result<Vec<TomlFile>> {
    paths.iter().map(|path| open(root, path)).collect()
}

/// The main file, then its imports and theirs. From 2.2, containerd has one built in.
pub(super) fn containerd(
    root: &Root,
    main: &Path,
    has_built_in_import: bool,
) -> Result<Vec<TomlFile>> {
    let (mut files, mut next) = (vec![open(root, main)?], 0);
    while let Some(file) = files.get(next) {
        let patterns = match file.get(&["imports"]).and_then(|imports| imports.as_array()) {
            Some(imports) => imports.iter().filter_map(|pattern| pattern.as_str()).collect(),
            None if next == 0 && has_built_in_import => vec!["/etc/containerd/conf.d/*.toml"],
            None => Vec::new(),
        };
        let paths: Vec<_> = patterns
            .iter()
            .flat_map(|pattern| root.glob(file.path.with_file_name(pattern)))
            .collect();
        for path in paths {
            if files.iter().all(|seen| root.resolve(&seen.path) != root.resolve(&path)) {
                files.push(open(root, &path)?);
            }
        }
        next += 1;
    }
    Ok(files)
}

/// The files, in the order in which CRI-O reads them.
pub(super) fn crio(root: &Root) -> Vec<PathBuf> {
    let paths =
        [CRIO, "/etc/crio/crio.conf.d/*"].into_iter().flat_map(|pattern| root.glob(pattern));
    paths.filter(|path| root.local(path).is_file()).collect()
}
