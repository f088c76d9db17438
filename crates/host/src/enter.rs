//! Acting as the host does, from inside the agent's container.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    fs::{self, File},
    io,
    os::{
        fd::AsFd,
        unix::{ffi::OsStringExt, fs::MetadataExt, process::CommandExt},
    },
    path::Path,
    process::Command,
    thread,
};

use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::Root;

/// Makes the command run with the machine's root as its own.
pub(crate) fn chroot(command: &mut Command, root: &Root) -> io::Result<()> {
    let path = CString::new(root.local("/").into_os_string().into_vec())?;
    let enter = move || {
        rustix::process::chroot(path.as_c_str())?;
        Ok(rustix::process::chdir(c"/")?)
    };
    // SAFETY: between fork and exec the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(enter) };
    Ok(())
}

/// Runs `work` among the mounts of PID 1, where the container runtime will see what it mounts.
/// Fails unless `root` is that process's root.
pub(crate) fn in_host_mounts(
    root: &Root,
    work: impl FnOnce() -> io::Result<()> + Send,
) -> io::Result<()> {
    let identity = |path: &Path| fs::metadata(path).map(|file| (file.dev(), file.ino()));
    if identity(&root.local("/"))? != identity(Path::new("/proc/1/root"))? {
        return Err(io::Error::other("the root is not a running machine's"));
    }
    let namespace = File::open("/proc/1/ns/mnt")?;
    let enter = || {
        // SAFETY: only this thread's root and working directory are unshared, not its descriptors.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
        rustix::thread::move_into_link_name_space(
            namespace.as_fd(),
            Some(LinkNameSpaceType::Mount),
        )?;
        work()
    };
    thread::scope(|scope| scope.spawn(enter).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
