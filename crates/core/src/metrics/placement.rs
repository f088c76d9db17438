//! The controller's metrics.

use std::{collections::BTreeMap, time::Duration};

use super::text::{Kind, Labels, Text};
use crate::scheduling::scheduler::Refusal;

const BUCKETS: [f64; 10] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0];
const STEPS: [&str; 4] = ["filter", "prioritize", "preempt", "bind"];
const LATENCY: &str = "gpuyard_placement_duration_seconds";

#[derive(Debug, Default)]
pub struct Placements {
    latencies: [Histogram; STEPS.len()],
    refusals: BTreeMap<Refusal, u64>,
}

#[derive(Debug, Default)]
struct Histogram {
    within: [u64; BUCKETS.len()],
    count: u64,
    sum: f64,
}

impl Placements {
    pub fn took(&mut self, step: &str, time: Duration) {
        let Some(at) = STEPS.iter().position(|&known| known == step) else { return };
        let (histogram, seconds) = (&mut self.latencies[at], time.as_secs_f64());
        for (count, bound) in histogram.within.iter_mut().zip(BUCKETS) {
            *count += u64::from(seconds <= bound);
        }
        (histogram.count, histogram.sum) = (histogram.count + 1, histogram.sum + seconds);
    }

    pub fn refused(&mut self, reason: Refusal) {
        *self.refusals.entry(reason).or_default() += 1;
    }

    /// Every series is there from the start, or a rate would miss its first count.
    pub fn render(&self, stranded_cards: Option<f64>) -> String {
        let mut text = Text::default();
        text.head(
            LATENCY,
            Kind::Histogram,
            "Time that the extender took for a step of placing a pod.",
        );
        for (step, Histogram { within, count, sum }) in STEPS.iter().zip(&self.latencies) {
            let labels = Labels::default().with("step", step);
            for (bound, count) in BUCKETS
                .map(|bound| bound.to_string())
                .into_iter()
                .zip(within)
                .chain([("+Inf".into(), count)])
            {
                text.sample(
                    &format!("{LATENCY}_bucket"),
                    &labels.clone().with("le", bound),
                    *count as f64,
                );
            }
            text.sample(&format!("{LATENCY}_sum"), &labels, *sum);
            text.sample(&format!("{LATENCY}_count"), &labels, *count as f64);
        }
        let reasons = [
            (Refusal::NoRoomOnOneCard, "no-room-on-one-card"),
            (Refusal::TooFewIdleCards, "too-few-idle-cards"),
            (Refusal::NoSharingNode, "no-sharing-node"),
            (Refusal::RoomGone, "room-gone"),
        ]
        .map(|(reason, name)| {
            (
                Labels::default().with("reason", name),
                self.refusals.get(&reason).copied().unwrap_or(0),
            )
        });
        let counts = reasons.iter().map(|(labels, count)| (labels, Some(*count as f64)));
        text.family(
            "gpuyard_placement_refusals_total",
            Kind::Counter,
            "Tries to place a pod that failed for its GPUs.",
            counts,
        );
        let help = "Free capacity, in cards, that a pod like those seen so far could not use.";
        text.family(
            "gpuyard_stranded_gpus",
            Kind::Gauge,
            help,
            [(&Labels::default(), stranded_cards)],
        );
        text.into()
    }
}
