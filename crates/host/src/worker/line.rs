//! The callers' side. A line is a socket that carries lines of JSON, one reply for each request.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, IoSlice, Write},
    mem::MaybeUninit,
    os::{fd::AsFd, unix::net::UnixStream},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use gpuyard_core::{
    cause::{self, Finding},
    gpu::Inventory,
    usage::{Process, Sample},
};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Inventory {
        with_links: bool,
    },
    /// With the card's UUID.
    Card(String, Question),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    Processes,
    Samples { after_micros: u64 },
    CapCgroup { path: String, bytes: u64 },
}

/// Leads to the current worker, if there is one.
#[derive(Debug, Clone, Default)]
pub struct Switchboard(Arc<Mutex<Option<Arc<UnixStream>>>>);

/// Dials at its first use, and again after a failure or a change of workers.
pub struct Line {
    switchboard: Switchboard,
    /// The worker that it leads to, and the socket.
    open: Option<(Arc<UnixStream>, BufReader<UnixStream>)>,
    deadline: Duration,
}

impl Switchboard {
    pub fn line(&self, deadline: Duration) -> Line {
        Line { switchboard: self.clone(), open: None, deadline }
    }

    pub(super) fn connect(&self, worker: UnixStream) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(worker));
    }

    fn worker(&self) -> io::Result<Arc<UnixStream>> {
        Ok(self
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
            .ok_or(ErrorKind::NotConnected)?)
    }
}

impl Line {
    pub fn inventory(&mut self) -> Result<Inventory, Finding> {
        self.ask(&Request::Inventory { with_links: true })
    }

    /// The inventory without its links.
    pub fn cards(&mut self) -> Result<Inventory, Finding> {
        self.ask(&Request::Inventory { with_links: false })
    }

    pub fn processes(&mut self, card: &str) -> Result<Vec<Process>, Finding> {
        self.ask(&Request::Card(card.into(), Question::Processes))
    }

    pub fn samples(&mut self, card: &str, after_micros: u64) -> Result<Vec<Sample>, Finding> {
        self.ask(&Request::Card(card.into(), Question::Samples { after_micros }))
    }

    /// Has the driver itself cap a cgroup's memory. False where it cannot, as before R615.
    pub fn cap_cgroup(&mut self, card: &str, path: &str, bytes: u64) -> Result<bool, Finding> {
        self.ask(&Request::Card(card.into(), Question::CapCgroup { path: path.into(), bytes }))
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, Finding> {
        self.exchange(request).unwrap_or_else(|error| {
            Err(match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                    cause::DRIVER_HUNG.found(format!("NVML gave no answer in {:?}", self.deadline))
                }
                _ => cause::NVML_FAILED.found("the driver worker died in an NVML call"),
            })
        })
    }

    fn exchange<T: DeserializeOwned>(&mut self, request: &Request) -> io::Result<T> {
        let worker = self.switchboard.worker()?;
        let mut socket = match self.open.take() {
            Some((known, socket)) if Arc::ptr_eq(&known, &worker) => socket,
            _ => self.dial(&worker)?,
        };
        send(socket.get_mut(), request)?;
        let mut line = String::new();
        socket.read_line(&mut line)?;
        let reply = serde_json::from_str(&line)?;
        self.open = Some((worker, socket));
        Ok(reply)
    }

    fn dial(&self, worker: &UnixStream) -> io::Result<BufReader<UnixStream>> {
        let ((ours, theirs), mut space) = (UnixStream::pair()?, [MaybeUninit::uninit(); 64]);
        let (files, mut control) = ([theirs.as_fd()], SendAncillaryBuffer::new(&mut space));
        control.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(
            worker,
            &[IoSlice::new(b".")],
            &mut control,
            SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
        )?;
        ours.set_read_timeout(Some(self.deadline))?;
        Ok(BufReader::new(ours))
    }
}

pub(super) fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause_when(worker_stays: bool) -> String {
        let (switchboard, (ours, theirs)) = (Switchboard::default(), UnixStream::pair().unwrap());
        switchboard.connect(ours);
        let _worker = worker_stays.then_some(theirs);
        switchboard.line(Duration::from_millis(10)).inventory().unwrap_err().cause
    }

    #[test]
    fn tells_a_hung_driver_from_a_crashed_one() {
        assert_eq!([cause_when(true), cause_when(false)], ["driver-hung", "nvml-failed"]);
    }
}
