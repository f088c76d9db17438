//! Reads all that the metrics have of a card.

use std::{collections::BTreeMap, time::Instant};

use gpuyard_core::metrics::{Profile, Readings};
use nvml_wrapper::{
    Device,
    enum_wrappers::device::{Clock, PcieUtilCounter, TemperatureSensor},
    enums::gpm::GpmMetricId,
    error::NvmlError,
    gpm::{GpmSample, gpm_metrics_get},
};
use nvml_wrapper_sys::bindings::field_id::*;

use super::raw;

/// What one lane carries, by PCIe generation.
const GIGABITS_A_LANE: [f64; 6] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0];

/// Rates are worked out since its last reading, so each card needs its own.
#[derive(Default)]
pub(crate) struct Meter<'a> {
    profile: Option<GpmSample<'a>>,
    nvlink_kib: Option<(Instant, [f64; 2])>,
}

fn number<E>(value: Result<u32, E>) -> Option<f64> {
    value.ok().map(Into::into)
}

fn instances(card: &Device) -> BTreeMap<String, [Option<f64>; 3]> {
    let is_partitioned = card.mig_mode().is_ok_and(|mode| mode.current == 1);
    let read = |index| {
        let instance = card.mig_device_by_index(index).ok()?;
        let [_, memory @ ..] = raw::memory(&instance).map(|bytes| bytes.map(|bytes| bytes as f64));
        Some((instance.uuid().ok()?, memory))
    };
    (0..if is_partitioned { card.mig_device_count().unwrap_or(0) } else { 0 })
        .filter_map(read)
        .collect()
}

impl<'a> Meter<'a> {
    pub(crate) fn read(&mut self, device: &Device<'a>) -> Result<Readings, NvmlError> {
        // A card that has gone must read as stale, and not as one that reports nothing.
        device.uuid()?;
        let [
            memory_celsius,
            correctable_pages,
            uncorrectable_pages,
            links,
            link_speed,
            received,
            sent,
        ] = raw::fields(
            device,
            [
                NVML_FI_DEV_MEMORY_TEMP,
                NVML_FI_DEV_RETIRED_SBE,
                NVML_FI_DEV_RETIRED_DBE,
                NVML_FI_DEV_NVLINK_LINK_COUNT,
                NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON,
                NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
                NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
            ],
        )
        .map(|field| field.map(|value| value as f64));
        let links = links.filter(|&count| count > 0.0);
        let [nvlink_rx_kib_a_second, nvlink_tx_kib_a_second] =
            self.nvlink_rates(links.and(received.zip(sent)));
        let (busy, bar1, rows) = (
            device.utilization_rates().ok(),
            device.bar1_memory_info().ok(),
            raw::remapped_rows(device).ok(),
        );
        let [total_bytes, used_bytes, free_bytes, reserved_bytes] =
            raw::memory(device).map(|bytes| bytes.map(|bytes| bytes as f64));
        let lane = device
            .current_pcie_link_gen()
            .ok()
            .and_then(|generation| GIGABITS_A_LANE.get((generation as usize).checked_sub(1)?));
        Ok(Readings {
            sm_mhz: number(device.clock_info(Clock::SM)),
            memory_mhz: number(device.clock_info(Clock::Memory)),
            graphics_mhz: number(device.clock_info(Clock::Graphics)),
            video_mhz: number(device.clock_info(Clock::Video)),
            celsius: number(device.temperature(TemperatureSensor::Gpu)),
            // A card without that sensor may say 0.
            memory_celsius: memory_celsius.filter(|&celsius| celsius > 0.0),
            milliwatts: number(device.power_usage()),
            millijoules: device.total_energy_consumption().ok().map(|energy| energy as f64),
            busy_percent: busy.as_ref().map(|busy| busy.gpu.into()),
            memory_busy_percent: busy.map(|busy| busy.memory.into()),
            encoder_percent: number(device.encoder_utilization().map(|busy| busy.utilization)),
            decoder_percent: number(device.decoder_utilization().map(|busy| busy.utilization)),
            total_bytes,
            used_bytes,
            free_bytes,
            reserved_bytes,
            bar1_total_bytes: bar1.as_ref().map(|bar1| bar1.total as f64),
            bar1_used_bytes: bar1.map(|bar1| bar1.used as f64),
            pcie_replays: number(device.pcie_replay_counter()),
            pcie_link_bits_a_second: lane
                .zip(number(device.current_pcie_link_width()))
                .map(|(lane, lanes)| lane * lanes * 1e9),
            pcie_rx_kb_a_second: number(device.pcie_throughput(PcieUtilCounter::Receive)),
            pcie_tx_kb_a_second: number(device.pcie_throughput(PcieUtilCounter::Send)),
            nvlink_megabytes_a_second: links.zip(link_speed).map(|(links, speed)| links * speed),
            nvlink_rx_kib_a_second,
            nvlink_tx_kib_a_second,
            correctable_rows: rows.map(|rows| rows[0].into()),
            uncorrectable_rows: rows.map(|rows| rows[1].into()),
            remap_failed: rows.map(|rows| rows[3].into()),
            correctable_pages,
            uncorrectable_pages,
            is_licensed: raw::is_licensed(device).map(Into::into),
            profile: self.profile(device).unwrap_or_default(),
            instances: instances(device),
        })
    }

    fn nvlink_rates(&mut self, kib: Option<(f64, f64)>) -> [Option<f64>; 2] {
        let before =
            std::mem::replace(&mut self.nvlink_kib, kib.map(|kib| (Instant::now(), kib.into())));
        [0, 1].map(|way| {
            let ((then, before), (now, after)) = before.zip(self.nvlink_kib)?;
            (after[way] >= before[way])
                .then(|| ((after[way] - before[way]) / (now - then).as_secs_f64()).round())
        })
    }

    fn profile(&mut self, device: &Device<'a>) -> Option<Profile> {
        use GpmMetricId::{AnyTensorUtil, DramBwUtil, GraphicsUtil, PcieRxPerSec, PcieTxPerSec};
        let sample = device.gpm_support().ok()?.then(|| device.gpm_sample().ok())?;
        let before = std::mem::replace(&mut self.profile, sample)?;
        let wanted = [GraphicsUtil, AnyTensorUtil, DramBwUtil, PcieTxPerSec, PcieRxPerSec];
        let results =
            gpm_metrics_get(device.nvml(), &before, self.profile.as_ref()?, &wanted).ok()?;
        let value = |at: usize| Some(results.get(at)?.as_ref().ok()?.value);
        Some(Profile {
            engine_percent: value(0),
            tensor_percent: value(1),
            dram_percent: value(2),
            pcie_tx_mib_a_second: value(3),
            pcie_rx_mib_a_second: value(4),
        })
    }
}
