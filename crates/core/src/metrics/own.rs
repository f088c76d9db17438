//! gpuyard's own names, by Prometheus's conventions.

use super::{
    MIB, OfCard, OfContainer, Row, Snapshot, flag, pod_labels,
    text::{
        Kind::{Counter, Gauge},
        Labels, Text,
    },
};
use crate::model::device::Offer;

#[rustfmt::skip]
const CARD: &[Row<OfCard>] = &[
    ("gpuyard_gpu_healthy", Gauge, "0 while the card has a fault.", |c| flag(!c.is_faulty)),
    ("gpuyard_gpu_offered", Gauge, "1 while pods can be given the card.", |c| flag(c.is_offered)),
    ("gpuyard_gpu_memory_sellable_bytes", Gauge, "Its memory less the driver's reserve.", |c| c.gpu.memory.map(|_| c.gpu.sellable().0 as f64 * MIB)),
    ("gpuyard_gpu_readings_stale", Gauge, "1 while the driver gives no fresh readings.", |c| flag(c.is_stale)),
    ("gpuyard_gpu_readings_timestamp_seconds", Gauge, "When the card was last read.", |c| c.read_at),
];

#[rustfmt::skip]
const CONTAINER: &[Row<OfContainer>] = &[
    ("gpuyard_container_granted_gpus", Gauge, "Part of the card that it is billed for.", |c| Some(c.gpus)),
    ("gpuyard_container_memory_granted_bytes", Gauge, "Memory of the card that it may use.", |c| Some(c.granted.0 as f64 * MIB)),
    ("gpuyard_container_memory_used_bytes", Gauge, "Memory of the card that it holds.", |c| c.used_bytes),
    ("gpuyard_container_compute_granted_ratio", Gauge, "Part of the card's time that is reserved for it.", |c| Some(f64::from(c.granted_percent?) / 100.0)),
    ("gpuyard_container_compute_used_ratio", Gauge, "Part of the card's time that its kernels ran.", |c| Some(c.used_percent? / 100.0)),
    ("gpuyard_container_throttled_seconds_total", Counter, "Time that its threads have waited to launch.", |c| c.throttled_seconds),
    ("gpuyard_container_refused_allocations_total", Counter, "Allocations that would have exceeded its share.", |c| c.refusals),
];

pub(super) fn write(text: &mut Text, snapshot: &Snapshot) {
    let (mut cards, mut containers, mut xids) = (Vec::new(), Vec::new(), Vec::new());
    for card in &snapshot.cards {
        let labels = Labels::default()
            .with("node", snapshot.node)
            .with("gpu", card.gpu.index)
            .with("uuid", &card.gpu.uuid);
        xids.extend(
            card.xids.iter().map(|(code, &count)| (labels.clone().with("xid", code), count)),
        );
        containers.extend(card.containers.iter().map(|container| {
            let kind = match container.allocation.kind() {
                Offer::Whole => "whole",
                Offer::Shared => "share",
                Offer::TimeSliced => "time-sliced",
                Offer::Mig => "mig",
            };
            (
                labels.clone().and(pod_labels(Some(container.allocation))).with("grant", kind),
                container,
            )
        }));
        cards.push((labels, card));
    }
    for &(name, kind, help, read) in CARD {
        text.family(name, kind, help, cards.iter().map(|(labels, card)| (labels, read(card))));
    }
    let counts = xids.iter().map(|(labels, count)| (labels, Some(*count as f64)));
    text.family(
        "gpuyard_gpu_xids_total",
        Counter,
        "Xid lines that the driver has written.",
        counts,
    );
    for &(name, kind, help, read) in CONTAINER {
        text.family(
            name,
            kind,
            help,
            containers.iter().map(|(labels, container)| (labels, read(container))),
        );
    }
}
