//! Works out who holds what from a node's devices, its allocations and its pods. The agent records the result
//! in its checkpoint; the controller works out the same one ahead of it.

use std::collections::BTreeSet;

use super::capacity::FreeCapacity;
use crate::{
    model::{
        allocation::{Allocation, Owner, Share},
        device::Device,
        resource::WHOLE,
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
    shares.retain(|allocation| allocation.is_share());

    for pod in pods.iter().filter(|pod| !pod.resources.parts.is_empty()) {
        if shares.iter().any(|allocation| pod.holds(allocation)) {
            continue;
        }
        // The pod's whole cards are among the pending ones already.
        let request = Request { whole: 0, ..pod.resources.clone() };
        let is_planned = |part: usize, at: usize| {
            let own = pod.plan.iter().filter(|(name, _)| *name == pod.containers[part]);
            own.flat_map(|(_, uuids)| uuids).any(|uuid| *uuid == capacity.devices[at].card)
        };
        let Some(fit) =
            capacity.fit(&request, is_planned).or_else(|| capacity.fits(&request).pop())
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
        capacity.take(&request, &fit);
    }
    Allocated { capacity, shares }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{pod_request, shares, t4s},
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
}
