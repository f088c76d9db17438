//! Memory that is given and taken back by a call: linear, managed and virtual.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::{
    abi::{AllocationProperties, Out, SUCCESS, Status},
    account::{Account, subtract},
    driver::{self, ask},
    layout::Holding,
    process::with_process,
    table::{Entry, Kind},
};

/// An address or a size, which have 32 bits in the first version of the API.
pub(crate) trait Word: Copy + Default + Into<u64> + TryFrom<u64> {}

impl Word for u32 {}
impl Word for u64 {}

/// The driver packs small allocations into a page, and gives larger ones whole pages.
fn footprint(bytes: u64) -> u64 {
    let unit = if bytes > 1 << 20 { 2 << 20 } else { 512 };
    bytes.checked_next_multiple_of(unit).unwrap_or(u64::MAX)
}

/// For an allocation that ends with the current context.
pub(crate) fn in_context(kind: Kind, bytes: u64) -> Option<Entry> {
    let owner = ask(driver::cuCtxGetCurrent)? as u64;
    Some(Entry {
        bytes: footprint(bytes),
        owner,
        ..Entry::new(kind, 0, ask(driver::cuCtxGetDevice)?)
    })
}

/// Makes the call if the entry fits. `complete` then fills in what the driver has answered.
pub(crate) fn admit(
    entry: Option<Entry>,
    call: impl FnOnce() -> Status,
    complete: impl FnOnce(&mut Entry),
) -> Status {
    let Some((mut entry, account)) =
        entry.and_then(|entry| Some((entry, Account::of(entry.device)?)))
    else {
        return call();
    };
    let claim = match account.claim(entry.bytes) {
        Ok(claim) => claim,
        Err(refusal) => return refusal,
    };
    let status = call();
    if status == SUCCESS {
        complete(&mut entry);
        entry.part_of(claim.holding).fetch_add(entry.bytes, SeqCst);
        with_process(|process| process.table.insert(entry)).inspect(discharge);
    }
    status
}

impl Entry {
    pub(crate) fn part_of<'a>(&self, holding: &'a Holding) -> &'a AtomicU64 {
        if self.is_managed { &holding.managed } else { &holding.allocated }
    }
}

fn discharge(entry: &Entry) {
    if let Some(still) = Account::of(entry.device).and_then(Account::hold_still) {
        subtract(entry.part_of(still.holding), entry.bytes);
    }
}

pub(crate) fn linear<W: Word>(address: Out<W>, bytes: W, call: impl FnOnce() -> Status) -> Status {
    admit(in_context(Kind::Pointer, bytes.into()), call, |entry| entry.key = address.get().into())
}

pub(crate) fn pitched<W: Word>(
    address: Out<W>,
    pitch: Out<W>,
    width: W,
    height: W,
    call: impl FnOnce() -> Status,
) -> Status {
    let bytes = |pitch: u64| pitch.saturating_mul(height.into());
    let expected = width.into().checked_next_multiple_of(512).unwrap_or(u64::MAX);
    admit(in_context(Kind::Pointer, bytes(expected)), call, |entry| {
        (entry.key, entry.bytes) = (address.get().into(), footprint(bytes(pitch.get().into())));
    })
}

/// Counted in full, since all of it may move to the card.
pub(crate) fn managed(address: Out<u64>, bytes: u64, call: impl FnOnce() -> Status) -> Status {
    let entry = in_context(Kind::Pointer, bytes).map(|entry| Entry { is_managed: true, ..entry });
    admit(entry, call, |entry| entry.key = address.get())
}

pub(crate) fn physical(
    handle: Out<u64>,
    bytes: u64,
    properties: Option<&AllocationProperties>,
    call: impl FnOnce() -> Status,
) -> Status {
    let device = properties.and_then(|properties| properties.location.device());
    let entry = device.map(|device| Entry { bytes, ..Entry::new(Kind::Physical, 0, device) });
    admit(entry, call, |entry| entry.key = handle.get())
}

/// Ends one use. What the table lacks is imported or a pool's, and was never charged here.
pub(crate) fn free(kind: Kind, key: u64, call: impl FnOnce() -> Status) -> Status {
    // Out of the table first: once it is free, another thread may get the same address.
    let held = with_process(|process| {
        let entry = process.table.get(kind, key)?;
        let before = *entry;
        entry.uses -= 1;
        if entry.uses == 0 {
            process.table.remove(kind, key);
        }
        Some(before)
    });
    let Some(entry) = held else { return call() };
    let _still = Account::of(entry.device).and_then(Account::hold_still);
    let status = call();
    if status != SUCCESS {
        with_process(|process| process.table.insert(entry));
    } else if entry.uses == 1 {
        discharge(&entry);
    }
    status
}

pub(crate) fn retain(handle: Out<u64>, status: Status) -> Status {
    if status == SUCCESS {
        with_process(|process| {
            process.table.get(Kind::Physical, handle.get()).map(|entry| entry.uses += 1)
        });
    }
    status
}

/// Physical memory lives until its last handle and its last mapping have gone.
pub(crate) fn map(address: u64, handle: u64, status: Status) -> Status {
    if status == SUCCESS {
        with_process(|process| {
            process.table.get(Kind::Physical, handle)?.uses += 1;
            process.table.insert(Entry { owner: handle, ..Entry::new(Kind::Mapping, address, 0) })
        });
    }
    status
}

/// One call may cover several mappings.
pub(crate) fn unmap(address: u64, bytes: u64, status: Status) -> Status {
    let next = || {
        with_process(|process| {
            let key = process.table.from(Kind::Mapping, address).next()?.key;
            (key - address < bytes).then(|| process.table.remove(Kind::Mapping, key))?
        })
    };
    while status == SUCCESS
        && let Some(mapping) = next()
    {
        free(Kind::Physical, mapping.owner, || SUCCESS);
    }
    status
}
