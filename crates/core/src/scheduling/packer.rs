//! Scores the ways to place a pod, by the policy's strategy.

use std::hash::BuildHasher;

use foldhash::{HashMap, quality::FixedState};

use super::{capacity::FreeCapacity, fit::Fit, mix::Mix};
use crate::{model::policy::Strategy, request::Request};

const MAX_REMEMBERED: usize = 400_000;

/// Lower is better. The second figure breaks ties.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score(i32, i32);

/// A room, and a key that is the same for rooms that are alike.
#[derive(Debug, Clone, Default)]
pub struct KeyedCapacity {
    room: FreeCapacity,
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
    pub fn new(room: FreeCapacity) -> Self {
        let mut cards: Vec<_> = room
            .devices
            .iter()
            .map(|card| (card.free, card.free_compute, card.units, card.size, &card.model))
            .collect();
        cards.sort_unstable();
        Self {
            key: FixedState::default().hash_one((
                cards,
                room.pending,
                room.cpu_milli,
                room.ram_mib,
            )),
            room,
        }
    }

    pub fn room(&self) -> &FreeCapacity {
        &self.room
    }

    /// The worst score, if the pod fits at all.
    pub fn last_resort(&self, demand: &Request) -> Option<Score> {
        self.room.admits(demand).then_some(Score(i32::MAX, i32::MAX))
    }
}

impl Packer {
    pub fn set_strategy(&mut self, strategy: Strategy) {
        self.strategy = strategy;
        self.forget();
    }

    /// Call it once for each pod.
    pub fn learn(&mut self, demand: &Request) {
        if self.mix.learn(demand) {
            self.forget();
        }
    }

    /// In thousandths of a card. Before any pod has been seen, nothing is.
    pub fn waste_of<'a>(&mut self, sites: impl Iterator<Item = &'a KeyedCapacity>) -> f64 {
        if self.mix.is_empty() {
            0.0
        } else {
            sites.fold(0.0, |sum, site| sum + self.mix.waste(&site.room))
        }
    }

    fn forget(&mut self) {
        self.scores.clear();
        self.wastes.clear();
        self.remembered = 0;
    }

    /// Each site's best score, or nothing where the pod's GPUs do not fit.
    pub fn scores<'a>(
        &mut self,
        demand: &Request,
        sites: impl Iterator<Item = &'a KeyedCapacity>,
    ) -> Vec<Option<Score>> {
        self.scores_within(usize::MAX, demand, sites, KeyedCapacity::last_resort)
    }

    /// Once it has worked out `effort` new scores, it gives those that it remembers, and asks `otherwise`.
    pub fn scores_within<'a>(
        &mut self,
        mut effort: usize,
        demand: &Request,
        sites: impl Iterator<Item = &'a KeyedCapacity>,
        otherwise: impl Fn(&KeyedCapacity, &Request) -> Option<Score>,
    ) -> Vec<Option<Score>> {
        if self.remembered > MAX_REMEMBERED {
            self.forget();
        }
        // A site's key leaves out its UUIDs.
        let tells_cards_apart =
            !demand.selector.uuids.is_empty() || !demand.selector.not_uuids.is_empty();
        let mut known = self.scores.remove(demand).unwrap_or_default();
        let before = known.len();
        let score = |site: &KeyedCapacity| match known.get(&site.key) {
            Some(&score) => score,
            None if effort == 0 => otherwise(site, demand),
            None => {
                let score = self.best(demand, site).map(|(score, _)| score);
                effort -= usize::from(score.is_some());
                known.extend((!tells_cards_apart).then_some((site.key, score)));
                score
            }
        };
        let scores = sites.map(score).collect();
        self.remembered += known.len() - before + 1;
        self.scores.insert(demand.clone(), known);
        scores
    }

    pub fn best(
        &mut self,
        demand: &Request,
        KeyedCapacity { room, key }: &KeyedCapacity,
    ) -> Option<(Score, Fit)> {
        let fits = room.fits(demand);
        let weighs_waste = self.strategy == Strategy::LeastFragmentation && !fits.is_empty();
        let waste_before = if weighs_waste {
            *self.wastes.entry(*key).or_insert_with(|| self.mix.waste(room))
        } else {
            0.0
        };
        let score = |fit: Fit| {
            let mut after = room.clone();
            after.take(demand, &fit);
            let on_node = after.free_milli();
            let on_cards: f64 = after
                .devices
                .iter()
                .enumerate()
                .filter(|&(at, _)| fit.uses(at))
                .map(|(_, card)| card.free_milli())
                .sum();
            let (first, second) = match self.strategy {
                Strategy::LeastFragmentation => (self.mix.waste(&after) - waste_before, on_node),
                Strategy::Binpack => (on_cards, on_node),
                Strategy::Spread => (-on_cards, -on_node),
            };
            (Score(first.round() as i32, second.round() as i32), fit)
        };
        fits.into_iter().map(score).min_by_key(|(score, _)| *score)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{demand, room};

    fn choice(strategy: Strategy, usual: u64) -> usize {
        let mut packer = Packer::default();
        packer.set_strategy(strategy);
        packer.learn(&demand(&[usual]));
        packer
            .best(
                &demand(&[200]),
                &KeyedCapacity::new(room(&[(1000, 500), (1000, 700), (1000, 900)])),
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
