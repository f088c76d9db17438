//! Polls each card, on a line of its own, so that one that hangs holds up no other.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use gpuyard_core::{
    cause::{self, Finding},
    gpu::Gpu,
    health::vitals::{Examination, History, Reading, examine},
};
use gpuyard_host::{process, worker::Line};

use super::{foreign::Strangers, now};
use crate::{Node, state::State};

const EVERY: Duration = Duration::from_secs(5);
/// A slower answer is collected in a later round.
const WAIT: Duration = Duration::from_millis(500);
/// More than the 6 s after which the driver gives up on its firmware.
const HUNG_AFTER: Duration = Duration::from_secs(10);
const HOPELESS_AFTER: Duration = Duration::from_secs(120);
/// A card at its thermal limit slows down many times a minute.
const SLOWDOWN_LASTS: Duration = Duration::from_secs(60);

struct Watched {
    line: Line,
    /// Since when it has given no vitals.
    unread_since: Option<Instant>,
    most_nvlinks: u32,
    slowed: Option<(Finding, Instant)>,
    strangers: Strangers,
}

pub(super) fn run(node: &Node) -> ! {
    let (mut watched, mut fabric_manager) = (BTreeMap::new(), None);
    let has_nvswitch = std::cell::LazyCell::new(|| gpuyard_host::has_nvswitch(&node.config.root));
    loop {
        thread::park_timeout(EVERY);
        let gpus = node.shared.read(|state| state.gpus().to_vec());
        watched.retain(|uuid, _| gpus.iter().any(|gpu| gpu.uuid == *uuid));
        let mut is_complete = !gpus.is_empty();
        for gpu in &gpus {
            let card = watched.entry(gpu.uuid.clone()).or_insert_with(|| Watched::new(node));
            let Some(mut reading) = card.read(node, gpu) else {
                is_complete = false;
                continue;
            };
            // Before Hopper, a card does not tell whether its fabric is up.
            if let Reading::Vitals(vitals) = &mut reading
                && gpu.compute_capability.as_ref().is_some_and(|version| version.number(0) < 9)
                && *has_nvswitch
            {
                fabric_manager = process::fabric_manager(&node.config.root, fabric_manager);
                vitals.fabric = Some(
                    fabric_manager
                        .map(drop)
                        .ok_or("no Fabric Manager runs for its NVSwitches".into()),
                );
            }
            card.record(node, gpu, &reading);
        }
        if is_complete {
            node.shared.update(|state| state.ledger.health.is_examined = true);
        }
    }
}

impl Watched {
    fn new(node: &Node) -> Self {
        let line = node.switchboard.line(WAIT);
        Self {
            line,
            unread_since: None,
            most_nvlinks: 0,
            slowed: None,
            strangers: Strangers::default(),
        }
    }

    /// Nothing where the trouble, if any, is not known to be this card's.
    fn read(&mut self, node: &Node, gpu: &Gpu) -> Option<Reading> {
        let without_asking = |state: &State| match state.supply.as_ref()? {
            _ if state.cards.iter().any(|card| card.address == gpu.pci && card.is_silent) => {
                Some(Some(Reading::Lost))
            }
            Ok(_) => Some(None),
            // NVML can read no card at all.
            Err(finding) => (finding.cause == cause::GPU_UNREADABLE.id)
                .then(|| Some(Reading::Unreadable("it lists no readable card".into()))),
        };
        let start = Instant::now();
        let answer = node
            .shared
            .read(without_asking)
            .map(|known| known.map_or_else(|| self.line.reading(&gpu.uuid), Ok));
        let reading = match answer {
            Some(Ok(reading)) => Some(reading),
            Some(Err(finding)) if finding.cause == cause::DRIVER_HUNG.id => Some(Reading::Silent),
            _ => None,
        };
        if matches!(reading, None | Some(Reading::Vitals(_))) {
            self.unread_since = None;
            return reading;
        }
        let unread_for = self.unread_since.get_or_insert(start).elapsed();
        reading.filter(|reading| *reading != Reading::Silent || unread_for > HUNG_AFTER)
    }

    fn record(&mut self, node: &Node, gpu: &Gpu, reading: &Reading) {
        let is_long_unread =
            self.unread_since.is_some_and(|since| since.elapsed() > HOPELESS_AFTER);
        let history = History { is_long_unread, most_nvlinks: self.most_nvlinks };
        let Examination { symptoms, mut warnings } =
            node.shared.read(|state| examine(reading, history, &state.ledger.policy.health));
        if let Some(slowed) = warnings.pop_if(|warning| warning.cause == cause::SLOWED_DOWN.id) {
            self.slowed = Some((slowed, Instant::now()));
        }
        self.slowed.take_if(|(_, at)| at.elapsed() > SLOWDOWN_LASTS);
        warnings.extend(self.slowed.iter().map(|(slowed, _)| slowed.clone()));

        let mut foreign = None;
        if let Reading::Vitals(vitals) = reading {
            self.most_nvlinks = self.most_nvlinks.max(vitals.nvlinks);
            foreign = self.strangers.look(node, &mut self.line, gpu);
        }
        warnings.extend(foreign.iter().map(|(_, finding)| finding.clone()));
        for warning in &mut warnings {
            warning.evidence = format!("{}: {}", gpu.label(), warning.evidence);
        }
        node.shared.update(|state| {
            state.ledger.health.observe(&gpu.uuid, symptoms, now());
            set(&mut state.foreign, gpu, foreign.map(|(mib, _)| mib));
            set(&mut state.warnings, gpu, Some(warnings).filter(|warnings| !warnings.is_empty()));
        });
    }
}

fn set<T>(by_card: &mut BTreeMap<String, T>, gpu: &Gpu, value: Option<T>) {
    match value {
        Some(value) => by_card.insert(gpu.uuid.clone(), value),
        None => by_card.remove(&gpu.uuid),
    };
}
