//! The driver worker: a child process that holds NVML, so that a call that hangs or crashes costs
//! only the child. Each caller has a [`WorkerConnection`] of its own to it, so that none waits for another.

mod connection;
mod serve;

use std::{
    io,
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Child, Command, Stdio},
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use gpuyard_core::model::cause::{self, Finding};

use crate::programs;

pub use self::{
    connection::{WorkerConnection, WorkerPool},
    serve::serve,
};

/// The hidden subcommand that must lead to [`serve`].
pub const SUBCOMMAND: &str = "driver-worker";
/// Without persistence mode, eight cards can take 20 s to start.
pub const DEADLINE: Duration = Duration::from_secs(45);

const EXIT_DEADLINE: Duration = Duration::from_secs(10);
/// Each keeps its memory until the node is rebooted.
const MAX_STUCK: usize = 3;

/// Dropping it ends the process, and with it every handle on the driver.
pub struct Worker(Option<Child>, Weak<()>);

/// This program again. `libraries` holds the driver's libraries and nothing else: they load each
/// other by bare name, and the host's own folder would bring its glibc along.
pub(crate) fn own_program(subcommand: &str, libraries: &Path) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("gpuyard").arg(subcommand).env_clear().env("LD_LIBRARY_PATH", libraries);
    command
}

impl Worker {
    /// From now on, the pool's connections lead to this one.
    pub fn start(libraries: &Path, pool: &WorkerPool) -> Result<Self, Finding> {
        Self::start_as(own_program(SUBCOMMAND, libraries), libraries, pool)
    }

    /// Starts a worker for a caller that is not the `gpuyard` binary. `command` must lead to [`serve`].
    pub fn start_as(
        mut command: Command,
        libraries: &Path,
        pool: &WorkerPool,
    ) -> Result<Self, Finding> {
        if Arc::weak_count(&pool.census) >= MAX_STUCK {
            return Err(cause::DRIVER_HUNG
                .found("earlier calls to NVML are stuck in the kernel, and cannot be ended"));
        }
        let mut start = || {
            let (ours, theirs) = UnixStream::pair()?;
            let child = command
                .arg(libraries)
                .stdin(OwnedFd::from(theirs))
                // An engine takes the shim's output for the container's, and waits until it is closed.
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?;
            pool.attach(ours);
            io::Result::Ok(Self(Some(child), Arc::downgrade(&pool.census)))
        };
        start().map_err(|error| {
            cause::NVML_FAILED.found(format!("cannot start the driver worker: {error}"))
        })
    }

    pub fn is_alive(&mut self) -> bool {
        self.0.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)))
    }
}

impl WorkerPool {
    /// Waits a while until no worker is left, so drop them first. A dropped one keeps its handles until it is gone.
    pub fn wait_for_exits(&self) {
        let start = Instant::now();
        while Arc::weak_count(&self.census) > 0 && start.elapsed() < EXIT_DEADLINE {
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some(child) = self.0.take() {
            programs::end(child, self.1.clone());
        }
    }
}
