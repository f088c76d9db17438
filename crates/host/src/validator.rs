//! Installs and starts gpuyard's NRI validator, which has to outlive the agent's container.
//!
//! The runtime starts it by itself, but only when the runtime starts. Until then the agent does, with
//! the host's namespaces and the runtime's cgroups, as the runtime would have.
#![allow(unsafe_code)]

use std::{
    env,
    fs::{self, DirBuilder, File},
    io::{self, Read},
    os::{
        fd::{AsFd, FromRawFd, OwnedFd},
        unix::{
            fs::{DirBuilderExt, MetadataExt},
            net::UnixStream,
            process::CommandExt,
        },
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use gpuyard_core::container::cgroup::{self, Membership};
use rustix::{net::sockopt::socket_peercred, process::setsid, thread::move_into_link_name_space};

use crate::{Root, agent_socket, programs, stage};

/// The runtime takes a plugin's place in the order, and its name, from its file's.
pub const PROGRAM: &str = "90-gpuyard-validator";
const FOLDER: &str = "/opt/nri";
const LOCK: &str = "/run/gpuyard/validator.lock";
const OWN_BINARY: &str = "/proc/self/exe";
/// The runtime waits for the containers that it is making before it takes a plugin.
const PATIENCE: Duration = Duration::from_secs(30);

fn installed() -> PathBuf {
    [FOLDER, "plugins", PROGRAM].iter().collect()
}

pub fn is_installed(root: &Root) -> bool {
    root.exists(installed())
}

/// A running validator ends once its file has gone.
pub fn remove(root: &Root) {
    if fs::remove_file(root.local(installed())).is_ok() {
        _ = fs::remove_dir(root.local(installed().with_file_name("")));
        _ = fs::remove_dir(root.local(FOLDER));
    }
}

/// Sees to it that this release's validator is installed, and connected to the runtime at `socket`.
pub fn ensure(root: &Root, socket: &Path) -> Result<()> {
    let own = fs::metadata(OWN_BINARY)?;
    if fs::metadata(root.local(installed())).is_ok_and(|found| stage::is_same(&own, &found)) {
        let is_running = File::open(root.local(LOCK)).is_ok_and(|lock| lock.try_lock().is_err());
        return if is_running { Ok(()) } else { start(root, &installed(), socket) };
    }
    // containerd 1.7 does not start with a plugin that fails, so the file must have worked before it goes there.
    let draft = Path::new(FOLDER).join(PROGRAM);
    let install = || {
        fs::create_dir_all(root.local(installed().with_file_name("")))?;
        _ = fs::remove_file(root.local(&draft));
        stage::copy(OWN_BINARY.as_ref(), &root.local(&draft))?;
        start(root, &draft, socket)?;
        anyhow::Ok(fs::rename(root.local(&draft), root.local(installed()))?)
    };
    install()
        .inspect_err(|_| _ = fs::remove_file(root.local(&draft)))
        .with_context(|| format!("cannot install {}", installed().display()))
}

/// Returns once the runtime has taken it.
fn start(root: &Root, program: &Path, socket: &Path) -> Result<()> {
    let connection = UnixStream::connect(root.local(socket))?;
    let runtime = socket_peercred(&connection)?.pid.as_raw_pid().unsigned_abs();
    let open = |name| File::open(root.unresolved(format!("/proc/1/ns/{name}").as_ref()));
    let namespaces = [open("ipc")?, open("uts")?, open("net")?, open("mnt")?];
    let (mut reports, report) = UnixStream::pair()?;

    let mut command = Command::new(program);
    command
        .env_clear()
        .stdin(OwnedFd::from(connection))
        .stdout(OwnedFd::from(report))
        .stderr(Stdio::null());
    let leave_the_container = move || {
        setsid()?;
        Ok(namespaces.iter().try_for_each(|it| move_into_link_name_space(it.as_fd(), None))?)
    };
    // SAFETY: between fork and exec the closure makes five system calls and allocates nothing.
    unsafe { command.pre_exec(leave_the_container) };
    let mut child = command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
    drop(command);

    let started = join_cgroups(root, &child, runtime).and_then(|()| {
        reports.set_read_timeout(Some(PATIENCE))?;
        reports.read_exact(&mut [0]).context("the runtime has not taken the validator")
    });
    match started {
        Ok(()) => _ = thread::spawn(move || child.wait()),
        Err(_) => programs::end(child, ()),
    }
    started
}

fn join_cgroups(root: &Root, child: &Child, of: u32) -> Result<()> {
    let cgroups = |pid: u32| root.read(format!("/proc/{pid}/cgroup"));
    for file in cgroup::procs_files(&cgroups(of)?) {
        // The kernel also lists hierarchies that are not mounted.
        _ = fs::write(root.local(format!("/sys/fs/cgroup/{file}")), child.id().to_string());
    }
    let is_free = Membership::parse(&cgroups(child.id())?).pod_uid.is_none_or(|pod| {
        cgroups(of).is_ok_and(|text| Membership::parse(&text).pod_uid == Some(pod))
    });
    ensure!(is_free, "the validator cannot leave the agent's cgroup");
    Ok(())
}

/// The validator's connection, which the runtime passes as descriptor 3 and the agent as standard input.
pub fn inherited_socket() -> io::Result<UnixStream> {
    if env::var_os("NRI_PLUGIN_SOCKET").is_some_and(|number| number == "3") {
        // SAFETY: the runtime has opened it for this process, which takes it once.
        return Ok(unsafe { UnixStream::from_raw_fd(3) });
    }
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// The agent takes a validator to be running for as long as this file is held.
pub fn hold_lock() -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(agent_socket::FOLDER)?;
    let lock = File::create(LOCK)?;
    lock.lock_shared().map(|()| lock)
}

/// Whether this validator's file has been replaced or removed.
pub fn is_retired() -> bool {
    fs::metadata(OWN_BINARY).is_ok_and(|own| own.nlink() == 0)
}
