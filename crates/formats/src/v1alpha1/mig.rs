//! MIG profiles, and places for instances.

use gpuyard_core::{
    model::{mig, policy},
    node::status,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

use super::CardName;
use crate::Convert;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct MigPolicy {
    /// The instances that the cards are to have: all-PROFILE, all-balanced, all-enabled, all-disabled, or one of layouts.
    pub layout: String,
    /// Lets a node's label nvidia.com/mig.config name its layout.
    pub follow_label: bool,
    /// Only reports what a layout would change.
    pub dry_run: bool,
    /// Layouts of your own, by name.
    pub layouts: BTreeMap<String, Vec<LayoutRule>>,
    /// With the strategy on-demand, lets an idle card leave MIG mode for a whole-GPU pod or a share.
    pub leave_for_whole_cards: bool,
}

/// The last that names a card counts. A card that none names stays as it is.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LayoutRule {
    /// Named as in excludedCards. Empty means all.
    #[serde(default)]
    pub cards: Vec<CardName>,
    /// PCI ids, such as 0x233010DE. Empty means any.
    #[serde(default)]
    pub device_filter: Vec<String>,
    /// Whether the cards are in MIG mode.
    pub enabled: bool,
    /// How many of each profile.
    #[serde(default)]
    pub instances: BTreeMap<String, u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Profile {
    pub name: String,
    /// The driver's number for it.
    pub id: u32,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
    /// The slices of the card's memory that it takes.
    pub size: u32,
    /// The slices at which it can begin.
    pub starts: Vec<u32>,
}

/// A profile at an offset, in slices of the card's memory.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Partition {
    pub profile: String,
    pub start: u32,
    pub size: u32,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OnDemand {
    pub profiles: Vec<Profile>,
    /// The instances that somebody else has made. They stay, and are not offered.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub foreign: Vec<Partition>,
    /// Whether it can be had whole while it is idle.
    pub may_be_whole: bool,
}

impl MigPolicy {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

convert!(
    MigPolicy = policy::MigPolicy { layout, follow_label, dry_run, layouts, leave_for_whole_cards }
);
convert!(LayoutRule = policy::LayoutRule { cards, device_filter, enabled, instances });
convert!(Profile = mig::Profile { name, id, memory_mib: memory, size, starts });
convert!(Partition = mig::Partition { profile, start, size, memory_mib: memory });
convert!(OnDemand = status::OnDemand { profiles, foreign, may_be_whole });

/// A name that cannot be read becomes one that no pod asks for.
impl Convert<mig::ProfileName> for String {
    fn convert(self) -> mig::ProfileName {
        self.parse().unwrap_or_default()
    }
}

impl Convert<String> for mig::ProfileName {
    fn convert(self) -> String {
        self.to_string()
    }
}
