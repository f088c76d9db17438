//! What one process knows: the container's files, its own slot in them, and what it holds.

use core::{
    cell::UnsafeCell,
    mem::ManuallyDrop,
    ptr,
    sync::atomic::{
        AtomicI32, AtomicPtr,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
    },
};

use crate::{
    layout::{BUDGET, Budget, FORMAT, MAX_PROCESSES, Refusal, Slot, USAGE, Usage, refusal_at},
    sys::{self, File},
    table::Table,
};

pub(crate) struct Process {
    pid: i32,
    /// Never closed, since closing any descriptor of a file frees the process's locks on it.
    seat: Option<(ManuallyDrop<File>, usize)>,
    /// A parent's may have been in the middle of a change, so a child leaves it be.
    pub(crate) table: ManuallyDrop<Table>,
}

struct Guarded {
    /// The PID of the process whose thread holds it, so that a lock inherited by `fork` holds nobody.
    holder: AtomicI32,
    process: UnsafeCell<Process>,
}

// SAFETY: `process` is touched only by the holder.
unsafe impl Sync for Guarded {}

static GUARDED: Guarded =
    Guarded { holder: AtomicI32::new(0), process: UnsafeCell::new(Process::new(0)) };
static MAPPED_BUDGET: AtomicPtr<Budget> = AtomicPtr::new(ptr::null_mut());
static MAPPED_USAGE: AtomicPtr<Usage> = AtomicPtr::new(ptr::null_mut());

/// `work` must not come here again.
pub(crate) fn with_process<T>(work: impl FnOnce(&mut Process) -> T) -> T {
    let pid = sys::getpid();
    let take = |holder| (holder != pid).then_some(pid);
    while GUARDED.holder.fetch_update(Acquire, Relaxed, take).is_err() {
        sys::sleep(1);
    }
    // SAFETY: this thread is the holder.
    let process = unsafe { &mut *GUARDED.process.get() };
    if process.pid != pid {
        *process = Process::new(pid);
    }
    let result = work(process);
    GUARDED.holder.store(0, Release);
    result
}

/// Nothing where the library lies without them, and then it limits nothing.
#[inline]
pub(crate) fn files() -> Option<(&'static Budget, &'static Usage)> {
    mapped().or_else(map)
}

#[inline]
fn mapped() -> Option<(&'static Budget, &'static Usage)> {
    // SAFETY: each is null, or a mapping that lasts for good.
    unsafe { MAPPED_BUDGET.load(Acquire).as_ref().zip(MAPPED_USAGE.load(Acquire).as_ref()) }
}

#[cold]
fn map() -> Option<(&'static Budget, &'static Usage)> {
    with_process(|_| {
        if mapped().is_none() {
            let (budget, usage) =
                (File::beside_library(BUDGET, false)?, File::beside_library(USAGE, true)?);
            // SAFETY: both are integers throughout, and atomic where they change.
            let (budget, usage) = unsafe {
                (
                    budget.map::<Budget>().filter(|budget| budget.format == FORMAT)?,
                    usage.map::<Usage>()?,
                )
            };
            MAPPED_USAGE.store(ptr::from_ref(usage).cast_mut(), Release);
            MAPPED_BUDGET.store(ptr::from_ref(budget).cast_mut(), Release);
        }
        mapped()
    })
}

impl Process {
    const fn new(pid: i32) -> Self {
        Self { pid, seat: None, table: ManuallyDrop::new(Table::new()) }
    }

    /// Takes a slot at the first call. Nothing if all are taken.
    pub(crate) fn slot(&mut self, usage: &'static Usage) -> Option<&'static Slot> {
        if self.seat.is_none() {
            let file = File::beside_library(USAGE, true)?;
            let (number, slot) =
                (0..MAX_PROCESSES).zip(&usage.slots).find(|&(number, _)| file.try_lock(number))?;
            slot.clear();
            slot.pid.store(self.pid as u64, SeqCst);
            usage.slots_used.fetch_max(number + 1, SeqCst);
            self.seat = Some((ManuallyDrop::new(file), number));
        }
        usage.slots.get(self.seat.as_ref()?.1)
    }

    pub(crate) fn record(&self, card: usize, refusal: &Refusal) {
        if let Some((file, _)) = &self.seat {
            file.write_at(refusal, refusal_at(card));
        }
    }

    /// Empties the slots of processes that have ended, however they did.
    pub(crate) fn sweep(&mut self, usage: &'static Usage) {
        self.slot(usage);
        let Some((file, own)) = &self.seat else { return };
        for (number, slot) in usage.slots().enumerate() {
            if number != *own && slot.pid.load(SeqCst) != 0 && file.try_lock(number) {
                slot.clear();
                file.unlock(number);
            }
        }
    }
}

impl Usage {
    pub(crate) fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().take(self.slots_used.load(SeqCst))
    }
}

impl Slot {
    /// The PID goes last, so that a sweep that is killed midway is done again.
    fn clear(&self) {
        for holding in &self.cards {
            holding.parts().iter().for_each(|part| part.store(0, SeqCst));
            holding.changes.fetch_add(1, SeqCst);
        }
        self.pid.store(0, SeqCst);
    }
}
