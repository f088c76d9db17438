//! What pods can be given.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::resource::WHOLE;

// A card is offered one way at a time.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Offer {
    Whole,
    Shared,
    TimeSliced,
    #[serde(rename = "MIG")]
    Mig,
}

/// One of the kubelet's devices.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct AdvertisedDevice {
    pub resource: String,
    pub id: String,
}

impl AdvertisedDevice {
    pub fn whole(card: &str) -> Self {
        Self { resource: WHOLE.into(), id: card.into() }
    }

    /// The card or the MIG instance.
    pub fn target(&self) -> &str {
        target(&self.id)
    }

    pub fn kind(&self) -> Offer {
        match &self.id {
            id if id.contains("::") => Offer::TimeSliced,
            id if id.starts_with("MIG-") => Offer::Mig,
            _ => Offer::Whole,
        }
    }
}

pub(crate) fn target(id: &str) -> &str {
    id.split_once("::").map_or(id, |(target, _)| target)
}
