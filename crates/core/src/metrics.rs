//! What is measured of a node, and the names that Prometheus gets it under.

pub mod accounts;
pub mod bill;
pub mod placement;
pub mod text;

mod cce;
mod dcgm;
mod own;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::{
    accounts::Record,
    text::{Kind, Text},
};
use crate::model::{allocation::Allocation, gpu::Gpu, units::Mib};

pub const MIB: f64 = 1_048_576.0;

/// The one table that every name is served from. What a card does not report is absent.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Readings {
    pub sm_mhz: Option<f64>,
    pub memory_mhz: Option<f64>,
    pub graphics_mhz: Option<f64>,
    pub video_mhz: Option<f64>,
    pub celsius: Option<f64>,
    pub memory_celsius: Option<f64>,
    pub milliwatts: Option<f64>,
    pub millijoules: Option<f64>,
    pub busy_percent: Option<f64>,
    pub memory_busy_percent: Option<f64>,
    pub encoder_percent: Option<f64>,
    pub decoder_percent: Option<f64>,
    pub total_bytes: Option<f64>,
    pub used_bytes: Option<f64>,
    pub free_bytes: Option<f64>,
    pub reserved_bytes: Option<f64>,
    pub bar1_total_bytes: Option<f64>,
    pub bar1_used_bytes: Option<f64>,
    pub pcie_replays: Option<f64>,
    pub pcie_link_bits_a_second: Option<f64>,
    pub pcie_rx_kb_a_second: Option<f64>,
    pub pcie_tx_kb_a_second: Option<f64>,
    pub nvlink_megabytes_a_second: Option<f64>,
    pub nvlink_rx_kib_a_second: Option<f64>,
    pub nvlink_tx_kib_a_second: Option<f64>,
    pub correctable_rows: Option<f64>,
    pub uncorrectable_rows: Option<f64>,
    pub remap_failed: Option<f64>,
    pub correctable_pages: Option<f64>,
    pub uncorrectable_pages: Option<f64>,
    pub is_licensed: Option<f64>,
    pub profile: Profile,
    /// The bytes that each MIG instance has used, free and reserved, by UUID.
    pub instances: BTreeMap<String, [Option<f64>; 3]>,
}

/// NVML has these from Hopper on.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub engine_percent: Option<f64>,
    pub tensor_percent: Option<f64>,
    pub dram_percent: Option<f64>,
    pub pcie_tx_mib_a_second: Option<f64>,
    pub pcie_rx_mib_a_second: Option<f64>,
}

/// A node at the moment of a scrape.
pub struct Snapshot<'a> {
    pub node: &'a str,
    pub driver_version: String,
    pub cards: Vec<CardUse<'a>>,
}

pub struct CardUse<'a> {
    pub gpu: &'a Gpu,
    pub is_faulty: bool,
    pub is_offered: bool,
    /// Whether its MIG instances are offered in its place.
    pub is_partitioned: bool,
    pub readings: &'a Readings,
    /// The time of the reading, in seconds since 1970.
    pub read_at: Option<f64>,
    pub is_stale: bool,
    pub xids: &'a BTreeMap<u32, u64>,
    /// While it is recent, or its fault lasts.
    pub last_xid: Option<u32>,
    pub containers: Vec<ContainerUse<'a>>,
    pub processes: Vec<ProcessUse<'a>>,
}

pub struct ContainerUse<'a> {
    pub allocation: &'a Allocation,
    pub granted: Mib,
    /// The part of the card that it is billed for.
    pub gpus: f64,
    /// Absent for a share that reserves none.
    pub granted_percent: Option<u32>,
    pub used_bytes: Option<f64>,
    pub used_percent: Option<f64>,
    /// Only a share has these two.
    pub throttled_seconds: Option<f64>,
    pub refusals: Option<f64>,
}

pub struct ProcessUse<'a> {
    pub pid: u32,
    pub allocation: Option<&'a Allocation>,
    /// The percentages of the time, for kernels, the encoder and the decoder; and of the card's memory.
    pub percents: [Option<f64>; 4],
}

/// A family's name, type and help, and how it is read off a `T`.
type Row<T> = (&'static str, Kind, &'static str, T);
type OfCard = fn(&CardUse) -> Option<f64>;
type OfContainer = fn(&ContainerUse) -> Option<f64>;

/// What `top` and `ui` fetch of one card. The two sides may be of different releases.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Glance {
    pub busy_percent: Option<f64>,
    #[serde(rename = "usedMiB")]
    pub used_mib: Option<f64>,
    pub celsius: Option<f64>,
    pub watts: Option<f64>,
    pub is_stale: bool,
    /// Percent of the time and of the memory, oldest first.
    pub history: Vec<[u8; 2]>,
    /// The MiB and the percent of the time that each uses, by `namespace/name`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pods: BTreeMap<String, [Option<f64>; 2]>,
    /// The allocations that the limiter has refused each, likewise.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub refusals: BTreeMap<String, u64>,
    /// Each running pod's past, likewise.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub records: BTreeMap<String, Record>,
}

impl CardUse<'_> {
    pub fn glance(&self, history: Vec<[u8; 2]>) -> Glance {
        let mut pods = BTreeMap::<_, [Option<f64>; 2]>::new();
        for ContainerUse { allocation, used_bytes, used_percent, .. } in
            self.containers.iter().filter(|_| !self.is_stale)
        {
            let sums = pods
                .entry(format!("{}/{}", allocation.owner.namespace, allocation.owner.pod))
                .or_default();
            for (sum, part) in
                sums.iter_mut().zip([used_bytes.map(|bytes| bytes / MIB), *used_percent])
            {
                *sum = part.map(|part| part + sum.unwrap_or(0.0));
            }
        }
        let mut refusals = BTreeMap::new();
        for ContainerUse { allocation, refusals: count, .. } in &self.containers {
            let pod = format!("{}/{}", allocation.owner.namespace, allocation.owner.pod);
            count.inspect(|&count| *refusals.entry(pod).or_default() += count as u64);
        }
        let Readings { busy_percent, used_bytes, celsius, milliwatts, .. } = *self.readings;
        let (used_mib, watts) =
            (used_bytes.map(|bytes| bytes / MIB), milliwatts.map(|power| power / 1000.0));
        Glance {
            busy_percent,
            used_mib,
            celsius,
            watts,
            is_stale: self.is_stale,
            history,
            pods,
            refusals,
            records: BTreeMap::new(),
        }
    }
}

impl Snapshot<'_> {
    pub fn render(&self, with_cce: bool) -> String {
        let mut text = Text::default();
        dcgm::write(&mut text, self);
        own::write(&mut text, self);
        if with_cce {
            cce::write(&mut text, self);
        }
        text.into()
    }
}

/// Empty for none: a missing label would be filled in with the agent's own pod.
fn pod_labels(allocation: Option<&Allocation>) -> [(&'static str, &str); 3] {
    let [namespace, pod, container] = allocation.map_or([""; 3], |allocation| {
        [&allocation.owner.namespace, &allocation.owner.pod, &allocation.owner.container]
            .map(String::as_str)
    });
    [("namespace", namespace), ("pod", pod), ("container", container)]
}

fn flag(is_set: bool) -> Option<f64> {
    Some(is_set.into())
}
