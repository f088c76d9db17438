//! One node's books: from its cards, its grants and its pods to who holds what. The agent's result
//! goes into the ledger; the controller works out the same one ahead of it.

use std::collections::BTreeSet;

use super::capacity::{Card, Fit, FreeCapacity, holders};
use crate::{
    model::{
        allocation::{Grant, Share},
        device::{AdvertisedDevice, Offer},
        resource::WHOLE,
    },
    request::{Planned, PodRequest, Request},
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Books {
    /// Has no CPU or RAM.
    pub room: FreeCapacity,
    /// Those that stood, and those for newcomers that fit.
    pub shares: Vec<Grant>,
}

impl PodRequest {
    pub fn plan_of(&self, room: &FreeCapacity, fit: &Fit) -> Planned {
        let uuids =
            |cards: &Vec<usize>| cards.iter().map(|&at| room.cards[at].uuid.to_string()).collect();
        self.containers.iter().cloned().zip(fit.parts.iter().map(uuids)).collect()
    }
}

/// A grant, once made, stands for as long as its pod does. Newcomers are served in their order.
/// `just_allocated` are cards, and devices of them, that the kubelet has given out, but does not list yet.
pub fn settle(
    cards: Vec<Card>,
    grants: &[Grant],
    just_allocated: &[(&str, &AdvertisedDevice)],
    tenants: &[&PodRequest],
) -> Books {
    let standing = grants.iter().filter(|grant| tenants.iter().any(|tenant| tenant.holds(grant)));
    let (mut shares, given): (Vec<_>, Vec<_>) =
        standing.cloned().partition(|grant| grant.share.is_some());
    let mut room = FreeCapacity {
        cards,
        owed: tenants.iter().map(|tenant| tenant.demand.whole).fold(0, u32::saturating_add),
        ..FreeCapacity::default()
    };
    let given = given.iter().filter_map(|grant| Some((&*grant.card, grant.listing()?)));
    let just_allocated = just_allocated.iter().map(|&(card, listing)| (card, listing.clone()));
    for (uuid, listing) in BTreeSet::from_iter(given.chain(just_allocated)) {
        room.owed = room.owed.saturating_sub((listing.resource == WHOLE).into());
        if let Some(card) = room.cards.iter_mut().find(|card| *card.uuid == *uuid && card.free > 0)
        {
            card.free = 0;
        }
    }
    for card in &mut room.cards {
        for (_, mib, compute) in holders(&shares, &card.uuid) {
            card.take(mib, compute);
        }
    }

    for tenant in tenants.iter().filter(|tenant| !tenant.demand.parts.is_empty()) {
        if shares.iter().any(|grant| tenant.holds(grant)) {
            continue;
        }
        // Its whole cards are among those owed already.
        let demand = Request { whole: 0, ..tenant.demand.clone() };
        let is_planned = |part: usize, at: usize| {
            let own = tenant.plan.iter().filter(|(name, _)| *name == tenant.containers[part]);
            own.flat_map(|(_, uuids)| uuids).any(|uuid| **uuid == *room.cards[at].uuid)
        };
        let Some(fit) = room.fit(&demand, is_planned).or_else(|| room.fits(&demand).pop()) else {
            continue;
        };
        for ((part, container), cards) in
            demand.parts.iter().zip(&tenant.containers).zip(&fit.parts)
        {
            shares.extend(cards.iter().map(|&at| &room.cards[at]).map(|card| Grant {
                card: card.uuid.to_string(),
                kind: Offer::Shared,
                namespace: tenant.namespace.clone(),
                pod: tenant.name.clone(),
                container: container.clone(),
                share: Some(Share {
                    pod_uid: tenant.uid.clone(),
                    memory_mib: part.share.memory.on_card_of(card.size),
                    compute: part.share.compute,
                    steps: part.steps,
                }),
                device: None,
            }));
        }
        room.take(&demand, &fit);
    }
    Books { room, shares }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{demand, room, tenant},
        request::PodRequest,
    };

    fn cards_of(books: &Books) -> Vec<(&str, &str)> {
        books.shares.iter().map(|grant| (&*grant.pod, &*grant.card)).collect()
    }

    fn planned(name: &str, mib: u64, card: &str) -> PodRequest {
        PodRequest {
            plan: [("c0".into(), vec![card.into()])].into(),
            ..tenant(name, demand(&[mib]))
        }
    }

    #[test]
    fn a_plan_counts_only_where_there_is_room() {
        let tenants = [
            planned("a", 600, "GPU-1"),
            planned("b", 600, "GPU-1"),
            planned("c", 600, "GPU-1"),
            planned("d", 400, "elsewhere"),
        ];
        let books = settle(room(&[(1000, 1000); 2]).cards, &[], &[], &tenants.each_ref());
        assert_eq!(cards_of(&books), [("a", "GPU-1"), ("b", "GPU-0"), ("d", "GPU-0")]);
    }

    #[test]
    fn a_grant_outlasts_an_edited_plan_and_ends_with_its_pod() {
        let cards = || room(&[(1000, 1000); 2]).cards;
        let first =
            settle(cards(), &[], &[], &[&planned("a", 600, "GPU-1"), &planned("b", 600, "GPU-0")]);
        assert_eq!(
            cards_of(&settle(cards(), &first.shares, &[], &[&planned("a", 600, "GPU-0")])),
            [("a", "GPU-1")]
        );
    }

    #[test]
    fn a_share_makes_way_for_a_whole_pod_that_took_its_card() {
        let (whole, share) =
            (tenant("w", Request { whole: 1, ..Request::default() }), planned("a", 1, "GPU-0"));
        assert_eq!(
            cards_of(&settle(
                room(&[(9, 9); 2]).cards,
                &[],
                &[("GPU-0", &AdvertisedDevice::whole("GPU-0"))],
                &[&share, &whole]
            )),
            [("a", "GPU-1")]
        );
        assert_eq!(cards_of(&settle(room(&[(9, 9)]).cards, &[], &[], &[&share, &whole])), []);
    }
}
