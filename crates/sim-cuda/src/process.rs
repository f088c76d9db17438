//! What the driver keeps for one process.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    sync::{Mutex, MutexGuard, OnceLock},
    thread::sleep,
    time::Duration,
};

use gpuyard_sim::{
    card::Seat,
    health::{EXCLUSIVE_PROCESS, PROHIBITED},
    library::{Refusal, Session},
    machine::Gpu,
};

use crate::{Done, Error, graphs, kernels, memory, pools};

const INIT: Duration = Duration::from_millis(120);

/// As with the real driver, a failed start is final for the process, and a child cannot use its parent's.
static SESSION: OnceLock<(u32, Done<Session>)> = OnceLock::new();

thread_local! {
    pub(crate) static CURRENT: Cell<u64> = const { Cell::new(0) };
}

#[derive(Default)]
pub(crate) struct Process {
    last_handle: u64,
    /// By device.
    seats: HashMap<i32, usize>,
    pub(crate) contexts: HashMap<u64, Context>,
    pub(crate) blocks: HashMap<u64, memory::Block>,
    /// From an address to a block.
    pub(crate) mappings: BTreeMap<u64, u64>,
    /// What kernels have stored.
    pub(crate) words: HashMap<u64, u32>,
    pub(crate) pools: HashMap<u64, pools::Pool>,
    pub(crate) work: kernels::Work,
    pub(crate) graphs: graphs::Graphs,
}

pub(crate) struct Context {
    pub(crate) device: i32,
    pub(crate) bytes: u64,
    /// Only a primary context has any.
    pub(crate) retains: u32,
}

pub(crate) fn start() -> Done {
    let open = || {
        sleep(INIT);
        let mut session = Session::open().map_err(|refusal| match refusal {
            Refusal::NoDriver => Error::NoDevice,
            Refusal::VersionMismatch => Error::DriverMismatch,
            Refusal::NotForwardCompatible => Error::NotForwardCompatible,
        })?;
        let has_uvm =
            session.state.uvm_major.is_some_and(|major| session.may_open("nvidia-uvm", major));
        if !has_uvm || session.gpus.iter().any(|gpu| gpu.health.is_uvm_broken) {
            return Err(Error::Unknown);
        }
        if let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") {
            let named = |name: &str| {
                (0..).zip(&session.gpus).find(|(index, gpu)| {
                    name == gpu.uuid
                        || name.parse() == Ok(*index)
                        || gpu.mig_instances.iter().any(|mig| mig.uuid == name)
                })
            };
            session.gpus = list.split(',').map_while(named).map(|(_, gpu)| gpu.clone()).collect();
        }
        // A card in MIG mode is of use only through an instance.
        session.gpus.retain(|gpu| gpu.mig_enabled != Some(true) || !gpu.mig_instances.is_empty());
        if session.gpus.is_empty() { Err(Error::NoDevice) } else { Ok(session) }
    };
    SESSION.get_or_init(|| (std::process::id(), open())).1.as_ref().map_err(|error| *error)?;
    session().map(drop)
}

pub(crate) fn session() -> Done<&'static Session> {
    let own = SESSION.get().filter(|(pid, _)| *pid == std::process::id());
    own.and_then(|(_, started)| started.as_ref().ok()).ok_or(Error::NotInitialized)
}

pub(crate) fn gpu(device: i32) -> Done<&'static Gpu> {
    session()?.gpus.get(device as usize).ok_or(Error::InvalidDevice)
}

/// Unlike NVML's total, this leaves out the driver's reserve. A card with no memory has the machine's.
pub(crate) fn total_bytes(device: i32) -> Done<u64> {
    let Gpu { memory_mib, reserved_mib, .. } = *gpu(device)?;
    let own = |mib: u64| mib.saturating_sub(reserved_mib.unwrap_or(0)) << 20;
    Ok(memory_mib.map_or_else(|| rustix::system::sysinfo().totalram, own))
}

pub(crate) fn process() -> Done<MutexGuard<'static, Process>> {
    static PROCESS: OnceLock<Mutex<Process>> = OnceLock::new();
    session()?;
    PROCESS.get_or_init(Mutex::default).lock().or(Err(Error::Unknown))
}

impl Process {
    /// Also serves as an address, with that much room after it.
    pub(crate) fn handle(&mut self, room: u64) -> u64 {
        let handle = self.last_handle + 0x1000;
        self.last_handle = handle + room.next_multiple_of(0x1000);
        handle
    }

    pub(crate) fn device(&self) -> Done<i32> {
        Ok(self.contexts.get(&CURRENT.get()).ok_or(Error::InvalidContext)?.device)
    }

    pub(crate) fn take(&mut self, device: i32, bytes: u64) -> Done {
        let (session, gpu, total) = (session()?, gpu(device)?, total_bytes(device)?);
        if gpu.health.is_broken || gpu.health.is_lost {
            return Err(Error::Unknown);
        }
        session.with_card(gpu, |card| {
            session.processes(gpu, card);
            let is_second = card.used_bytes() > 0 && !self.seats.contains_key(&device);
            match gpu.health.compute_mode {
                PROHIBITED => return Err(Error::DeviceUnavailable),
                EXCLUSIVE_PROCESS if is_second => return Err(Error::DeviceUnavailable),
                _ => {}
            }
            if card.used_bytes().saturating_add(bytes) > total {
                return Err(Error::OutOfMemory);
            }
            let seat = self.seats.get(&device).copied().or_else(|| session.take_seat(gpu, card));
            let seat = seat.ok_or(Error::OutOfMemory)?;
            self.seats.insert(device, seat);
            card.seats[seat].bytes += bytes;
            Ok(())
        })
    }

    pub(crate) fn give_back(&mut self, device: i32, bytes: u64) -> Done {
        let left = self.seat(device, |seat| {
            seat.bytes -= bytes;
            seat.bytes
        })?;
        if let Some(seat) = (left == 0).then(|| self.seats.remove(&device)).flatten() {
            session()?.leave_seat(gpu(device)?, seat);
            self.work.queues.remove(&device);
        }
        Ok(())
    }

    pub(crate) fn seat<T>(&self, device: i32, work: impl FnOnce(&mut Seat) -> T) -> Done<T> {
        let seat = *self.seats.get(&device).ok_or(Error::InvalidContext)?;
        Ok(session()?.with_card(gpu(device)?, |card| work(&mut card.seats[seat])))
    }
}
