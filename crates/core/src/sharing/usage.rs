//! Who uses a card, as the driver reports it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::units::Mib;

/// The driver makes a sample this often, in microseconds.
pub const SAMPLE_PERIOD: u64 = 200_000;

/// Code that loads after a share has been filled passes no allocator, and cannot be refused.
const TOLERANCE_MIB: u64 = 256;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub pid: u32,
    /// The time since 1970.
    pub micros: u64,
    /// Percent of the time that kernels, the memory, the encoder and the decoder were busy.
    pub percents: [u32; 4],
}

/// The seconds of kernels that each sample stands for. `seen` is the newest earlier sample's time.
/// An idle card gives no samples, so none stands for more than the `waited` since the last look.
pub fn busy_seconds(
    samples: &[Sample],
    seen: u64,
    waited: u64,
) -> impl Iterator<Item = (u32, f64)> {
    samples.iter().map(move |sample| {
        let earlier = samples
            .iter()
            .map(|other| other.micros)
            .filter(|&at| at + SAMPLE_PERIOD / 2 < sample.micros)
            .max();
        let longest = if earlier.is_some() { SAMPLE_PERIOD } else { waited.max(SAMPLE_PERIOD) };
        let span = sample.micros.saturating_sub(earlier.unwrap_or(seen)).min(longest);
        (sample.pid, f64::from(sample.percents[0].min(100)) / 100.0 * span as f64 / 1e6)
    })
}

/// Each process's mean over the `window` that the samples are from. Some drivers give a sample for
/// each period, and others one for each process; `is_by_period` remembers once that has shown.
pub fn mean_percents(
    samples: &[Sample],
    window: u64,
    is_by_period: &mut bool,
) -> BTreeMap<u32, [f64; 4]> {
    let mut sums = BTreeMap::<u32, [f64; 4]>::new();
    for sample in samples {
        let sum = sums.entry(sample.pid).or_default();
        sum.iter_mut()
            .zip(sample.percents)
            .for_each(|(sum, percent)| *sum += f64::from(percent.min(100)));
    }
    *is_by_period |= sums.len() < samples.len();
    let periods = if *is_by_period { (window / SAMPLE_PERIOD) as f64 } else { 1.0 };
    sums.values_mut().flatten().for_each(|sum| *sum = (*sum / periods).min(100.0));
    sums
}

pub fn is_overrun(used_bytes: u64, share: Mib) -> bool {
    used_bytes >> 20 > share.0 + TOLERANCE_MIB
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mean_is_over_the_whole_window() {
        let sample = |pid| Sample { pid, micros: 0, percents: [50, 0, 0, 0] };
        let mut is_by_period = false;
        let mut mean = |pids: &[u32]| {
            mean_percents(
                &Vec::from_iter(pids.iter().copied().map(sample)),
                1_000_000,
                &mut is_by_period,
            )[&1][0]
        };
        assert_eq!([mean(&[1, 2]), mean(&[1, 1, 2]), mean(&[1])], [50.0, 20.0, 10.0]);
    }

    #[test]
    fn a_sample_stands_for_its_own_period_and_not_for_the_idle_time_before() {
        let sample =
            |pid, millis: u64| Sample { pid, micros: millis * 1000, percents: [50, 0, 0, 0] };
        let samples = [sample(1, 9000), sample(1, 9160), sample(2, 9160)];
        assert!(busy_seconds(&samples, 0, 200_000).eq([(1, 0.1), (1, 0.08), (2, 0.08)]));
    }
}
