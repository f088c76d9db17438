//! Work in another mount namespace than this process's.
#![allow(unsafe_code)]

use std::{
    fs::{self, File, Permissions},
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, anyhow, ensure};
use gpuyard_core::driver::device_nodes;
use rustix::{
    fs::{PROC_SUPER_MAGIC, statfs},
    mount::{
        MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_change,
        mount_remount, unmount,
    },
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};

use crate::Root;

const PARAMETERS: &str = "/proc/driver/nvidia/params";

/// Works on a thread of its own, since a thread that has changed its namespace cannot be used for anything else.
fn apart<T: Send>(flags: UnshareFlags, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let unshared = || {
        // SAFETY: only unsharing the table of descriptors is unsound, which no caller asks for.
        unsafe { unshare_unsafe(flags | UnshareFlags::FS) }?;
        work()
    };
    thread::scope(|scope| scope.spawn(unshared).join()).map_err(|_| anyhow!("a thread panicked"))?
}

fn mount_tmpfs(target: &Path) -> Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("tmpfs", target, "tmpfs", flags, c"size=64k,mode=755")
        .with_context(|| format!("cannot mount on {}", target.display()))
}

/// Runs `work` where `/var/run` holds only links of those names to those folders.
pub(crate) fn with_run_folder<T: Send>(
    links: &[(&str, PathBuf)],
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    apart(UnshareFlags::NEWNS, || {
        let run = Path::new("/var/run");
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        mount_tmpfs(run)?;
        links.iter().try_for_each(|(name, folder)| symlink(folder, run.join(name)))?;
        work()
    })
}

/// Shows a container [`device_nodes::without_node_making`]. It must be made, and not yet started.
///
/// runc refuses a mount inside `/proc`, so the spec cannot do this. Every path here lies in the
/// container's procfs, and none in its image.
pub fn mask_driver_parameters(root: &Root, pid: u32) -> Result<()> {
    let namespace = |pid: u32| File::open(root.unresolved(format!("/proc/{pid}/ns/mnt").as_ref()));
    let own = namespace(pid)?;
    // A sandbox's PID may be that of a process on the host.
    ensure!(own.metadata()?.ino() != namespace(1)?.metadata()?.ino(), "it has the host's mounts");
    apart(UnshareFlags::empty(), || {
        move_into_link_name_space(own.as_fd(), Some(LinkNameSpaceType::Mount))?;
        ensure!(statfs("/proc")?.f_type == PROC_SUPER_MAGIC, "it has no procfs");
        let shown = fs::read_to_string(PARAMETERS).unwrap_or_default();
        let Some(masked) = device_nodes::without_node_making(&shown) else { return Ok(()) };

        // The file needs a file system, which stays mounted only through it.
        let scaffold = Path::new("/proc/fs");
        mount_tmpfs(scaffold)?;
        let file = scaffold.join("params");
        let cover = || {
            fs::write(&file, masked)?;
            fs::set_permissions(&file, Permissions::from_mode(0o444))?;
            mount_bind(&file, PARAMETERS)?;
            Ok(mount_remount(PARAMETERS, MountFlags::BIND | MountFlags::RDONLY, "")?)
        };
        cover().and(unmount(scaffold, UnmountFlags::DETACH).map_err(Into::into))
    })
}
