//! One share of one card, and what its pod is told of it.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use gpuyard_api::notice::Notice;
use gpuyard_core::{
    model::{
        allocation::Allocation,
        cause::{self, Finding},
        id::PodName,
        units::Mib,
    },
    node::state::ProcessOwner,
    sharing::{pace::Pacer, usage::is_overrun},
};
use gpuyard_host::limits::Limits;

use crate::{Node, dra, shares};

/// The grace is in checks: a context that turns out too large is over the limit until it has been undone.
pub(super) const OVERRUN_AFTER: u32 = 2;

/// The grace is in checks: the driver's worker is away for a moment when it is replaced.
pub(super) const UNHELD_AFTER: u32 = 2;

const REPORT_EVERY: u32 = 180;
/// A program that retries may be refused a thousand times a second.
const BETWEEN_REFUSAL_EVENTS: Duration = Duration::from_secs(300);

/// One container, or one claim, on one card.
pub(super) struct Enforced {
    /// Never empty. Only a claim has several, which draw on one budget.
    pub(super) users: Vec<ProcessOwner>,
    pub(super) folder: PathBuf,
    pub(super) memory: Mib,
    pub(super) percent: u32,
    pub(super) floor: u32,
    /// Absent until the container has been made.
    pub(super) limits: Option<Limits>,
    pub(super) pacer: Pacer,
    /// Whether it had any at the last check.
    pub(super) has_processes: bool,
    pub(super) checks_over: u32,
    /// For how many checks in a row its time has not been capped, and why.
    pub(super) unheld: Option<(u32, String)>,
    /// The cgroup that the driver has been asked to cap.
    pub(super) capped: Option<String>,
    /// How many refused allocations the pod has been told of, and when.
    told: Option<(u64, Instant)>,
}

impl Enforced {
    pub(super) fn new(allocation: &Allocation, card: Mib) -> Option<Self> {
        let share = allocation.share()?;
        let pod = PodName {
            namespace: allocation.owner.namespace.clone(),
            name: allocation.owner.pod.clone(),
            uid: allocation.pod_uid().filter(|uid| !uid.is_empty())?.clone(),
        };
        Some(Self {
            folder: match allocation.claimed() {
                Some(claimed) => dra::folder(&claimed.uid),
                None => shares::folder(&pod.uid, &allocation.owner.container),
            },
            users: vec![ProcessOwner { pod, container: Some(allocation.owner.container.clone()) }],
            memory: share.memory,
            percent: share.compute,
            floor: share.floor(card),
            limits: None,
            pacer: Pacer::new(share.compute, 0),
            has_processes: false,
            checks_over: 0,
            unheld: None,
            capped: None,
            told: None,
        })
    }

    /// The one that events name.
    pub(super) fn owner(&self) -> &ProcessOwner {
        &self.users[0]
    }

    /// `blindness` is why the driver tells nothing of the card's time.
    pub(super) fn judge_pacing(&mut self, node: &Node, card: &str, blindness: Option<&Finding>) {
        let contexts =
            self.limits.as_ref().and_then(|limits| Some(limits.counters(card)?.contexts));
        let why = match blindness {
            Some(finding) => {
                format!("the driver does not report each process's use ({})", finding.evidence)
            }
            None if self.has_processes && contexts == Some(0) => {
                "its programs do not pass the limiter".into()
            }
            None => return self.unheld = None,
        };
        let ProcessOwner { pod, container } = self.owner();
        let (container, percent) = (container.as_deref().unwrap_or_default(), self.percent);
        let evidence =
            format!("container {container} is not held to {percent}% of its card, since {why}");
        let checks = self.unheld.as_ref().map_or(1, |(checks, _)| checks + 1);
        if checks.checked_sub(UNHELD_AFTER).is_some_and(|checks| checks % REPORT_EVERY == 0) {
            let finding = cause::COMPUTE_CAP_NOT_HELD.found(&evidence);
            node.outbox.send(Notice::warning(Some(pod), "GpuCapNotHeld", finding));
        }
        self.unheld = Some((checks, evidence));
    }

    pub(super) fn tell_of_refusals(&mut self, node: &Node, card: &str) {
        let Some(limits) = &self.limits else { return };
        let count = limits.counters(card).unwrap_or_default().refusals;
        let is_due =
            |(told, at): (u64, Instant)| count > told && at.elapsed() > BETWEEN_REFUSAL_EVENTS;
        if count == 0 || !self.told.is_none_or(is_due) {
            return;
        }
        self.told = Some((count, Instant::now()));
        let what = limits.last_refusal(card).map_or("memory past".into(), |(asked, held)| {
            format!("{asked} MiB while it held {held} MiB of")
        });
        // The limiter does not tell which of a claim's users has asked.
        let others = if self.users.len() > 1 { ", or another that has its claim," } else { "" };
        for ProcessOwner { pod, container } in &self.users {
            let (container, cap) = (container.as_deref().unwrap_or_default(), self.memory);
            let finding = cause::SHARE_EXHAUSTED.found(format!(
"container {container}{others} was refused {what} its share of {cap} MiB ({count} refusal(s) so far)"
));
            node.outbox.send(Notice::warning(Some(pod), "GpuAllocationRefused", finding));
        }
    }

    pub(super) fn judge(&mut self, node: &Node, card: &str, bytes: u64) {
        self.checks_over = if is_overrun(bytes, self.memory) { self.checks_over + 1 } else { 0 };
        let Some(checks) = self.checks_over.checked_sub(OVERRUN_AFTER) else { return };
        let ProcessOwner { pod, container } = self.owner();
        if checks % REPORT_EVERY == 0 {
            let (container, used, granted) =
                (container.as_deref().unwrap_or_default(), bytes >> 20, self.memory);
            let finding = cause::SHARE_OVERRUN.found(format!(
                "container {container} holds {used} MiB of {card}, and its share is {granted} MiB"
            ));
            tracing::warn!("{}/{}: {finding}", pod.namespace, pod.name);
            node.outbox.send(Notice::warning(Some(pod), "GpuShareOverrun", finding));
        }
    }
}
