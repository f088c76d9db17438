//! Judges the errors that the driver reports, in the kernel log and through NVML.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel},
    thread::sleep,
    time::{Duration, Instant},
};

use gpuyard_api::notice::Notice;
use gpuyard_core::{
    health::{
        burst::{Bursts, PID_PATIENCE, SWITCHES, Verdict},
        duplicates::{Duplicates, Source},
        log::{self, Record, Report},
    },
    model::{
        cause::{self, Finding},
        gpu::Gpu,
    },
    node::state::NodeState,
};
use gpuyard_host::{kernel_log, worker};

use super::now;
use crate::{Node, owners::Owners};

/// A storm waits in the kernel's buffer, and costs one change of the state for each batch.
const BATCH: usize = 256;
/// On a node that is new to us, older faults may have been repaired by hand.
const RECENT_MICROS: u64 = 3_600_000_000;
/// An older line's PID may be someone else's by now.
const FRESH_MICROS: u64 = 60_000_000;
/// The same error is in the log, with more detail.
const LET_THE_LOG_GO_FIRST: Duration = Duration::from_millis(40);
const RETRY: Duration = Duration::from_secs(1);

struct Heard {
    report: Report,
    micros: u64,
    /// The line's number in the kernel log.
    line: Option<u64>,
}

pub(super) fn start(node: &Node) {
    let (from_log, heard) = sync_channel(BATCH);
    let from_nvml = from_log.clone();
    node.spawn(move |node| read_log(node, &from_log));
    node.spawn(move |node| hear_nvml(node, &from_nvml));
    node.spawn(move |node| judge(node, &heard));
}

fn read_log(node: &Node, sender: &SyncSender<Heard>) {
    let next_line = node.shared.read(|state| state.checkpoint.health.next_line);
    let oldest = kernel_log::now_micros().saturating_sub(RECENT_MICROS);
    let is_new =
        |record: &Record| next_line.map_or(record.micros >= oldest, |next| record.number >= next);
    let error = kernel_log::follow(&node.config.root, |line| {
        if let Some(Record { number, micros, message }) = Record::parse(line).filter(is_new)
            && let Some(report) = Report::parse(message)
        {
            _ = sender.send(Heard { report, micros, line: Some(number) });
        }
    });
    node.shared
        .report(&cause::KERNEL_LOG_UNREADABLE, Some(format!("cannot read /dev/kmsg: {error}")));
}

fn hear_nvml(node: &Node, sender: &SyncSender<Heard>) -> ! {
    let mut nvml = node.pool.connect(worker::DEADLINE);
    loop {
        let Ok(xids) = nvml.xids() else {
            sleep(RETRY);
            continue;
        };
        sleep(LET_THE_LOG_GO_FIRST);
        for (address, code) in xids {
            let report = Report {
                device: log::device(&address).unwrap_or_default(),
                code,
                ..Report::default()
            };
            _ = sender.send(Heard { report, micros: kernel_log::now_micros(), line: None });
        }
    }
}

fn judge(node: &Node, heard: &Receiver<Heard>) {
    // Until then, an address may stand for another card than the ledger's.
    while node.shared.read(|state| state.observed.driver.is_none() || state.gpus().is_empty()) {
        sleep(LET_THE_LOG_GO_FIRST);
    }
    let (mut bursts, mut duplicates, mut has_log) =
        (Bursts::default(), Duplicates::default(), false);
    loop {
        let patience =
            if bursts.is_waiting() { Duration::from_micros(PID_PATIENCE) } else { Duration::MAX };
        let first = match heard.recv_timeout(patience) {
            Err(RecvTimeoutError::Disconnected) => return,
            first => first.ok(),
        };
        let batch = Vec::from_iter(first.into_iter().chain(heard.try_iter().take(BATCH)));
        let (rules, gpus) = node
            .shared
            .read(|state| (state.checkpoint.policy.health.clone(), state.gpus().to_vec()));
        let devices = Vec::from_iter(gpus.iter().map(|gpu| log::device(&gpu.pci)));
        let cards = |key: &str| {
            let is_meant =
                |device: &Option<String>| key == SWITCHES || device.as_deref() == Some(key);
            Vec::from_iter(
                gpus.iter()
                    .zip(&devices)
                    .filter(|(_, device)| is_meant(device))
                    .map(|(gpu, _)| gpu),
            )
        };

        let (mut verdicts, micros) = (Vec::new(), kernel_log::now_micros());
        for Heard { report, micros: at, line } in
            batch.iter().filter(|heard| !cards(heard.report.key()).is_empty())
        {
            let source = if line.is_some() { Source::Log } else { Source::Nvml };
            let verdict = match bursts.judge(report, *at, &rules) {
                Some(Verdict::Isolate(_)) if duplicates.is_copy(report, source, Instant::now()) => {
                    None
                }
                Some(Verdict::Tell(finding, _)) if at + FRESH_MICROS < micros => {
                    Some(Verdict::Tell(finding, None))
                }
                verdict => verdict,
            };
            verdicts.extend(verdict.map(|verdict| (report.key().to_owned(), verdict)));
        }
        verdicts.extend(bursts.overdue(micros));

        // NVML repeats what the log has.
        has_log |= batch.iter().any(|heard| heard.line.is_some());
        for Heard { report, .. } in batch.iter().filter(|heard| heard.line.is_some() == has_log) {
            for gpu in cards(&report.device) {
                node.meters.change(&gpu.uuid, |meter| meter.count_xid(report.code));
            }
        }

        let mut news = Vec::new();
        node.shared.update(|state| {
            let health = &mut state.checkpoint.health;
            health.next_line =
                batch.iter().rev().find_map(|heard| Some(heard.line? + 1)).or(health.next_line);
            for (key, verdict) in verdicts {
                let cards = cards(&key);
                match verdict {
                    Verdict::Isolate(symptom) => cards
                        .iter()
                        .for_each(|gpu| health.suffer(&gpu.uuid, symptom.clone(), now())),
                    Verdict::Relieve => cards.iter().for_each(|gpu| health.relieve(&gpu.uuid)),
                    Verdict::Tell(finding, pid) => news.push((
                        cards.first().copied().filter(|_| key != SWITCHES),
                        finding,
                        pid,
                    )),
                }
            }
        });
        news.into_iter().for_each(|(gpu, finding, pid)| tell(node, gpu, finding, pid));
    }
}

/// Puts an event on the pod that caused it, or else on the node.
fn tell(node: &Node, gpu: Option<&Gpu>, mut finding: Finding, pid: Option<u32>) {
    let is_alive = |pid: &u32| gpuyard_host::process::name(&node.config.root, *pid).is_some();
    let membership = pid
        .filter(is_alive)
        .map(|pid| Owners::default().membership(&node.config.root, pid).clone());
    let culprit = |state: &NodeState| match &membership {
        Some(membership) => state.owner(membership).map(|owner| owner.pod),
        // It has died of it, or was never named. A card that one pod has to itself leaves no doubt.
        None => <[_; 1]>::try_from(state.holders(&gpu?.uuid)).ok().map(|[pod]| pod),
    };
    if let Some(gpu) = gpu {
        finding.evidence = format!("{}: {}", gpu.label(), finding.evidence);
    }
    tracing::info!("{finding}");
    node.outbox.send(Notice::warning(node.shared.read(culprit).as_ref(), "GpuXid", finding));
}
