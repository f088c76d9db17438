//! The container's memory on one card. No process ever waits for another: each adds its claim to its
//! own slot, sums all slots, and takes the claim back if they are too much.

use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::SeqCst};

use crate::{
    abi::{OUT_OF_MEMORY, Status},
    caches,
    driver::{self, ask},
    layout::{Allowance, Counters, Holding, Refusal, Usage},
    measure,
    process::{files, with_process},
    sys,
};

/// This near the limit, each claim is preceded by a measurement, which takes about a millisecond.
const NEAR: u64 = 512 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Account {
    /// The card's place in the files.
    pub(crate) number: usize,
    pub(crate) allowance: &'static Allowance,
    pub(crate) counters: &'static Counters,
    pub(crate) usage: &'static Usage,
}

/// Room for a driver call that is under way.
pub(crate) struct Claim {
    pub(crate) holding: &'static Holding,
    bytes: u64,
}

impl Account {
    pub(crate) fn find(is_it: impl Fn(usize, &Allowance) -> bool) -> Option<Self> {
        let (budget, usage) = files()?;
        let mut cards = budget.cards.iter().zip(&usage.cards).take(budget.count).enumerate();
        let (number, (allowance, counters)) =
            cards.find(|(number, card)| is_it(*number, card.0))?;
        Some(Self { number, allowance, counters, usage })
    }

    /// By UUID, since CUDA numbers the cards in an order of its own. Nothing for a card with no limit.
    pub(crate) fn of(device: i32) -> Option<Self> {
        static NUMBERS: [AtomicU8; 64] = [const { AtomicU8::new(u8::MAX) }; 64];
        let known = NUMBERS.get(device as usize)?;
        Self::find(|number, _| number == usize::from(known.load(SeqCst))).or_else(|| {
            let uuid = ask(|uuid| driver::cuDeviceGetUuid_v2(uuid, device))?;
            Self::find(|_, card| card.uuid == uuid)
                .inspect(|found| known.store(found.number as u8, SeqCst))
        })
    }

    pub(crate) fn limit(self) -> u64 {
        self.allowance.bytes
    }

    /// By all of the container's processes, dead ones included until the next measurement.
    pub(crate) fn used(self) -> u64 {
        self.holdings()
            .flat_map(Holding::parts)
            .fold(0, |sum, part| sum.saturating_add(part.load(SeqCst)))
    }

    pub(crate) fn holdings(self) -> impl Iterator<Item = &'static Holding> {
        self.usage.slots().filter_map(move |slot| slot.cards.get(self.number))
    }

    pub(crate) fn own(self) -> Option<&'static Holding> {
        with_process(|process| process.slot(self.usage))?.cards.get(self.number)
    }

    pub(crate) fn refresh(self) {
        with_process(|process| process.sweep(self.usage));
        caches::recount();
        measure::processes(self);
    }

    pub(crate) fn is_overdrawn(self) -> bool {
        self.refresh();
        self.used() > self.limit()
    }

    /// Keeps measurements off the process's figures while a call changes them.
    pub(crate) fn hold_still(self) -> Option<Claim> {
        Some(Claim::new(self.own()?, 0))
    }

    pub(crate) fn claim(self, bytes: u64) -> Result<Claim, Status> {
        let holding =
            self.own().filter(|_| bytes <= self.limit()).ok_or_else(|| self.refuse(bytes))?;
        if bytes == 0 {
            return Ok(Claim::new(holding, 0));
        }
        if measure::is_due(self) || self.used().saturating_add(bytes + NEAR) > self.limit() {
            self.refresh();
        }
        let attempt = || Some(Claim::new(holding, bytes)).filter(|_| self.used() <= self.limit());
        let make_room = || {
            caches::trim();
            self.refresh();
            attempt()
        };
        attempt().or_else(make_room).ok_or_else(|| self.refuse(bytes))
    }

    /// The program sees only "out of memory" on a card that may look empty, so this says why, once.
    pub(crate) fn refuse(self, bytes: u64) -> Status {
        static HAS_SAID: AtomicBool = AtomicBool::new(false);
        let refusal = Refusal { asked: bytes, held: self.used() };
        with_process(|process| process.record(self.number, &refusal));
        self.counters.refusals.fetch_add(1, SeqCst);
        if !HAS_SAID.swap(true, SeqCst) {
            let format = c"gpuyard: refused %lu MiB of GPU memory: this container holds %lu MiB of its share of %lu MiB\n";
            let [bytes, used, limit] =
                [bytes, refusal.held, self.limit()].map(|bytes| bytes.div_ceil(1 << 20));
            // SAFETY: the arguments are those of the format.
            unsafe { sys::dprintf(2, format.as_ptr(), bytes, used, limit) };
        }
        OUT_OF_MEMORY
    }
}

impl Claim {
    fn new(holding: &'static Holding, bytes: u64) -> Self {
        let bytes = bytes.max(1);
        holding.pending.fetch_add(bytes, SeqCst);
        Self { holding, bytes }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.holding.changes.fetch_add(1, SeqCst);
        subtract(&self.holding.pending, self.bytes);
    }
}

impl Holding {
    /// `pending` comes first: a sum that misses a claim then meets what the claim has become.
    pub(crate) fn parts(&self) -> [&AtomicU64; 5] {
        [&self.pending, &self.allocated, &self.managed, &self.cached, &self.overhead]
    }
}

pub(crate) fn subtract(from: &AtomicU64, bytes: u64) {
    _ = from.fetch_update(SeqCst, SeqCst, |held| Some(held.saturating_sub(bytes)));
}
