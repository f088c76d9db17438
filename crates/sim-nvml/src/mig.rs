//! MIG devices: the compute instances that exist.

use gpuyard_sim::machine::{Gpu, MigInstance};

use crate::{
    put,
    types::{Attributes, Handle, Status},
    with_gpu,
};

pub(crate) fn instance(gpu: &Gpu, handle: Handle) -> Result<&MigInstance, Status> {
    handle.instance().and_then(|index| gpu.mig_instances.get(index)).ok_or(Status::NotSupported)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMigMode(
    handle: Handle,
    current: Option<&mut u32>,
    pending: Option<&mut u32>,
) -> Status {
    with_gpu(handle, |_, gpu| {
        let mode = gpu.mig_enabled.ok_or(Status::NotSupported)?;
        put(current, mode.into()).and(put(pending, (mode != gpu.is_mig_switch_pending).into()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMaxMigDeviceCount(handle: Handle, out: Option<&mut u32>) -> Status {
    with_gpu(handle, |_, gpu| put(out, if gpu.mig_enabled.is_some() { 7 } else { 0 }))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(
    handle: Handle,
    index: u32,
    out: Option<&mut Handle>,
) -> Status {
    let mig = handle.with_instance(index as usize);
    with_gpu(handle, |_, gpu| {
        instance(gpu, mig).or(Err(Status::NotFound)).and_then(|_| put(out, mig))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGpuInstanceId(handle: Handle, out: Option<&mut u32>) -> Status {
    with_gpu(handle, |_, gpu| put(out, instance(gpu, handle)?.gpu_instance))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetComputeInstanceId(handle: Handle, out: Option<&mut u32>) -> Status {
    with_gpu(handle, |_, gpu| put(out, instance(gpu, handle)?.compute_instance))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetAttributes_v2(
    handle: Handle,
    out: Option<&mut Attributes>,
) -> Status {
    with_gpu(handle, |_, gpu| {
        let &MigInstance { counts, memory_mib, .. } = instance(gpu, handle)?;
        put(out, Attributes { counts, memory_mib })
    })
}
