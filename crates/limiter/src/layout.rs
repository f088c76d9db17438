//! The two files that lie beside the library. A container keeps its copy of all three for life, so
//! whoever writes a budget must know every format that a running container may have.

use core::{
    ffi::CStr,
    sync::atomic::{AtomicU64, AtomicUsize},
};

pub const FORMAT: u64 = 1;
pub const BUDGET: &CStr = c"budget";
pub const USAGE: &CStr = c"usage";
pub const MAX_CARDS: usize = 16;
pub const MAX_PROCESSES: usize = 512;

/// What the container may do. It only reads this.
#[repr(C)]
pub struct Budget {
    pub format: u64,
    pub count: usize,
    pub cards: [Allowance; MAX_CARDS],
}

#[repr(C)]
pub struct Allowance {
    pub uuid: [u8; 16],
    pub bytes: u64,
    /// A launch waits until its number is below this.
    pub launches: AtomicU64,
    /// Changes for as long as somebody looks after `launches`.
    pub beat: AtomicU64,
}

/// What the container's processes tell each other. It starts as zeroes.
#[repr(C)]
pub struct Usage {
    pub cards: [Counters; MAX_CARDS],
    /// No slot from here on has ever been used.
    pub(crate) slots_used: AtomicUsize,
    pub(crate) slots: [Slot; MAX_PROCESSES],
}

#[repr(C)]
pub struct Counters {
    pub launches: AtomicU64,
    pub waited_nanos: AtomicU64,
    pub refusals: AtomicU64,
    /// How many have been asked for. A new one may mean another program, with other kernels.
    pub contexts: AtomicU64,
    /// The beat on which a launch has given up waiting.
    pub(crate) last_beat: AtomicU64,
    /// What the latest context took, and so what the next is expected to.
    pub(crate) context_bytes: AtomicU64,
}

/// The latest allocation that was refused on a card, in bytes. The usage file may have one for each card
/// after its [`Usage`]. They are written and never mapped, since release 0.2.0 cuts them off.
#[repr(C)]
pub struct Refusal {
    pub asked: u64,
    pub held: u64,
}

pub const fn refusal_at(card: usize) -> usize {
    size_of::<Usage>() + card * size_of::<Refusal>()
}

/// One process. It holds a lock on the file's byte of the same number, which the kernel frees.
#[repr(C)]
pub(crate) struct Slot {
    pub(crate) pid: AtomicU64,
    pub(crate) cards: [Holding; MAX_CARDS],
}

/// In bytes.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Holding {
    /// For driver calls that are under way. Not zero while there is one.
    pub(crate) pending: AtomicU64,
    pub(crate) allocated: AtomicU64,
    /// Apart, because NVML does not count it.
    pub(crate) managed: AtomicU64,
    /// By pools and graphs, which the driver shrinks without a call.
    pub(crate) cached: AtomicU64,
    /// What passes no allocator: contexts, code and stacks.
    pub(crate) overhead: AtomicU64,
    /// How many calls have ended.
    pub(crate) changes: AtomicU64,
}
