//! Each launch takes a number, and waits until the budget has reached it. The agent turns the time
//! that the card has spent into those numbers; no clock is read, and no work queued, here.

use core::sync::atomic::Ordering::Relaxed;

use crate::{
    abi::Status,
    account::Account,
    driver::{self, ask},
    process::files,
    sys,
};

const POLL_MICROS: u32 = 2000;
/// The agent beats five times a second.
const PATIENCE_NANOS: u64 = 2_000_000_000;

#[inline]
pub(crate) fn in_turn(call: impl FnOnce() -> Status) -> Status {
    if let Some(account) = account() {
        let number = account.counters.launches.fetch_add(1, Relaxed);
        if number >= account.allowance.launches.load(Relaxed) {
            wait(account, number);
        }
    }
    call()
}

#[inline]
fn account() -> Option<Account> {
    match files()? {
        (budget, _) if budget.count == 1 => Account::find(|_, _| true),
        // It only reads the thread's own state, which no capture minds.
        _ => Account::of(ask(driver::cuCtxGetDevice)?),
    }
}

/// Once the beat has stopped, work goes on unhindered until it starts again.
#[cold]
fn wait(Account { allowance, counters, .. }: Account, number: u64) {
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
