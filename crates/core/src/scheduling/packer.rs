//! Scores the ways to place a pod, by the policy's strategy.

use std::{cell::LazyCell, hash::BuildHasher};

use foldhash::{HashMap, quality::FixedState};

use super::{capacity::FreeCapacity, fit::Fit, mix::Mix};
use crate::{model::policy::Strategy, request::Request};

const MAX_REMEMBERED: usize = 400_000;
/// The most nodes that one call scores anew. The next pod of that kind goes on from there.
pub(super) const EFFORT: usize = 64;

/// Lower is better. The second figure breaks ties.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score(i32, i32);

impl Score {
    pub(super) const WORST: Self = Self(i32::MAX, i32::MAX);
}

/// A room, and a key that is the same for rooms that are alike.
#[derive(Debug, Clone, Default)]
pub struct KeyedCapacity {
    capacity: FreeCapacity,
    key: u64,
}

#[derive(Debug, Default)]
pub struct Packer {
    strategy: Strategy,
    mix: Mix,
    /// Few nodes change between two pods of a kind, and many nodes are alike.
    scores: HashMap<Request, HashMap<u64, Option<Score>>>,
    wastes: HashMap<u64, f64>,
    remembered: usize,
}

impl KeyedCapacity {
    pub fn new(capacity: FreeCapacity) -> Self {
        let mut cards: Vec<_> = capacity
            .devices
            .iter()
            .map(|card| {
                (
                    card.free,
                    card.free_compute,
                    card.units,
                    card.size,
                    &card.model,
                    card.taken_slices(),
                )
            })
            .collect();
        cards.sort_unstable();
        Self {
            key: FixedState::default().hash_one((
                cards,
                capacity.pending,
                capacity.cpu_milli,
                capacity.ram_mib,
            )),
            capacity,
        }
    }

    pub fn capacity(&self) -> &FreeCapacity {
        &self.capacity
    }

    /// The worst score, if the pod fits at all.
    pub fn last_resort(&self, request: &Request) -> Option<Score> {
        self.capacity.admits(request).then_some(Score::WORST)
    }
}

impl Packer {
    pub fn set_strategy(&mut self, strategy: Strategy) {
        self.strategy = strategy;
        self.forget();
    }

    /// One that scores alike, and remembers nothing.
    pub fn fork(&self) -> Self {
        Self { strategy: self.strategy, mix: self.mix.measure(), ..Self::default() }
    }

    /// Call it once for each pod.
    pub fn learn(&mut self, request: &Request) {
        if self.mix.learn(request) {
            self.forget();
        }
    }

    /// Call it once for each pod that leaves its node.
    pub fn learn_of_end(&mut self, request: &Request) {
        if request.wants_gpus() {
            self.mix.learn_of_end();
        }
    }

    /// The waste, in thousandths of a card. Before any pod has been seen, nothing is.
    pub fn waste_of<'a>(&mut self, capacities: impl Iterator<Item = &'a KeyedCapacity>) -> f64 {
        if self.mix.is_empty() {
            0.0
        } else {
            capacities.fold(0.0, |sum, keyed| sum + self.mix.waste(&keyed.capacity))
        }
    }

    pub(super) fn cost_of(&mut self, keyed: &KeyedCapacity) -> f64 {
        *self.wastes.entry(keyed.key).or_insert_with(|| self.mix.cost(&keyed.capacity))
    }

    fn forget(&mut self) {
        self.scores.clear();
        self.wastes.clear();
        self.remembered = 0;
    }

    /// Each site's best score, or nothing where the pod's GPUs do not fit.
    ///
    /// Once it has worked out `effort` new scores, it gives those that it remembers, and asks `otherwise`.
    pub fn scores_within<'a>(
        &mut self,
        mut effort: usize,
        request: &Request,
        capacities: impl Iterator<Item = &'a KeyedCapacity>,
        otherwise: impl Fn(&KeyedCapacity, &Request) -> Option<Score>,
    ) -> Vec<Option<Score>> {
        if self.remembered > MAX_REMEMBERED {
            self.forget();
        }
        // A site's key leaves out its UUIDs.
        let tells_cards_apart =
            !request.selector.uuids.is_empty() || !request.selector.not_uuids.is_empty();
        let mut known = self.scores.remove(request).unwrap_or_default();
        let before = known.len();
        let score = |keyed: &KeyedCapacity| match known.get(&keyed.key) {
            Some(&score) => score,
            None if effort == 0 => otherwise(keyed, request),
            None => {
                let score = self.best(request, keyed).map(|(score, _)| score);
                effort -= usize::from(score.is_some());
                known.extend((!tells_cards_apart).then_some((keyed.key, score)));
                score
            }
        };
        let scores = capacities.map(score).collect();
        self.remembered += known.len() - before + 1;
        self.scores.insert(request.clone(), known);
        scores
    }

    pub fn best(
        &mut self,
        request: &Request,
        KeyedCapacity { capacity, key }: &KeyedCapacity,
    ) -> Option<(Score, Fit)> {
        let fits = capacity.fits(request);
        let weighs_waste = self.strategy == Strategy::LeastFragmentation && !fits.is_empty();
        let waste_before = if weighs_waste {
            *self.wastes.entry(*key).or_insert_with(|| self.mix.cost(capacity))
        } else {
            0.0
        };
        // One copy serves all fits, since each changes few cards.
        let mut after = LazyCell::new(|| capacity.clone());
        let score = |fit: Fit| {
            let (after, footprint) = (&mut *after, capacity.footprint(request, &fit));
            after.occupy(&footprint);
            let on_node = after.free_milli();
            let on_cards: f64 = footprint.cards().map(|at| after.devices[at].free_milli()).sum();
            let (first, second) = match self.strategy {
                // For instances the mix is a poor guide: where most are small, it packs worse than first-fit.
                Strategy::LeastFragmentation if !fit.instances.is_empty() => {
                    (room_for_instances(capacity) - room_for_instances(after), on_node)
                }
                Strategy::LeastFragmentation => (self.mix.cost(after) - waste_before, on_node),
                Strategy::Binpack => (on_cards, on_node),
                Strategy::Spread => (-on_cards, -on_node),
            };
            (after.cpu_milli, after.ram_mib) = (capacity.cpu_milli, capacity.ram_mib);
            footprint.cards().for_each(|at| after.devices[at] = capacity.devices[at].clone());
            // The kubelet offers such a card like any other, so it is a last resort and no obstacle.
            let is_poor = fit.whole.iter().any(|&at| capacity.devices[at].is_encumbered());
            (
                if is_poor {
                    Score::WORST
                } else {
                    Score(first.round() as i32, second.round() as i32)
                },
                fit,
            )
        };
        fits.into_iter().map(score).min_by_key(|(score, _)| *score)
    }
}

fn room_for_instances(capacity: &FreeCapacity) -> f64 {
    capacity
        .devices
        .iter()
        .filter_map(|card| card.slices.as_ref())
        .map(|it| f64::from(it.room()))
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{free_t4s, shares};

    fn choice(strategy: Strategy, usual: u64) -> usize {
        let mut packer = Packer::default();
        packer.set_strategy(strategy);
        packer.learn(&shares(&[usual]));
        packer
            .best(
                &shares(&[200]),
                &KeyedCapacity::new(free_t4s(&[(1000, 500), (1000, 700), (1000, 900)])),
            )
            .unwrap()
            .1
            .parts[0][0]
    }

    #[test]
    fn least_fragmentation_keeps_room_for_what_usually_comes() {
        assert_eq!([500, 700].map(|usual| choice(Strategy::LeastFragmentation, usual)), [1, 0]);
        assert_eq!(
            [Strategy::Binpack, Strategy::Spread].map(|strategy| choice(strategy, 500)),
            [0, 2]
        );
    }
}
