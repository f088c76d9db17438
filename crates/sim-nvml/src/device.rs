//! Questions about one card.

use std::ffi::c_char;

use gpuyard_sim::machine::{self, Gpu, uuid_bytes};

use crate::{
    gpu, mig, put, put_text,
    types::{Fabric, Handle, Pci, Status},
    with_gpu,
};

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

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetBrand(handle: Handle, out: Option<&mut u32>) -> Status {
    with_gpu(handle, |_, gpu| put(out, gpu.brand))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetComputeMode(handle: Handle, out: Option<&mut u32>) -> Status {
    with_gpu(handle, |_, gpu| put(out, gpu.health.compute_mode))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGpuFabricInfo(handle: Handle, out: Option<&mut Fabric>) -> Status {
    const IN_PROGRESS: u8 = 2;
    const COMPLETED: u8 = 3;
    with_gpu(handle, |_, gpu| {
        let (cluster, clique) = gpu.fabric.as_ref().ok_or(Status::NotSupported)?;
        let state = if gpu.health.is_fabric_down { IN_PROGRESS } else { COMPLETED };
        put(out, Fabric { cluster: uuid_bytes(cluster), status: 0, clique: *clique, state })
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
    with_gpu(handle, |_, gpu| {
        check_link(gpu, link).and_then(|()| put(out, (link >= gpu.health.links_down).into()))
    })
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
