//! Sensors and counters: the card's readings at rest, raised by the kernels that run on it.

use std::{thread::sleep, time::Duration};

use gpuyard_sim::{card::SAMPLE_PERIOD, library::Session, live, machine::Gpu, readings::Readings};

use crate::{
    put,
    types::{Handle, Memory, Metrics, Status},
    with_gpu,
};

/// The real call counts bytes for this long.
const PCIE_WINDOW: Duration = Duration::from_millis(20);

/// Percent of the last second.
fn load(session: &Session, gpu: &Gpu) -> u32 {
    let samples =
        session.with_card(gpu, |card| card.samples_after(live::now() - 5 * SAMPLE_PERIOD));
    (samples.iter().map(|sample| sample.percent).sum::<u64>() / 5) as u32
}

fn answer<T>(
    handle: Handle,
    out: Option<&mut T>,
    read: impl FnOnce(&Readings) -> Option<T>,
) -> Status {
    with_gpu(handle, |_, gpu| put(out, read(&gpu.readings).ok_or(Status::NotSupported)?))
}

fn under_load<T>(
    handle: Handle,
    out: Option<&mut T>,
    read: impl FnOnce(&Readings, u32) -> Option<T>,
) -> Status {
    with_gpu(handle, |session, gpu| {
        put(out, read(&gpu.readings, load(session, gpu)).ok_or(Status::NotSupported)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetClockInfo(
    handle: Handle,
    clock: u32,
    out: Option<&mut u32>,
) -> Status {
    answer(handle, out, |readings| *readings.mhz.get(clock as usize)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetTemperature(
    handle: Handle,
    _sensor: u32,
    out: Option<&mut u32>,
) -> Status {
    under_load(handle, out, |readings, load| Some(readings.celsius? + load * 2 / 5))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPowerUsage(handle: Handle, out: Option<&mut u32>) -> Status {
    under_load(handle, out, |readings, load| {
        Some(readings.milliwatts? / 25 * load + readings.milliwatts?)
    })
}

/// Volta was the first to count it. As if it had idled since the start of the month.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetTotalEnergyConsumption(
    handle: Handle,
    out: Option<&mut u64>,
) -> Status {
    with_gpu(handle, |_, gpu| {
        let milliwatts = gpu
            .readings
            .milliwatts
            .filter(|_| gpu.compute_capability.0 >= 7)
            .ok_or(Status::NotSupported)?;
        put(out, u64::from(milliwatts) * (live::now() / 1_000_000_000 % 2_592_000))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetUtilizationRates(
    handle: Handle,
    out: Option<&mut [u32; 2]>,
) -> Status {
    under_load(handle, out, |readings, load| {
        Some([readings.percents[0]?.max(load), readings.percents[1]?.max(load / 2)])
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetEncoderUtilization(
    handle: Handle,
    out: Option<&mut u32>,
    _period: Option<&mut u32>,
) -> Status {
    answer(handle, out, |readings| readings.percents[2])
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetDecoderUtilization(
    handle: Handle,
    out: Option<&mut u32>,
    _period: Option<&mut u32>,
) -> Status {
    answer(handle, out, |readings| readings.percents[3])
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetBAR1MemoryInfo(handle: Handle, out: Option<&mut Memory>) -> Status {
    answer(handle, out, |readings| {
        let [total, used] = <[u32; 2]>::from(readings.bar1_mib?).map(|mib| u64::from(mib) << 20);
        Some(Memory { total, free: total.saturating_sub(used), used })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCurrPcieLinkGeneration(
    handle: Handle,
    out: Option<&mut u32>,
) -> Status {
    answer(handle, out, |readings| readings.pcie_generation)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCurrPcieLinkWidth(handle: Handle, out: Option<&mut u32>) -> Status {
    answer(handle, out, |readings| readings.pcie_lanes)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPcieReplayCounter(handle: Handle, out: Option<&mut u32>) -> Status {
    answer(handle, out, |readings| readings.pcie_replays)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPcieThroughput(
    handle: Handle,
    way: u32,
    out: Option<&mut u32>,
) -> Status {
    sleep(PCIE_WINDOW);
    answer(handle, out, |readings| *readings.pcie_kb.get(way as usize)?)
}

/// The structure is a version and a flag.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpmQueryDeviceSupport(handle: Handle, out: &mut [u32; 2]) -> Status {
    with_gpu(handle, |_, gpu| put(Some(&mut out[1]), (gpu.compute_capability.0 >= 9).into()))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpmSampleAlloc(out: &mut *mut u32) -> Status {
    *out = Box::into_raw(Box::new(0));
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpmSampleFree(_sample: Option<Box<u32>>) -> Status {
    Status::Success
}

/// A sample is the card's load.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpmSampleGet(handle: Handle, sample: Option<&mut u32>) -> Status {
    under_load(handle, sample, |readings, load| Some(readings.percents[0]?.max(load)))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlGpmMetricsGet(request: &mut Metrics) -> Status {
    const GRAPHICS: u32 = 1;
    let load = f64::from(*request.samples[0] + *request.samples[1]) / 2.0;
    for metric in request.metrics.iter_mut().take(request.count as usize) {
        (metric.status, metric.names) = (Status::Success as u32, [c"simulated".as_ptr(); 3]);
        metric.value = if metric.id == GRAPHICS { load } else { load / 2.0 };
    }
    Status::Success
}
