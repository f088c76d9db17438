//! The NVML calls that `nvml-wrapper` lacks.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_char},
    mem,
};

use gpuyard_core::{driver::files, sharing::usage::Sample};
use libloading::Library;
use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_try},
};
use nvml_wrapper_sys::bindings::{
    NVML_GPU_FABRIC_STATE_COMPLETED, NVML_GPU_FABRIC_STATE_NOT_SUPPORTED,
    field_id::{NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX},
    nvmlDevice_t, nvmlFieldValue_t, nvmlProcessesUtilizationInfo_t, nvmlReturn_t,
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

/// Total, used, free and reserved. Drivers before 510 have only the first form of the call.
pub fn memory(device: &Device) -> [Option<u64>; 4] {
    if let Ok(memory) = device.memory_info() {
        return [memory.total, memory.used, memory.free, memory.reserved].map(Some);
    }
    let old = get(device, &device.nvml().lib().nvmlDeviceGetMemoryInfo);
    old.map_or([None; 4], |old| [Some(old.total), Some(old.used), Some(old.free), None])
}

/// Reads the fields in one call to the driver. NVLink's traffic is summed over all links.
pub fn fields<const N: usize>(device: &Device, ids: [u32; N]) -> [Option<u64>; N] {
    let Ok(get) = &device.nvml().lib().nvmlDeviceGetFieldValues else { return [None; N] };
    let is_per_link = |id| {
        [NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX].contains(&id)
    };
    // SAFETY: all zeroes is a valid field; the handle is live; NVML fills `N` fields, and each says
    // which member of its union it has set.
    unsafe {
        let mut fields = ids.map(|id| nvmlFieldValue_t {
            fieldId: id,
            scopeId: if is_per_link(id) { u32::MAX } else { 0 },
            ..mem::zeroed()
        });
        let status = get(device.handle(), N as i32, fields.as_mut_ptr());
        fields.map(|field| match (status | field.nvmlReturn, field.valueType) {
            (0, 0) => Some(field.value.dVal as u64),
            (0, 1) => Some(field.value.uiVal.into()),
            (0, 2..=4) => Some(field.value.ullVal),
            (0, 5) => field.value.siVal.try_into().ok(),
            _ => None,
        })
    }
}

/// Nothing for a card that is no vGPU.
pub(super) fn is_licensed(device: &Device) -> Option<bool> {
    let all = get(device, &device.nvml().lib().nvmlDeviceGetGridLicensableFeatures_v4)?;
    let mut features = all.gridLicensableFeatures.iter().take(all.licensableFeaturesCount as usize);
    (all.isGridLicenseSupported != 0).then(|| features.any(|feature| feature.featureState != 0))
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
pub fn remapped_rows(device: &Device) -> Result<[u32; 4], NvmlError> {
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

/// Reads the samples by `nvmlDeviceGetProcessesUtilizationInfo`, which drivers have since 550.
pub fn process_samples(device: &Device, after_micros: u64) -> Result<Vec<Sample>, NvmlError> {
    type Request = nvmlProcessesUtilizationInfo_t;
    let get = device
        .nvml()
        .lib()
        .nvmlDeviceGetProcessesUtilizationInfo
        .as_ref()
        .or(Err(NvmlError::NotSupported))?;
    let mut capacity = 256;
    // SAFETY: all zeroes is a valid sample; the handle is live; the list has the room that is stated.
    let ask = |capacity: u32| unsafe {
        let mut list = vec![mem::zeroed(); capacity as usize];
        let mut request = Request {
            version: size_of::<Request>() as u32 | 1 << 24,
            processSamplesCount: capacity,
            lastSeenTimeStamp: after_micros,
            procUtilArray: list.as_mut_ptr(),
        };
        (nvml_try(get(device.handle(), &mut request)), request.processSamplesCount, list)
    };
    loop {
        match ask(capacity) {
            (Err(NvmlError::InsufficientSize(_)), needed, _) if needed > capacity => {
                capacity = needed
            }
            (status, count, list) => {
                let samples = list.iter().take(count as usize).map(|sample| Sample {
                    pid: sample.pid,
                    micros: sample.timeStamp,
                    percents: [sample.smUtil, sample.memUtil, sample.encUtil, sample.decUtil],
                });
                return status.map(|()| samples.collect());
            }
        }
    }
}

/// The same for every `Device` of one card.
pub fn identity(device: &Device) -> usize {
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
        let library = Library::new(files::NVML).or(Err(NvmlError::LibraryNotFound))?;
        let Ok(set) = library.get::<Set>(b"nvmlDeviceSetMemoryLimits_v1") else { return Ok(false) };
        set(device.handle(), &limits)
    };
    match nvml_try(status) {
        Err(NvmlError::NotSupported | NvmlError::FunctionNotFound) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
