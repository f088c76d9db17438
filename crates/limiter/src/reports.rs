//! Shows the share as the card, so that programs size themselves to it.

use crate::{
    abi::{Handle, Memory, MemoryV2, Out, SUCCESS, Status},
    account::Account,
    allocations::Word,
    driver::{self, ask},
};

fn lower<W: Word>(figure: Out<W>, to: u64) {
    figure.change(|figure| *figure = W::try_from(to.min((*figure).into())).unwrap_or(*figure));
}

impl Account {
    fn left(self) -> u64 {
        self.refresh();
        self.limit().saturating_sub(self.used())
    }
}

pub(crate) fn total<W: Word>(total: Out<W>, device: i32, status: Status) -> Status {
    if status == SUCCESS
        && let Some(account) = Account::of(device)
    {
        lower(total, account.limit());
    }
    status
}

/// The card itself may have less free than the share has.
pub(crate) fn free_and_total<W: Word>(free: Out<W>, total: Out<W>, status: Status) -> Status {
    if status == SUCCESS
        && let Some(account) = ask(driver::cuCtxGetDevice).and_then(Account::of)
    {
        lower(total, account.limit());
        lower(free, account.left());
    }
    status
}

/// A program that only asks NVML must not come to load CUDA, and does not: it has no caches to count.
fn seen_by_nvml(device: Handle, total: u64, free: u64) -> Option<Memory> {
    let mut uuid = [0_u8; 96];
    (driver::nvmlDeviceGetUUID(device, uuid.as_mut_ptr().cast(), 96) == SUCCESS).then_some(())?;
    let account = Account::find(|_, card| uuid.starts_with(&card.name()))?;
    let total = total.min(account.limit());
    let free = free.min(account.left()).min(total);
    Some(Memory { total, free, used: total - free })
}

pub(crate) fn nvml(device: Handle, memory: Out<Memory>, status: Status) -> Status {
    memory.change(|memory| {
        if status == SUCCESS
            && let Some(seen) = seen_by_nvml(device, memory.total, memory.free)
        {
            *memory = seen;
        }
    });
    status
}

pub(crate) fn nvml_v2(device: Handle, memory: Out<MemoryV2>, status: Status) -> Status {
    memory.change(|memory| {
        if status == SUCCESS
            && let Some(Memory { total, free, used }) =
                seen_by_nvml(device, memory.total, memory.free)
        {
            *memory = MemoryV2 { version: memory.version, total, reserved: 0, free, used };
        }
    });
    status
}
