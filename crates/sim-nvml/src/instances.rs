//! Making and destroying GPU instances and their compute instances.

use std::{slice, thread::sleep, time::Duration};

use gpuyard_sim::{
    machine::Gpu,
    mig::{GpuInstance, Refusal},
};

use crate::{
    Library, gpu, is_well, put,
    types::{Handle, Status},
    with_gpu, with_library,
};

/// A handle of a GPU instance, or of its compute instance, has the id plus this where a MIG device's has its index.
const FIRST_ID: usize = 0x100;
const PROFILE_INDEXES: u32 = 10;
/// The slices of each compute instance profile, by its index.
const COMPUTE_SLICES: [u32; 5] = [1, 2, 3, 4, 7];
/// A real driver takes about a second.
const DESTROYING: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Placement {
    start: u32,
    size: u32,
}

#[repr(C)]
pub struct ProfileInfo {
    id: u32,
    has_peer_access: u32,
    slices: u32,
    most: u32,
    multiprocessors: u32,
    /// To copy, decode and encode, for JPEG and for optical flow.
    engines: [u32; 5],
    memory_mib: u64,
}

#[repr(C)]
pub struct InstanceInfo {
    card: Handle,
    id: u32,
    profile: u32,
    placement: Placement,
}

#[repr(C)]
pub struct ComputeProfileInfo {
    id: u32,
    slices: u32,
    most: u32,
    multiprocessors: u32,
    engines: [u32; 5],
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NotSupported => Self::NotSupported,
            Refusal::Invalid => Self::InvalidArgument,
            Refusal::NoRoom => Self::InsufficientResources,
            Refusal::InUse => Self::InUse,
            Refusal::Unknown => Self::Unknown,
        }
    }
}

fn handle_of(card: Handle, id: u32) -> Handle {
    Handle::new(card.index()).with_instance(FIRST_ID + id as usize)
}

fn instance(gpu: &Gpu, handle: Handle) -> Result<GpuInstance, Refusal> {
    gpu.gpu_instance(
        handle.instance().and_then(|it| it.checked_sub(FIRST_ID)).ok_or(Refusal::Invalid)? as u32,
    )
}

fn change(handle: Handle, work: impl FnOnce(&mut Gpu) -> Result<(), Refusal>) -> Status {
    with_library(|Library { session, .. }| {
        is_well(session, handle)?;
        Ok(session.change(gpu(session, handle)?.minor, work)?)
    })
}

/// # Safety
/// `buffer` is null, or has room for all items. NVML takes no length for these lists.
unsafe fn put_list<T: Copy>(
    items: &[T],
    buffer: *mut T,
    count: Option<&mut u32>,
) -> Result<(), Status> {
    if !buffer.is_null() {
        // SAFETY: the caller vouches for the room.
        unsafe { slice::from_raw_parts_mut(buffer, items.len()) }.copy_from_slice(items);
    }
    put(count, items.len() as u32)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGpuInstanceProfileInfo(
    handle: Handle,
    index: u32,
    out: Option<&mut ProfileInfo>,
) -> Status {
    with_gpu(handle, |_, gpu| {
        let lack =
            if index < PROFILE_INDEXES { Status::NotSupported } else { Status::InvalidArgument };
        let it = gpu.profiles().into_iter().find(|it| it.index == index).ok_or(lack)?;
        let engines = [it.slices, it.slices, 0, it.has_media.into(), it.has_media.into()];
        put(
            out,
            ProfileInfo {
                id: it.id,
                has_peer_access: 0,
                slices: it.slices,
                most: it.most,
                multiprocessors: it.multiprocessors,
                engines,
                memory_mib: it.memory_mib,
            },
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(
    handle: Handle,
    id: u32,
    buffer: *mut Placement,
    count: Option<&mut u32>,
) -> Status {
    with_gpu(handle, |_, gpu| {
        let profile = gpu.profile(id)?;
        let all = Vec::from_iter(
            profile.starts().into_iter().map(|start| Placement { start, size: profile.size }),
        );
        // SAFETY: the caller has asked for the count first.
        unsafe { put_list(&all, buffer, count) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetGpuInstances(
    handle: Handle,
    profile: u32,
    buffer: *mut Handle,
    count: Option<&mut u32>,
) -> Status {
    with_gpu(handle, |_, gpu| {
        (gpu.mig_enabled == Some(true)).then_some(()).ok_or(Status::NotSupported)?;
        let own = gpu.gpu_instances.iter().filter(|it| it.profile == profile);
        // SAFETY: the caller has room for the most that the profile allows.
        unsafe { put_list(&Vec::from_iter(own.map(|it| handle_of(handle, it.id))), buffer, count) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpuInstanceGetInfo(handle: Handle, out: Option<&mut InstanceInfo>) -> Status {
    with_gpu(handle, |_, gpu| {
        let GpuInstance { id, profile, start } = instance(gpu, handle)?;
        let placement = Placement { start, size: gpu.profile(profile)?.size };
        put(out, InstanceInfo { card: Handle::new(handle.index()), id, profile, placement })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceCreateGpuInstanceWithPlacement(
    handle: Handle,
    profile: u32,
    placement: &Placement,
    out: &mut Handle,
) -> Status {
    change(handle, |gpu| {
        gpu.create_gpu_instance(profile, placement.start).map(|id| *out = handle_of(handle, id))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpuInstanceDestroy(handle: Handle) -> Status {
    sleep(DESTROYING);
    change(handle, |gpu| gpu.destroy_gpu_instance(instance(gpu, handle)?.id))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpuInstanceGetComputeInstanceProfileInfo(
    handle: Handle,
    index: u32,
    _engines: u32,
    out: Option<&mut ComputeProfileInfo>,
) -> Status {
    with_gpu(handle, |_, gpu| {
        let whole = gpu.profile(instance(gpu, handle)?.profile)?;
        let slices = *COMPUTE_SLICES.get(index as usize).ok_or(Status::InvalidArgument)?;
        (slices <= whole.slices).then_some(()).ok_or(Status::NotSupported)?;
        let multiprocessors = whole.multiprocessors * slices / whole.slices;
        put(
            out,
            ComputeProfileInfo {
                id: index,
                slices,
                most: whole.slices / slices,
                multiprocessors,
                engines: [0; 5],
            },
        )
    })
}

/// Only the compute instance that fills its GPU instance is simulated.
fn is_filling(gpu: &Gpu, handle: Handle, profile: u32) -> Result<bool, Refusal> {
    Ok(COMPUTE_SLICES.get(profile as usize)
        == Some(&gpu.profile(instance(gpu, handle)?.profile)?.slices))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpuInstanceCreateComputeInstance(
    handle: Handle,
    profile: u32,
    out: &mut Handle,
) -> Status {
    change(handle, |gpu| {
        is_filling(gpu, handle, profile)?.then_some(()).ok_or(Refusal::NotSupported)?;
        gpu.create_compute_instance(instance(gpu, handle)?.id).map(|()| *out = handle)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlGpuInstanceGetComputeInstances(
    handle: Handle,
    profile: u32,
    buffer: *mut Handle,
    count: Option<&mut u32>,
) -> Status {
    with_gpu(handle, |_, gpu| {
        let id = instance(gpu, handle)?.id;
        let exists = is_filling(gpu, handle, profile)?
            && gpu.mig_instances.iter().any(|mig| mig.gpu_instance == id);
        // SAFETY: the caller has room for the most that the profile allows.
        unsafe { put_list(exists.then_some(handle).as_slice(), buffer, count) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlComputeInstanceDestroy(handle: Handle) -> Status {
    with_library(|Library { session, .. }| {
        let card = gpu(session, handle)?;
        let (minor, id) = (card.minor, instance(card, handle)?.id);
        (!session.is_instance_in_use(card, id)).then_some(()).ok_or(Status::InUse)?;
        Ok(session.change(minor, |gpu| {
            gpu.mig_instances.retain(|mig| mig.gpu_instance != id);
            Ok(())
        })?)
    })
}
