//! One node with its pods, and the sets of them whose leaving makes room there.

use std::{cmp::Reverse, sync::Arc};

use crate::{
    model::mig::MEDIA,
    request::Request,
    scheduling::{
        capacity::FreeCapacity,
        footprint::{Footprint, Taken},
        packer::KeyedCapacity,
        pod::Pod,
    },
};

#[derive(Debug, Clone)]
pub struct Resident {
    pub pod: Arc<Pod>,
    pub footprint: Footprint,
}

/// A node as it will be once the pods that are being deleted have gone.
#[derive(Debug, Clone, Default)]
pub struct Site {
    pub name: Arc<str>,
    /// Whether its agent can apply shares.
    pub has_agent: bool,
    /// When the last of those pods must have gone, in seconds since 1970.
    pub settles_at: i64,
    empty: FreeCapacity,
    residents: Vec<Resident>,
    free: KeyedCapacity,
}

/// The order in which equally important pods are spared.
#[derive(Clone, Copy, Default)]
struct Order {
    /// The card whose pods come last. Otherwise, those of the emptiest cards do.
    clearing: Option<usize>,
    spares_large: bool,
}

impl Site {
    pub fn new(name: Arc<str>, empty: FreeCapacity, residents: Vec<Resident>) -> Self {
        let mut site = Self { name, has_agent: true, empty, residents, ..Self::default() };
        site.change(|_| {});
        site
    }

    pub fn residents(&self) -> &[Resident] {
        &self.residents
    }

    pub fn free(&self) -> &KeyedCapacity {
        &self.free
    }

    pub(crate) fn change(&mut self, change: impl FnOnce(&mut Vec<Resident>)) {
        change(&mut self.residents);
        self.free = KeyedCapacity::new(self.with(self.residents.iter()));
    }

    fn with<'a>(&self, residents: impl Iterator<Item = &'a Resident>) -> FreeCapacity {
        let mut capacity = self.empty.clone();
        residents.for_each(|it| capacity.occupy(&it.footprint));
        capacity
    }

    /// In thousandths of a card.
    pub fn size_of(&self, footprint: &Footprint) -> u64 {
        let size = |&(at, taken): &(usize, Taken)| match taken {
            Taken::Share(memory, floor) => {
                (memory.0 * 1000 / self.empty.devices[at].size.0).max(10 * u64::from(floor))
            }
            Taken::Units(_) => 1000,
            Taken::Slices(mask) => {
                let all =
                    self.empty.devices[at].slices.as_ref().map_or(1, |slices| slices.count().1);
                (1000 * (mask & !MEDIA).count_ones() / all).min(1000).into()
            }
        };
        1000 * u64::from(footprint.pending) + footprint.devices.iter().map(size).sum::<u64>()
    }

    /// One set of victims, of which none can be spared. `candidates` may go, and the greater are spared first.
    pub fn victims<'a, K: Ord>(
        &self,
        request: &Request,
        candidates: &[(K, &'a Resident)],
    ) -> Option<Vec<&'a Resident>> {
        Some(self.spare(request, self.without(request, candidates)?, candidates, Order::default()))
    }

    /// As [`Self::victims`], with a try at each card.
    pub fn victim_sets<'a, K: Ord>(
        &self,
        request: &Request,
        candidates: &[(K, &'a Resident)],
    ) -> Vec<Vec<&'a Resident>> {
        let Some(emptied) = self.without(request, candidates) else { return Vec::new() };
        let mut sets = Vec::<Vec<&Resident>>::new();
        for clearing in [None].into_iter().chain((0..emptied.devices.len()).map(Some)) {
            for spares_large in [false, true] {
                let set = self.spare(
                    request,
                    emptied.clone(),
                    candidates,
                    Order { clearing, spares_large },
                );
                let is_same = |other: &Vec<&Resident>| {
                    other.len() == set.len() && other.iter().all(|it| has(&set, it))
                };
                if !sets.iter().any(is_same) {
                    sets.push(set);
                }
            }
        }
        sets
    }

    fn without<K>(&self, request: &Request, candidates: &[(K, &Resident)]) -> Option<FreeCapacity> {
        let staying = self
            .residents
            .iter()
            .filter(|&own| !candidates.iter().any(|it| std::ptr::eq(it.1, own)));
        Some(self.with(staying)).filter(|capacity| capacity.has_room_for(request))
    }

    /// Gives back each candidate that the pod fits beside, as kube-scheduler does.
    fn spare<'a, K: Ord>(
        &self,
        request: &Request,
        mut capacity: FreeCapacity,
        candidates: &[(K, &'a Resident)],
        Order { clearing, spares_large }: Order,
    ) -> Vec<&'a Resident> {
        let mut crowds = vec![0; capacity.devices.len()];
        candidates.iter().flat_map(|it| it.1.footprint.cards()).for_each(|at| crowds[at] += 1);
        let mut order = Vec::from_iter(candidates.iter().map(|(importance, resident)| {
            let footprint = &resident.footprint;
            let crowd = footprint.cards().map(|at| (Some(at) != clearing, crowds[at], at)).min();
            let size = (self.size_of(footprint) << 24) + footprint.cpu_milli.min(1 << 23);
            let (no_card, size) =
                if spares_large { (0, size) } else { (u32::MAX, u64::MAX - size) };
            (
                Reverse((
                    importance,
                    crowd.unwrap_or((true, no_card, 0)),
                    size,
                    Reverse(resident.pod.created),
                )),
                *resident,
            )
        }));
        order.sort_by(|a, b| a.0.cmp(&b.0));

        let (mut victims, mut saved) = (Vec::new(), Vec::new());
        for (_, resident) in order {
            let before = (capacity.cpu_milli, capacity.ram_mib, capacity.pending);
            let cards = resident.footprint.cards().map(|at| (at, &capacity.devices[at]));
            saved.clear();
            saved.extend(cards.map(|(at, card)| (at, (card.free, card.free_compute, card.units))));
            capacity.occupy(&resident.footprint);
            if !capacity.has_room_for(request) {
                (capacity.cpu_milli, capacity.ram_mib, capacity.pending) = before;
                for &(at, room) in &saved {
                    let card = &mut capacity.devices[at];
                    (card.free, card.free_compute, card.units) = room;
                }
                victims.push(resident);
            }
        }
        victims
    }
}

fn has(set: &[&Resident], resident: &Resident) -> bool {
    set.iter().any(|&it| std::ptr::eq(it, resident))
}
