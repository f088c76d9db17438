//! Which node and which card. The extender, the agent and `replay` all decide with this code.

pub mod books;
pub mod mix;
pub mod packer;
pub mod replay;
pub mod room;
pub mod scheduler;
pub mod trace;

use std::collections::BTreeMap;

use crate::{
    ledger::{Grant, Slice, Steps},
    share::Share,
};

/// All that a pod wants of a node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Demand {
    pub cpu_milli: u64,
    pub ram_mib: u64,
    pub whole: u32,
    /// One for each container with a share.
    pub parts: Vec<Part>,
    pub selector: Selector,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Part {
    pub share: Share,
    pub steps: Steps,
}

/// All in lower case. A model matches by any part of its name.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Selector {
    pub models: Vec<String>,
    pub not_models: Vec<String>,
    pub uuids: Vec<String>,
    pub not_uuids: Vec<String>,
}

/// The UUIDs of each container's cards, as a Binding carries them.
pub type Plan = BTreeMap<String, Vec<String>>;

impl Demand {
    pub fn wants_gpus(&self) -> bool {
        self.whole > 0 || !self.parts.is_empty()
    }
}

impl Selector {
    fn allows_model(&self, model: &str) -> bool {
        let names = |models: &[String]| models.iter().any(|part| model.contains(part));
        (self.models.is_empty() || names(&self.models)) && !names(&self.not_models)
    }

    fn allows_uuid(&self, uuid: &str) -> bool {
        let names = |uuids: &[String]| uuids.iter().any(|named| named.eq_ignore_ascii_case(uuid));
        (self.uuids.is_empty() || names(&self.uuids)) && !names(&self.not_uuids)
    }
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

/// What each pod with shares holds of a card: one of its grants there, its MiB and its compute.
pub fn holders<'a>(grants: &'a [Grant], card: &str) -> Vec<(&'a Grant, u64, u32)> {
    let mut pods: BTreeMap<_, Vec<(&Grant, &Slice)>> = BTreeMap::new();
    for (grant, slice) in grants
        .iter()
        .filter(|grant| grant.card == card)
        .filter_map(|grant| Some((grant, grant.share.as_ref()?)))
    {
        pods.entry((&grant.namespace, &grant.pod, &slice.pod_uid))
            .or_default()
            .push((grant, slice));
    }
    let hold = |pod: Vec<(&'a Grant, &Slice)>| {
        let peak = |amount: fn(&Slice) -> u64| {
            Steps::peak(pod.iter().map(|(_, slice)| (slice.steps, amount(slice))))
        };
        (pod[0].0, peak(|slice| slice.memory_mib), peak(|slice| slice.compute.into()) as u32)
    };
    pods.into_values().map(hold).collect()
}

/// The memory that shares hold of a card.
pub fn granted_mib(grants: &[Grant], card: &str) -> u64 {
    holders(grants, card).iter().map(|&(_, mib, _)| mib).sum()
}
