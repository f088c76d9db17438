//! Contexts, which take hundreds of MiB, and whose end frees what was allocated in them.

use core::sync::atomic::Ordering::SeqCst;

use crate::{
    abi::{Handle, Out, SUCCESS, Status},
    account::{Account, subtract},
    driver::{self, ask},
    measure,
    process::with_process,
    table::{Entry, Kind},
};

// For a driver that does not tell a process its own memory: a PyTorch process on an H200.
const LARGEST_CONTEXT: u64 = 526 << 20;
const CODE: u64 = 224 << 20;

pub(crate) fn retain(context: Out<Handle>, device: i32, call: impl FnOnce() -> Status) -> Status {
    if is_active(device) {
        return call();
    }
    admit(Kind::PrimaryContext, context, device, call, || {
        driver::cuDevicePrimaryCtxRelease_v2(device)
    })
}

pub(crate) fn create(context: Out<Handle>, device: i32, call: impl FnOnce() -> Status) -> Status {
    admit(Kind::Context, context, device, call, || driver::cuCtxDestroy_v2(context.get()))
}

fn is_active(device: i32) -> bool {
    ask(|is_active| driver::cuDevicePrimaryCtxGetState(device, Out::to(&mut 0), is_active))
        == Some(1)
}

/// Its size is known only afterwards, so one that turns out too large is undone.
fn admit(
    kind: Kind,
    context: Out<Handle>,
    device: i32,
    call: impl FnOnce() -> Status,
    undo: impl FnOnce() -> Status,
) -> Status {
    let Some(account) = Account::of(device) else { return call() };
    account.counters.contexts.fetch_add(1, SeqCst);
    let expected = account.counters.context_bytes.load(SeqCst);
    let (claim, before) = match account.claim(expected) {
        Ok(claim) => (claim, measure::card(account)),
        Err(refusal) => return refusal,
    };
    let status = call();
    if status != SUCCESS {
        return status;
    }
    let overhead = &claim.holding.overhead;
    let others = overhead.fetch_add(expected, SeqCst);
    drop(claim);
    if !measure::processes(account) {
        let growth =
            before.zip(measure::card(account)).map(|(before, after)| after.saturating_sub(before));
        overhead.store(others + growth.unwrap_or(u64::MAX).min(LARGEST_CONTEXT) + CODE, SeqCst);
    }
    let bytes = overhead.load(SeqCst).saturating_sub(others);
    account.counters.context_bytes.store(bytes, SeqCst);

    let owner = context.get() as u64;
    let key = if kind == Kind::Context { owner } else { device as u64 };
    with_process(|process| {
        process.table.insert(Entry { bytes, owner, ..Entry::new(kind, key, device) })
    });
    if account.is_overdrawn() && undo() == SUCCESS {
        ended(kind, key);
        return account.refuse(bytes);
    }
    SUCCESS
}

pub(crate) fn release(device: i32, status: Status) -> Status {
    if status == SUCCESS && !is_active(device) {
        ended(Kind::PrimaryContext, device as u64);
    }
    status
}

pub(crate) fn destroy(context: Handle, status: Status) -> Status {
    if status == SUCCESS {
        ended(Kind::Context, context as u64);
    }
    status
}

fn ended(kind: Kind, key: u64) -> Option<()> {
    let context = with_process(|process| process.table.get(kind, key).copied())?;
    let still = Account::of(context.device)?.hold_still()?;
    let is_context = |entry: &Entry| matches!(entry.kind, Kind::Context | Kind::PrimaryContext);
    with_process(|process| {
        process.table.retain(|entry| {
            let is_its =
                matches!(entry.kind, Kind::Pointer | Kind::Array) && entry.owner == context.owner;
            if is_its {
                subtract(entry.part_of(still.holding), entry.bytes);
            }
            !is_its
        });
        process.table.remove(kind, key);
        // NVML no longer lists a process that has no context, so no measurement would clear this.
        let has_more = process
            .table
            .entries()
            .iter()
            .any(|entry| is_context(entry) && entry.device == context.device);
        subtract(&still.holding.overhead, if has_more { context.bytes } else { u64::MAX });
    });
    Some(())
}
