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

const OWN_BINARY: &str = "/proc/self/exe";
/// The runtime waits for the containers that it is making before it takes a plugin.
const PATIENCE: Duration = Duration::from_secs(30);

/// The runtime starts what lies in its folder of plugins, and nothing beside it.
fn place(is_preinstalled: bool) -> PathBuf {
    Path::new(FOLDER).join(if is_preinstalled { "plugins" } else { "" }).join(PROGRAM)
}

/// A host may have two runtimes, which both start a validator.
fn lock_path(runtime: u32) -> String {
    format!("{}/validator-{runtime}.lock", agent_socket::FOLDER)
}

fn peer(connection: &UnixStream) -> io::Result<u32> {
    Ok(socket_peercred(connection)?.pid.as_raw_pid().unsigned_abs())
}

pub fn is_installed(root: &Root) -> bool {
    root.exists(place(true)) || root.exists(place(false))
}

/// A running validator ends once its file has gone.
pub fn remove(root: &Root) {
    for path in [place(true), place(false)] {
        _ = fs::remove_file(root.local(path));
    }
}

/// Sees to it that this release's validator is installed, and connected to the runtime that has that PID and socket.
pub fn ensure(root: &Root, runtime: u32, socket: &Path, may_preinstall: bool) -> Result<()> {
    let (own, path) = (fs::metadata(OWN_BINARY)?, place(may_preinstall));
    if fs::metadata(root.local(&path)).is_ok_and(|found| stage::is_same(&own, &found)) {
        let is_running =
            File::open(root.local(lock_path(runtime))).is_ok_and(|lock| lock.try_lock().is_err());
        return if is_running { Ok(()) } else { start(root, &path, socket) };
    }
    // The runtime gets only a whole file that has worked here.
    let draft = place(false);
    let install = || {
        fs::create_dir_all(root.local(path.with_file_name("")))?;
        _ = fs::remove_file(root.local(&draft));
        stage::copy(OWN_BINARY.as_ref(), &root.local(&draft))?;
        start(root, &draft, socket)?;
        if may_preinstall {
            fs::rename(root.local(&draft), root.local(&path))?;
        } else {
            _ = fs::remove_file(root.local(place(true)));
        }
        anyhow::Ok(())
    };
    install()
        .inspect_err(|_| _ = fs::remove_file(root.local(&draft)))
        .with_context(|| format!("cannot install {}", path.display()))
}

/// Returns once the runtime has taken it.
fn start(root: &Root, program: &Path, socket: &Path) -> Result<()> {
    let connection = UnixStream::connect(root.local(socket))?;
    let runtime = peer(&connection)?;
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
pub fn hold_lock(connection: &UnixStream) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(agent_socket::FOLDER)?;
    let lock = File::create(lock_path(peer(connection)?))?;
    lock.lock_shared().map(|()| lock)
}

/// Whether this validator's file has been replaced or removed.
pub fn is_retired() -> bool {
    fs::metadata(OWN_BINARY).is_ok_and(|own| own.nlink() == 0)
}
