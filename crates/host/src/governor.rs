//! Samples who has used a card's time, and moves their budgets on.

use std::time::{Duration, Instant, SystemTime};

use gpuyard_core::{
    model::cause::Finding,
    sharing::{
        pace::{self, Pacer, Reading},
        usage::{self, SAMPLE_PERIOD},
    },
};

use crate::{limits::Limits, worker::WorkerConnection};

pub const TICK: Duration = Duration::from_micros(SAMPLE_PERIOD);

/// One for each shared card.
#[derive(Debug)]
pub struct Governor {
    card: String,
    seen_micros: u64,
    stepped_at: Instant,
}

/// A container on the card.
pub struct Governed<'a> {
    pub limits: &'a Limits,
    pub pacer: &'a mut Pacer,
}

fn now_micros() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

impl Governor {
    pub fn new(card: &str) -> Self {
        Self { card: card.into(), seen_micros: now_micros(), stepped_at: Instant::now() }
    }

    /// Whether the driver gives the samples that [`Self::step`] needs.
    pub fn check(nvml: &mut WorkerConnection, card: &str) -> Result<(), Finding> {
        nvml.samples(card, now_micros()).map(drop)
    }

    /// `owner` gives the place of a process's container. Where the driver gives no samples, the budgets
    /// stop beating, and work goes on.
    pub fn step(
        &mut self,
        nvml: &mut WorkerConnection,
        containers: &mut [Governed<'_>],
        mut owner: impl FnMut(u32) -> Option<usize>,
    ) {
        let reading = |Governed { limits, pacer }: &mut Governed<'_>| {
            let counters = limits.counters(&self.card).unwrap_or_default();
            pacer.note_contexts(counters.contexts);
            Reading { launches: counters.launches, busy: 0.0 }
        };
        let mut readings = Vec::from_iter(containers.iter_mut().map(reading));
        let span = self.stepped_at.elapsed();
        if containers
            .iter()
            .zip(&readings)
            .any(|(container, reading)| container.pacer.is_active(reading.launches))
        {
            let Ok(samples) = nvml.samples(&self.card, self.seen_micros) else { return };
            for (pid, seconds) in
                usage::busy_seconds(&samples, self.seen_micros, span.as_micros() as u64)
            {
                if let Some(reading) = owner(pid).and_then(|at| readings.get_mut(at)) {
                    reading.busy += seconds;
                }
            }
            self.seen_micros =
                samples.iter().map(|sample| sample.micros).fold(self.seen_micros, u64::max);
        }
        // The wall clock may have been set back.
        self.seen_micros = self.seen_micros.min(now_micros());
        self.stepped_at += span;

        let before = Vec::from_iter(containers.iter().map(|container| container.pacer.ceiling()));
        let pacers = containers.iter_mut().map(|container| &mut *container.pacer);
        pace::step(&mut Vec::from_iter(pacers.zip(readings.iter().copied())), span.as_secs_f64());
        for ((Governed { limits, pacer }, reading), before) in
            containers.iter().zip(readings).zip(before)
        {
            if pacer.ceiling() != before || pacer.is_active(reading.launches) {
                limits.set_pace(&self.card, pacer.ceiling(), now_micros());
            }
        }
    }
}
