//! One node, as the extender sees it.

use std::{cell::OnceCell, collections::BTreeMap, sync::Arc};

use super::Claim;
use crate::{
    model::{
        allocation::Allocation,
        device::Device,
        id::{PodUid, Uuid},
        units::Mib,
    },
    request::{BindingPlan, Request},
    scheduling::{
        allocate::{Allocated, allocate, plan_entry},
        capacity::{FreeCapacity, FreeDevice},
        fit::Fit,
        footprint::{Footprint, Hold},
        packer::{KeyedCapacity, Score},
        pod::Pod,
        room::site::{Resident, Site},
    },
};

/// What the node's agent publishes.
#[derive(Debug, Clone, Default)]
pub struct Gpus {
    pub devices: Vec<Device>,
    pub allocations: Vec<Allocation>,
    /// The UID of the agent's pod, while it can apply shares.
    pub agent: Option<PodUid>,
}

#[derive(Debug, Default)]
pub(super) struct Node {
    pub(super) allocatable: Option<(u64, u64)>,
    pub(super) gpus: Option<Gpus>,
    pub(super) is_avoided: bool,
    /// Bound and reserved, by UID.
    pub(super) pods: BTreeMap<PodUid, Arc<Pod>>,
    pub(super) holds: Vec<Hold>,
    pub(super) name: Arc<str>,
    /// Made when the planner first asks.
    site: OnceCell<Option<Arc<Site>>>,
    keyed: KeyedCapacity,
    has_agent: bool,
}

impl Node {
    pub(super) fn keyed(&self) -> &KeyedCapacity {
        &self.keyed
    }

    fn running(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(Arc::as_ref)
    }

    pub(super) fn is_unknown(&self) -> bool {
        self.allocatable.is_none()
            && self.gpus.is_none()
            && self.pods.is_empty()
            && self.holds.is_empty()
    }

    /// Whether the node's cards, if it has any, are another plugin's. Its count then has the last word.
    fn leaves_to_count(&self, request: &Request) -> bool {
        request.parts.is_empty() && self.gpus.as_ref().is_none_or(|gpus| gpus.devices.is_empty())
    }

    /// The score of a node whose cards gpuyard does not serve.
    pub(super) fn unserved_score(&self, request: &Request) -> Option<Score> {
        self.leaves_to_count(request).then_some(Score::WORST)
    }

    /// NRI fails open: with the agent away, a share's container would start with no GPU.
    pub(super) fn can_serve(&self, request: &Request) -> bool {
        self.has_agent || request.parts.is_empty()
    }

    /// Tells whether a GPU pod that did not fit before might fit now.
    pub(super) fn change(&mut self, change: impl FnOnce(&mut Self)) -> bool {
        change(self);
        let agent = self.gpus.as_ref().and_then(|gpus| self.pods.get(gpus.agent.as_ref()?));
        let had_agent = std::mem::replace(&mut self.has_agent, agent.is_some_and(|pod| pod.is_up));
        let mut capacity = self.allocated(self.running()).capacity;
        self.standing_holds().for_each(|hold| capacity.hold(&hold.footprint));
        self.site.take();
        let before = self.keyed.capacity();
        let has_gained = |(at, card): (usize, &FreeDevice)| {
            card.free > Mib::ZERO
                && before.devices.get(at).is_none_or(|old| {
                    card.free > old.free
                        || card.units > old.units
                        || card.free_compute > old.free_compute
                        || card
                            .taken_slices()
                            .is_some_and(|new| old.taken_slices().is_none_or(|old| old & !new != 0))
                })
        };
        let has_gained_capacity = (self.has_agent && !had_agent)
            || !self.holds.is_empty()
            || capacity.pending < before.pending
            || capacity.devices.iter().enumerate().any(has_gained);
        self.keyed = KeyedCapacity::new(capacity);
        has_gained_capacity
    }

    fn allocated<'a>(&self, pods: impl Iterator<Item = &'a Pod>) -> Allocated {
        let mut pods: Vec<_> = pods.collect();
        // The agent knows only of bound pods, and serves them first.
        pods.sort_by_key(|pod| !pod.is_bound);
        let requests: Vec<_> = pods
            .iter()
            .map(|pod| &pod.request)
            .filter(|pod_request| pod_request.resources.wants_gpus())
            .collect();
        let allocated = self
            .gpus
            .as_ref()
            .map(|gpus| allocate(&gpus.devices, &gpus.allocations, &[], &requests))
            .unwrap_or_default();
        let (cpu, ram) = self.allocatable.unwrap_or_default();
        let left = |all: u64, of: fn(&Request) -> u64| {
            pods.iter().fold(all, |left, pod| left.saturating_sub(of(&pod.request.resources)))
        };
        Allocated {
            capacity: FreeCapacity {
                cpu_milli: left(cpu, |request| request.cpu_milli),
                ram_mib: left(ram, |request| request.ram_mib),
                ..allocated.capacity
            },
            ..allocated
        }
    }

    /// Nothing if the pod has lost its room since it was reserved.
    pub(super) fn claim(&self, uid: &PodUid) -> Option<Claim> {
        let (pod_request, Allocated { capacity, shares }) =
            (&self.pods.get(uid)?.request, self.allocated(self.running()));
        if self.leaves_to_count(&pod_request.resources) {
            return Some(Claim::default());
        }
        let mut plan = BindingPlan::new();
        for allocation in shares.iter().filter(|allocation| pod_request.holds(allocation)) {
            plan.entry(allocation.owner.container.clone())
                .or_default()
                .push(plan_entry(&allocation.card, allocation.partition()));
        }
        if !self.can_serve(&pod_request.resources)
            || plan.len() < pod_request.containers.len()
            || (pod_request.resources.whole > 0 && capacity.pending > capacity.units())
        {
            return None;
        }
        let gpus = self.gpus.as_ref()?;
        let is_bound = |share: &&Allocation| {
            share.pod_uid().and_then(|uid| self.pods.get(uid)).is_some_and(|pod| pod.is_bound)
        };
        let is_open = |card: &Uuid| shares.iter().filter(is_bound).any(|share| share.card == *card);
        let opens_a_card =
            !shares.iter().filter(|it| pod_request.holds(it)).all(|it| is_open(&it.card));
        let counted = gpus.devices.iter().filter(|it| {
            it.is_offered && (it.is_reserved || shares.iter().all(|share| share.card != it.uuid))
        });
        let left = counted.map(|device| device.units).sum();
        Some(Claim { plan, whole_cards_left: opens_a_card.then_some(left) })
    }

    /// The holder's pods that are here to stay.
    pub(super) fn pods_of(&self, holder: &PodUid) -> impl Iterator<Item = &Pod> {
        self.running().filter(|pod| pod.ends_at.is_none() && pod.answers_to(holder))
    }

    fn standing_holds(&self) -> impl Iterator<Item = &Hold> {
        self.holds.iter().filter(|hold| self.pods_of(&hold.holder).count() <= hold.besides)
    }

    /// How the pod fits the room that is held for it.
    pub(super) fn redeem(&self, pod: &Pod) -> Option<Fit> {
        let request = Some(&pod.request.resources).filter(|it| self.can_serve(it))?;
        let own = self.standing_holds().find(|hold| pod.answers_to(&hold.holder))?;
        let mut capacity = self.allocated(self.running()).capacity;
        self.standing_holds()
            .filter(|&hold| !std::ptr::eq(hold, own))
            .for_each(|hold| capacity.hold(&hold.footprint));
        capacity.fit(request, |_, card| own.footprint.cards().any(|held| held == card))
    }

    pub(super) fn has_site(&self) -> bool {
        self.site.get().is_some()
    }

    /// Nothing where gpuyard serves no cards.
    pub(super) fn site(&self) -> Option<&Arc<Site>> {
        self.site.get_or_init(|| self.make_site().map(Arc::new)).as_ref()
    }

    fn make_site(&self) -> Option<Site> {
        let Gpus { devices, allocations, .. } =
            self.gpus.as_ref().filter(|gpus| !gpus.devices.is_empty())?;
        // A reservation goes with its card's last share.
        let devices =
            Vec::from_iter(devices.iter().map(|it| Device { is_reserved: false, ..it.clone() }));
        let (cpu_milli, ram_mib) = self.allocatable.unwrap_or_default();
        let mut empty = FreeCapacity { cpu_milli, ram_mib, ..FreeCapacity::new(&devices, &[]) };
        self.standing_holds().for_each(|hold| empty.hold(&hold.footprint));

        let shares = self.allocated(self.running()).shares;
        let held = shares.iter().chain(allocations.iter().filter(|it| !it.is_by_scheduler()));
        let resident = |pod: &Arc<Pod>| {
            let own = Vec::from_iter(held.clone().filter(|it| pod.request.holds(it)).cloned());
            Resident {
                pod: pod.clone(),
                footprint: Footprint::of(&pod.request.resources, &devices, &own),
            }
        };
        let staying = self.pods.values().filter(|pod| pod.ends_at.is_none());
        let mut site = Site::new(self.name.clone(), empty, staying.map(resident).collect());
        (site.has_agent, site.settles_at) =
            (self.has_agent, self.running().filter_map(|pod| pod.ends_at).max().unwrap_or(0));
        Some(site)
    }

    /// Corrects kube-scheduler, which picks victims by the node's totals. If the pod `is_planned` for, a node
    /// whose cards are the obstacle is left to the planner.
    pub(super) fn victims(
        &self,
        pod: &Pod,
        proposed: &[PodUid],
        is_planned: bool,
    ) -> Option<Vec<PodUid>> {
        let request = &pod.request.resources;
        // Then they are in the way for a reason that we do not see, such as a port.
        if self.leaves_to_count(request) || self.keyed.capacity().has_room_for(request) {
            return Some(proposed.to_vec());
        }
        let is_settled = self.running().all(|other| other.ends_at.is_none());
        let is_left = is_planned && is_settled && !self.keyed.capacity().admits(request);
        let mut site = Site::clone(self.site().filter(|_| !is_left)?);
        site.change(|own| own.retain(|it| it.pod.request.uid != pod.request.uid));
        let without = |goes: &dyn Fn(&Pod) -> bool| {
            let mut site = site.clone();
            site.change(|own| own.retain(|it| !goes(&it.pod)));
            site
        };
        let is_proposed = |other: &Pod| proposed.contains(&other.request.uid);
        if request.parts.is_empty() && without(&is_proposed).free().capacity().admits(request) {
            return Some(proposed.to_vec());
        }
        let must_go = |other: &Pod| is_proposed(other) && !other.request.resources.wants_gpus();
        let rest = without(&must_go);
        let lesser =
            rest.residents().iter().filter(|it| it.pod.is_bound && it.pod.priority < pod.priority);
        let victims =
            rest.victims(request, &Vec::from_iter(lesser.map(|it| (it.pod.priority, it))))?;
        let victims = victims
            .into_iter()
            .map(|it| &*it.pod)
            .chain(self.running().filter(|other| must_go(other)));
        Some(Vec::from_iter(victims.map(|it| it.request.uid.clone())))
            .filter(|victims| !victims.is_empty())
    }
}
