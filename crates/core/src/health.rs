//! Which cards are faulty, what repairs each, and when one may come back.

pub mod burst;
pub mod duplicates;
pub mod log;
mod proof;
pub mod unread;
pub mod vitals;
pub mod xid;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{
    cause::{self, Finding},
    id::Uuid,
    policy::Remediation,
};

pub use self::proof::Proof;

pub(crate) const MAX_TRIES: u32 = 2;
/// A repair that lasts less than this has failed.
const RELAPSE_MILLIS: u64 = 3_600_000;

/// The actions are ordered from mild to grave.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RepairAction {
    // The fault goes when its symptom does.
    Wait,
    Reset,
    Reboot,
    Replace,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Isolated,
    Resetting,
    Rebooting,
    // It has had its repair, and no reading since.
    Treated,
    Testing,
}

/// Why one card is not offered.
#[derive(Debug, Clone, PartialEq)]
pub struct Fault {
    /// When it was found, in milliseconds since 1970.
    pub id: u64,
    pub cause: String,
    pub evidence: String,
    pub repair: RepairAction,
    /// Whether the driver itself has named the repair.
    pub by_driver: bool,
    pub stage: Stage,
    /// Repairs that were carried out, and did not help.
    pub failed_tries: u32,
    /// Repairs that could not be carried out, which says nothing against the card.
    pub hindered_tries: u32,
}

/// One sign of a fault.
#[derive(Debug, Clone, PartialEq)]
pub struct Symptom {
    pub finding: Finding,
    pub repair: RepairAction,
    pub by_driver: bool,
    /// The card gave no vitals at all. No release excuses that, since no pod could use it.
    pub is_unread: bool,
}

/// What the controller or an admin wants done about one fault. It counts for one try, so it can be
/// read any number of times.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Order {
    pub action: Action,
    /// The fault's id.
    pub fault: u64,
    /// Failed and hindered, as the fault had them when the order was given.
    pub tries: u32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    Release,
    Reset,
    Reboot,
}

/// What a node remembers of its cards' health. Cards are named by UUID, and times are as a fault's id.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Health {
    pub boot: Option<String>,
    /// Whether the cards have been read in this boot.
    pub is_examined: bool,
    /// The number of the first kernel log line that has not been judged. Absent on a node new to us.
    pub next_line: Option<u64>,
    pub faults: BTreeMap<Uuid, Fault>,
    /// The cards on which a call hangs, whatever their fault is blamed on.
    pub hung: BTreeSet<Uuid>,
    /// Each card's count of uncorrectable errors, where it has contained the latest. The log may forget that.
    pub contained: BTreeMap<Uuid, u64>,
    /// The cards that were isolated by an admin, with the reason.
    pub isolated: BTreeMap<Uuid, String>,
    /// When each card last came back, and the failed tries before that.
    pub repaired: BTreeMap<Uuid, (u64, u32)>,
    /// The evidence that an admin has released a card in spite of. Absent until its next reading.
    pub excused: BTreeMap<Uuid, Option<BTreeSet<String>>>,
    /// How each card did in the self-test, with the last driver that it was tried with.
    pub proofs: BTreeMap<Uuid, Proof>,
}

impl Symptom {
    pub fn new(finding: Finding, repair: RepairAction) -> Self {
        Self { finding, repair, by_driver: false, is_unread: false }
    }
}

impl Fault {
    pub fn order(&self, action: Action) -> Order {
        Order { action, fault: self.id, tries: self.failed_tries + self.hindered_tries }
    }

    /// What is done about it next, where the policy allows that much.
    pub fn action(&self, allowed: Remediation) -> Option<Action> {
        let may_reboot = allowed == Remediation::Reboot;
        let Fault { repair, failed_tries, hindered_tries, .. } = *self;
        match repair {
            _ if hindered_tries >= MAX_TRIES => None,
            // A reset that has failed once will hardly do better.
            RepairAction::Reset if may_reboot && failed_tries + hindered_tries > 0 => {
                Some(Action::Reboot)
            }
            RepairAction::Reset if allowed >= Remediation::Reset && hindered_tries == 0 => {
                Some(Action::Reset)
            }
            RepairAction::Reboot if may_reboot => Some(Action::Reboot),
            _ => None,
        }
    }

    pub fn is_due(&self, order: &Order) -> bool {
        *order == self.order(order.action) && self.stage == Stage::Isolated
    }

    /// The fault as a finding, with the next step for its remedy. `card` is how to call the card.
    pub fn finding(&self, card: &str) -> Finding {
        let cause = cause::by_id(&self.cause).unwrap_or(&cause::GPU_FAULT);
        let fix = match (self.stage, self.repair) {
            (Stage::Resetting, _) => "it is being reset",
            (Stage::Rebooting, _) => "the node is being rebooted",
            (Stage::Treated | Stage::Testing, _) => "it returns once it has passed a self-test",
            (_, RepairAction::Wait) => cause.fix,
            (_, RepairAction::Reset) => {
                "move its pods, then run `kubectl gpuyard card reset NODE GPU` or reboot the node"
            }
            (_, RepairAction::Reboot) => "drain and reboot the node",
            (_, RepairAction::Replace) => {
                "replace the card, or run `kubectl gpuyard card release NODE GPU` to use it anyway"
            }
        };
        let finding = cause.found(format!("{card} is isolated: {}", self.evidence));
        Finding { fix: fix.into(), severity: cause::Severity::Error, ..finding }
    }

    pub fn fail(&mut self, why: &str) {
        (self.stage, self.failed_tries) = (Stage::Isolated, self.failed_tries + 1);
        if self.failed_tries <= MAX_TRIES {
            self.evidence += &format!("; try {} failed: {why}", self.failed_tries);
        }
        if self.failed_tries >= MAX_TRIES {
            self.repair = RepairAction::Replace;
        }
    }

    pub fn hinder(&mut self, why: &str) {
        (self.stage, self.hindered_tries) = (Stage::Isolated, self.hindered_tries + 1);
        if self.hindered_tries <= MAX_TRIES {
            self.evidence += &format!("; a cure could not be carried out: {why}");
        }
    }

    /// The blame stays on the first sign.
    fn worsen(&mut self, Symptom { finding, repair, by_driver, .. }: Symptom) {
        if matches!(self.stage, Stage::Treated | Stage::Testing) {
            (self.repair, self.by_driver) = (repair, by_driver);
            return self.fail(&finding.evidence);
        }
        let wins = match (self.repair, repair) {
            (RepairAction::Replace, _) => false,
            (_, RepairAction::Replace) => true,
            _ => by_driver || (repair > self.repair && !self.by_driver),
        };
        // The driver may change its mind for ever.
        if wins && repair != self.repair && !(by_driver && self.by_driver) {
            self.evidence += &format!("; then {}", finding.evidence);
        }
        if wins {
            (self.repair, self.by_driver) = (repair, by_driver);
        }
    }
}

impl Health {
    /// A new boot is a repair, yet to be proven. In the old one, what was under way must start again.
    pub fn start(&mut self, boot: Option<String>) {
        let is_new = std::mem::replace(&mut self.boot, boot) != self.boot;
        if is_new {
            (self.is_examined, self.next_line) = (false, self.next_line.and(Some(0)));
            self.hung.clear();
            self.contained.clear();
        }
        for fault in self.faults.values_mut() {
            if is_new && matches!(fault.repair, RepairAction::Reset | RepairAction::Reboot) {
                fault.stage = Stage::Treated;
            } else if is_new && fault.stage == Stage::Rebooting {
                // It was found beyond repair on the way down. The same order must not count again.
                fault.hinder("a reboot does not cure it");
            } else if matches!(fault.stage, Stage::Resetting | Stage::Rebooting) {
                fault.stage = Stage::Isolated;
            }
        }
    }

    /// Why the card must not be given to a pod. `name` is how to call it.
    pub fn objection(&self, card: &Uuid, name: &str) -> Option<Finding> {
        let by_admin =
            |reason| cause::GPU_ISOLATED_BY_ADMIN.found(format!("{name} is isolated: {reason}"));
        let fault = self.faults.get(card).map(|fault| fault.finding(name));
        fault.or_else(|| self.isolated.get(card).map(by_admin)).map(|it| it.about(card))
    }

    /// Whether a clean reading would change nothing.
    pub fn is_clear(&self, card: &Uuid) -> bool {
        !(self.faults.contains_key(card)
            || self.hung.contains(card)
            || self.excused.contains_key(card))
    }

    pub fn suffer(&mut self, card: &Uuid, symptom: Symptom, now: u64) {
        match self.faults.get_mut(card) {
            Some(_) if symptom.repair == RepairAction::Wait => return,
            Some(fault) if fault.repair != RepairAction::Wait => return fault.worsen(symptom),
            _ => {}
        }
        let Symptom { finding: Finding { cause, evidence, .. }, repair, by_driver, .. } = symptom;
        let stage = Stage::Isolated;
        let mut fault = Fault {
            id: now,
            cause,
            evidence,
            repair,
            by_driver,
            stage,
            failed_tries: 0,
            hindered_tries: 0,
        };
        if let Some(&(at, tries)) = self.repaired.get(card)
            && repair != RepairAction::Wait
            && now.saturating_sub(at) < RELAPSE_MILLIS
        {
            fault.failed_tries = tries;
            fault.fail("the card was faulty again within an hour");
        }
        self.faults.insert(card.clone(), fault);
    }

    /// Takes all the symptoms of one reading.
    pub fn observe(&mut self, card: &Uuid, mut symptoms: Vec<Symptom>, now: u64) {
        let is_read = symptoms.iter().all(|symptom| !symptom.is_unread);
        // A released card is not blamed for its self-test again because one reading has failed.
        if is_read || !self.excused.contains_key(card) {
            symptoms.extend(self.proofs.get(card).and_then(Proof::symptom));
        }
        if let Some(excused) = self.excused.get_mut(card).filter(|_| is_read) {
            let seen = symptoms.iter().map(|symptom| symptom.finding.evidence.clone());
            let excused = excused.get_or_insert_with(|| seen.collect());
            if symptoms.is_empty() {
                excused.clear();
            }
            symptoms.retain(|symptom| !excused.contains(&symptom.finding.evidence));
        }
        self.excused.retain(|_, excused| excused.as_ref().is_none_or(|all| !all.is_empty()));
        if let Some(fault) = self.faults.get_mut(card) {
            if fault.stage == Stage::Treated && symptoms.is_empty() {
                fault.stage = Stage::Testing;
            }
            if fault.repair == RepairAction::Wait
                && symptoms.iter().all(|sign| sign.finding.cause != fault.cause)
            {
                self.faults.remove(card);
            }
        }
        symptoms.into_iter().for_each(|symptom| self.suffer(card, symptom, now));
    }

    /// The driver has taken back its call for a repair.
    pub fn relieve(&mut self, card: &Uuid) {
        if let Some(fault) = self.faults.get_mut(card)
            && fault.by_driver
            && fault.repair != RepairAction::Replace
            && fault.stage == Stage::Isolated
        {
            fault.stage = Stage::Treated;
        }
    }

    /// Counts only for a fault that has shown no sign while the self-test ran.
    pub fn tested(&mut self, card: &Uuid, failure: Option<String>, now: u64) {
        let testing = self.faults.get_mut(card).filter(|fault| fault.stage == Stage::Testing);
        match (testing, failure) {
            (Some(fault), None) => {
                self.repaired.insert(card.clone(), (now, fault.failed_tries));
                self.faults.remove(card);
            }
            (Some(fault), Some(why)) => fault.fail(&why),
            (None, _) => {}
        }
    }

    /// Puts the card's test off until after the next reading.
    pub fn postpone_test(&mut self, card: &Uuid) {
        if let Some(fault) = self.faults.get_mut(card).filter(|fault| fault.stage == Stage::Testing)
        {
            fault.stage = Stage::Treated;
        }
    }

    /// Ends a fault on an admin's word, until the card shows something new.
    pub fn release(&mut self, card: &Uuid, fault: u64) {
        if self.faults.get(card).is_some_and(|known| known.id == fault) {
            self.faults.remove(card);
            self.repaired.remove(card);
            self.excused.insert(card.clone(), None);
        }
    }

    pub fn forget_all_but(&mut self, is_present: impl Fn(&Uuid) -> bool) {
        self.faults.retain(|card, _| is_present(card));
        self.repaired.retain(|card, _| is_present(card));
        self.hung.retain(|card| is_present(card));
        self.excused.retain(|card, _| is_present(card));
        self.proofs.retain(|card, _| is_present(card));
    }
}
