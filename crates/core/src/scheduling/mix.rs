//! The workload mix, learnt from the pods that come, and how much of a node it could not use.
//!
//! The measure follows Weng et al., "Beware of Fragmentation" (USENIX ATC 2023). It adds RAM, and
//! what would be left over if a node were filled with one class of pod.

use std::{cmp::Reverse, sync::Arc};

use foldhash::{HashMap, HashMapExt};

use super::capacity::FreeCapacity;
use crate::{
    model::units::Mib,
    request::{Memory, Request, Selector},
};

/// The commonest classes, which are all that is weighed.
const WEIGHED: usize = 96;
const _: () = assert!(WEIGHED <= u128::BITS as usize);
/// Past either, counts are halved: old habits fade, and memory stays bounded.
const MAX_PODS: u64 = 50_000;
const MAX_CLASSES: usize = 4096;
/// What idle cards gain from lying on one node. Without it, a node that is nearly empty would be filled up again.
const TOGETHERNESS: f64 = 300.0;

/// What pods want of GPUs, apart from their CPU and RAM.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Shape {
    cards: u32,
    memory: Memory,
    selector: Selector,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Class {
    shape: Shape,
    cpu_milli: u64,
    ram_mib: u64,
}

#[derive(Debug, Clone)]
struct Weighed {
    weight: f64,
    per_cpu: f64,
    per_ram: f64,
}

#[derive(Debug, Default)]
pub struct Mix {
    /// Each class's count, and when it first came, which breaks ties.
    counts: HashMap<Class, (u64, u64)>,
    seen: u64,
    ended: u64,
    /// What a node's idle cards are worth, times their number squared.
    togetherness: f64,
    revise_at: u64,
    shapes: Vec<(Shape, Vec<Weighed>)>,
    /// The shapes that may use a model, one bit each, by model.
    allowed: HashMap<Arc<str>, u128>,
}

impl Mix {
    /// Tells whether the measure has changed. It does so in growing steps, so that scores stay cached.
    pub fn learn(&mut self, request: &Request) -> bool {
        let (cards, memory) = match request.parts.first() {
            Some(part) if request.whole == 0 => (part.share.cards, part.share.memory),
            None if request.whole == 0 => return false,
            _ => (request.whole, Memory::Milli(1000)),
        };
        let selector =
            Selector { uuids: Vec::new(), not_uuids: Vec::new(), ..request.selector.clone() };
        let class = Class {
            shape: Shape { cards, memory, selector },
            cpu_milli: request.cpu_milli,
            ram_mib: request.ram_mib,
        };
        self.seen += 1;
        self.counts.entry(class).or_insert((0, self.seen)).0 += 1;
        if self.seen.is_multiple_of(MAX_PODS) || self.counts.len() > MAX_CLASSES {
            self.counts.retain(|_, (count, _)| {
                *count /= 2;
                *count > 0
            });
        }
        let is_due = self.seen >= self.revise_at;
        if is_due {
            self.revise_at = self.seen + (self.seen / 2).min(4000);
            self.revise();
        }
        is_due
    }

    pub(super) fn learn_of_end(&mut self) {
        self.ended += 1;
    }

    /// One that measures alike, and has no counts to learn on from.
    pub(super) fn measure(&self) -> Self {
        Self { shapes: self.shapes.clone(), togetherness: self.togetherness, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.shapes.is_empty()
    }

    fn revise(&mut self) {
        let mut classes: Vec<_> = self.counts.iter().collect();
        classes.sort_by_key(|&(_, &(count, first))| (Reverse(count), first));
        classes.truncate(WEIGHED);
        // Room for a pod on several cards is worth keeping only where pods leave, and so make more of it.
        let turnover = (2.0 * self.ended as f64 / self.seen as f64).min(1.0);
        let weight =
            |class: &Class, count: u64| count as f64 * f64::from(class.shape.cards).powf(turnover);
        let total: f64 = classes.iter().map(|(class, (count, _))| weight(class, *count)).sum();
        let cards = |least: u32| {
            classes
                .iter()
                .filter(|(class, _)| class.shape.cards >= least)
                .map(|(class, (count, _))| count * u64::from(class.shape.cards))
                .sum::<u64>() as f64
        };
        self.togetherness = TOGETHERNESS * turnover * cards(2) / cards(1).max(1.0);
        (self.shapes, self.allowed) = (Vec::new(), HashMap::new());
        for (class, &(count, _)) in classes {
            // A hair more, so that an exact fit is not rounded away.
            let per = |amount: u64| 1.000_000_001 / (amount as f64).max(1e-3);
            let weighed = Weighed {
                weight: weight(class, count) / total,
                per_cpu: per(class.cpu_milli),
                per_ram: per(class.ram_mib),
            };
            match self.shapes.iter_mut().find(|(shape, _)| *shape == class.shape) {
                Some((_, classes)) => classes.push(weighed),
                None => self.shapes.push((class.shape.clone(), vec![weighed])),
            }
        }
    }

    fn shapes_for(&mut self, model: &Arc<str>) -> u128 {
        self.allowed.get(model).copied().unwrap_or_else(|| {
            let allows = self.shapes.iter().map(|(shape, _)| shape.selector.allows_model(model));
            let bits = allows.rev().fold(0, |bits, allows| bits << 1 | u128::from(allows));
            self.allowed.insert(model.clone(), bits);
            bits
        })
    }

    /// The thousandths of a card that the next pod can be expected to find of no use on this node.
    pub fn waste(&mut self, capacity: &FreeCapacity) -> f64 {
        let mut pending = capacity.pending;
        let mut cards = Vec::with_capacity(capacity.devices.len());
        for card in capacity.devices.iter().filter(|card| card.free > Mib::ZERO) {
            let taken = card.units.min(pending);
            pending -= taken;
            if taken > 0 && taken == card.units {
                continue;
            }
            // Each free replica serves as a card.
            let copies = (card.units - taken).max(1);
            let each = card.free_milli().min(1000.0);
            cards.push((card, each * f64::from(copies), self.shapes_for(&card.model), copies));
        }
        let free: f64 = cards.iter().map(|card| card.1).sum();
        // Never quite nothing, so that a class which asks for none always has enough.
        let (cpu, ram) = (capacity.cpu_milli as f64 + 0.5, capacity.ram_mib as f64 + 0.5);

        let mut usable = 0.0;
        for (number, (shape, classes)) in self.shapes.iter().enumerate() {
            // These sums go over the cards that can take it: their number, their room, and what its pods would fill.
            let (mut count, mut reachable, mut slots, mut filled) = (0, 0.0, 0, 0.0);
            for (card, free_milli, _, copies) in
                cards.iter().filter(|card| card.2 >> number & 1 == 1)
            {
                if let Some((need, times)) = card.room_for(shape.memory) {
                    let times = times * u64::from(*copies);
                    (count, reachable, slots) =
                        (count + copies, reachable + free_milli, slots + times);
                    filled += (times * need.0 * 1000) as f64 / card.size.0 as f64;
                }
            }
            if slots < shape.cards.into()
                || (count < shape.cards && shape.memory.instance().is_none())
            {
                continue;
            }
            let (pods, each) = (
                (slots / u64::from(shape.cards)) as u32,
                filled / slots as f64 * f64::from(shape.cards),
            );
            for class in classes {
                let pods = pods.min((cpu * class.per_cpu).min(ram * class.per_ram) as u32);
                if pods > 0 {
                    usable += class.weight * (reachable + f64::from(pods) * each) / 2.0;
                }
            }
        }
        free - usable
    }

    /// What placement keeps low: the waste, less the worth of idle cards that lie together.
    pub fn cost(&mut self, capacity: &FreeCapacity) -> f64 {
        self.waste(capacity)
            - self.togetherness
                * f64::from(capacity.units().saturating_sub(capacity.pending)).powi(2)
    }
}
