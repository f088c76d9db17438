//! Asks NVML who uses a card.

use gpuyard_core::sharing::usage::{Process, Sample};
use nvml_wrapper::{Device, enums::device::UsedGpuMemory, error::NvmlError};

use super::raw;

/// One that both computes and draws is listed twice, with the same figure.
pub fn processes(device: &Device) -> Result<Vec<Process>, NvmlError> {
    let listed = device
        .running_compute_processes()?
        .into_iter()
        .chain(device.running_graphics_processes().unwrap_or_default());
    let mut processes = Vec::from_iter(listed.map(|process| Process {
        pid: process.pid,
        bytes: if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory { bytes } else { 0 },
    }));
    processes.sort_by_key(|process| process.pid);
    processes.dedup_by_key(|process| process.pid);
    Ok(processes)
}

pub fn samples(device: &Device, after_micros: u64) -> Result<Vec<Sample>, NvmlError> {
    let older_call = device.process_utilization_stats(after_micros).map(|samples| {
        Vec::from_iter(samples.into_iter().map(|sample| Sample {
            pid: sample.pid,
            micros: sample.timestamp,
            percents: [sample.sm_util, sample.mem_util, sample.enc_util, sample.dec_util],
        }))
    });
    let samples = match older_call {
        // Blackwell is reported to lack it.
        Err(NvmlError::NotSupported) => raw::process_samples(device, after_micros),
        samples => samples,
    };
    match samples {
        // There is no new one.
        Err(NvmlError::NotFound) => Ok(Vec::new()),
        samples => Ok(Vec::from_iter(
            samples?.into_iter().filter(|sample| sample.pid != 0 && sample.micros > after_micros),
        )),
    }
}
