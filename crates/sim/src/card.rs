//! A card at work: whose memory it holds, whose kernels it runs, and what it lets NVML see of that.
//!
//! Nothing runs by itself: whoever looks first brings it up to the present. Times are nanoseconds.

pub const MAX_SEATS: usize = 128;
pub const SAMPLE_PERIOD: u64 = 200_000_000;
const SLICE: u64 = 2_000_000;
const KEPT_SAMPLES: usize = 32;
/// How far the sampler moves through the round of slices from one sample to the next, in thousandths.
const DRIFT: u64 = 127;

/// Plain integers, since it lies in a file that processes share.
#[repr(C)]
#[derive(Debug, Clone)]
pub struct Card {
    now: u64,
    turn: usize,
    slice_left: u64,
    /// No seat from here on has ever been taken.
    pub seats_used: usize,
    pub seats: [Seat; MAX_SEATS],
    samples: [Sample; KEPT_SAMPLES],
    /// The last one set: a hash of the cgroup's path, and the soft and hard limits.
    pub cgroup_limit: [u64; 3],
}

/// One process. It is free while it has no bytes.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Seat {
    pub bytes: u64,
    pub submitted: u64,
    pub done: u64,
    in_this_period: u64,
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Sample {
    pub at: u64,
    pub seat: usize,
    pub percent: u64,
}

impl Default for Card {
    fn default() -> Self {
        let (seats, samples) = ([Seat::default(); _], [Sample::default(); _]);
        Self { now: 0, turn: 0, slice_left: 0, seats_used: 0, seats, samples, cgroup_limit: [0; 3] }
    }
}

impl Card {
    pub fn used_bytes(&self) -> u64 {
        self.seats[..self.seats_used].iter().map(|seat| seat.bytes).sum()
    }

    /// Busy processes take turns, and one whose queue runs dry loses the rest of its slice.
    pub fn advance(&mut self, to: u64) {
        while self.now < to {
            let count = self.seats_used;
            let is_busy = |seat: &usize| self.seats[*seat].done < self.seats[*seat].submitted;
            let mut in_turn = (0..count).map(|step| (self.turn + step) % count).filter(is_busy);
            let (first, is_alone) = (in_turn.next(), in_turn.next().is_none());
            let period_end = (self.now / SAMPLE_PERIOD + 1) * SAMPLE_PERIOD;
            let mut span = to.min(period_end) - self.now;
            if let Some(turn) = first {
                if turn != self.turn || self.slice_left == 0 {
                    (self.turn, self.slice_left) = (turn, SLICE);
                }
                let seat = &mut self.seats[turn];
                span = span.min(seat.submitted - seat.done).min(if is_alone {
                    span
                } else {
                    self.slice_left
                });
                seat.done += span;
                seat.in_this_period += span;
                self.slice_left = self.slice_left.saturating_sub(span);
                if self.slice_left == 0 || seat.done == seat.submitted {
                    (self.turn, self.slice_left) = ((turn + 1) % count, 0);
                }
            }
            self.now += span;
            if self.now == period_end {
                self.sample();
                if first.is_none() {
                    self.now = to;
                }
            }
        }
    }

    /// As on an H200, one process gets the whole of a period's busy time, in runs of several samples.
    /// Over many, each gets its due.
    fn sample(&mut self) {
        let seats = &mut self.seats[..self.seats_used];
        let (busy, number) =
            (seats.iter().map(|seat| seat.in_this_period).sum::<u64>(), self.now / SAMPLE_PERIOD);
        let mut phase = (number * DRIFT % 1000 * busy / 1000) as i64;
        let seat = seats.iter().position(|seat| {
            phase -= seat.in_this_period as i64;
            phase < 0
        });
        seats.iter_mut().for_each(|seat| seat.in_this_period = 0);
        if let Some(seat) = seat {
            let percent = ((busy * 100 + SAMPLE_PERIOD / 2) / SAMPLE_PERIOD).min(99);
            self.samples[number as usize % KEPT_SAMPLES] = Sample { at: self.now, seat, percent };
        }
    }

    /// Oldest first.
    pub fn samples_after(&self, time: u64) -> Vec<Sample> {
        let mut samples =
            Vec::from_iter(self.samples.into_iter().filter(|sample| sample.at > time));
        samples.sort_by_key(|sample| sample.at);
        samples
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_busy_processes_share_evenly_and_are_sampled_in_runs() {
        let mut card = Card { seats_used: 2, ..Card::default() };
        card.seats[..2].iter_mut().for_each(|seat| seat.submitted = u64::MAX);
        card.advance(15 * SAMPLE_PERIOD);
        assert_eq!(card.seats[0].done, card.seats[1].done);
        let samples = card.samples_after(0);
        assert!(samples.iter().all(|sample| sample.percent == 99));
        assert_eq!(
            String::from_iter(samples.iter().map(|sample| sample.seat.to_string())),
            "000111100001111"
        );
    }
}
