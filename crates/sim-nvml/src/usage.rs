//! Who uses a card's memory and time.

use std::{
    ffi::{CStr, c_char},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use gpuyard_sim::{library::Session, machine::Gpu};

use crate::{
    mig, put,
    types::{
        Handle, Limits, Memory, MemoryV2, Process, Status, Utilization, UtilizationInfo,
        UtilizationRequest,
    },
    with_gpu,
};

fn memory(session: &Session, gpu: &Gpu, handle: Handle) -> Result<MemoryV2, Status> {
    let [total, reserved, used] = match mig::instance(gpu, handle) {
        Ok(mig) => [mig.memory_mib << 20, 0, mig.used_mib << 20],
        Err(_) => [
            gpu.memory_mib.ok_or(Status::NotSupported)? << 20,
            gpu.reserved_mib.unwrap_or(0) << 20,
            session.with_card(gpu, |card| {
                session.processes(gpu, card);
                card.used_bytes() + (u64::from(gpu.readings.used_mib) << 20)
            }),
        ],
    };
    let version = size_of::<MemoryV2>() as u32 | 2 << 24;
    Ok(MemoryV2 { version, total, reserved, free: total.saturating_sub(reserved + used), used })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo(handle: Handle, out: Option<&mut Memory>) -> Status {
    with_gpu(handle, |session, gpu| {
        let MemoryV2 { total, free, .. } = memory(session, gpu, handle)?;
        put(out, Memory { total, free, used: total - free })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo_v2(handle: Handle, out: Option<&mut MemoryV2>) -> Status {
    with_gpu(handle, |session, gpu| {
        let memory = memory(session, gpu, handle)?;
        // A driver that reports no reserve is older than this call.
        gpu.reserved_mib.ok_or(Status::FunctionNotFound)?;
        if out.as_ref().is_some_and(|out| out.version != memory.version) {
            return Err(Status::ArgumentVersionMismatch);
        }
        put(out, memory)
    })
}

/// # Safety
/// `out` is null, or has room for as many as `count` says.
unsafe fn put_list<T>(items: Vec<T>, count: Option<&mut u32>, out: *mut T) -> Result<(), Status> {
    let room =
        std::mem::replace(count.ok_or(Status::InvalidArgument)?, items.len() as u32) as usize;
    if items.len() > if out.is_null() { 0 } else { room } {
        return Err(Status::InsufficientSize);
    }
    for (at, item) in items.into_iter().enumerate() {
        // SAFETY: `at` is below `room`.
        unsafe { out.add(at).write(item) };
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    handle: Handle,
    count: Option<&mut u32>,
    out: *mut Process,
) -> Status {
    with_gpu(handle, |session, gpu| {
        let list = session.with_card(gpu, |card| {
            let seats = session.processes(gpu, card).into_iter();
            seats
                .map(|(seat, pid)| Process {
                    pid,
                    used_bytes: card.seats[seat].bytes,
                    gpu_instance: u32::MAX,
                    compute_instance: u32::MAX,
                })
                .collect()
        });
        // SAFETY: passed on from the caller.
        unsafe { put_list(list, count, out) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v2(
    handle: Handle,
    count: Option<&mut u32>,
    out: *mut Process,
) -> Status {
    // SAFETY: passed on from the caller.
    unsafe { nvmlDeviceGetComputeRunningProcesses_v3(handle, count, out) }
}

/// Each one's PID, time in microseconds and percent.
fn samples(session: &Session, gpu: &Gpu, seen_micros: u64) -> Result<Vec<(u32, u64, u32)>, Status> {
    if gpu.health.has_no_samples {
        return Err(Status::NotSupported);
    }
    let (seats, samples) = session.with_card(gpu, |card| {
        (session.processes(gpu, card), card.samples_after(seen_micros.saturating_mul(1000)))
    });
    let list = Vec::from_iter(samples.iter().filter_map(|sample| {
        let pid = seats.iter().find(|(seat, _)| *seat == sample.seat)?.1;
        Some((pid, sample.at / 1000, sample.percent as u32))
    }));
    if list.is_empty() { Err(Status::NotFound) } else { Ok(list) }
}

/// Blackwell is reported to have only the newer call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetProcessUtilization(
    handle: Handle,
    out: *mut Utilization,
    count: Option<&mut u32>,
    seen_micros: u64,
) -> Status {
    with_gpu(handle, |session, gpu| {
        (gpu.compute_capability.0 < 10).then_some(()).ok_or(Status::NotSupported)?;
        let list = samples(session, gpu, seen_micros)?.into_iter().map(|(pid, micros, percent)| {
            Utilization { pid, micros, percents: [percent, 0, 0, 0] }
        });
        // SAFETY: passed on from the caller.
        unsafe { put_list(list.collect(), count, out) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetProcessesUtilizationInfo(
    handle: Handle,
    request: &mut UtilizationRequest,
) -> Status {
    with_gpu(handle, |session, gpu| {
        if request.version != size_of::<UtilizationRequest>() as u32 | 1 << 24 {
            return Err(Status::ArgumentVersionMismatch);
        }
        let list = samples(session, gpu, request.seen_micros)?.into_iter().map(
            |(pid, micros, percent)| UtilizationInfo {
                micros,
                pid,
                percents: [percent, 0, 0, 0, 0, 0],
            },
        );
        // SAFETY: passed on from the caller.
        unsafe { put_list(list.collect(), Some(&mut request.count), request.list) }
    })
}

/// # Safety
/// `path` is a C string.
unsafe fn cgroup(session: &Session, path: *const c_char) -> Result<u64, Status> {
    (session.state.module.as_deref() >= Some("615"))
        .then_some(())
        .ok_or(Status::FunctionNotFound)?;
    // SAFETY: passed on from the caller.
    Ok(BuildHasherDefault::<DefaultHasher>::new().hash_one(unsafe { CStr::from_ptr(path) }))
}

/// Remembers the limit, and does not enforce it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceSetMemoryLimits_v1(
    handle: Handle,
    limits: &Limits<()>,
) -> Status {
    with_gpu(handle, |session, gpu| {
        // SAFETY: passed on from the caller.
        let cgroup = unsafe { cgroup(session, limits.cgroup) }?;
        session.with_card(gpu, |card| card.cgroup_limit = [cgroup, limits.soft, limits.hard]);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMemoryLimits_v1(
    handle: Handle,
    limits: &mut Limits<u64>,
) -> Status {
    with_gpu(handle, |session, gpu| {
        // SAFETY: passed on from the caller.
        let asked = unsafe { cgroup(session, limits.cgroup) }?;
        let [cgroup, soft, hard] = session.with_card(gpu, |card| card.cgroup_limit);
        (limits.soft, limits.hard) = if cgroup == asked { (soft, hard) } else { (0, u64::MAX) };
        Ok(())
    })
}
