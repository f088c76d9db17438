//! Holds containers to their shares of a card's time.
//!
//! The driver tells who used the card only late and coarsely, and by then a program may have queued a
//! second of work. So a container is charged for time, but let go on in launches: as many as its
//! share buys, at what its launches have cost lately. Times are in seconds.

/// How far the samples can be trusted.
struct Trust {
    /// A debt or a credit is worked off over about this long.
    horizon: f64,
    /// What a step leaves of the earlier ones' weight in the cost of a launch.
    memory: f64,
    /// How much of the way to its new value the cost goes in a step. One that is too low lets the queue fill.
    haste: f64,
    /// The same for the credit that sets the rate. A rate that followed each run would bias the samples.
    credit_haste: f64,
}

const ALONE: Trust = Trust { horizon: 1.5, memory: 0.6, haste: 0.7, credit_haste: 1.0 };
/// With company, each sample goes to one process, in runs, and only long averages mean anything.
const IN_COMPANY: Trust = Trust { horizon: 8.0, memory: 0.98, haste: 0.2, credit_haste: 0.1 };
/// Uncharged for longer than any run, so its launches must be cheaper than was thought.
const STARVED: Trust = Trust { haste: 0.5, ..IN_COMPANY };
/// A credit or a debt that no run of samples explains.
const BEYOND_NOISE: f64 = 0.6;
/// A card this busy has a queue. More launches would only lengthen that, and look cheap meanwhile.
const SATURATED: f64 = 0.97;

const MAX_CREDIT: f64 = 2.0;
const MAX_IDLE_CREDIT: f64 = 0.05;
/// A share is kept free for this long after its container's last launch.
const RESERVED_FOR: f64 = 1.0;
/// What containers without a share of time are left, however much is sold.
const MIN_REST: f64 = 0.05;
/// A floor this many percent above an even split is worth holding the others back for.
const WORTH_PACING: u32 = 10;
/// What is dealt out for a floor's sake. With all of it, a busy share would never be asked to give way.
const DEALT_OUT: f64 = 0.93;
/// A longer gap between steps, and the launches have stopped waiting.
const STALLED: f64 = 1.5;
/// The cost of a launch until one has been seen. High, since what is queued cannot be taken back.
const FIRST_COST: f64 = 0.02;
/// Samples are in whole percent, so less than this reads as nothing.
const RESOLUTION: f64 = 0.001;

/// One container on one card.
#[derive(Debug, Clone)]
pub struct Pacer {
    /// 0 for a container that has no share of time.
    percent: u32,
    /// Those with no share of time divide the rest in proportion to this.
    floor: u32,
    /// Absent while it is not held back.
    ceiling: Option<f64>,
    started: u64,
    credit: f64,
    slow_credit: f64,
    /// The cost of one launch, and the fading sums that it is worked out from.
    cost: f64,
    time: f64,
    launches: f64,
    /// Those of the last step, whose time the next sample will have.
    unsampled: u64,
    /// Its recent part of the card's time.
    load: f64,
    idle_for: f64,
    contexts: u64,
}

/// What has been seen of a container since the last step.
#[derive(Debug, Clone, Copy)]
pub struct Reading {
    /// All that it has ever asked for, those that wait included.
    pub launches: u64,
    pub busy: f64,
}

impl Pacer {
    pub fn new(percent: u32, launches: u64) -> Self {
        Self {
            percent,
            floor: 1,
            ceiling: None,
            started: launches,
            credit: 0.0,
            slow_credit: 0.0,
            cost: FIRST_COST,
            time: 0.0,
            launches: 0.0,
            unsampled: 0,
            load: 0.0,
            idle_for: f64::INFINITY,
            contexts: 0,
        }
    }

    pub fn with_floor(self, floor: u32) -> Self {
        Self { floor, ..self }
    }

    /// Launches whose numbers are below this may go.
    pub fn ceiling(&self) -> u64 {
        self.ceiling.map_or(u64::MAX, |ceiling| ceiling as u64)
    }

    /// A program that starts in a resting container is not priced by the last one's kernels.
    pub fn note_contexts(&mut self, contexts: u64) {
        if std::mem::replace(&mut self.contexts, contexts) != contexts && self.idle_for > 0.0 {
            (self.cost, self.time, self.launches) = (FIRST_COST, 0.0, 0.0);
        }
    }

    /// Whether the card may be doing work of its.
    pub fn is_active(&self, launches: u64) -> bool {
        launches != self.started || self.idle_for < RESERVED_FOR
    }

    fn learn(
        &mut self,
        Reading { launches, busy }: Reading,
        span: f64,
        trust: &Trust,
        is_saturated: bool,
    ) {
        let started = launches.min(self.ceiling());
        let new = started.saturating_sub(std::mem::replace(&mut self.started, started));
        let is_idle = new == 0 && launches == started && busy == 0.0;
        self.idle_for = if is_idle { self.idle_for + span } else { 0.0 };
        self.load += (busy / span - self.load) * 0.1;
        let sampled = std::mem::replace(&mut self.unsampled, new);
        if sampled > 0 || busy > 0.0 {
            self.time = self.time * trust.memory + busy.max(RESOLUTION);
            self.launches = self.launches * trust.memory + sampled as f64;
        }
        if sampled > 0 {
            let change = (self.time / self.launches - self.cost) * trust.haste;
            self.cost += if is_saturated { change.max(0.0) } else { change };
        }
    }

    /// Returns the part of the next step's time that it may use.
    fn charge(&mut self, share: f64, busy: f64, span: f64, trust: &Trust) -> f64 {
        let most = if self.idle_for < RESERVED_FOR { MAX_CREDIT } else { MAX_IDLE_CREDIT };
        self.credit = (self.credit + share * span - busy).min(most);
        self.slow_credit += (self.credit - self.slow_credit) * trust.credit_haste;
        let rate = (share + self.slow_credit / trust.horizon).clamp(0.0, 1.0);
        if self.credit < -BEYOND_NOISE { 0.0 } else { rate }
    }

    fn allow(&mut self, time: f64) {
        let (new, started) = (time / self.cost, self.started as f64);
        // What is not used now is kept as credit, and not as launches at a price that may have changed.
        self.ceiling = Some(
            (self.ceiling.unwrap_or(started).max(started) + new).min(started + 1.0 + 1.5 * new),
        );
    }
}

/// Whether a share would fall short of its floor if the driver split the time evenly among `count`.
pub fn exceeds_even_split(floor: u32, count: usize) -> bool {
    floor > 100 / count.max(1) as u32 + WORTH_PACING
}

/// One step for all containers on a card, `span` after the last.
///
/// Time slices go round evenly, so a share would be no more than a cap if the others ran free. While
/// a container with a share of time is at work, those without one divide the rest by their floors.
/// So do small shares while a large one is at work.
pub fn step(containers: &mut [(&mut Pacer, Reading)], span: f64) {
    let active =
        containers.iter().filter(|(pacer, reading)| pacer.is_active(reading.launches)).count();
    let trust = if active > 1 { &IN_COMPANY } else { &ALONE };
    let busy: f64 = containers.iter().map(|(_, reading)| reading.busy).sum();
    let is_saturated = active > 1 && busy > SATURATED * span;
    for (pacer, reading) in containers.iter_mut() {
        if span > STALLED || reading.launches < pacer.started {
            **pacer = Pacer::new(pacer.percent, reading.launches).with_floor(pacer.floor);
        }
        let is_starved = active > 1 && reading.busy == 0.0 && pacer.credit > BEYOND_NOISE;
        pacer.learn(*reading, span, if is_starved { &STARVED } else { trust }, is_saturated);
    }
    let span = span.min(STALLED);
    let (mut reserved, mut load, mut floors) = (0.0, 0.0, 0);
    for (pacer, reading) in containers.iter_mut() {
        let is_at_work = pacer.idle_for < RESERVED_FOR;
        if pacer.percent == 0 {
            if is_at_work {
                (load, floors) = (load + pacer.load, floors + pacer.floor);
            }
            continue;
        }
        let rate = pacer.charge(f64::from(pacer.percent) / 100.0, reading.busy, span, trust);
        if pacer.percent < 100 {
            pacer.allow(
                if is_saturated { rate.min(f64::from(pacer.percent) / 100.0) } else { rate } * span,
            );
        }
        reserved += if is_at_work { rate.max(f64::EPSILON) } else { 0.0 };
    }
    let at_work = containers.iter().filter(|(pacer, _)| pacer.idle_for < RESERVED_FOR).count();
    let is_large = |pacer: &Pacer| {
        pacer.percent == 0
            && pacer.idle_for < RESERVED_FOR
            && exceeds_even_split(pacer.floor, at_work)
    };
    let has_large = containers.iter().any(|(pacer, _)| is_large(pacer));
    let rest = if reserved > 0.0 { (1.0 - reserved).max(MIN_REST) } else { DEALT_OUT };
    let part_of =
        |pacer: &Pacer| rest * f64::from(pacer.floor) / f64::from(floors.max(pacer.floor));
    // No time is spare while the largest share waits, and has had less than its part.
    let is_owed = containers.iter().any(|(pacer, reading)| {
        pacer.percent == 0
            && reading.launches > pacer.ceiling()
            && pacer.credit > 0.0
            && pacer.floor * 2 > floors
    });
    for (pacer, reading) in containers.iter_mut().filter(|(pacer, _)| pacer.percent == 0) {
        if reserved > 0.0 || (has_large && !is_large(pacer)) {
            let spare = if is_owed { 0.0 } else { rest - load + pacer.load };
            let share = part_of(pacer).max(spare).min(rest);
            let rate = pacer.charge(share, reading.busy, span, trust);
            pacer.allow(rate.min(share) * span);
        } else {
            (pacer.ceiling, pacer.credit, pacer.slow_credit) = (None, 0.0, 0.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ceilings(pacers: &mut [Pacer; 2], launches: [u64; 2], span: f64) -> [u64; 2] {
        let readings = launches.map(|launches| Reading { launches, busy: 0.0 });
        step(&mut Vec::from_iter(pacers.iter_mut().zip(readings)), span);
        pacers.each_ref().map(Pacer::ceiling)
    }

    #[test]
    fn a_neighbour_is_held_only_while_the_share_is_in_use() {
        let pacers = &mut [Pacer::new(30, 0), Pacer::new(0, 0)];
        assert_eq!(ceilings(pacers, [0, 5], 0.2)[1], u64::MAX);
        assert!(ceilings(pacers, [1, 9], 0.2)[1] < 1000);
        assert_eq!(ceilings(pacers, [1, 9], 1.0)[1], u64::MAX);
    }

    #[test]
    fn a_new_program_is_not_priced_by_the_last() {
        let pacers = &mut [Pacer::new(30, 0), Pacer::new(100, 0)];
        let started = (0..20)
            .fold(0, |launches, _| ceilings(pacers, [launches, 0], 0.2)[0].min(launches + 999));
        assert!(
            (0..2)
                .map(|_| ceilings(pacers, [started, 0], 0.2)[0])
                .all(|ceiling| ceiling > started + 999)
        );
        pacers[0].note_contexts(1);
        assert!(ceilings(pacers, [started, 0], 0.2)[0] < started + 20);
    }

    #[test]
    fn launches_made_while_nobody_looked_are_not_owed() {
        let pacers = &mut [Pacer::new(30, 0), Pacer::new(100, 0)];
        ceilings(pacers, [0, 0], 0.2);
        assert!(ceilings(pacers, [1 << 20, 0], 60.0)[0] > 1 << 20);
    }
}
