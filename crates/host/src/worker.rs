//! The driver worker: a child process that holds NVML, so that a call that hangs or crashes costs
//! only the child. It speaks lines of JSON over a socket on its standard input.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::Result;
use gpuyard_core::{
    cause::{self, Finding},
    driver,
    gpu::Inventory,
};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::nvml;

/// The hidden subcommand that must lead to [`serve`].
pub const SUBCOMMAND: &str = "driver-worker";

/// Without persistence mode, eight cards can take 20 s to start.
pub const DEADLINE: Duration = Duration::from_secs(45);

#[derive(Serialize, Deserialize)]
enum Request {
    Inventory { with_links: bool },
}

/// Dropping it ends the process, and with it every handle on the driver.
pub struct Worker {
    child: Option<Child>,
    socket: BufReader<UnixStream>,
    deadline: Duration,
}

impl Worker {
    /// `libraries` holds the driver's libraries and nothing else: they load each other by bare name,
    /// and the host's own folder would bring its glibc along.
    pub fn start(libraries: &Path, deadline: Duration) -> Result<Self, Finding> {
        let start = || {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_read_timeout(Some(deadline))?;
            let child = Command::new("/proc/self/exe")
                .arg0("gpuyard")
                .arg(SUBCOMMAND)
                .arg(libraries)
                .env_clear()
                .env("LD_LIBRARY_PATH", libraries)
                .stdin(OwnedFd::from(theirs))
                // An engine takes the shim's output for the container's, and waits until it is closed.
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?;
            io::Result::Ok(Self { child: Some(child), socket: BufReader::new(ours), deadline })
        };
        start().map_err(|error| {
            cause::NVML_FAILED.found(format!("cannot start the driver worker: {error}"))
        })
    }

    pub fn inventory(&mut self) -> Result<Inventory, Finding> {
        self.ask(&Request::Inventory { with_links: true })
    }

    /// The inventory without its links.
    pub fn cards(&mut self) -> Result<Inventory, Finding> {
        self.ask(&Request::Inventory { with_links: false })
    }

    pub fn is_alive(&mut self) -> bool {
        self.child.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)))
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, Finding> {
        let mut exchange = || {
            send(self.socket.get_mut(), request)?;
            let mut line = String::new();
            self.socket.read_line(&mut line)?;
            io::Result::Ok(serde_json::from_str(&line)?)
        };
        exchange().unwrap_or_else(|error| {
            Err(match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                    cause::DRIVER_HUNG.found(format!("NVML gave no answer in {:?}", self.deadline))
                }
                _ => cause::NVML_FAILED.found("the driver worker died in an NVML call"),
            })
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            _ = child.kill();
            // A process that is stuck in the kernel may never die.
            thread::spawn(move || child.wait());
        }
    }
}

/// The worker's side. Returns when the parent hangs up.
pub fn serve(libraries: &Path) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let nvml = nvml::open(&libraries.join(driver::NVML));
    for line in io::stdin().lines() {
        let nvml = nvml.as_ref().map_err(Finding::clone);
        match serde_json::from_str(&line?)? {
            Request::Inventory { with_links } => {
                send(&mut socket, &nvml.and_then(|nvml| nvml::inventory(nvml, with_links)))?
            }
        }
    }
    Ok(())
}

fn send(socket: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause_when(peer_stays: bool) -> String {
        let deadline = Duration::from_millis(10);
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(deadline)).unwrap();
        let _peer = peer_stays.then_some(theirs);
        Worker { child: None, socket: BufReader::new(ours), deadline }
            .inventory()
            .unwrap_err()
            .cause
    }

    #[test]
    fn tells_a_hung_driver_from_a_crashed_one() {
        assert_eq!([cause_when(true), cause_when(false)], ["driver-hung", "nvml-failed"]);
    }
}
