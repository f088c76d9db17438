//! Which cards Kubernetes gets, and whether whole, as replicas or as MIG instances.

use std::collections::BTreeMap;

use crate::model::{gpu::Gpu, resource::WHOLE};

#[derive(Debug, Clone, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Deserialize), serde(rename_all = "camelCase", default))]
pub struct Offering {
    /// The cards are offered through DRA, and not by the device plugin.
    pub dra: bool,
    pub time_slicing: TimeSlicing,
    /// How the instances of cards in MIG mode are offered.
    pub mig_strategy: MigStrategy,
    pub mig: MigPolicy,
    /// Cards that Kubernetes does not get: all, or by index, UUID, PCI address or part of the model's name.
    pub excluded_cards: Vec<CardName>,
    /// Cards that take neither shares nor replicas, named likewise.
    pub unshared_cards: Vec<CardName>,
}

/// Offers a card several times over, with no limit on any of its pods.
#[derive(Debug, Clone, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Deserialize), serde(rename_all = "camelCase", default))]
pub struct TimeSlicing {
    /// Adds .shared to the name of the replicas' resource.
    pub rename_by_default: bool,
    /// Fails a container that asks for several replicas, which would not get it more of a card.
    pub fail_requests_greater_than_one: bool,
    /// The first that matches a card counts.
    pub resources: Vec<Replicas>,
}

#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(test, derive(serde::Deserialize), serde(default))]
pub struct Replicas {
    /// The resource that the card, or its MIG instance, would be otherwise.
    pub name: String,
    /// With 1, the cards are left as they are.
    pub replicas: u32,
    /// Named as in excludedCards. Empty means all.
    pub cards: Vec<CardName>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Deserialize), serde(rename_all = "lowercase"))]
pub enum MigStrategy {
    #[default]
    None,
    Single,
    Mixed,
    /// Instances are made as pods ask for them. Those that others have made are offered as with `Mixed`.
    #[cfg_attr(test, serde(rename = "on-demand"))]
    OnDemand,
}

#[derive(Debug, Clone, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Deserialize), serde(rename_all = "camelCase", default))]
pub struct MigPolicy {
    /// A standard name such as `all-balanced`, or one of `layouts`. Empty declares none.
    pub layout: String,
    /// A node's `nvidia.com/mig.config` goes before `layout`.
    pub follow_label: bool,
    /// A layout is only planned.
    pub dry_run: bool,
    pub layouts: BTreeMap<String, Vec<LayoutRule>>,
    /// An idle card leaves MIG mode for a pod that wants it whole, or wants a share.
    pub leave_for_whole_cards: bool,
}

/// The last that names a card counts.
#[derive(Debug, Clone, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Deserialize), serde(rename_all = "camelCase", default))]
pub struct LayoutRule {
    /// Empty means all.
    pub cards: Vec<CardName>,
    /// PCI ids such as `0x233010DE`. Empty means any.
    pub device_filter: Vec<String>,
    pub enabled: bool,
    /// By profile.
    pub instances: BTreeMap<String, u32>,
}

impl MigPolicy {
    /// Whether pods may have to leave their cards for a layout.
    pub fn may_drain(&self) -> bool {
        (self.follow_label || !self.layout.is_empty()) && !self.dry_run
    }
}

#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(test, derive(serde::Deserialize), serde(untagged))]
pub enum CardName {
    Index(u32),
    Text(String),
}

#[cfg(test)]
impl Default for Replicas {
    fn default() -> Self {
        Self { name: WHOLE.into(), replicas: 1, cards: Vec::new() }
    }
}

impl CardName {
    pub fn names(&self, gpu: &Gpu) -> bool {
        let text = match self {
            Self::Index(index) => return *index == gpu.index,
            Self::Text(text) => text.trim().to_lowercase(),
        };
        // Labels have dashes where the model has spaces.
        let is_model =
            || gpu.name.to_lowercase().replace(' ', "-").contains(&text.replace(' ', "-"));
        match text.parse::<u32>() {
            // Larger numbers are models, such as 4090.
            Ok(index @ ..100) => index == gpu.index,
            _ if text.starts_with("gpu-") => text.eq_ignore_ascii_case(&gpu.uuid),
            // lspci leaves the domain out, and nvidia-smi pads it.
            _ if text.contains(':') => {
                text.len() >= 7 && format!("0000{}", gpu.pci).ends_with(&text)
            }
            _ => text == "all" || is_model(),
        }
    }
}

impl Offering {
    pub fn excludes(&self, gpu: &Gpu) -> bool {
        self.excluded_cards.iter().any(|name| name.names(gpu))
    }

    /// 1 where it is not time-sliced.
    pub fn replicas(&self, gpu: &Gpu, resource: &str) -> u32 {
        let applies = |rule: &&Replicas| {
            rule.name == resource
                && (rule.cards.is_empty() || rule.cards.iter().any(|name| name.names(gpu)))
        };
        let rule = self.time_slicing.resources.iter().find(applies);
        rule.filter(|_| !self.keeps_whole(gpu)).map_or(1, |rule| rule.replicas.max(1))
    }

    pub fn takes_shares(&self, gpu: &Gpu) -> bool {
        !gpu.is_in_mig_mode() && self.may_divide(gpu)
    }

    /// Whether several pods may each have a part of the card to themselves.
    pub fn may_divide(&self, gpu: &Gpu) -> bool {
        !(self.replicas(gpu, WHOLE) > 1 || self.excludes(gpu) || self.keeps_whole(gpu))
    }

    /// Whether the card would take shares or replicas, were it not for its compute mode.
    pub fn is_blocked_by_compute_mode(&self, gpu: &Gpu) -> bool {
        !(gpu.compute_mode.is_shareable() || self.excludes(gpu) || self.is_named_unshared(gpu))
    }

    fn keeps_whole(&self, gpu: &Gpu) -> bool {
        self.is_named_unshared(gpu) || !gpu.compute_mode.is_shareable()
    }

    pub fn is_named_unshared(&self, gpu: &Gpu) -> bool {
        self.unshared_cards.iter().any(|name| name.names(gpu))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::fixtures::inventory;

    #[test]
    fn a_card_answers_to_the_names_that_people_see() {
        let gpu = &inventory(2).gpus[1];
        let names = |name| from_value::<CardName>(name).unwrap().names(gpu);
        let own = json!([
            1,
            "1",
            "gpu-1",
            "01:00.0",
            "00000000:01:00.0",
            "h100",
            "NVIDIA-H100-80GB",
            "100",
            "All"
        ]);
        let others = json!([0, "80", "GPU-10", "0000:00:00.0", ":00.0", "A100"]);
        for (list, expected) in [(own, true), (others, false)] {
            for name in list.as_array().unwrap() {
                assert_eq!(names(name.clone()), expected, "{name}");
            }
        }
    }
}
