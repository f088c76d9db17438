//! What a card's sensors and counters say while nothing runs on it.

use serde::{Deserialize, Serialize};

/// What is absent, the card does not report.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Readings {
    /// Graphics, multiprocessors, memory and video, in NVML's order.
    pub mhz: [Option<u32>; 4],
    pub celsius: Option<u32>,
    pub memory_celsius: Option<u32>,
    pub milliwatts: Option<u32>,
    /// Kernels, memory, the encoder and the decoder.
    pub percents: [Option<u32>; 4],
    /// By processes that are not simulated.
    pub used_mib: u32,
    /// Total and used.
    pub bar1_mib: Option<(u32, u32)>,
    pub pcie_generation: Option<u32>,
    pub pcie_lanes: Option<u32>,
    pub pcie_replays: Option<u32>,
    /// Sent and received.
    pub pcie_kb: [Option<u32>; 2],
}

impl Readings {
    pub(crate) fn idle(has_hbm: bool) -> Self {
        Self {
            mhz: [300, 300, 405, 540].map(Some),
            celsius: Some(34),
            memory_celsius: has_hbm.then_some(38),
            milliwatts: Some(if has_hbm { 71_000 } else { 14_500 }),
            percents: [Some(0); 4],
            used_mib: 0,
            bar1_mib: Some((256, 2)),
            pcie_generation: Some(if has_hbm { 5 } else { 3 }),
            pcie_lanes: Some(16),
            pcie_replays: Some(0),
            pcie_kb: [Some(400); 2],
        }
    }
}
