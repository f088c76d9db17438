//! Lists a card's MIG profiles and GPU instances, and makes and destroys the latter.

#![allow(unsafe_code)]

use std::{mem, ptr};

use gpuyard_core::model::{
    gpu::MigShape,
    mig::{Geometry, GpuInstance, Partition, Profile},
    units::Mib,
};
use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_try},
};
use nvml_wrapper_sys::bindings::{
    nvmlComputeInstance_t, nvmlComputeInstanceProfileInfo_t, nvmlGpuInstance_t,
    nvmlGpuInstanceInfo_t, nvmlGpuInstancePlacement_t, nvmlGpuInstanceProfileInfo_t,
};

use super::raw;

/// More than any driver has of profiles, or of one profile's places or instances.
const MOST: usize = 64;

/// Calls one of NVML's functions. It must stand in an `unsafe` block.
macro_rules! call {
    ($card:expr, $name:ident($($argument:expr),*)) => {
        match &$card.nvml().lib().$name {
            Ok(function) => nvml_try(function($($argument),*)),
            Err(_) => Err(NvmlError::FunctionNotFound),
        }
    };
}

/// The indexes have gaps, and end where NVML calls one invalid.
fn by_index<T>(get: impl Fn(u32) -> Result<T, NvmlError>) -> impl Iterator<Item = T> {
    (0..MOST as u32).map(get).take_while(|it| !matches!(it, Err(NvmlError::InvalidArg))).flatten()
}

/// Profiles for graphics, or without media engines, come later, under the names of the plain ones.
fn profiles(card: &Device) -> Vec<Profile> {
    let card_mib = Mib(raw::memory(card)[0].unwrap_or(0) >> 20);
    // SAFETY: all zeroes is valid for both types; the handle is live; the list has room for all places.
    let read = |index| unsafe {
        let (mut info, mut count): (nvmlGpuInstanceProfileInfo_t, _) = (mem::zeroed(), MOST as u32);
        call!(card, nvmlDeviceGetGpuInstanceProfileInfo(card.handle(), index, &mut info))?;
        let mut places: [nvmlGpuInstancePlacement_t; MOST] = mem::zeroed();
        call!(
            card,
            nvmlDeviceGetGpuInstancePossiblePlacements_v2(
                card.handle(),
                info.id,
                places.as_mut_ptr(),
                &mut count
            )
        )?;
        Ok((info, places[..MOST.min(count as usize)].to_vec()))
    };
    let profile =
        |(info, places): (nvmlGpuInstanceProfileInfo_t, Vec<nvmlGpuInstancePlacement_t>)| {
            let (memory, slices) = (Mib(info.memorySizeMB), info.sliceCount);
            // Of the profiles with the optical-flow engine, only those that a card has once are `+me`.
            let ofa_engines = info.ofaCount * u32::from(info.instanceCount == 1);
            let shape = MigShape {
                memory,
                gpu_slices: slices,
                compute_slices: slices,
                ofa_engines,
                ..MigShape::default()
            };
            let (name, starts) = (
                shape.profile(card_mib, "").parse().ok()?,
                places.iter().map(|it| it.start).collect(),
            );
            Some(Profile { name, id: info.id, memory, size: places.first()?.size, starts })
        };
    by_index(read).filter_map(profile).collect()
}

/// A GPU instance with no compute instance is no MIG device, so only this finds it.
fn gpu_instances(
    card: &Device,
    profiles: &[Profile],
) -> Result<Vec<(nvmlGpuInstance_t, GpuInstance)>, NvmlError> {
    let mut found = Vec::new();
    for &Profile { name, id, memory, size, .. } in profiles {
        let (mut handles, mut count) = ([ptr::null_mut(); MOST], 0);
        // SAFETY: the card's handle is live, and the list has room for all instances of a profile.
        unsafe {
            call!(
                card,
                nvmlDeviceGetGpuInstances(card.handle(), id, handles.as_mut_ptr(), &mut count)
            )
        }?;
        for &handle in handles.iter().take(count as usize) {
            // SAFETY: all zeroes is valid for it, and NVML has just given the handle.
            let info = unsafe {
                let mut info: nvmlGpuInstanceInfo_t = mem::zeroed();
                call!(card, nvmlGpuInstanceGetInfo(handle, &mut info)).map(|()| info)
            }?;
            let partition = Partition { start: info.placement.start, size, profile: name, memory };
            found.push((handle, GpuInstance { id: info.id, partition }));
        }
    }
    Ok(found)
}

/// Empty for a card that has no MIG, and for a caller who may not list its instances.
pub fn geometry(card: &Device) -> Geometry {
    let read = || {
        let (mode, all) = (card.mig_mode()?, profiles(card));
        let found = if mode.current == 1 { gpu_instances(card, &all)? } else { Vec::new() };
        let is_first =
            |profile: &&Profile| all.iter().find(|it| it.name == profile.name) == Some(profile);
        Ok::<_, NvmlError>(Geometry {
            profiles: all.iter().filter(is_first).cloned().collect(),
            gpu_instances: found.into_iter().map(|(_, instance)| instance).collect(),
            is_switch_pending: mode.pending != mode.current,
        })
    };
    read().unwrap_or_default()
}

fn find(
    card: &Device,
    profiles: &[Profile],
    partition: Partition,
) -> Result<Option<nvmlGpuInstance_t>, NvmlError> {
    Ok(gpu_instances(card, profiles)?
        .into_iter()
        .find(|(_, it)| it.partition == partition)
        .map(|(handle, _)| handle))
}

fn compute_profiles(
    card: &Device,
    instance: nvmlGpuInstance_t,
) -> impl Iterator<Item = nvmlComputeInstanceProfileInfo_t> {
    // SAFETY: all zeroes is valid for it, and the handle is of an instance that exists.
    by_index(move |index| unsafe {
        let mut info = mem::zeroed();
        call!(card, nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, index, 0, &mut info))
            .map(|()| info)
    })
}

fn compute_instances(
    card: &Device,
    instance: nvmlGpuInstance_t,
) -> Result<Vec<nvmlComputeInstance_t>, NvmlError> {
    let mut found = Vec::new();
    for profile in compute_profiles(card, instance) {
        let (mut handles, mut count) = ([ptr::null_mut(); MOST], 0);
        // SAFETY: the handle is of an instance that exists, and the list has room for all of a profile.
        unsafe {
            call!(
                card,
                nvmlGpuInstanceGetComputeInstances(
                    instance,
                    profile.id,
                    handles.as_mut_ptr(),
                    &mut count
                )
            )
        }?;
        found.extend(handles.iter().take(count as usize));
    }
    Ok(found)
}

/// Makes the GPU instance and one compute instance that fills it, or whichever is missing.
pub fn create(card: &Device, partition: Partition) -> Result<(), NvmlError> {
    let profiles = profiles(card);
    let profile =
        profiles.iter().find(|it| it.name == partition.profile).ok_or(NvmlError::NotSupported)?;
    let mut instance = find(card, &profiles, partition)?.unwrap_or(ptr::null_mut());
    if instance.is_null() {
        let place = nvmlGpuInstancePlacement_t { start: partition.start, size: partition.size };
        // SAFETY: the card's handle is live, and NVML writes one handle.
        unsafe {
            call!(
                card,
                nvmlDeviceCreateGpuInstanceWithPlacement(
                    card.handle(),
                    profile.id,
                    &place,
                    &mut instance
                )
            )
        }?;
    }
    if compute_instances(card, instance)?.is_empty() {
        let filling = compute_profiles(card, instance)
            .max_by_key(|it| (it.sliceCount, it.multiprocessorCount));
        let (id, mut made) = (filling.ok_or(NvmlError::NotSupported)?.id, ptr::null_mut());
        // SAFETY: the handle is of an instance that exists, and NVML writes one handle.
        unsafe { call!(card, nvmlGpuInstanceCreateComputeInstance(instance, id, &mut made)) }?;
    }
    Ok(())
}

/// The driver refuses while a process uses the instance.
pub fn destroy(card: &Device, partition: Partition) -> Result<(), NvmlError> {
    let Some(instance) = find(card, &profiles(card), partition)? else { return Ok(()) };
    for compute in compute_instances(card, instance)? {
        // SAFETY: NVML has just given the handle, which is not used again.
        unsafe { call!(card, nvmlComputeInstanceDestroy(compute)) }?;
    }
    // SAFETY: likewise.
    unsafe { call!(card, nvmlGpuInstanceDestroy(instance)) }
}
