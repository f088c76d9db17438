//! The callers' side. A connection is a socket that carries lines of JSON, one reply for each request.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, IoSlice, Write},
    mem::MaybeUninit,
    os::{fd::AsFd, unix::net::UnixStream},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use gpuyard_core::{
    health::vitals::Reading,
    metrics::Readings,
    model::{
        cause::{self, Finding},
        gpu::{Gpu, Inventory},
        mig::Partition,
    },
    sharing::usage::{Process, Sample},
};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Inventory {
        with_links: bool,
        hung: Vec<u32>,
    },
    Reading {
        uuid: String,
        address: String,
    },
    Xids,
    /// A question, with the UUID of a card that the worker has listed or read.
    Card(String, Question),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    Meter,
    Processes,
    Samples { after_micros: u64 },
    CapCgroup { path: String, bytes: u64 },
    CreateInstance(Partition),
    DestroyInstance(Partition),
}

/// Leads to the current worker, if there is one.
#[derive(Debug, Clone, Default)]
pub struct WorkerPool {
    current: Arc<Mutex<Option<Arc<WorkerSocket>>>>,
    /// Each worker has a weak reference to it until its process is gone.
    pub(super) census: Arc<()>,
}

#[derive(Debug)]
struct WorkerSocket {
    socket: UnixStream,
    has_answered: AtomicBool,
}

/// Dials at its first use, and again after a failure or a change of workers. A request that is made again
/// after its deadline goes on waiting for the first reply, so that a hung call costs only one thread.
pub struct WorkerConnection {
    pool: WorkerPool,
    open: Option<Open>,
    deadline: Duration,
}

struct Open {
    worker: Arc<WorkerSocket>,
    socket: BufReader<UnixStream>,
    /// Empty while no reply is owed.
    request: String,
    reply: Vec<u8>,
}

impl WorkerPool {
    pub fn connect(&self, deadline: Duration) -> WorkerConnection {
        WorkerConnection { pool: self.clone(), open: None, deadline }
    }

    pub(super) fn attach(&self, socket: UnixStream) {
        let connection = WorkerSocket { socket, has_answered: AtomicBool::new(false) };
        *self.current.lock().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(connection));
    }

    /// The current worker, on any connection.
    pub fn has_answered(&self) -> bool {
        self.worker().is_ok_and(|worker| worker.has_answered.load(Relaxed))
    }

    fn worker(&self) -> io::Result<Arc<WorkerSocket>> {
        Ok(self
            .current
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
            .ok_or(ErrorKind::NotConnected)?)
    }
}

impl WorkerConnection {
    /// Leaves out the cards with those indexes.
    pub fn inventory(&mut self, hung: &[u32]) -> Result<Inventory, Finding> {
        self.ask(&Request::Inventory { with_links: true, hung: hung.into() })
    }

    /// The inventory without its links.
    pub fn cards(&mut self) -> Result<Inventory, Finding> {
        self.ask(&Request::Inventory { with_links: false, hung: Vec::new() })
    }

    pub fn reading(&mut self, gpu: &Gpu) -> Result<Reading, Finding> {
        self.ask(&Request::Reading { uuid: gpu.uuid.to_string(), address: gpu.pci.clone() })
    }

    /// Waits a while for Xids, and gives their cards' addresses and their codes.
    pub fn xids(&mut self) -> Result<Vec<(String, u32)>, Finding> {
        self.ask(&Request::Xids)
    }

    /// Rates are since this connection's last call, so it must be for one card only.
    pub fn meter(&mut self, card: &str) -> Result<Readings, Finding> {
        self.ask(&Request::Card(card.into(), Question::Meter))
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

    pub fn create_instance(&mut self, card: &str, partition: Partition) -> Result<(), Finding> {
        self.ask(&Request::Card(card.into(), Question::CreateInstance(partition)))
    }

    pub fn destroy_instance(&mut self, card: &str, partition: Partition) -> Result<(), Finding> {
        self.ask(&Request::Card(card.into(), Question::DestroyInstance(partition)))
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
        let worker = self.pool.worker()?;
        let request = serde_json::to_string(request)? + "\n";
        let is_usable = |open: &Open| {
            Arc::ptr_eq(&open.worker, &worker)
                && (open.request.is_empty() || open.request == request)
        };
        let mut open = match self.open.take().filter(is_usable) {
            Some(open) => open,
            None => Open {
                socket: self.dial(&worker.socket)?,
                worker,
                request: String::new(),
                reply: Vec::new(),
            },
        };
        if open.request.is_empty() {
            open.socket.get_mut().write_all(request.as_bytes())?;
            open.request = request;
        }
        if let Err(error) = open.socket.read_until(b'\n', &mut open.reply) {
            self.open = (error.kind() == ErrorKind::WouldBlock).then_some(open);
            return Err(error);
        }
        let reply = serde_json::from_slice(&open.reply)?;
        open.worker.has_answered.store(true, Relaxed);
        self.open = Some(Open { request: String::new(), reply: Vec::new(), ..open });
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

#[cfg(test)]
mod tests {
    use super::*;

    fn cause_when(worker_stays: bool) -> String {
        let (pool, (ours, theirs)) = (WorkerPool::default(), UnixStream::pair().unwrap());
        pool.attach(ours);
        let _worker = worker_stays.then_some(theirs);
        pool.connect(Duration::from_millis(10)).cards().unwrap_err().cause
    }

    #[test]
    fn tells_a_hung_driver_from_a_crashed_one() {
        assert_eq!([cause_when(true), cause_when(false)], ["driver-hung", "nvml-failed"]);
    }
}
