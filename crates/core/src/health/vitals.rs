//! What polling tells of a card's health.

use serde::{Deserialize, Serialize};

use super::{RepairAction, Symptom, xid};
use crate::model::{
    cause::{self, Cause, Finding},
    policy::HealthRules,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reading {
    Vitals(Vitals),
    Lost,
    /// The card cannot be read, with NVML's error.
    Unreadable(String),
    /// NVML has been asked, and has not answered.
    Silent,
}

/// What a card does not report reads as healthy.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Vitals {
    /// Memory errors since the last reset.
    pub recent: Counts,
    pub lifetime: Counts,
    pub retired_pages: Counts,
    pub remapped_rows: Counts,
    /// A page or row is set aside only at the next reset.
    pub is_repair_pending: bool,
    pub has_remap_failed: bool,
    pub remap_error: Option<String>,
    pub recovery_action: u64,
    /// Absent on a card that does not report its fabric.
    pub fabric: Option<Result<(), String>>,
    /// What holds the clocks down, other than the power limit that the card was given.
    pub slowdown: Option<String>,
    pub nvlinks: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub correctable: u64,
    pub uncorrectable: u64,
}

#[derive(Debug, Default, PartialEq)]
pub struct Examination {
    /// The gravest first.
    pub symptoms: Vec<Symptom>,
    pub warnings: Vec<Finding>,
}

/// What earlier readings add to this one.
#[derive(Debug, Clone, Copy, Default)]
pub struct History {
    /// It has given no vitals for so long that it will not recover by itself.
    pub is_long_unread: bool,
    pub most_nvlinks: u32,
    /// The card has contained its latest uncorrectable error, and has set the page aside. It counts
    /// that error, and awaits a repair, as it does for any other.
    pub is_contained: bool,
}

impl Counts {
    fn total(self) -> u64 {
        self.correctable.saturating_add(self.uncorrectable)
    }
}

impl Examination {
    /// With no repair, it only warns.
    fn note(
        &mut self,
        cause: &Cause,
        repair: Option<RepairAction>,
        evidence: impl std::fmt::Display,
    ) {
        let finding = cause.found(evidence);
        match repair {
            Some(repair) => self.symptoms.push(Symptom::new(finding, repair)),
            None => self.warnings.push(Finding { severity: cause::Severity::Warning, ..finding }),
        }
    }

    fn memory(&mut self, vitals: &Vitals, history: History, rules: &HealthRules) {
        // Correctable errors alone never isolate.
        let unless_correctable =
            |counts: Counts, repair| (counts.uncorrectable > 0).then_some(repair);
        if vitals.has_remap_failed {
            self.note(
                &cause::GPU_MEMORY_WORN,
                Some(RepairAction::Replace),
                "a row of memory could not be remapped",
            );
        }
        for (counts, most, what) in [
            (vitals.retired_pages, rules.max_retired_pages, "retired pages"),
            (vitals.lifetime, rules.max_ecc_errors, "memory errors in its life"),
        ] {
            if counts.total() > most {
                let repair = unless_correctable(counts, RepairAction::Replace);
                self.note(
                    &cause::GPU_MEMORY_WORN,
                    repair,
                    format!("it has more than {most} {what}"),
                );
            }
        }
        let reset = (!history.is_contained).then_some(RepairAction::Reset);
        if let count @ 1.. = vitals.recent.uncorrectable {
            let evidence =
                format!("it has had {count} uncorrectable memory error(s) since its last reset");
            self.note(&cause::UNCORRECTABLE_ECC, reset, evidence);
        }
        if vitals.is_repair_pending {
            let repair = unless_correctable(vitals.remapped_rows, RepairAction::Reset)
                .or(unless_correctable(vitals.retired_pages, RepairAction::Reset));
            self.note(
                &cause::GPU_MEMORY_REPAIR_PENDING,
                repair.and(reset),
                "bad memory stays in use until the next reset",
            );
        }
        if let Some(error) = &vitals.remap_error {
            let evidence = format!("NVML cannot read its remapped rows: {error}");
            self.note(&cause::GPU_HARDWARE_INIT_FAILURE, Some(RepairAction::Wait), evidence);
        }
    }

    fn vitals(&mut self, vitals: &Vitals, history: History, rules: &HealthRules) {
        self.memory(vitals, history, rules);
        if let Some(repair) = xid::recovery(vitals.recovery_action)
            && !rules.ignored_xids.contains(&xid::RECOVERY_ACTION)
        {
            let what = match repair {
                RepairAction::Reboot => "reboot",
                RepairAction::Wait => "stop of peer-to-peer traffic",
                _ => "reset",
            };
            let finding = cause::GPU_FAULT.found(format!("the driver asks for a {what}"));
            self.symptoms.push(Symptom { by_driver: true, ..Symptom::new(finding, repair) });
        }
        if let Some(Err(why)) = &vitals.fabric {
            self.note(&cause::FABRIC_MANAGER_NOT_RUNNING, Some(RepairAction::Wait), why);
        }
        if vitals.nvlinks < history.most_nvlinks {
            let evidence =
                format!("{} of its {} NVLinks are up", vitals.nvlinks, history.most_nvlinks);
            self.note(&cause::NVLINK_FAILURE, None, evidence);
        }
        if let Some(reason) = &vitals.slowdown {
            self.note(&cause::GPU_SLOWED_DOWN, None, format!("it is slowed down by {reason}"));
        }
    }
}

pub fn examine(reading: &Reading, history: History, rules: &HealthRules) -> Examination {
    let mut seen = Examination::default();
    let in_time =
        Some(if history.is_long_unread { RepairAction::Reboot } else { RepairAction::Wait });
    match reading {
        Reading::Vitals(vitals) => seen.vitals(vitals, history, rules),
        Reading::Lost => seen.note(
            &cause::GPU_FALLEN_OFF_BUS,
            Some(RepairAction::Reboot),
            "it does not answer on the PCI bus",
        ),
        Reading::Unreadable(error) => seen.note(
            &cause::GPU_HARDWARE_INIT_FAILURE,
            in_time,
            format!("NVML cannot read it: {error}"),
        ),
        Reading::Silent => seen.note(&cause::DRIVER_HUNG, in_time, "an NVML call on it hangs"),
    }
    let is_unread = !matches!(reading, Reading::Vitals(_));
    seen.symptoms.iter_mut().for_each(|symptom| symptom.is_unread = is_unread);
    seen
}

/// Memory that processes outside every allocation hold, in steps so coarse that it seldom changes.
pub fn foreign_mib(bytes: u64) -> u64 {
    const STEP_MIB: u64 = 128;
    // A display server holds a few MiB of every card.
    if bytes >> 20 < STEP_MIB / 2 { 0 } else { (bytes >> 20).next_multiple_of(STEP_MIB) }
}
