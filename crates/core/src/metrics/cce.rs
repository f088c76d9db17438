//! Huawei CCE's names. All are gauges there.

use super::{
    CardUse, MIB, OfCard, OfContainer, Snapshot, flag, pod_labels,
    text::{Kind::Gauge, Labels, Text},
};

#[rustfmt::skip]
const CARD: &[(&str, &str, OfCard)] = &[
    ("cce_gpu_utilization", "Percent of the time that a kernel ran.", |c| c.readings.busy_percent),
    ("cce_gpu_memory_utilization", "Percent of the memory that is used.", |c| Some(100.0 * c.readings.used_bytes? / c.readings.total_bytes?)),
    ("cce_gpu_encoder_utilization", "Percent of the time that the encoder was busy.", |c| c.readings.encoder_percent),
    ("cce_gpu_decoder_utilization", "Percent of the time that the decoder was busy.", |c| c.readings.decoder_percent),
    ("cce_gpu_memory_used", "Used memory, in bytes.", |c| c.readings.used_bytes),
    ("cce_gpu_memory_total", "All memory, in bytes.", |c| c.readings.total_bytes),
    ("cce_gpu_memory_free", "Free memory, in bytes.", |c| c.readings.free_bytes),
    ("cce_gpu_bar1_memory_used", "Used BAR1 memory, in bytes.", |c| c.readings.bar1_used_bytes),
    ("cce_gpu_bar1_memory_total", "All BAR1 memory, in bytes.", |c| c.readings.bar1_total_bytes),
    ("cce_gpu_clock", "Clock of the multiprocessors, in MHz.", |c| c.readings.sm_mhz),
    ("cce_gpu_memory_clock", "Clock of the memory, in MHz.", |c| c.readings.memory_mhz),
    ("cce_gpu_graphics_clock", "Graphics clock, in MHz.", |c| c.readings.graphics_mhz),
    ("cce_gpu_video_clock", "Video clock, in MHz.", |c| c.readings.video_mhz),
    ("cce_gpu_temperature", "Temperature of the chip, in degrees Celsius.", |c| c.readings.celsius),
    ("cce_gpu_power_usage", "Power drawn, in mW.", |c| c.readings.milliwatts),
    ("cce_gpu_total_energy_consumption", "Energy used since the driver was loaded, in mJ.", |c| c.readings.millijoules),
    ("cce_gpu_pcie_link_bandwidth", "Speed of the PCIe link, in bit/s.", |c| c.readings.pcie_link_bits_a_second),
    ("cce_gpu_nvlink_bandwidth", "Speed of all NVLinks, in Gbit/s.", |c| Some(c.readings.nvlink_megabytes_a_second? * 8.0 / 1000.0)),
    ("cce_gpu_pcie_throughput_rx", "Received over PCIe, in KB/s.", |c| c.readings.pcie_rx_kb_a_second),
    ("cce_gpu_pcie_throughput_tx", "Sent over PCIe, in KB/s.", |c| c.readings.pcie_tx_kb_a_second),
    ("cce_gpu_nvlink_utilization_counter_rx", "Received over NVLink, in KB/s.", |c| c.readings.nvlink_rx_kib_a_second),
    ("cce_gpu_nvlink_utilization_counter_tx", "Sent over NVLink, in KB/s.", |c| c.readings.nvlink_tx_kib_a_second),
    ("cce_gpu_retired_pages_sbe", "Pages retired for single-bit errors.", |c| c.readings.correctable_pages),
    ("cce_gpu_retired_pages_dbe", "Pages retired for double-bit errors.", |c| c.readings.uncorrectable_pages),
    ("gpu_schedule_policy", "0 memory isolated, 1 memory and compute isolated, 2 not shared.", |c| Some(policy(c))),
    ("xgpu_device_health", "0 healthy, 1 not.", |c| flag(c.is_faulty)),
];

/// The names are in the order of a process's percents.
const PROCESS: [(&str, &str); 4] = [
    ("cce_gpu_utilization_process", "Percent of the time that its kernels ran."),
    ("cce_gpu_encoder_utilization_process", "Percent of the time that it used the encoder."),
    ("cce_gpu_decoder_utilization_process", "Percent of the time that it used the decoder."),
    ("cce_gpu_memory_utilization_process", "Percent of the card's memory that it holds."),
];

#[rustfmt::skip]
const SHARE: &[(&str, &str, OfContainer)] = &[
    ("xgpu_memory_total", "The share's memory, in bytes.", |c| Some(c.granted.0 as f64 * MIB)),
    ("xgpu_memory_used", "What it holds of that, in bytes.", |c| c.used_bytes),
    ("xgpu_core_percentage_total", "Percent of the card's time that is reserved for it.", |c| c.granted_percent.map(Into::into)),
    ("xgpu_core_percentage_used", "Percent of the card's time that its kernels ran.", |c| c.used_percent),
];

fn policy(card: &CardUse) -> f64 {
    let shares = card.containers.iter().filter_map(|container| container.allocation.share());
    shares.map(|share| share.compute > 0).max().map_or(2.0, Into::into)
}

pub(super) fn write(text: &mut Text, snapshot: &Snapshot) {
    let (mut cards, mut processes, mut shares) = (Vec::new(), Vec::new(), Vec::new());
    for card in &snapshot.cards {
        let labels =
            Labels::default().with("gpu_index", card.gpu.index).with("node", snapshot.node);
        let of_pod = |allocation| labels.clone().and(pod_labels(allocation));
        processes.extend(
            card.processes
                .iter()
                .map(|process| (of_pod(process.allocation).with("pid", process.pid), process)),
        );
        let shared = card.containers.iter().filter(|container| container.allocation.is_share());
        shares.extend(
            shared
                .enumerate()
                .map(|(at, share)| (of_pod(Some(share.allocation)).with("xgpu_index", at), share)),
        );
        cards.push((labels, card));
    }
    for &(name, help, read) in CARD {
        text.family(name, Gauge, help, cards.iter().map(|(labels, card)| (labels, read(card))));
    }
    for (at, (name, help)) in PROCESS.into_iter().enumerate() {
        text.family(
            name,
            Gauge,
            help,
            processes.iter().map(|(labels, process)| (labels, process.percents[at])),
        );
    }
    for &(name, help, read) in SHARE {
        text.family(name, Gauge, help, shares.iter().map(|(labels, share)| (labels, read(share))));
    }
}
