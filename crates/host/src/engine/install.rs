//! Puts this binary where an engine can call it, under the names that it answers to.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use gpuyard_core::engine::{NVIDIA_SHIM, SHIM};

use crate::{Root, programs};

/// Both are on the `PATH` that systemd gives engines. A package would use the first.
const FOLDERS: [&str; 2] = ["/usr/bin", "/usr/local/bin"];

/// A link to the runtime that the shim should become, where an engine named one.
pub(crate) const WRAPPED: &str = "/etc/gpuyard/runtime";

#[derive(Debug, Clone, PartialEq)]
pub enum Program {
    /// A copy of this binary, where the original is in a place that may be deleted or that a user can write.
    Copy {
        path: PathBuf,
    },
    Link {
        path: PathBuf,
        target: PathBuf,
    },
    Unlink {
        path: PathBuf,
        target: PathBuf,
    },
}

pub(crate) fn is_ours(root: &Root, program: &Path) -> bool {
    let real = root.resolve(program);
    real.ends_with("gpuyard")
        || real.ends_with(SHIM)
        || (root.is_this_machine() && env::current_exe().is_ok_and(|own| own == real))
}

pub(super) fn shim_path(root: &Root) -> PathBuf {
    let [packaged, local] = FOLDERS.map(|folder| Path::new(folder).join(SHIM));
    if root.exists(&packaged) { packaged } else { local }
}

/// What it takes for the shim to exist and be this release.
pub(super) fn shim(root: &Root) -> Result<Option<Program>> {
    let (path, own) = (shim_path(root), env::current_exe()?);
    if root.resolve(&path) != path && root.exists(&path) {
        return Ok(None);
    }
    if root.is_this_machine()
        && FOLDERS.iter().any(|folder| own.parent() == Some(folder.as_ref()))
        && !root.exists(&path)
    {
        return Ok(Some(Program::Link { path, target: own }));
    }
    let is_current = fs::read(root.local(&path)).ok() == Some(fs::read(own)?);
    Ok((!is_current).then_some(Program::Copy { path }))
}

/// Has the shim call `program`, the engine's default runtime until now. An error says why it will not.
pub(super) fn wrapped(root: &Root, program: &str) -> Result<Option<Program>, String> {
    let name = program.rsplit('/').next().unwrap_or(program);
    let target =
        if program.starts_with('/') { Some(program.into()) } else { programs::find(root, name) };
    match (target, fs::read_link(unfollowed(root, WRAPPED.as_ref()))) {
        _ if name == SHIM || name.starts_with(NVIDIA_SHIM) || program == "runc" => Ok(None),
        (Some(target), Ok(current)) if target == current => Ok(None),
        (Some(target), Err(_)) if ["runc", "crun"].iter().any(|kind| name.contains(kind)) => {
            Ok(Some(Program::Link { path: WRAPPED.into(), target }))
        }
        _ => Err(format!(
            "the default runtime calls {program}, but the shim calls what {WRAPPED} links to, or else runc or crun"
        )),
    }
}

/// Another name for the shim, unless NVIDIA's toolkit has it: what works through that must go on working.
pub(super) fn alias(root: &Root, name: &str) -> Option<Program> {
    let path = Path::new(FOLDERS[1]).join(name);
    programs::find(root, name).is_none().then(|| Program::Link { path, target: shim_path(root) })
}

pub(super) fn without_alias(root: &Root, name: &str) -> Option<Program> {
    let (path, target) = (Path::new(FOLDERS[1]).join(name), shim_path(root));
    fs::read_link(unfollowed(root, &path))
        .is_ok_and(|link| link == target)
        .then_some(Program::Unlink { path, target })
}

/// The link itself, and not what it leads to.
fn unfollowed(root: &Root, path: &Path) -> PathBuf {
    root.local(path.with_file_name("")).join(path.file_name().unwrap_or_default())
}

impl Program {
    pub(super) fn apply(&self, root: &Root) -> Result<()> {
        match self {
            Self::Copy { path } => root.write_with_mode(path, &fs::read("/proc/self/exe")?, 0o755),
            Self::Link { path, target } => {
                let link = unfollowed(root, path);
                // What lies there can only be a dead link.
                _ = fs::remove_file(&link);
                let made = fs::create_dir_all(link.with_file_name(""))
                    .and_then(|()| symlink(target, &link));
                made.with_context(|| format!("cannot make {}", path.display()))
            }
            Self::Unlink { path, .. } => super::remove(&unfollowed(root, path)),
        }
    }

    /// The shim itself stays: nothing calls it unless a config says so.
    pub(super) fn undo(&self, root: &Root) {
        _ = match self.clone() {
            Self::Link { path, target } if !path.ends_with(SHIM) => {
                Self::Unlink { path, target }.apply(root)
            }
            Self::Unlink { path, target } => Self::Link { path, target }.apply(root),
            _ => Ok(()),
        };
    }
}
