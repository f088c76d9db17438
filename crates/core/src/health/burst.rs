//! One fault makes many lines. This judges a device's lines together. Times are microseconds.

use std::collections::BTreeMap;

use super::{
    RepairAction, Symptom,
    log::Report,
    xid::{self, Blame},
};
use crate::model::{
    cause::{self, Finding},
    policy::HealthRules,
};

const GAP: u64 = 10_000_000;
/// A burst ends after this long, so that an endless storm is spoken of now and then.
const LONGEST: u64 = 600_000_000;
/// The line that names the process often comes last.
pub const PID_PATIENCE: u64 = 500_000;
const MAX_PIDS: usize = 4;

#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    Isolate(Symptom),
    /// The driver needs no more recovery.
    Relieve,
    /// The error is only worth telling, to that process's pod.
    Tell(Finding, Option<u32>),
}

/// The open bursts, by device. Switches count as one.
#[derive(Debug, Default)]
pub struct Bursts(BTreeMap<String, Burst>);

#[derive(Debug)]
struct Burst {
    first: Report,
    start: u64,
    last: u64,
    is_told: bool,
    has_isolated: bool,
    pids: Vec<u32>,
}

pub const SWITCHES: &str = "NVSwitch";

impl Report {
    pub fn key(&self) -> &str {
        if self.is_switch { SWITCHES } else { &self.device }
    }

    fn blame(&self) -> Blame {
        if self.is_switch { Blame::Hardware } else { xid::describe(self.code).blame }
    }

    pub(crate) fn repair(&self, rules: &HealthRules) -> Option<RepairAction> {
        match xid::describe(self.code).repair {
            _ if rules.ignored_xids.contains(&self.code) => None,
            // Every GPU is wired to every switch.
            _ if self.is_switch => self.is_fatal.then_some(RepairAction::Reboot),
            _ if let Some(action) = self.action => xid::recovery(action),
            None if self.is_fatal || rules.fatal_xids.contains(&self.code) => {
                Some(RepairAction::Reset)
            }
            repair => repair,
        }
    }

    fn evidence(&self) -> String {
        let Self { device, code, text, .. } = self;
        let name = match self.is_switch {
            true => format!("SXid {code} on the NVSwitch at {device}"),
            false => format!("Xid {code}, {}", xid::describe(*code).meaning),
        };
        if text.is_empty() { name } else { format!("{name} ({text})") }
    }
}

impl Burst {
    /// `later` names a process. The first line is that one's only if it names none, and is untold.
    fn tell(&mut self, later: Option<&Report>) -> Verdict {
        let pid = later.and_then(|report| report.pid);
        let report = later.filter(|_| self.is_told).unwrap_or(&self.first);
        let cause = if report.blame() == Blame::Application {
            &cause::APPLICATION_XID
        } else {
            &cause::PASSING_XID
        };
        let finding = cause.found(report.evidence());
        self.is_told = true;
        self.pids.extend(pid);
        Verdict::Tell(finding, pid)
    }

    fn symptom(&mut self, report: &Report, repair: RepairAction) -> Symptom {
        let by_driver = report.action.is_some();
        // A program's slip just before is chance, unless the driver says that it has done harm.
        let is_blamed =
            !self.has_isolated && (by_driver || self.first.blame() != Blame::Application);
        let first = if is_blamed { &self.first } else { report };
        let mut evidence = first.evidence();
        if first.code != report.code {
            evidence += &format!("; then {}", report.evidence());
        }
        let cause = match report.is_switch {
            true => &cause::NVLINK_FAILURE,
            false => xid::cause(if by_driver { first.code } else { report.code }),
        };
        (self.is_told, self.has_isolated) = (true, true);
        Symptom { by_driver, ..Symptom::new(cause.found(evidence), repair) }
    }
}

impl Bursts {
    pub fn judge(&mut self, report: &Report, now: u64, rules: &HealthRules) -> Option<Verdict> {
        if report.code == xid::RECOVERY_ACTION && report.repair(rules).is_none() {
            return (report.action == Some(0)).then_some(Verdict::Relieve);
        }
        let new = || Burst {
            first: report.clone(),
            start: now,
            last: now,
            is_told: false,
            has_isolated: false,
            pids: Vec::new(),
        };
        let burst = self.0.entry(report.key().into()).or_insert_with(new);
        if now > (burst.last + GAP).min(burst.start + LONGEST) {
            *burst = new();
        }
        burst.last = burst.last.max(now);
        if let Some(repair) = report.repair(rules) {
            return Some(Verdict::Isolate(burst.symptom(report, repair)));
        }
        let is_news = |pid: &u32| !burst.pids.contains(pid) && burst.pids.len() < MAX_PIDS;
        report.pid.filter(|pid| !burst.has_isolated && is_news(pid))?;
        Some(burst.tell(Some(report)))
    }

    pub fn is_waiting(&self) -> bool {
        self.0.values().any(|burst| !burst.is_told)
    }

    /// The verdicts for the bursts that have named no process in time, with their keys.
    pub fn overdue(&mut self, now: u64) -> Vec<(String, Verdict)> {
        let late = (self.0.iter_mut())
            .filter(|(_, burst)| !burst.is_told && now >= burst.start + PID_PATIENCE);
        late.map(|(key, burst)| (key.clone(), burst.tell(None))).collect()
    }
}
