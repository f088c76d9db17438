//! One node, as the extender sees it.

use std::{cmp::Reverse, collections::BTreeMap};

use super::Claim;
use crate::{
    model::{
        allocation::Allocation,
        device::Device,
        id::{PodUid, Uuid},
        units::Mib,
    },
    request::{BindingPlan, PodRequest, Request},
    scheduling::{
        allocate::{Allocated, allocate},
        capacity::{FreeCapacity, FreeDevice},
        packer::{KeyedCapacity, Score},
    },
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pod {
    pub request: PodRequest,
    pub priority: i32,
    pub is_bound: bool,
    /// Ready, and not being deleted.
    pub is_up: bool,
    /// A scheduler has found no node for it.
    pub is_waiting: bool,
    /// Another scheduler places it.
    pub is_foreign: bool,
    /// A container of it has `nvidia.com/gpu: 0`.
    pub has_zero_limit: bool,
}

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
    pub(super) pods: BTreeMap<PodUid, Box<Pod>>,
    keyed: KeyedCapacity,
    has_agent: bool,
}

impl Node {
    pub(super) fn keyed(&self) -> &KeyedCapacity {
        &self.keyed
    }

    fn running(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(Box::as_ref)
    }

    pub(super) fn is_unknown(&self) -> bool {
        self.allocatable.is_none() && self.gpus.is_none() && self.pods.is_empty()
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
        let capacity = self.allocated(self.running()).capacity;
        let before = self.keyed.capacity();
        let has_gained = |(at, card): (usize, &FreeDevice)| {
            card.free > Mib::ZERO
                && before.devices.get(at).is_none_or(|old| {
                    card.free > old.free
                        || card.units > old.units
                        || card.free_compute > old.free_compute
                })
        };
        let has_gained_capacity = (self.has_agent && !had_agent)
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
                .push(allocation.card.clone());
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
        let opens_a_card = !plan.values().flatten().all(is_open);
        let counted = gpus.devices.iter().filter(|it| {
            it.is_offered && (it.is_reserved || shares.iter().all(|share| share.card != it.uuid))
        });
        let left = counted.map(|device| device.units).sum();
        Some(Claim { plan, whole_cards_left: opens_a_card.then_some(left) })
    }

    /// The fewest of `idle` whose eviction lets the pod fit, once those in `leaving` have gone.
    pub(super) fn idle_victims(
        &self,
        request: &Request,
        leaving: &[PodUid],
        idle: &[PodUid],
    ) -> Option<Vec<PodUid>> {
        let mut gpus = self.gpus.clone().filter(|_| self.can_serve(request))?;
        // A reservation goes with its card's last share.
        gpus.devices.iter_mut().for_each(|device| device.is_reserved = false);
        let later = Self { gpus: Some(gpus), allocatable: self.allocatable, ..Self::default() };
        let fits_without = |victims: &[PodUid]| {
            let stays = |pod: &&Pod| {
                !leaving.contains(&pod.request.uid) && !victims.contains(&pod.request.uid)
            };
            let capacity = later.allocated(self.running().filter(stays)).capacity;
            capacity.has_cpu_and_ram_for(request) && capacity.admits(request)
        };
        let mut victims = Some(idle.to_vec()).filter(|all| fits_without(all))?;
        for spared in idle {
            let others = Vec::from_iter(victims.iter().filter(|uid| *uid != spared).cloned());
            if fits_without(&others) {
                victims = others;
            }
        }
        Some(victims)
    }

    /// The scheduler picks victims by the node's totals, which may free no single card. This takes all
    /// lesser pods off, then gives back each that can stay: the important and the small first.
    pub(super) fn victims(&self, pod: &Pod, proposed: &[PodUid]) -> Option<Vec<PodUid>> {
        let request = &pod.request.resources;
        // For whole cards its choice is right unless shares are in the way, and it has weighed ports and budgets too.
        let others = self
            .running()
            .filter(|it| it.request.uid != pod.request.uid && !proposed.contains(&it.request.uid));
        if self.leaves_to_count(request)
            || (request.parts.is_empty() && self.allocated(others).capacity.admits(request))
        {
            return Some(proposed.to_vec());
        }
        let (mut optional, mut staying): (Vec<_>, Vec<_>) = self
            .running()
            .filter(|other| other.request.uid != pod.request.uid)
            // A victim without GPUs is in the way for a reason that we do not see, such as a port.
            .filter(|other| {
                other.request.resources.wants_gpus() || !proposed.contains(&other.request.uid)
            })
            .partition(|other| other.is_bound && other.priority < pod.priority);
        let fits_beside = |staying: &[&Pod]| {
            let capacity = self.allocated(staying.iter().copied()).capacity;
            capacity.has_cpu_and_ram_for(request) && capacity.admits(request)
        };
        fits_beside(&staying).then_some(())?;

        let shares = self.allocated(self.running()).shares;
        let held = |other: &Pod| {
            shares
                .iter()
                .filter(|allocation| other.request.holds(allocation))
                .filter_map(|allocation| Some(allocation.share()?.memory))
                .sum::<Mib>()
        };
        optional.sort_by_key(|other| {
            (Reverse(other.priority), other.request.resources.whole, held(other))
        });
        for other in optional {
            staying.push(other);
            if !fits_beside(&staying) {
                staying.pop();
            }
        }
        let leaves = |uid: &&PodUid| {
            **uid != pod.request.uid && staying.iter().all(|other| other.request.uid != **uid)
        };
        Some(self.pods.keys().filter(leaves).cloned().collect::<Vec<_>>())
            .filter(|victims| !victims.is_empty())
    }
}
