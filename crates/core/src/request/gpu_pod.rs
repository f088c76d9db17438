//! A pod that asks for GPUs, as quotas, autoscalers and the eviction of idle pods weigh it.

use super::{
    Memory, PodRequest,
    placement::{Hosts, Placement},
};
use crate::model::{
    allocation::Steps,
    device::Device,
    mig::{InstanceRequest, Slices},
    units::Mib,
};

/// A T4's memory, which stands in while no node is up that the pod could land on.
const ASSUMED_CARD: Mib = Mib(14_912);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct GpuPod {
    pub request: PodRequest,
    pub node: Option<String>,
    pub placement: Placement,
    pub class: Class,
    pub priority: i32,
    /// A scheduler has found it no node, and is making no room for it.
    pub is_waiting: bool,
    /// Another scheduler than gpuyard's places it.
    pub is_foreign: bool,
    /// Set once it is being deleted: when its grace ends, in seconds since 1970.
    pub ends_at: Option<i64>,
    /// It stands for a ResourceClaim, which only quotas weigh. One that was made of a pod's limits has that pod's name.
    pub is_claim: bool,
    /// Its shares become whole cards where it lands on one that takes none.
    pub may_get_whole_cards: bool,
}

/// What a quota's scopes ask of a pod.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Class {
    pub priority_class: Option<String>,
    pub has_deadline: bool,
    pub is_best_effort: bool,
}

impl GpuPod {
    /// Its whole cards and its shares together, in thousandths of a card.
    pub fn milli(&self, hosts: &Hosts) -> u64 {
        let request = &self.request.resources;
        let gets_whole = self.may_get_whole_cards
            && hosts
                .values()
                .flat_map(|host| &host.cards)
                .any(|card| !card.takes_shares && card.slices.is_none());
        let parts = Vec::from_iter(request.parts.iter().map(|part| {
            let each = match part.share.memory {
                Memory::Instance(request) => self.part_of_a_card(request, hosts),
                _ if gets_whole => 1000,
                Memory::Milli(milli) => milli,

                // Rounded down, so that three thirds of a card are no more than one.
                Memory::Mib(mib) => {
                    (mib * 1000 / self.smallest_card(Mib(mib), hosts).0).clamp(1, 1000)
                }
            };
            // A share that reserves more of a card's time than of its memory fills the card by that.
            (part.steps, each.max(10 * u64::from(part.share.compute)) * u64::from(part.share.cards))
        }));
        1000 * u64::from(request.whole) + Steps::peak(parts.into_iter())
    }

    /// The most that the instance takes of any card that it may land on, in thousandths.
    fn part_of_a_card(&self, request: InstanceRequest, hosts: &Hosts) -> u64 {
        // A claim can also get an instance that an admin has made, which is no part of a quota of cards.
        let mut cards = hosts.values().flat_map(|host| &host.cards);
        if self.is_claim && cards.all(|card| card.slices.is_none()) {
            return 0;
        }
        let usable = hosts
            .iter()
            .filter(|(name, host)| self.placement.rules_out(name, &host.labels).is_none());
        let part =
            |slices: &Slices| Some(1000 * request.among(&slices.profiles)?.size / slices.count().1);
        let parts =
            usable.flat_map(|(_, host)| &host.cards).filter_map(|card| part(card.slices.as_ref()?));
        parts.max().unwrap_or(1000).into()
    }

    /// Taints are left out, since they come and go, and a pod can be given more tolerations.
    fn smallest_card(&self, memory: Mib, hosts: &Hosts) -> Mib {
        let selector = &self.request.resources.selector;
        let suits =
            |card: &Device| selector.allows_model(&card.model) && selector.allows_uuid(&card.uuid);
        let mut smallest = None;
        let is_elsewhere =
            |name: &String| self.is_claim && self.node.as_ref().is_some_and(|own| own != name);
        for (name, host) in hosts.iter().filter(|(name, _)| !is_elsewhere(name)) {
            // The annotations can be edited, and must not talk a pod off the node that it has.
            let has_strayed = self.node.as_ref() == Some(name) && !host.cards.iter().any(suits);
            let is_smaller = |card: &&Device| {
                card.takes_shares
                    && card.memory >= memory
                    && smallest.is_none_or(|it| card.memory < it)
            };
            let cards =
                host.cards.iter().filter(is_smaller).filter(|card| has_strayed || suits(card));
            let own = cards.map(|card| card.memory).min();
            if own.is_some() && self.placement.rules_out(name, &host.labels).is_none() {
                smallest = own;
            }
        }
        smallest.unwrap_or(ASSUMED_CARD)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{gpu_pod, shares, t4s},
        request::placement::Host,
    };

    #[test]
    fn mib_count_by_the_smallest_card_that_the_pod_could_land_on() {
        let host = |pool: &str, card: Device| {
            let labels = [("pool".into(), pool.into())].into();
            (pool.to_owned(), Host { labels, cards: vec![card], ..Host::default() }.into())
        };
        let large = Device::card("GPU-A".into(), "A100", Mib(40_000));
        let hosts = Hosts::from([host("large", large), host("small", t4s(&[10_000]).remove(0))]);
        let milli = |mib: u64, change: fn(&mut GpuPod)| {
            let mut pod = gpu_pod("a", shares(&[mib]));
            change(&mut pod);
            pod.milli(&hosts)
        };
        assert_eq!(milli(5000, |_| {}), 500);
        assert_eq!(milli(100, |pod| pod.request.resources.parts[0].share.compute = 80), 800);
        assert_eq!(milli(20_000, |_| {}), 500);
        assert_eq!(milli(50_000, |_| {}), 1000);
        assert_eq!(milli(5000, |pod| pod.request.resources.whole = 2), 2500);
        assert_eq!(
            milli(5000, |pod| pod.placement.node_selector =
                [("pool".into(), "large".into())].into()),
            125
        );
        assert_eq!(
            milli(5000, |pod| pod.request.resources.selector.models = vec!["a100".into()]),
            125
        );
        let strayed = |pod: &mut GpuPod| {
            (pod.request.resources.selector.models, pod.node) =
                (vec!["a100".into()], Some("small".into()))
        };
        assert_eq!(milli(5000, strayed), 500);
        assert_eq!(gpu_pod("a", shares(&[7456])).milli(&Hosts::new()), 500);
    }
}
