//! A card's errors, slowdowns and Xids.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{
    put,
    types::{Event, Field, Handle, Status},
    with_gpu, with_library,
};

const XID_EVENT: u64 = 8;
const LOOK_EVERY: Duration = Duration::from_millis(500);

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetTotalEccErrors(
    handle: Handle,
    kind: u32,
    counter: u32,
    out: Option<&mut u64>,
) -> Status {
    with_gpu(handle, |_, gpu| {
        let pair = if counter == 0 { gpu.health.volatile } else { gpu.health.aggregate };
        put(
            out,
            *pair.ok_or(Status::NotSupported)?.get(kind as usize).ok_or(Status::InvalidArgument)?,
        )
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetRemappedRows(
    handle: Handle,
    correctable: Option<&mut u32>,
    uncorrectable: Option<&mut u32>,
    is_pending: Option<&mut u32>,
    has_failed: Option<&mut u32>,
) -> Status {
    with_gpu(handle, |_, gpu| {
        let health = Some(&gpu.health)
            .filter(|health| !health.is_remap_unreadable)
            .ok_or(Status::Unknown)?;
        let rows = health.remapped.ok_or(Status::NotSupported)?;
        put(correctable, rows[0] as u32)?;
        put(uncorrectable, rows[1] as u32)?;
        put(is_pending, health.is_pending.into())
            .and(put(has_failed, health.has_remap_failed.into()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCurrentClocksThrottleReasons(
    handle: Handle,
    out: Option<&mut u64>,
) -> Status {
    with_gpu(handle, |_, gpu| put(out, gpu.health.slowdowns))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetFieldValues(
    handle: Handle,
    count: i32,
    fields: *mut Field,
) -> Status {
    const UNSIGNED_64: u32 = 3;
    with_gpu(handle, |_, gpu| {
        let health = &gpu.health;
        // SAFETY: the caller gives that many.
        for field in unsafe { std::slice::from_raw_parts_mut(fields, count as usize) } {
            let value = match field.id {
                29 => health.retired.map(|pages| pages[0]),
                30 => health.retired.map(|pages| pages[1]),
                31 => health.retired.map(|_| health.is_pending.into()),
                82 => gpu.readings.memory_celsius.map(Into::into),
                90 => (gpu.nvlinks > 0).then_some(26_562),
                91 => Some(gpu.nvlinks.into()),
                138 | 139 => (gpu.nvlinks > 0).then_some(0),
                230 => Some(health.recovery_action.into()),
                _ => None,
            };
            let status = value.map_or(Status::NotSupported, |_| Status::Success);
            (field.kind, field.status, field.value) =
                (UNSIGNED_64, status as u32, value.unwrap_or(0));
        }
        Ok(())
    })
}

/// Each card, and how many of its Xids have been told.
type Set = Vec<(Handle, usize)>;

#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetCreate(out: Option<&mut *mut Set>) -> Status {
    with_library(|_| put(out, Box::into_raw(Box::default())))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetFree(_set: Option<Box<Set>>) -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetSupportedEventTypes(
    handle: Handle,
    out: Option<&mut u64>,
) -> Status {
    with_gpu(handle, |_, _| put(out, XID_EVENT))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceRegisterEvents(handle: Handle, kinds: u64, set: &mut Set) -> Status {
    with_gpu(handle, |_, gpu| {
        (kinds == XID_EVENT)
            .then(|| set.push((handle, gpu.health.xids.len())))
            .ok_or(Status::NotSupported)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetWait_v2(set: &mut Set, out: &mut Event, millis: u32) -> Status {
    let start = Instant::now();
    loop {
        let status = with_library(|library| {
            let mut news = set.iter_mut().filter_map(|(handle, told)| {
                let code = *library.session.gpus[handle.index()].health.xids.get(*told)?;
                *told += 1;
                Some(Event {
                    handle: *handle,
                    kind: XID_EVENT,
                    data: code.into(),
                    instances: [u32::MAX; 2],
                })
            });
            put(Some(out), news.next().ok_or(Status::Timeout)?)
        });
        if !matches!(status, Status::Timeout) || start.elapsed().as_millis() >= millis.into() {
            return status;
        }
        sleep(LOOK_EVERY);
    }
}
