//! dcgm-exporter's default names, units and labels.

use std::{borrow::Cow, collections::BTreeMap};

use super::{
    CardUse, MIB, Readings, Row, Snapshot, pod_labels,
    text::{
        Kind::{Counter, Gauge},
        Labels, Text,
    },
};
use crate::{
    health::xid,
    model::{device::Offer, gpu::MigInstance},
};

type OfReadings = fn(&Readings) -> Option<f64>;

fn mib(bytes: Option<f64>) -> Option<f64> {
    Some((bytes? / MIB).floor())
}

#[rustfmt::skip]
const ROWS: &[Row<OfReadings>] = &[
    ("DCGM_FI_DEV_SM_CLOCK", Gauge, "Clock of the multiprocessors, in MHz.", |r| r.sm_mhz),
    ("DCGM_FI_DEV_MEM_CLOCK", Gauge, "Clock of the memory, in MHz.", |r| r.memory_mhz),
    ("DCGM_FI_DEV_GPU_TEMP", Gauge, "Temperature of the chip, in degrees Celsius.", |r| r.celsius),
    ("DCGM_FI_DEV_MEMORY_TEMP", Gauge, "Temperature of the memory, in degrees Celsius.", |r| r.memory_celsius),
    ("DCGM_FI_DEV_POWER_USAGE", Gauge, "Power drawn, in W.", |r| Some(r.milliwatts? / 1000.0)),
    ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", Counter, "Energy used since the driver was loaded, in mJ.", |r| r.millijoules),
    ("DCGM_FI_DEV_GPU_UTIL", Gauge, "Percent of the time that a kernel ran.", |r| r.busy_percent),
    ("DCGM_FI_DEV_MEM_COPY_UTIL", Gauge, "Percent of the time that memory was read or written.", |r| r.memory_busy_percent),
    ("DCGM_FI_DEV_ENC_UTIL", Gauge, "Percent of the time that the encoder was busy.", |r| r.encoder_percent),
    ("DCGM_FI_DEV_DEC_UTIL", Gauge, "Percent of the time that the decoder was busy.", |r| r.decoder_percent),
    ("DCGM_FI_DEV_FB_FREE", Gauge, "Free memory, in MiB.", |r| mib(r.free_bytes)),
    ("DCGM_FI_DEV_FB_USED", Gauge, "Used memory, in MiB.", |r| mib(r.used_bytes)),
    ("DCGM_FI_DEV_FB_RESERVED", Gauge, "Memory that the driver keeps, in MiB.", |r| mib(r.reserved_bytes)),
    ("DCGM_FI_DEV_PCIE_REPLAY_COUNTER", Counter, "PCIe packets that were sent again.", |r| r.pcie_replays),
    // A rate, though its type says otherwise there too.
    ("DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", Counter, "Traffic on all NVLinks in both directions, in MB/s.",
        |r| Some(((r.nvlink_rx_kib_a_second? + r.nvlink_tx_kib_a_second?) / 1000.0).floor())),
    ("DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS", Counter, "Rows remapped for correctable errors.", |r| r.correctable_rows),
    ("DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", Counter, "Rows remapped for uncorrectable errors.", |r| r.uncorrectable_rows),
    ("DCGM_FI_DEV_ROW_REMAP_FAILURE", Gauge, "1 if a row could not be remapped.", |r| r.remap_failed),
    ("DCGM_FI_DEV_VGPU_LICENSE_STATUS", Gauge, "1 if a vGPU has its licence.", |r| r.is_licensed),
    ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", Gauge, "Part of the time that the graphics engine was active.", |r| Some(r.profile.engine_percent? / 100.0)),
    ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", Gauge, "Part of the time that the tensor cores were active.", |r| Some(r.profile.tensor_percent? / 100.0)),
    ("DCGM_FI_PROF_DRAM_ACTIVE", Gauge, "Part of the memory's bandwidth that was used.", |r| Some(r.profile.dram_percent? / 100.0)),
    ("DCGM_FI_PROF_PCIE_TX_BYTES", Gauge, "Bytes sent over PCIe each second.", |r| Some(r.profile.pcie_tx_mib_a_second? * MIB)),
    ("DCGM_FI_PROF_PCIE_RX_BYTES", Gauge, "Bytes received over PCIe each second.", |r| Some(r.profile.pcie_rx_mib_a_second? * MIB)),
];

/// What has a series: a card, or else each of its GPU instances, with the card's readings but for memory.
fn subjects<'a>(snapshot: &Snapshot, card: &'a CardUse) -> Vec<(Labels, Cow<'a, Readings>)> {
    if !card.is_partitioned {
        return vec![(labels(snapshot, card, None), Cow::Borrowed(card.readings))];
    }
    let instances =
        BTreeMap::from_iter(card.gpu.mig_instances.iter().rev().map(|mig| (mig.gpu_instance, mig)));
    let subject = |(id, mig): (u32, &MigInstance)| {
        let [used_bytes, free_bytes, reserved_bytes] =
            card.readings.instances.get(&*mig.uuid).copied().unwrap_or_default();
        // That of the GPU instance, without the compute instance's part.
        let profile = mig.profile.split_once("c.").map_or(&*mig.profile, |(_, rest)| rest);
        (
            labels(snapshot, card, Some(mig)).with("GPU_I_PROFILE", profile).with("GPU_I_ID", id),
            Cow::Owned(Readings {
                used_bytes,
                free_bytes,
                reserved_bytes,
                ..card.readings.clone()
            }),
        )
    };
    instances.into_iter().map(subject).collect()
}

/// What several pods use has one series and no pod, so that sums over cards stay right.
fn labels(
    snapshot: &Snapshot,
    CardUse { gpu, containers, .. }: &CardUse,
    mig: Option<&MigInstance>,
) -> Labels {
    let holder =
        containers.iter().map(|container| container.allocation).find(|allocation| match mig {
            Some(mig) => {
                allocation.instance_on(gpu) == Some(mig) && allocation.kind() == Offer::Mig
            }
            None => allocation.kind() == Offer::Whole,
        });
    Labels::default()
        .with("gpu", gpu.index)
        .with("UUID", &gpu.uuid)
        .with("pci_bus_id", format_args!("{:0>16}", gpu.pci.to_uppercase()))
        // dcgm-exporter puts the index here, although the node in /dev has the minor.
        .with("device", format_args!("nvidia{}", gpu.index))
        .with("modelName", &gpu.name)
        // It was renamed, and dashboards have either.
        .and([("Hostname", snapshot.node), ("hostname", snapshot.node)])
        .with("DCGM_FI_DRIVER_VERSION", &snapshot.driver_version)
        .and(pod_labels(holder))
}

pub(super) fn write(text: &mut Text, snapshot: &Snapshot) {
    let cards = Vec::from_iter(snapshot.cards.iter().flat_map(|card| {
        subjects(snapshot, card).into_iter().map(move |(labels, readings)| (labels, readings, card))
    }));
    for &(name, kind, help, read) in ROWS {
        text.family(
            name,
            kind,
            help,
            cards.iter().map(|(labels, readings, _)| (labels, read(readings))),
        );
    }
    let xids = Vec::from_iter(cards.into_iter().map(|(labels, _, card)| {
        let (code, meaning) =
            card.last_xid.map_or((0, "No Error"), |code| (code, xid::describe(code).meaning));
        (labels.with("err_code", code).with("err_msg", meaning), code)
    }));
    let series = xids.iter().map(|(labels, code)| (labels, Some((*code).into())));
    text.family(
        "DCGM_FI_DEV_XID_ERRORS",
        Gauge,
        "The latest Xid, or 0 once it has passed.",
        series,
    );
}
