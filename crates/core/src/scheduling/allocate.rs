//! Works out who holds what from a node's devices, its allocations and its pods. The agent records the result
//! in its checkpoint; the controller works out the same one ahead of it.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    capacity::{FreeCapacity, FreeDevice},
    fit::FittedInstance,
};
use crate::{
    model::{
        allocation::{Allocation, Amount, Owner, Share, Source},
        device::Device,
        id::Uuid,
        mig::Partition,
        resource::WHOLE,
        units::Mib,
    },
    request::{PodRequest, Request},
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Allocated {
    /// What is left, with no CPU or RAM.
    pub capacity: FreeCapacity,
    /// Those that stood, and those of new pods that fit.
    pub shares: Vec<Allocation>,
}

/// An allocation, once made, stands for as long as its pod does. New pods are served in their order.
/// `handed_out` are devices that the kubelet has taken, but does not list yet.
pub fn allocate(
    devices: &[Device],
    recorded: &[Allocation],
    handed_out: &[&Allocation],
    pods: &[&PodRequest],
) -> Allocated {
    let standing =
        recorded.iter().filter(|allocation| pods.iter().any(|pod| pod.holds(allocation)));
    let mut shares = Vec::from_iter(standing.chain(handed_out.iter().copied()).cloned());
    let given = shares.iter().filter_map(Allocation::advertised);
    let given = BTreeSet::from_iter(given.filter(|device| device.resource == WHOLE)).len();
    let asked = pods.iter().map(|pod| pod.resources.whole).fold(0, u32::saturating_add);
    let pending = asked.saturating_sub(given as u32);
    let mut capacity = FreeCapacity { pending, ..FreeCapacity::new(devices, &shares) };
    shares.retain(Allocation::is_by_scheduler);

    let is_new = |pod: &&&PodRequest| {
        !pod.resources.parts.is_empty() && !shares.iter().any(|allocation| pod.holds(allocation))
    };
    let new = Vec::from_iter(pods.iter().filter(is_new).copied());
    let substitutes = substitutes(&capacity, &shares, pods, &new);
    for pod in new {
        // The pod's whole cards are among the pending ones already.
        let request = Request { whole: 0, ..pod.resources.clone() };
        let planned = |part: usize| {
            let own = pod.plan.iter().filter(move |(name, _)| *name == pod.containers[part]);
            own.flat_map(|(_, uuids)| uuids)
        };
        let is_planned = |part: usize, at: usize| {
            planned(part)
                .any(|uuid| *substitutes.get(uuid).unwrap_or(uuid) == capacity.devices[at].card)
        };
        let is_planned_there = |it: &FittedInstance| {
            let own = plan_entry(&capacity.devices[it.card].card, Some(it.partition));
            planned(it.part).any(|entry| *entry == own)
        };
        let Some(fit) = capacity
            .fit_at(&request, is_planned, is_planned_there)
            .or_else(|| capacity.fits(&request).pop())
        else {
            continue;
        };
        for ((part, container), cards) in request.parts.iter().zip(&pod.containers).zip(&fit.parts)
        {
            shares.extend(cards.iter().map(|&at| &capacity.devices[at]).map(|card| {
                let (namespace, container) = (pod.namespace.clone(), container.clone());
                let owner = Owner { namespace, pod: pod.name.clone(), container };
                let memory = part.share.memory.on_card_of(card.size);
                let share = Share { memory, compute: part.share.compute, steps: part.steps };
                Allocation::by_scheduler(owner, card.card.clone(), pod.uid.clone(), share)
            }));
        }
        shares.extend(fit.instances.iter().map(|it| {
            let (card, container) =
                (capacity.devices[it.card].card.clone(), pod.containers[it.part].clone());
            let owner =
                Owner { namespace: pod.namespace.clone(), pod: pod.name.clone(), container };
            let (amount, source) =
                (Amount::Instance(it.partition), Source::Scheduler(pod.uid.clone()));
            Allocation { device: card.clone(), card, owner, amount, source }
        }));
        capacity.take(&request, &fit);
    }
    Allocated { capacity, shares }
}

/// How a Binding names a card, or a place on it.
pub(super) fn plan_entry(card: &Uuid, partition: Option<Partition>) -> Uuid {
    partition.map_or_else(|| card.clone(), |it| format!("{card}@{}", it.start).into())
}

/// The kubelet may give a whole-GPU pod the card that was planned for shares. All of those then go to one
/// other card, since in the gaps of several they would take the room of other plans.
fn substitutes(
    capacity: &FreeCapacity,
    shares: &[Allocation],
    pods: &[&PodRequest],
    new: &[&PodRequest],
) -> BTreeMap<Uuid, Uuid> {
    let plans_on =
        |pod: &PodRequest, card: &Uuid| pod.plan.iter().any(|(_, all)| all.contains(card));
    let is_lost = |device: &&FreeDevice| {
        device.free == Mib::ZERO
            && new.iter().any(|pod| plans_on(pod, &device.card))
            && shares.iter().all(|share| share.card != device.card)
    };
    // The scheduler opens idle cards from the first on, so the last are those that it left for whole-GPU pods.
    let mut idle = capacity.devices.iter().rev().filter(|it| it.units > 0 && it.free_compute > 0);
    let substitute = |lost: &FreeDevice| {
        let mut displaced = pods.iter().filter(|pod| plans_on(pod, &lost.card));
        let moved = displaced
            .find_map(|pod| shares.iter().find(|it| pod.holds(it) && !plans_on(pod, &it.card)));
        let card = moved.map(|share| &share.card).or_else(|| Some(&idle.next()?.card))?;
        Some((lost.card.clone(), card.clone()))
    };
    capacity.devices.iter().filter(is_lost).filter_map(substitute).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::subsequence};

    use super::*;
    use crate::{
        fixtures::{pod_request, seeded, shares, t4s},
        model::device::AdvertisedDevice,
        request::PodRequest,
    };

    fn cards_of(allocated: &Allocated) -> Vec<(&str, &str)> {
        allocated
            .shares
            .iter()
            .map(|allocation| (&*allocation.owner.pod, &*allocation.card))
            .collect()
    }

    fn planned(name: &str, mib: u64, card: &str) -> PodRequest {
        PodRequest {
            plan: [("c0".into(), vec![card.into()])].into(),
            ..pod_request(name, shares(&[mib]))
        }
    }

    #[test]
    fn a_plan_counts_only_where_there_is_room() {
        let requests = [
            planned("a", 600, "GPU-1"),
            planned("b", 600, "GPU-1"),
            planned("c", 600, "GPU-1"),
            planned("d", 400, "elsewhere"),
        ];
        let allocated = allocate(&t4s(&[1000; 2]), &[], &[], &requests.each_ref());
        assert_eq!(cards_of(&allocated), [("a", "GPU-1"), ("b", "GPU-0"), ("d", "GPU-0")]);
    }

    #[test]
    fn a_grant_outlasts_an_edited_plan_and_ends_with_its_pod() {
        let cards = || t4s(&[1000; 2]);
        let first = allocate(
            &cards(),
            &[],
            &[],
            &[&planned("a", 600, "GPU-1"), &planned("b", 600, "GPU-0")],
        );
        assert_eq!(
            cards_of(&allocate(&cards(), &first.shares, &[], &[&planned("a", 600, "GPU-0")])),
            [("a", "GPU-1")]
        );
    }

    #[test]
    fn a_share_makes_way_for_a_whole_pod_that_took_its_card() {
        let (whole, share) = (
            pod_request("w", Request { whole: 1, ..Request::default() }),
            planned("a", 1, "GPU-0"),
        );
        assert_eq!(
            cards_of(&allocate(
                &t4s(&[9; 2]),
                &[],
                &[&Allocation::by_kubelet(
                    Owner::default(),
                    "GPU-0".into(),
                    AdvertisedDevice::whole("GPU-0")
                )],
                &[&share, &whole]
            )),
            [("a", "GPU-1")]
        );
        assert_eq!(cards_of(&allocate(&t4s(&[9]), &[], &[], &[&share, &whole])), []);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn every_plan_is_served_whichever_cards_the_kubelet_gives_whole_pods(
            asks in vec((1..=9_u64, any::<usize>()), 1..30),
            taken in subsequence(Vec::from_iter(0..6), 1..3),
            heard_at_once in 1..30_usize,
        ) {
            let cards = t4s(&[10; 6]);
            // The scheduler plans all its shares before it learns which cards those are.
            let mut capacity = FreeCapacity { pending: taken.len() as u32, ..FreeCapacity::new(&cards, &[]) };
            let mut pods = Vec::new();
            for (mib, choice) in asks {
                let fits = capacity.fits(&shares(&[mib]));
                let Some(fit) = fits.get(choice % fits.len().max(1)) else { continue };
                capacity.take(&shares(&[mib]), fit);
                pods.push(planned(&format!("p{}", pods.len()), mib, &cards[fit.parts[0][0]].uuid));
            }
            let whole = |card: &Uuid| Allocation::by_kubelet(Owner::default(), card.clone(), AdvertisedDevice::whole(card));
            let whole = Vec::from_iter(taken.iter().map(|&at| whole(&cards[at].uuid)));

            let (mut heard, mut granted) = (Vec::new(), Vec::new());
            for batch in pods.chunks(heard_at_once) {
                heard.extend(batch);
                granted = allocate(&cards, &granted, &Vec::from_iter(&whole), &heard).shares;
            }
            prop_assert_eq!(granted.len(), pods.len());
        }
    }
}
