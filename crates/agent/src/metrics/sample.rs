//! Reads each card in the background, on a connection of its own.

use std::{
    collections::BTreeMap,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use gpuyard_core::{
    metrics::Readings,
    model::{gpu::Gpu, id::Uuid},
    sharing::usage,
};
use gpuyard_host::worker::WorkerConnection;

use super::{Meter, Process, accounts};
use crate::{Node, owners::Owners};

/// The interval is within the few seconds of samples that the driver keeps.
const EVERY: Duration = Duration::from_secs(5);
/// While no card does any work.
const AT_REST: Duration = Duration::from_secs(10);
/// A slower answer is collected in a later round.
const WAIT: Duration = Duration::from_millis(500);
/// Ten minutes, at one point for each [`AT_REST`].
const HISTORY: usize = 60;

pub(crate) fn sample(node: &Node) -> ! {
    let (mut connections, mut owners, mut is_kept) = (BTreeMap::new(), Owners::default(), false);
    loop {
        let (start, gpus) = (Instant::now(), node.shared.read(|state| state.gpus().to_vec()));
        let is_known = |uuid: &Uuid| gpus.iter().any(|gpu| gpu.uuid == *uuid);
        connections.retain(|uuid, _| is_known(uuid));
        node.meters.lock().retain(|uuid, _| is_known(uuid));
        for gpu in &gpus {
            let nvml =
                connections.entry(gpu.uuid.clone()).or_insert_with(|| node.pool.connect(WAIT));
            read(node, nvml, &mut owners, gpu, is_kept);
        }
        owners.age();
        accounts::charge(node);
        // The first readings should not wait for a whole round.
        let is_starting = node.shared.read(|state| !state.is_examined());
        let is_resting = node
            .meters
            .lock()
            .values()
            .all(|meter| meter.read_at.is_some() && meter.readings.busy_percent == Some(0.0));
        is_kept = is_resting || !is_kept;
        let period = if is_resting { AT_REST } else { EVERY };
        sleep(if is_starting { WAIT } else { period.saturating_sub(start.elapsed()).max(WAIT) });
    }
}

fn micros(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

fn read(node: &Node, nvml: &mut WorkerConnection, owners: &mut Owners, gpu: &Gpu, is_kept: bool) {
    let Ok(readings) = nvml.meter(&gpu.uuid) else { return };
    let now = SystemTime::now();
    // At rest a round is longer, and no work may slip between two.
    let since = node.meters.change(&gpu.uuid, |meter| now.duration_since(meter.read_at?).ok());
    let window = since.map_or(EVERY, |since| since.clamp(EVERY, 2 * AT_REST));
    let samples = nvml.samples(&gpu.uuid, micros(now - window)).ok();
    let percents = node.meters.change(&gpu.uuid, |meter| {
        usage::mean_percents(
            samples.as_deref().unwrap_or_default(),
            window.as_micros() as u64,
            &mut meter.is_by_period,
        )
    });
    let processes = nvml.processes(&gpu.uuid).ok().map(|processes| {
        Vec::from_iter(processes.into_iter().map(|usage::Process { pid, bytes }| {
            let membership = owners.membership(&node.config.root, pid);
            let owner = node.shared.read(|state| state.owner(membership));
            Process { pid, owner, bytes, percents: percents.get(&pid).copied().unwrap_or_default() }
        }))
    });
    node.meters.change(&gpu.uuid, |meter: &mut Meter| {
        let Readings { busy_percent, used_bytes, .. } = readings;
        let full = used_bytes.map(|bytes| 100.0 * bytes / gpu.sellable().bytes() as f64);
        if is_kept || meter.history.is_empty() {
            meter.history.drain(..meter.history.len().saturating_sub(HISTORY - 1));
            meter.history.push_back(
                [busy_percent, full].map(|percent| percent.unwrap_or(0.0).round().min(100.0) as u8),
            );
        }
        (meter.readings, meter.read_at) = (readings, Some(now));
        (meter.processes, meter.has_samples) = (processes, samples.is_some());
    });
}
