//! Each launch takes a number, and waits until the budget has reached it. The agent turns the time
//! that the card has spent into those numbers; no clock is read, and no work queued, here.

use core::sync::atomic::Ordering::Relaxed;

use crate::{
    abi::Status,
    account::Account,
    driver::{self, ask},
    layout::{Allowance, Counters},
    process::files,
    sys,
};

const POLL_MICROS: u32 = 2000;
/// The agent beats five times a second.
const PATIENCE_NANOS: u64 = 2_000_000_000;

#[inline]
pub(crate) fn in_turn(call: impl FnOnce() -> Status) -> Status {
    take_turn();
    call()
}

fn take_turn() -> Option<()> {
    let (budget, usage) = files()?;
    let card = if budget.count == 1 { 0 } else { current_card()? };
    let (allowance, counters) = (budget.cards.get(card)?, usage.cards.get(card)?);
    let number = counters.launches.fetch_add(1, Relaxed);
    if number >= allowance.launches.load(Relaxed) {
        wait(allowance, counters, number);
    }
    Some(())
}

/// It only reads the thread's own state, which no capture minds. It is kept out of line, so that a
/// launch on a container's only card needs no stack.
#[inline(never)]
fn current_card() -> Option<usize> {
    Some(Account::of(ask(driver::cuCtxGetDevice)?)?.number)
}

/// Once the beat has stopped, work goes on unhindered until it starts again.
#[cold]
fn wait(allowance: &Allowance, counters: &Counters, number: u64) {
    let mut beat = allowance.beat.load(Relaxed);
    let mut heard = None;
    while number >= allowance.launches.load(Relaxed) && beat != counters.last_beat.load(Relaxed) {
        let before = sys::nanos();
        sys::sleep(POLL_MICROS);
        let (now, latest) = (sys::nanos(), allowance.beat.load(Relaxed));
        counters.waited_nanos.fetch_add(now - before, Relaxed);
        if latest != beat {
            (beat, heard) = (latest, None);
        } else if now - *heard.get_or_insert(before) > PATIENCE_NANOS {
            counters.last_beat.store(beat, Relaxed);
        }
    }
}
