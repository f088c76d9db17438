//! Corrects the counts by NVML's figure for each process, which also has what passes no allocator.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::{
    abi::{GpuProcess, Handle, Out, SUCCESS},
    account::Account,
    driver::{self, ask},
    layout::{Allowance, Holding, MAX_CARDS, MAX_PROCESSES},
    sys,
};

const FRESH_FOR_NANOS: u64 = 100_000_000;
/// What NVML gives for a process whose memory it cannot tell.
const UNKNOWN: u64 = u64::MAX;

static MEASURED_AT: [AtomicU64; MAX_CARDS] = [const { AtomicU64::new(0) }; MAX_CARDS];

pub(crate) fn is_due(account: Account) -> bool {
    let at = MEASURED_AT.get(account.number).map_or(0, |at| at.load(SeqCst));
    sys::nanos().saturating_sub(at) > FRESH_FOR_NANOS
}

/// Tells whether NVML knows this process. A driver that lists the host's PIDs does not.
pub(crate) fn processes(account: Account) -> bool {
    MEASURED_AT.get(account.number).inspect(|at| at.store(sys::nanos(), SeqCst));
    let Some(device) = device(account) else { return false };
    let mut before = [None; MAX_PROCESSES];
    before.iter_mut().zip(account.holdings()).for_each(|(mark, holding)| *mark = holding.at_rest());

    let (mut list, mut count) = ([GpuProcess::default(); MAX_PROCESSES], MAX_PROCESSES as u32);
    let status = driver::nvmlDeviceGetComputeRunningProcesses_v2(
        device,
        Out::to(&mut count),
        Out::to_first(&mut list),
    );
    let bytes_of = |pid: u64| {
        let mut listed = list.iter().take(if status == SUCCESS { count as usize } else { 0 });
        listed
            .find(|process| pid != 0 && u64::from(process.pid) == pid && process.bytes != UNKNOWN)
            .map(|process| process.bytes)
    };
    for ((slot, holding), before) in account.usage.slots().zip(account.holdings()).zip(before) {
        let allocated = holding.allocated.load(SeqCst);
        if let Some(bytes) = bytes_of(slot.pid.load(SeqCst))
            && before.is_some()
            && before == holding.at_rest()
        {
            holding.explain(bytes.saturating_sub(allocated));
        }
    }
    bytes_of(sys::getpid() as u64).is_some()
}

/// By all processes, also those of other containers.
pub(crate) fn card(account: Account) -> Option<u64> {
    let device = device(account)?;
    Some(ask(|memory| driver::nvmlDeviceGetMemoryInfo(device, memory))?.used)
}

/// NVML counts its starts, so the program's own shutdown leaves ours alone.
fn device(account: Account) -> Option<Handle> {
    static STARTED_IN: AtomicU64 = AtomicU64::new(0);
    let pid = sys::getpid() as u64;
    if STARTED_IN.load(SeqCst) != pid && driver::nvmlInit_v2() == SUCCESS {
        STARTED_IN.store(pid, SeqCst);
    }
    let uuid = account.allowance.name();
    ask(|device| driver::nvmlDeviceGetHandleByUUID(uuid.as_ptr().cast(), device))
}

impl Allowance {
    /// The UUID as NVML spells it, with a terminator.
    pub(crate) fn name(&self) -> [u8; 41] {
        let mut name = *b"GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx\0";
        let digits = self.uuid.iter().flat_map(|byte| [byte >> 4, byte & 15]);
        for (place, digit) in name.iter_mut().filter(|place| **place == b'x').zip(digits) {
            *place = if digit < 10 { b'0' + digit } else { b'a' + digit - 10 };
        }
        name
    }
}

impl Holding {
    /// The same value twice means that no call ran in between.
    fn at_rest(&self) -> Option<u64> {
        (self.pending.load(SeqCst) == 0).then(|| self.changes.load(SeqCst))
    }

    /// Divides what is not `allocated`. Less than before means that a cache has shrunk.
    fn explain(&self, rest: u64) {
        let cached = self.cached.load(SeqCst).min(rest.saturating_sub(self.overhead.load(SeqCst)));
        self.overhead.store(rest - cached, SeqCst);
        self.cached.fetch_min(cached, SeqCst);
    }
}
