//! One node, as the extender sees it.

use std::{cmp::Reverse, collections::BTreeMap};

use super::Claim;
use crate::{
    model::allocation::Grant,
    request::{BindingPlan, PodRequest, Request},
    scheduling::{
        allocate::{Books, settle},
        capacity::{Card, FreeCapacity},
        packer::KeyedCapacity,
    },
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pod {
    pub tenant: PodRequest,
    pub priority: i32,
    pub is_bound: bool,
    /// Ready, and not being deleted.
    pub is_up: bool,
    /// A scheduler has found no node for it.
    pub is_waiting: bool,
    /// Another scheduler places it.
    pub is_foreign: bool,
}

/// What the node's agent publishes.
#[derive(Debug, Clone, Default)]
pub struct Gpus {
    pub cards: Vec<Card>,
    pub grants: Vec<Grant>,
    /// The UID of the agent's pod, while it can apply shares.
    pub agent: Option<String>,
}

#[derive(Debug, Default)]
pub(super) struct Node {
    pub(super) capacity: Option<(u64, u64)>,
    pub(super) gpus: Option<Gpus>,
    pub(super) is_shunned: bool,
    /// Bound and reserved, by UID.
    pub(super) pods: BTreeMap<String, Box<Pod>>,
    site: KeyedCapacity,
    has_agent: bool,
}

impl Node {
    pub(super) fn site(&self) -> &KeyedCapacity {
        &self.site
    }

    fn residents(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(Box::as_ref)
    }

    pub(super) fn is_unknown(&self) -> bool {
        self.capacity.is_none() && self.gpus.is_none() && self.pods.is_empty()
    }

    /// NRI fails open: with the agent away, a share's container would start with no GPU.
    pub(super) fn can_serve(&self, demand: &Request) -> bool {
        self.has_agent || demand.parts.is_empty()
    }

    /// Tells whether a GPU pod that did not fit before might fit now.
    pub(super) fn change(&mut self, change: impl FnOnce(&mut Self)) -> bool {
        change(self);
        let agent = self.gpus.as_ref().and_then(|gpus| self.pods.get(gpus.agent.as_ref()?));
        let had_agent = std::mem::replace(&mut self.has_agent, agent.is_some_and(|pod| pod.is_up));
        let room = self.books(self.residents()).room;
        let before = self.site.room();
        let has_gained = |(at, card): (usize, &Card)| {
            card.free > 0
                && before
                    .cards
                    .get(at)
                    .is_none_or(|old| card.free > old.free || card.free_compute > old.free_compute)
        };
        let is_roomier = (self.has_agent && !had_agent)
            || room.owed < before.owed
            || room.cards.iter().enumerate().any(has_gained);
        self.site = KeyedCapacity::new(room);
        is_roomier
    }

    fn books<'a>(&self, pods: impl Iterator<Item = &'a Pod>) -> Books {
        let mut pods: Vec<_> = pods.collect();
        // The agent knows only of bound pods, and serves them first.
        pods.sort_by_key(|pod| !pod.is_bound);
        let tenants: Vec<_> = pods
            .iter()
            .map(|pod| &pod.tenant)
            .filter(|tenant| tenant.demand.wants_gpus())
            .collect();
        let books = self
            .gpus
            .as_ref()
            .map(|gpus| settle(gpus.cards.clone(), &gpus.grants, &[], &tenants))
            .unwrap_or_default();
        let (cpu, ram) = self.capacity.unwrap_or_default();
        let left = |all: u64, of: fn(&Request) -> u64| {
            pods.iter().fold(all, |left, pod| left.saturating_sub(of(&pod.tenant.demand)))
        };
        Books {
            room: FreeCapacity {
                cpu_milli: left(cpu, |demand| demand.cpu_milli),
                ram_mib: left(ram, |demand| demand.ram_mib),
                ..books.room
            },
            ..books
        }
    }

    /// Nothing if the pod has lost its room since it was reserved.
    pub(super) fn claim(&self, uid: &str) -> Option<Claim> {
        let (tenant, Books { room, shares }) =
            (&self.pods.get(uid)?.tenant, self.books(self.residents()));
        let mut plan = BindingPlan::new();
        for grant in shares.iter().filter(|grant| tenant.holds(grant)) {
            plan.entry(grant.container.clone()).or_default().push(grant.card.clone());
        }
        if !self.can_serve(&tenant.demand)
            || plan.len() < tenant.containers.len()
            || (tenant.demand.whole > 0 && room.owed > room.idle_cards())
        {
            return None;
        }
        let Some(gpus) = &self.gpus else { return Some(Claim { plan, whole_cards_left: None }) };
        let is_in = |grants: &[Grant], card: &str| {
            grants.iter().any(|grant| grant.share.is_some() && grant.card == card)
        };
        let is_bound = |grant: &&Grant| {
            grant
                .share
                .as_ref()
                .and_then(|slice| self.pods.get(&slice.pod_uid))
                .is_some_and(|pod| pod.is_bound)
        };
        let is_open = |card: &String| {
            is_in(&gpus.grants, card)
                || shares.iter().filter(is_bound).any(|grant| grant.card == *card)
        };
        let opens_a_card = !plan.values().flatten().all(is_open);
        let left =
            gpus.cards.iter().filter(|card| card.free > 0 && !is_in(&shares, &card.uuid)).count()
                as u32;
        Some(Claim { plan, whole_cards_left: opens_a_card.then_some(left) })
    }

    /// The scheduler picks victims by the node's totals, which may free no single card. This takes all
    /// lesser pods off, then gives back each that can stay: the important and the small first.
    pub(super) fn victims(&self, pod: &Pod, proposed: &[String]) -> Option<Vec<String>> {
        let demand = &pod.tenant.demand;
        let (mut optional, mut staying): (Vec<_>, Vec<_>) = self
            .residents()
            .filter(|other| other.tenant.uid != pod.tenant.uid)
            // A victim without GPUs is in the way for a reason that we do not see, such as a port.
            .filter(|other| {
                other.tenant.demand.wants_gpus() || !proposed.contains(&other.tenant.uid)
            })
            .partition(|other| other.is_bound && other.priority < pod.priority);
        let fits_beside = |staying: &[&Pod]| {
            let room = self.books(staying.iter().copied()).room;
            room.has_cpu_and_ram_for(demand) && room.admits(demand)
        };
        fits_beside(&staying).then_some(())?;

        let shares = self.books(self.residents()).shares;
        let held = |other: &Pod| {
            shares
                .iter()
                .filter(|grant| other.tenant.holds(grant))
                .filter_map(|grant| Some(grant.share.as_ref()?.memory_mib))
                .sum::<u64>()
        };
        optional
            .sort_by_key(|other| (Reverse(other.priority), other.tenant.demand.whole, held(other)));
        for other in optional {
            staying.push(other);
            if !fits_beside(&staying) {
                staying.pop();
            }
        }
        let leaves = |uid: &&String| {
            **uid != pod.tenant.uid && staying.iter().all(|other| other.tenant.uid != **uid)
        };
        Some(self.pods.keys().filter(leaves).cloned().collect::<Vec<_>>())
            .filter(|victims| !victims.is_empty())
    }
}
