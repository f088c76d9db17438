//! The ways in which a pod fits a node's free capacity.

use std::cmp::Reverse;

use super::{
    capacity::{FreeCapacity, FreeDevice},
    footprint::{Footprint, Taken},
};
use crate::{
    model::{
        allocation::{Steps, floor},
        mig::{Partition, Slices},
        units::Mib,
    },
    request::{Memory, Part, Request, Selector},
};

/// One way to fit a pod. Devices are named by their places in the free capacity.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Fit {
    /// The cards of each of the request's parts.
    pub parts: Vec<Vec<usize>>,
    /// A time-sliced device is named once for each replica.
    pub whole: Vec<usize>,
    pub instances: Vec<FittedInstance>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct FittedInstance {
    pub part: usize,
    pub card: usize,
    pub partition: Partition,
}

/// The part of a pod that wants one share of one card and no more, as most do. Such a pod needs no search.
fn only_share(request: &Request) -> Option<&Part> {
    let ([part], 0) = (&request.parts[..], request.whole) else { return None };
    (part.share.cards == 1 && part.share.memory.instance().is_none()).then_some(part)
}

impl FreeDevice {
    fn has_room_for(&self, (memory, floor): (Mib, u32)) -> bool {
        memory <= self.free && floor <= self.free_compute
    }

    fn is_like(&self, other: &Self) -> bool {
        let state = |it: &Self| (it.free, it.size, it.free_compute, it.units, it.taken_slices());
        state(self) == state(other)
    }

    /// The memory that one pod with that request takes here, and how many such fit, if any does.
    pub(super) fn room_for(&self, memory: Memory) -> Option<(Mib, u64)> {
        let Some(request) = memory.instance() else {
            let need = memory.on_card_of(self.size);
            return (need <= self.free).then(|| (need, self.free.0 / need.0.max(1)));
        };
        let slices = self.slices.as_ref()?;
        let profile = request.among(&slices.profiles)?;
        let times = slices.free(profile).take(profile.most() as usize).count() as u64;
        (times > 0).then(|| {
            (Mib(self.size.0 * u64::from(profile.size) / u64::from(slices.count().1)), times)
        })
    }

    /// The most memory that a share which reserves no time could get here.
    pub fn largest_share(&self) -> Mib {
        match u64::from(self.free_compute) {
            0 => Mib::ZERO,
            percent => self.free.min(Mib((self.size.0 * (percent + 1) - 1) / 100)),
        }
    }

    /// Whether processes outside all allocations hold a part of a card that can be had whole.
    pub(super) fn is_encumbered(&self) -> bool {
        self.units > 0 && self.free < self.size
    }

    pub fn suits(&self, selector: &Selector) -> bool {
        selector.allows_model(&self.model) && selector.allows_uuid(&self.card)
    }

    /// The part's memory and its floor of time, on this card.
    pub fn needed_by(&self, part: &Part) -> (Mib, u32) {
        let memory = part.share.memory.on_card_of(self.size);
        (memory, floor(memory, part.share.compute, self.size))
    }

    /// The memory and time that these parts of one pod hold here at their peak.
    fn held_by<'a>(&self, parts: impl Iterator<Item = &'a Part> + Clone) -> (Mib, u32) {
        let peak = |amount: &dyn Fn(&Part) -> u64| {
            Steps::peak(parts.clone().map(|part| (part.steps, amount(part))))
        };
        (
            Mib(peak(&|part| self.needed_by(part).0.0)),
            peak(&|part| self.needed_by(part).1.into()) as u32,
        )
    }
}

impl Fit {
    fn parts_on<'a>(
        &'a self,
        request: &'a Request,
        card: usize,
    ) -> impl Iterator<Item = &'a Part> + Clone {
        request
            .parts
            .iter()
            .zip(&self.parts)
            .filter(move |(_, cards)| cards.contains(&card))
            .map(|(part, _)| part)
    }

    pub(super) fn slices_on(&self, card: usize) -> u32 {
        Partition::union(self.instances.iter().filter(|it| it.card == card).map(|it| it.partition))
    }

    pub fn uses(&self, card: usize) -> bool {
        self.whole.contains(&card)
            || self.slices_on(card) != 0
            || self.parts.iter().any(|cards| cards.contains(&card))
    }
}

impl FreeCapacity {
    pub fn has_cpu_and_ram_for(&self, request: &Request) -> bool {
        request.cpu_milli <= self.cpu_milli && request.ram_mib <= self.ram_mib
    }

    pub fn has_room_for(&self, request: &Request) -> bool {
        self.has_cpu_and_ram_for(request) && self.admits(request)
    }

    /// The most memory that a share could get on one card.
    pub fn largest_free(&self, selector: &Selector) -> Mib {
        let has_spare = self.units() > self.pending;
        self.devices
            .iter()
            .filter(|card| card.suits(selector) && (has_spare || card.units == 0))
            .map(FreeDevice::largest_share)
            .max()
            .unwrap_or_default()
    }

    fn cards_for(&self, part: &Part, selector: &Selector) -> impl Iterator<Item = usize> {
        let may_open = self.pending == 0 || self.units() > self.pending;
        (0..self.devices.len()).filter(move |&at| {
            let card = &self.devices[at];
            card.free > Mib::ZERO
                && (may_open || card.units == 0)
                && card.has_room_for(card.needed_by(part))
                && card.suits(selector)
        })
    }

    /// Whether there is any fit. It is asked of thousands of nodes at once.
    pub fn admits(&self, request: &Request) -> bool {
        if let Some(part) = only_share(request) {
            return self.cards_for(part, &request.selector).next().is_some();
        }
        if !request.parts.is_empty() {
            return !self.search(request).is_empty();
        }
        let cards = self
            .devices
            .iter()
            .filter(|card| card.free > Mib::ZERO && card.suits(&request.selector));
        let spare = self.units().saturating_sub(self.pending);
        spare.min(cards.map(|card| card.units).sum()) >= request.whole
    }

    /// The fits that are worth comparing: one for each kind of card that the pod could start on.
    /// They speak of GPUs only.
    pub fn fits(&self, request: &Request) -> Vec<Fit> {
        let Some(part) = only_share(request) else { return self.search(request) };
        let mut fits = Vec::<Fit>::new();
        for at in self.cards_for(part, &request.selector) {
            if !fits.iter().any(|fit| self.devices[fit.parts[0][0]].is_like(&self.devices[at])) {
                fits.push(Fit { parts: vec![vec![at]], ..Fit::default() });
            }
        }
        fits
    }

    fn search(&self, request: &Request) -> Vec<Fit> {
        if request.parts.is_empty() {
            return Vec::from_iter(self.fit(request, |_, _| false));
        }
        let takes_a_part = |card: &FreeDevice| {
            request.parts.iter().any(|part| card.room_for(part.share.memory).is_some())
        };
        let mut fits = Vec::new();
        for (first, card) in self
            .devices
            .iter()
            .enumerate()
            .filter(|(_, card)| takes_a_part(card) && card.suits(&request.selector))
        {
            let is_alike =
                |other: &FreeDevice| other.is_like(card) && other.suits(&request.selector);
            if !self.devices[..first].iter().any(is_alike) {
                fits.extend(
                    self.fit(request, |_, card| card == first).filter(|fit| !fits.contains(fit)),
                );
            }
        }
        // Containers on different cards cannot reuse each other's room.
        if fits.len() > 1 && request.parts.len() > 1 {
            let cards = |fit: &Fit| (0..self.devices.len()).filter(|&at| fit.uses(at)).count();
            let fewest = fits.iter().map(cards).min();
            fits.retain(|fit| Some(cards(fit)) == fewest);
        }
        fits
    }

    /// Puts each part, largest first, on the cards that `prefers` names for it where they have room,
    /// else on those that the pod has already, else on the tightest.
    pub fn fit(&self, request: &Request, prefers: impl Fn(usize, usize) -> bool) -> Option<Fit> {
        self.fit_at(request, prefers, |_| false)
    }

    /// As [`Self::fit`]. MIG instances go to the offsets that `is_planned` names, where those are free.
    pub(super) fn fit_at(
        &self,
        request: &Request,
        prefers: impl Fn(usize, usize) -> bool,
        is_planned: impl Fn(&FittedInstance) -> bool,
    ) -> Option<Fit> {
        let mut fit = Fit { parts: vec![Vec::new(); request.parts.len()], ..Fit::default() };
        let mut spare = self.units().saturating_sub(self.pending).checked_sub(request.whole)?;
        let suitable = || {
            (0..self.devices.len()).filter(|&at| {
                self.devices[at].free > Mib::ZERO && self.devices[at].suits(&request.selector)
            })
        };

        let mut order: Vec<_> = request.parts.iter().enumerate().collect();
        order.sort_by_key(|(_, part)| {
            Reverse(
                part.share
                    .memory
                    .on_card_of(self.devices.first().map_or(Mib::ZERO, |card| card.size)),
            )
        });
        for (number, part) in order {
            for _ in 0..part.share.cards {
                let opens = |at: usize| self.devices[at].units > 0 && !fit.uses(at);
                if part.share.memory.instance().is_some() {
                    let cards = suitable().filter(|&at| spare > 0 || !opens(at));
                    let free = cards.flat_map(|at| self.places_for(request, &fit, number, at));
                    let (_, best) = free.min_by_key(|(room, it)| {
                        (
                            !is_planned(it),
                            !prefers(number, it.card),
                            !fit.uses(it.card),
                            self.devices[it.card].free,
                            it.card,
                            Reverse(*room),
                            Reverse(it.partition.start),
                        )
                    })?;
                    spare -= u32::from(opens(best.card));
                    fit.instances.push(best);
                    continue;
                }
                let has_room = |&at: &usize| {
                    let card = &self.devices[at];
                    fit.slices_on(at) == 0
                        && card.has_room_for(card.held_by(fit.parts_on(request, at).chain([part])))
                };
                let candidates = suitable()
                    .filter(|&at| !fit.parts[number].contains(&at) && (spare > 0 || !opens(at)));
                let at = candidates.filter(has_room).min_by_key(|&at| {
                    (!prefers(number, at), !fit.uses(at), self.devices[at].free)
                })?;
                spare -= u32::from(opens(at));
                fit.parts[number].push(at);
            }
        }
        let is_encumbered = |&at: &usize| self.devices[at].is_encumbered();
        fit.whole =
            (suitable().filter(|at| !is_encumbered(at)).chain(suitable().filter(is_encumbered)))
                .filter(|&at| !fit.uses(at))
                .flat_map(|at| std::iter::repeat_n(at, self.devices[at].units as usize))
                .take(request.whole as usize)
                .collect();
        (fit.whole.len() == request.whole as usize).then_some(fit)
    }

    /// Where on a card the part's next instance could go, each with the room that it would leave. It can take the
    /// very instance of a container that never runs beside its own.
    fn places_for(
        &self,
        request: &Request,
        fit: &Fit,
        part: usize,
        card: usize,
    ) -> Vec<(u32, FittedInstance)> {
        let Part { share, steps } = request.parts[part];
        let slices = self.devices[card]
            .slices
            .as_ref()
            .filter(|_| fit.parts_on(request, card).next().is_none());
        let profile =
            slices.zip(share.memory.instance()).and_then(|(it, asked)| asked.among(&it.profiles));
        let Some((slices, profile)) = slices.zip(profile) else { return Vec::new() };
        let is_free = |partition: &Partition| {
            fit.instances.iter().filter(|it| it.card == card).all(|other| {
                let beside = request.parts[other.part].steps;
                let is_apart = beside.last < steps.first || steps.last < beside.first;
                other.partition.mask() & partition.mask() == 0
                    || (is_apart && other.partition == *partition)
            })
        };
        let with_own = Slices { taken: slices.taken | fit.slices_on(card), ..slices.clone() };
        let place = |partition| {
            (with_own.room_beside(&partition), FittedInstance { part, card, partition })
        };
        slices.free(profile).filter(is_free).map(place).collect()
    }

    pub fn footprint(&self, request: &Request, fit: &Fit) -> Footprint {
        let taken = |at: usize| match fit.whole.iter().filter(|&&whole| whole == at).count() {
            0 if fit.slices_on(at) != 0 => (at, Taken::Slices(fit.slices_on(at))),
            0 => {
                let (memory, floor) = self.devices[at].held_by(fit.parts_on(request, at));
                (at, Taken::Share(memory, floor))
            }
            count => (at, Taken::Units(count as u32)),
        };
        let devices = match (only_share(request), &fit.parts[..]) {
            (Some(part), [cards]) => Vec::from_iter(cards.iter().map(|&at| {
                let (memory, floor) = self.devices[at].needed_by(part);
                (at, Taken::Share(memory, floor))
            })),
            _ => (0..self.devices.len()).filter(|&at| fit.uses(at)).map(taken).collect(),
        };
        Footprint { cpu_milli: request.cpu_milli, ram_mib: request.ram_mib, pending: 0, devices }
    }

    pub fn take(&mut self, request: &Request, fit: &Fit) {
        self.occupy(&self.footprint(request, fit));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::{
        fixtures::{free_t4s, seeded, shares},
        request::{Memory, ShareRequest},
    };

    fn cards_for(capacity: &FreeCapacity, request: &Request) -> Option<Vec<Vec<usize>>> {
        capacity.fit(request, |_, _| false).map(|fit| fit.parts)
    }

    #[test]
    fn a_share_is_never_split() {
        assert_eq!(cards_for(&free_t4s(&[(1000, 400), (1000, 400)]), &shares(&[500])), None);
        assert_eq!(
            cards_for(&free_t4s(&[(1000, 400), (1000, 400)]), &shares(&[300, 400])),
            Some(vec![vec![1], vec![0]])
        );
    }

    #[test]
    fn a_fraction_is_of_the_card_that_it_lands_on() {
        let mut half = shares(&[0]);
        half.parts[0].share.memory = Memory::Milli(500);
        assert_eq!(cards_for(&free_t4s(&[(8000, 3000), (4000, 3500)]), &half), Some(vec![vec![1]]));
    }

    #[test]
    fn an_init_container_reuses_its_pods_room_and_a_sidecar_does_not() {
        let mut pod = shares(&[900, 600, 300]);
        for (part, first) in pod.parts.iter_mut().zip([0, 1, 1]) {
            part.steps = Steps { first, last: first };
        }
        assert_eq!(cards_for(&free_t4s(&[(1000, 1000)]), &pod), Some(vec![vec![0]; 3]));
        pod.parts[0].steps.last = 1;
        assert_eq!(cards_for(&free_t4s(&[(1000, 1000)]), &pod), None);
    }

    #[test]
    fn a_pods_containers_stay_on_as_few_cards_as_can_hold_them() {
        let (capacity, mut pod) = (free_t4s(&[(1000, 500), (1000, 1000)]), shares(&[600, 400]));
        for last in [0, 1] {
            (pod.parts[0].steps.last, pod.parts[1].steps) = (last, Steps { first: 1, last: 1 });
            let cards = capacity.fits(&pod).into_iter().map(|fit| fit.parts.concat());
            assert_eq!(Vec::from_iter(cards), [[1, 1]]);
        }
    }

    #[test]
    fn a_reservation_takes_nothing_of_another_shares_floor() {
        let (mut reserving, mut capacity) = (shares(&[10]), free_t4s(&[(1000, 1000)]));
        capacity.take(
            &shares(&[900]),
            &Fit { parts: vec![vec![0]], whole: Vec::new(), ..Fit::default() },
        );
        let admitted = [10, 11].map(|percent| {
            reserving.parts[0].share.compute = percent;
            capacity.admits(&reserving)
        });
        assert_eq!(admitted, [true, false]);

        // Nor does a share come where its floor has been reserved.
        let mut capacity = free_t4s(&[(1000, 1000)]);
        capacity
            .take(&reserving, &Fit { parts: vec![vec![0]], whole: Vec::new(), ..Fit::default() });
        assert_eq!(capacity.largest_free(&Selector::default()), Mib(899));
        assert_eq!([899, 900].map(|mib| capacity.admits(&shares(&[mib]))), [true, false]);
    }

    #[test]
    fn cards_that_whole_pods_are_owed_stay_idle() {
        let capacity = FreeCapacity { pending: 1, ..free_t4s(&[(1000, 1000), (1000, 100)]) };
        assert_eq!(
            (cards_for(&capacity, &shares(&[200])), capacity.largest_free(&Selector::default())),
            (None, Mib(100))
        );
    }

    #[test]
    fn selectors_compute_and_card_counts_bind() {
        let mut capacity = free_t4s(&[(1000, 500), (1000, 600), (1000, 700), (1000, 800)]);
        capacity.devices[1].free_compute = 29;
        let mut pod = shares(&[0]);
        pod.parts[0].share = ShareRequest { cards: 2, memory: Memory::Mib(100), compute: 30 };
        pod.selector = Selector {
            models: vec!["t4".into()],
            not_uuids: vec!["gpu-0".into()],
            ..Selector::default()
        };
        assert_eq!(cards_for(&capacity, &pod), Some(vec![vec![2, 3]]));
        pod.selector.not_models = vec!["tesla".into()];
        assert_eq!(cards_for(&capacity, &pod), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, ..seeded() })]

        #[test]
        fn the_shortcuts_for_usual_pods_agree_with_the_search(
            cards in vec((0..=4_u64, 0..=2_u32), 0..4),
            mib in vec(1..=5_u64, 0..2),
            (pending, whole, compute, barred) in (0..2_u32, 0..3_u32, 0..3_u32, 0..4_u8),
        ) {
            let mut capacity = FreeCapacity { pending, ..free_t4s(&Vec::from_iter(cards.iter().map(|card| (4, card.0)))) };
            capacity.devices.iter_mut().zip(cards).for_each(|(card, (_, free))| card.free_compute = free * 25);
            let mut pod = Request { whole, ..shares(&mib) };
            pod.parts.iter_mut().for_each(|part| part.share.compute = compute * 25);
            pod.selector.not_uuids = vec![format!("gpu-{barred}")];
            let (fits, searched) = (capacity.fits(&pod), capacity.search(&pod));
            prop_assert_eq!(capacity.admits(&pod), !searched.is_empty());
            prop_assert!(fits.len() == searched.len() && fits.iter().all(|fit| searched.contains(fit)));
            for fit in &fits {
                let held = |at: usize| {
                    let (memory, floor) = capacity.devices[at].held_by(fit.parts_on(&pod, at));
                    (at, Taken::Share(memory, floor))
                };
                let mut shared = capacity.footprint(&pod, fit).devices;
                shared.retain(|(_, taken)| matches!(taken, Taken::Share(..)));
                prop_assert_eq!(shared, Vec::from_iter(fit.parts.concat().into_iter().map(held)));
            }
        }
    }
}
