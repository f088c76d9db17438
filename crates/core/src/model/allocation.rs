//! Who holds what.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::device::{AdvertisedDevice, Offer};

/// One container's hold on one card.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    /// The card's UUID.
    pub card: String,
    /// How much of the card is held.
    pub kind: Offer,
    pub namespace: String,
    pub pod: String,
    pub container: String,
    /// Present when the kind is Shared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share: Option<Share>,
    /// The kubelet's device, unless that is the card itself, as nvidia.com/gpu.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device: Option<AdvertisedDevice>,
}

impl Grant {
    /// Nothing for a share, of which the kubelet does not know.
    pub fn listing(&self) -> Option<AdvertisedDevice> {
        self.share
            .is_none()
            .then(|| self.device.clone().unwrap_or_else(|| AdvertisedDevice::whole(&self.card)))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Share {
    pub pod_uid: String,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
    /// Percent of the card's time; 0 reserves none.
    pub compute: u32,
    pub steps: Steps,
}

/// The steps of a pod's start in which a container runs. Those that never run together reuse room.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct Steps {
    pub first: u32,
    pub last: u32,
}

impl Steps {
    /// The most that is held at any one time.
    pub fn peak(holds: impl Iterator<Item = (Self, u64)> + Clone) -> u64 {
        let at = |step| {
            holds
                .clone()
                .filter(|(steps, _)| (steps.first..=steps.last).contains(&step))
                .fold(0, |sum: u64, hold| sum.saturating_add(hold.1))
        };
        holds.clone().map(|(steps, _)| at(steps.first)).max().unwrap_or(0)
    }
}
