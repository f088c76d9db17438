//! Questions about one card.

use std::ffi::c_char;

use gpuyard_sim::{
    library::Session,
    machine::{self, Gpu, uuid_bytes},
};

use crate::{
    gpu, mig, put, put_text,
    types::{Fabric, Handle, Memory, MemoryV2, Pci, Process, Status},
    with_gpu,
};

const CONTEXT_BYTES: u64 = 526 << 20;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetName(
    handle: Handle,
    buffer: *mut c_char,
    length: u32,
) -> Status {
    // SAFETY: the caller gives a buffer of that length.
    with_gpu(handle, |_, gpu| unsafe { put_text(&gpu.name, buffer, length) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetUUID(
    handle: Handle,
    buffer: *mut c_char,
    length: u32,
) -> Status {
    // SAFETY: the caller gives a buffer of that length.
    with_gpu(handle, |_, gpu| unsafe {
        put_text(mig::instance(gpu, handle).map_or(&gpu.uuid, |mig| &mig.uuid), buffer, length)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetIndex(handle: Handle, out: Option<&mut u32>) -> Status {
    with_gpu(handle, |_, _| put(out, handle.index() as u32))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMinorNumber(handle: Handle, out: Option<&mut u32>) -> Status {
    with_gpu(handle, |_, gpu| put(out, gpu.minor))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPciInfo_v3(handle: Handle, out: Option<&mut Pci>) -> Status {
    with_gpu(handle, |_, gpu| put(out, gpu.pci.into()))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCudaComputeCapability(
    handle: Handle,
    major: Option<&mut i32>,
    minor: Option<&mut i32>,
) -> Status {
    with_gpu(handle, |_, gpu| {
        put(major, gpu.compute_capability.0).and(put(minor, gpu.compute_capability.1))
    })
}

fn memory(session: &Session, gpu: &Gpu) -> Result<MemoryV2, Status> {
    let total = gpu.memory_mib.ok_or(Status::NotSupported)? << 20;
    let reserved = gpu.reserved_mib.unwrap_or(0) << 20;
    let used = session.processes(gpu).len() as u64 * CONTEXT_BYTES;
    let version = size_of::<MemoryV2>() as u32 | 2 << 24;
    Ok(MemoryV2 { version, total, reserved, free: total.saturating_sub(reserved + used), used })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo(handle: Handle, out: Option<&mut Memory>) -> Status {
    with_gpu(handle, |session, gpu| {
        let MemoryV2 { total, free, .. } = memory(session, gpu)?;
        put(out, Memory { total, free, used: total - free })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo_v2(handle: Handle, out: Option<&mut MemoryV2>) -> Status {
    with_gpu(handle, |session, gpu| {
        // A driver that reports no reserve is older than this call.
        gpu.reserved_mib.ok_or(Status::FunctionNotFound)?;
        let memory = memory(session, gpu)?;
        if out.as_ref().is_some_and(|out| out.version != memory.version) {
            return Err(Status::ArgumentVersionMismatch);
        }
        put(out, memory)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetBrand(handle: Handle, out: Option<&mut u32>) -> Status {
    with_gpu(handle, |_, gpu| put(out, gpu.brand))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGpuFabricInfo(handle: Handle, out: Option<&mut Fabric>) -> Status {
    const COMPLETED: u8 = 3;
    with_gpu(handle, |_, gpu| {
        let (cluster, clique) = gpu.fabric.as_ref().ok_or(Status::NotSupported)?;
        put(
            out,
            Fabric { cluster: uuid_bytes(cluster), status: 0, clique: *clique, state: COMPLETED },
        )
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetTopologyCommonAncestor(
    handle: Handle,
    other: Handle,
    out: Option<&mut u32>,
) -> Status {
    const ONE_SWITCH: u32 = 10;
    const NUMA_NODE: u32 = 40;
    const SYSTEM: u32 = 50;
    with_gpu(handle, |session, a| {
        let level = match gpu(session, other)? {
            b if a.pcie_switch == b.pcie_switch => ONE_SWITCH,
            b if a.numa_node == b.numa_node => NUMA_NODE,
            _ => SYSTEM,
        };
        put(out, level)
    })
}

fn check_link(gpu: &Gpu, link: u32) -> Result<(), Status> {
    match gpu.nvlinks {
        0 => Err(Status::NotSupported),
        count if link >= count => Err(Status::InvalidArgument),
        _ => Ok(()),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetNvLinkState(
    handle: Handle,
    link: u32,
    out: Option<&mut u32>,
) -> Status {
    with_gpu(handle, |_, gpu| check_link(gpu, link).and_then(|()| put(out, 1)))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetNvLinkRemotePciInfo_v2(
    handle: Handle,
    link: u32,
    out: Option<&mut Pci>,
) -> Status {
    let switch = machine::Pci { bus: 0xfe, product: 0x22a3, ..Default::default() };
    with_gpu(handle, |_, gpu| check_link(gpu, link).and_then(|()| put(out, switch.into())))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    handle: Handle,
    count: Option<&mut u32>,
    out: *mut Process,
) -> Status {
    with_gpu(handle, |session, gpu| {
        let (pids, count) = (session.processes(gpu), count.ok_or(Status::InvalidArgument)?);
        let room = std::mem::replace(count, pids.len() as u32) as usize;
        if pids.len() > if out.is_null() { 0 } else { room } {
            return Err(Status::InsufficientSize);
        }
        for (at, pid) in pids.into_iter().enumerate() {
            let process = Process {
                pid,
                used_bytes: CONTEXT_BYTES,
                gpu_instance: u32::MAX,
                compute_instance: u32::MAX,
            };
            // SAFETY: the caller gives room for `room` entries, and `at` is below that.
            unsafe { out.add(at).write(process) };
        }
        Ok(())
    })
}
