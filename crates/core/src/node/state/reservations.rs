//! Reservation pods, each of which holds one shared card at the kubelet. The Node's count then stays
//! whole, and every scheduler and autoscaler sees the card as taken.
//!
//! Allocate does not say who is asking. But the kubelet admits one pod at a time, container by container.
//! So a reservation's first container asks for [`RESERVATION`], and the next request for a card is its second's.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::{Advertised, AllocateError, NodeState, RunningPod};
use crate::model::{
    allocation::Owner,
    device::{AdvertisedDevice, Offer},
    id::Uuid,
    resource::RESERVATION,
};

#[derive(Debug, Clone, Default)]
pub struct Reservations {
    /// The pod that holds each card, by the kubelet's list.
    held: BTreeMap<Uuid, String>,
    /// The cards that have been promised, and are not in that list yet.
    promised: BTreeSet<Uuid>,
    /// The card that the kubelet's next request is for.
    pub(super) due: Option<Uuid>,
}

impl Reservations {
    /// Takes the reservations' devices out of the kubelet's list. Tells whether they were news.
    pub(super) fn record(&mut self, list: &mut Vec<(Owner, AdvertisedDevice)>) -> bool {
        let name = |owner: &Owner| (owner.namespace.clone(), owner.pod.clone());
        let markers = list.extract_if(.., |(_, device)| device.resource == RESERVATION);
        let pods = BTreeSet::from_iter(markers.map(|(owner, _)| name(&owner)));
        let cards = list.extract_if(.., |(owner, _)| pods.contains(&name(owner)));
        let held = BTreeMap::from_iter(cards.map(|(owner, device)| (device.id.into(), owner.pod)));
        std::mem::replace(&mut self.held, held) != self.held
    }

    /// For a pod that the kubelet has refused midway: the next request is not its own.
    pub fn forget_due(&mut self, card: &Uuid) {
        self.due.take_if(|due| due == card);
    }

    /// By now the kubelet lists the card's holder, or it has none.
    pub fn forget_promise(&mut self, card: &Uuid) {
        self.promised.remove(card);
    }
}

impl NodeState {
    /// Chooses the card for the reservation that is being admitted. The plan then lists it to the kubelet.
    pub fn promise_card(&mut self) -> Result<Uuid, AllocateError> {
        let mut shared =
            self.plan.status.cards.iter().filter(|card| card.offer == Some(Offer::Shared));
        let promised = &self.observed.kubelet.reservations.promised;
        let card = shared.find(|card| card.reserved_by.is_none() && !promised.contains(&card.uuid));
        let card = card.ok_or(AllocateError::NothingToReserve)?.uuid.clone();
        let reservations = &mut self.observed.kubelet.reservations;
        reservations.promised.insert(card.clone());
        Ok(reservations.due.insert(card).clone())
    }

    fn reservation_pods(&self) -> impl Iterator<Item = &RunningPod> {
        self.observed.pods.iter().flatten().filter(|pod| pod.is_reservation)
    }

    /// An older kubelet goes on listing a pod that has ended.
    pub(super) fn reservation_of(&self, card: &Uuid) -> Option<&RunningPod> {
        let name = self.observed.kubelet.reservations.held.get(card)?;
        self.reservation_pods().find(|pod| pod.request.name == *name)
    }

    /// Whether the card can count on the Node, since a pod that will stay makes it look taken.
    pub(super) fn is_covered(&self, card: &Uuid) -> bool {
        let is_promised = self.observed.kubelet.reservations.promised.contains(card);
        self.reservation_of(card).map_or(is_promised, |pod| !pod.is_terminating)
    }

    /// Takes the Node's allocatable `nvidia.com/gpu`. Tells whether that was news.
    pub fn observe_count(&mut self, allocatable: u32, now: Instant) -> bool {
        let reserved = self.reservation_pods().filter(|pod| !pod.is_terminating).count();
        self.observed.count.observe(allocatable.saturating_sub(reserved as u32), now)
    }

    /// One for each card, so that an autoscaler can think of moving a reservation here.
    pub(super) fn reservation_markers(&self) -> impl Iterator<Item = Advertised> {
        let is_on =
            self.desired.settings.as_ref().is_some_and(|it| it.policy.scheduling.autoscaler);
        self.gpus().iter().filter(move |_| is_on && !self.stands_back()).map(|gpu| Advertised {
            device: AdvertisedDevice {
                resource: RESERVATION.into(),
                id: format!("reservation-{}", gpu.index),
            },
            numa_node: None,
            is_healthy: true,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::{
        fixtures::{hear, pod_request, ready_node, shares},
        model::resource::WHOLE,
        request::Request,
        scheduling::{capacity::FreeCapacity, scheduler::Gpus},
    };

    fn counted(node: &NodeState) -> usize {
        node.plan.advertised.iter().filter(|it| it.is_counted()).count()
    }

    /// The kubelet's two calls. It gives the card, and how many device nodes come with it.
    fn admit(node: &mut NodeState) -> Result<(String, usize), AllocateError> {
        let now = Instant::now();
        let ids = node.prefer(WHOLE, vec!["GPU-0".into(), "GPU-1".into()], &[], 1, now);
        let edits = node.hand_out(WHOLE, &[&ids], Path::new("/"), now)?;
        Ok((ids[0].clone(), edits[0].devices.len()))
    }

    #[test]
    fn a_shared_card_counts_for_as_long_as_a_reservation_holds_it() {
        let (mut node, now) = (ready_node(2), Instant::now());
        assert_eq!(node.promise_card(), Err(AllocateError::NothingToReserve));
        hear(&mut node, &[pod_request("share", shares(&[1]))]);
        assert_eq!(counted(&node), 1);

        let request = pod_request("reserve", Request::default());
        node.observed.pods.as_mut().unwrap().push(RunningPod {
            request,
            is_reservation: true,
            ..RunningPod::default()
        });
        let card = node.promise_card().unwrap();
        node.replan();
        assert_eq!((counted(&node), admit(&mut node)), (2, Ok((card.to_string(), 0))));
        // The pod behind it gets the idle card, and could not get the shared one.
        assert!(matches!(admit(&mut node), Ok((other, 1..)) if other != *card));
        let stolen = node.hand_out(WHOLE, &[&[card.to_string()]], Path::new("/"), now);
        assert_eq!(stolen, Err(AllocateError::Shared(card.to_string())));

        let owner =
            Owner { namespace: "default".into(), pod: "reserve".into(), ..Owner::default() };
        let marker = AdvertisedDevice { resource: RESERVATION.into(), id: "reservation-0".into() };
        node.record_kubelet(
            vec![(owner.clone(), marker), (owner, AdvertisedDevice::whole(&card))],
            now,
        );
        node.observed.kubelet.reservations.forget_promise(&card);
        node.replan();
        assert_eq!((counted(&node), node.checkpoint.allocations.len()), (2, 1));
        // Without its shares, the card is still no whole pod's to have.
        assert_eq!(
            FreeCapacity::new(&Gpus::from(node.plan.status.clone()).devices, &[]).units(),
            1
        );

        node.observed.pods.as_mut().unwrap()[1].is_terminating = true;
        node.replan();
        assert_eq!(counted(&node), 1);
    }
}
