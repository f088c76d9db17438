//! Polls each card, on a connection of its own, so that one that hangs holds up no other.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use gpuyard_core::{
    health::{
        log,
        unread::Unread,
        vitals::{Examination, History, Reading, examine},
    },
    model::{
        cause::{self, Finding},
        gpu::Gpu,
    },
    node::state::{CardWarnings, NodeState},
};
use gpuyard_host::{kernel_log, process, worker::WorkerConnection};

use super::{foreign::ForeignProcesses, now};
use crate::Node;

const EVERY: Duration = Duration::from_secs(5);
/// A slower answer is collected in a later round.
const WAIT: Duration = Duration::from_millis(500);
/// A card at its thermal limit slows down many times a minute.
const SLOWDOWN_LASTS: Duration = Duration::from_secs(60);

struct Watched {
    nvml: WorkerConnection,
    unread: Unread,
    most_nvlinks: u32,
    /// Its count of uncorrectable errors at the last reading.
    memory_errors: Option<u64>,
    slowed: Option<(Finding, Instant)>,
    strangers: ForeignProcesses,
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
            if let Reading::Vitals(vitals) = &mut reading
                && gpu.hides_its_fabric()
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
            node.shared.set(|state| &mut state.checkpoint.health.is_examined, true);
        }
    }
}

impl Watched {
    fn new(node: &Node) -> Self {
        let nvml = node.pool.connect(WAIT);
        Self {
            nvml,
            unread: Unread::default(),
            most_nvlinks: 0,
            memory_errors: None,
            slowed: None,
            strangers: ForeignProcesses::default(),
        }
    }

    /// Nothing where the trouble, if any, is not known to be this card's.
    fn read(&mut self, node: &Node, gpu: &Gpu) -> Option<Reading> {
        let (has_gone, broken) = node.shared.read(|state| {
            let has_gone = state
                .observed
                .machine
                .cards
                .iter()
                .any(|card| card.address == gpu.pci && card.is_silent);
            Some((
                has_gone,
                state.observed.driver.as_ref()?.as_ref().err().map(|finding| finding.cause.clone()),
            ))
        })?;
        let reading = match broken.as_deref() {
            _ if has_gone => Some(Reading::Lost),
            Some(id) if id == cause::GPU_HARDWARE_INIT_FAILURE.id => {
                Some(Reading::Unreadable("it lists no readable card".into()))
            }
            Some(id) if id == cause::DRIVER_HUNG.id => Some(Reading::Silent),
            Some(_) => None,
            None => match self.nvml.reading(gpu) {
                // A new worker says nothing until NVML has started, which can be slow.
                Err(finding) => (finding.cause == cause::DRIVER_HUNG.id
                    && node.pool.has_answered())
                .then_some(Reading::Silent),
                reading => reading.ok(),
            },
        };
        node.shared.read(|state| {
            self.unread.note(reading, state.checkpoint.health.faults.get(&gpu.uuid), Instant::now())
        })
    }

    /// Whether the card has contained its latest uncorrectable error.
    fn is_contained(&mut self, node: &Node, gpu: &Gpu, reading: &Reading) -> bool {
        let Reading::Vitals(vitals) = reading else { return false };
        let count = vitals.recent.uncorrectable;
        let known =
            node.shared.read(|state| state.checkpoint.health.contained.get(&gpu.uuid).copied());
        if self.memory_errors.replace(count) == Some(count) || known == Some(count) {
            return known == Some(count);
        }
        // Asked here, since the thread that follows the log may not have come to that line.
        let log = || kernel_log::on_nvidia(&node.config.root).unwrap_or_default();
        let is_contained = count > 0 && log::ends_contained(&log(), &gpu.pci);
        node.shared.update(|state| {
            let contained = &mut state.checkpoint.health.contained;
            contained.remove(&gpu.uuid);
            contained.extend(is_contained.then(|| (gpu.uuid.clone(), count)));
        });
        is_contained
    }

    fn record(&mut self, node: &Node, gpu: &Gpu, reading: &Reading) {
        let history = History {
            is_long_unread: self.unread.is_long(Instant::now()),
            most_nvlinks: self.most_nvlinks,
            is_contained: self.is_contained(node, gpu, reading),
        };
        let Examination { symptoms, mut warnings } =
            node.shared.read(|state| examine(reading, history, &state.checkpoint.policy.health));
        if let Some(slowed) = warnings.pop_if(|warning| warning.cause == cause::GPU_SLOWED_DOWN.id)
        {
            self.slowed = Some((slowed, Instant::now()));
        }
        self.slowed.take_if(|(_, at)| at.elapsed() > SLOWDOWN_LASTS);
        warnings.extend(self.slowed.iter().map(|(slowed, _)| slowed.clone()));

        let mut foreign = None;
        if let Reading::Vitals(vitals) = reading {
            self.most_nvlinks = self.most_nvlinks.max(vitals.nvlinks);
            foreign = self.strangers.look(node, &mut self.nvml, gpu);
        }
        warnings.extend(foreign.iter().map(|(_, finding)| finding.clone()));
        for warning in &mut warnings {
            warning.evidence = format!("{}: {}", gpu.label(), warning.evidence);
            warning.card = Some(gpu.uuid.clone());
        }
        // The usual case, which is not worth a new plan.
        let is_clear = |state: &NodeState| {
            state.checkpoint.health.is_clear(&gpu.uuid)
                && !state.observed.warnings.contains_key(&gpu.uuid)
        };
        if symptoms.is_empty() && warnings.is_empty() && node.shared.read(is_clear) {
            return;
        }
        node.shared.update(|state| {
            match reading {
                Reading::Silent => state.checkpoint.health.hung.insert(gpu.uuid.clone()),
                _ => state.checkpoint.health.hung.remove(&gpu.uuid),
            };
            state.checkpoint.health.observe(&gpu.uuid, symptoms, now());
            let foreign = foreign.map(|(mib, _)| mib);
            match warnings.is_empty() {
                true => state.observed.warnings.remove(&gpu.uuid),
                false => state
                    .observed
                    .warnings
                    .insert(gpu.uuid.clone(), CardWarnings { findings: warnings, foreign }),
            };
        });
    }
}
