//! Whether a pod uses what it holds, and what it could have asked for.

use serde::{Deserialize, Serialize};

use crate::model::resource::{CARDS, MEMORY};

/// A pod is idle if it uses less than this part of the time that it is granted.
const IDLE_BELOW: f64 = 0.1;
/// Samples miss short peaks.
const HEADROOM: f64 = 1.2;
const STEP_MIB: u64 = 256;

/// A pod over some time.
#[derive(Debug, Clone, Copy)]
pub struct Held {
    pub cards: u64,
    /// The time that it used, as a part of what it was granted.
    pub used_ratio: Option<f64>,
    /// These two are for one card.
    pub granted_mib: f64,
    pub peak_mib: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Waste {
    pub is_idle: bool,
    /// The limits that would have served it, where they are less than it has.
    pub enough: Option<String>,
}

impl Held {
    /// Nothing for a pod that is at work, and needs half of its memory or more.
    pub fn waste(self) -> Option<Waste> {
        let is_idle = self.used_ratio.is_some_and(|ratio| ratio < IDLE_BELOW);
        let mib = ((self.peak_mib * HEADROOM) as u64).next_multiple_of(STEP_MIB);
        let enough = match self.cards {
            _ if mib == 0 => Some("no GPU".into()),
            _ if mib as f64 >= self.granted_mib => None,
            ..=1 => Some(format!("{MEMORY}: {mib}")),
            cards => Some(format!("{MEMORY}: {}, {CARDS}: {cards}", mib * cards)),
        };
        (is_idle || self.peak_mib < self.granted_mib / 2.0).then_some(Waste { is_idle, enough })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_and_unused_memory_are_both_waste() {
        let judge = |cards, used, peak_mib| {
            let waste =
                Held { cards, used_ratio: Some(used), granted_mib: 14_912.0, peak_mib }.waste()?;
            Some(format!("{} {}", waste.is_idle, waste.enough.unwrap_or_default()))
        };
        assert_eq!(judge(1, 0.9, 9000.0), None);
        assert_eq!(judge(1, 0.0, 14_000.0).unwrap(), "true ");
        assert_eq!(judge(1, 0.07, 9000.0).unwrap(), "true gpuyard.io/gpu-memory: 11008");
        assert_eq!(
            judge(2, 0.9, 1000.0).unwrap(),
            "false gpuyard.io/gpu-memory: 2560, gpuyard.io/gpu-cards: 2"
        );
        assert_eq!(judge(1, 0.0, 0.0).unwrap(), "true no GPU");
    }
}
