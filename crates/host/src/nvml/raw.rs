//! The NVML calls that `nvml-wrapper` lacks.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_char},
    mem,
};

use gpuyard_core::driver;
use libloading::Library;
use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_try},
};
use nvml_wrapper_sys::bindings::{
    NVML_GPU_FABRIC_STATE_COMPLETED, NVML_GPU_FABRIC_STATE_NOT_SUPPORTED, nvmlDevice_t,
    nvmlReturn_t,
};

type Getter<T> = unsafe extern "C" fn(nvmlDevice_t, *mut T) -> nvmlReturn_t;

/// `T` is always one of NVML's plain C types.
fn get<T: Copy, E>(device: &Device, getter: &Result<Getter<T>, E>) -> Option<T> {
    let getter = getter.as_ref().ok()?;
    // SAFETY: all zeroes is a valid `T`; the handle is live while `device` is; NVML writes one `T`.
    unsafe {
        let mut value = mem::zeroed();
        (getter(device.handle(), &mut value) == 0).then_some(value)
    }
}

/// Drivers before 510 have only this form of the call.
pub(super) fn total_memory(device: &Device) -> Option<u64> {
    Some(get(device, &device.nvml().lib().nvmlDeviceGetMemoryInfo)?.total)
}

/// A MIG device's GPU instance and compute instance.
pub(super) fn instance_ids(device: &Device) -> Option<(u32, u32)> {
    let library = device.nvml().lib();
    get(device, &library.nvmlDeviceGetGpuInstanceId)
        .zip(get(device, &library.nvmlDeviceGetComputeInstanceId))
}

pub(super) fn clique(device: &Device) -> Option<String> {
    let fabric = get(device, &device.nvml().lib().nvmlDeviceGetGpuFabricInfo)?;
    // An NVSwitch machine that stands alone completes too, with a cluster UUID of zeroes.
    let joined = u32::from(fabric.state) == NVML_GPU_FABRIC_STATE_COMPLETED && fabric.status == 0;
    (joined && fabric.clusterUuid != [0; 16]).then(|| {
        let hex = format!("{:032x}", u128::from_be_bytes(fabric.clusterUuid));
        let uuid = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-");
        format!("{uuid}.{}", fabric.cliqueId)
    })
}

pub(super) fn fabric_readiness(device: &Device) -> Option<Result<(), String>> {
    let fabric = get(device, &device.nvml().lib().nvmlDeviceGetGpuFabricInfo)?;
    match u32::from(fabric.state) {
        NVML_GPU_FABRIC_STATE_NOT_SUPPORTED => None,
        NVML_GPU_FABRIC_STATE_COMPLETED => Some(
            nvml_try(fabric.status)
                .map_err(|error| format!("it has failed to join the NVLink fabric: {error}")),
        ),
        _ => Some(Err("it has not joined the NVLink fabric yet".into())),
    }
}

/// Those for correctable and for uncorrectable errors, whether one is pending, and whether one failed.
pub(super) fn remapped_rows(device: &Device) -> Result<[u32; 4], NvmlError> {
    let get = device
        .nvml()
        .lib()
        .nvmlDeviceGetRemappedRows
        .as_ref()
        .or(Err(NvmlError::FunctionNotFound))?;
    let mut rows = [0; 4];
    let [correctable, uncorrectable, pending, failed] = &mut rows;
    // SAFETY: the handle is live while `device` is, and NVML writes one number to each pointer.
    nvml_try(unsafe { get(device.handle(), correctable, uncorrectable, pending, failed) })?;
    Ok(rows)
}

/// The same for every `Device` of one card.
pub(super) fn identity(device: &Device) -> usize {
    // SAFETY: the handle is only compared.
    unsafe { device.handle() }.addr()
}

/// False where the driver has no such call, or the card or the kernel cannot do it.
pub(crate) fn cap_cgroup(device: &Device, path: &str, bytes: u64) -> Result<bool, NvmlError> {
    #[repr(C)]
    struct Limits {
        cgroup: *const c_char,
        soft: u64,
        hard: u64,
    }
    type Set = unsafe extern "C" fn(nvmlDevice_t, &Limits) -> nvmlReturn_t;
    let path = CString::new(path)?;
    // Below the soft limit, memory is the cgroup's by right. Above it, the driver may evict.
    let limits = Limits { cgroup: path.as_ptr(), soft: bytes, hard: bytes };
    // SAFETY: NVML is loaded already, the signature is the one in nvml.h, and the handle is live.
    let status = unsafe {
        let library = Library::new(driver::NVML).or(Err(NvmlError::LibraryNotFound))?;
        let Ok(set) = library.get::<Set>(b"nvmlDeviceSetMemoryLimits_v1") else { return Ok(false) };
        set(device.handle(), &limits)
    };
    match nvml_try(status) {
        Err(NvmlError::NotSupported | NvmlError::FunctionNotFound) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
