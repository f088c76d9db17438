//! A card's way from its first sign to its return.

use super::{
    burst::{Bursts, Verdict},
    log::Report,
    vitals::{Counts, History, Reading, Vitals, examine},
    *,
};
use crate::model::policy::HealthRules;

const CARD: &str = "GPU-0";
const TO_RESET: &str =
    "154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)";

#[derive(Default)]
struct Node {
    health: Health,
    rules: HealthRules,
    bursts: Bursts,
    told: Vec<(String, Option<u32>)>,
    millis: u64,
}

impl Node {
    fn logs(&mut self, lines: &[&str]) -> &mut Self {
        for line in lines {
            self.millis += 1;
            let report = Report::parse(&format!("NVRM: Xid (PCI:0000:01:00): {line}")).unwrap();
            match self.bursts.judge(&report, self.millis * 1000, &self.rules) {
                Some(Verdict::Isolate(symptom)) => {
                    self.health.suffer(&CARD.into(), symptom, self.millis)
                }
                Some(Verdict::Relieve) => self.health.relieve(&CARD.into()),
                Some(Verdict::Tell(finding, pid)) => self.told.push((finding.evidence, pid)),
                None => {}
            }
        }
        self
    }

    fn reads(&mut self, vitals: Vitals) -> &mut Self {
        self.answers(&Reading::Vitals(vitals))
    }

    fn answers(&mut self, reading: &Reading) -> &mut Self {
        let seen = examine(reading, History::default(), &self.rules);
        self.health.observe(&CARD.into(), seen.symptoms, self.millis);
        self
    }

    fn reboots(&mut self) -> &mut Self {
        self.millis += 60_000;
        self.health.start(Some(self.millis.to_string()));
        self
    }

    fn passes(&mut self) -> &mut Self {
        self.reads(Vitals::default()).health.tested(&CARD.into(), None, 0);
        self
    }

    fn repair(&self) -> Option<RepairAction> {
        self.health.faults.get(CARD).map(|fault| fault.repair)
    }
}

fn errors(correctable: u64, uncorrectable: u64) -> Vitals {
    let counts = Counts { correctable, uncorrectable };
    Vitals { recent: counts, lifetime: counts, ..Vitals::default() }
}

#[test]
fn an_applications_burst_is_told_once_and_isolates_nothing() {
    let mut node = Node::default();
    node.logs(&["13, Warp", "13, ESR", "43, pid=7, name=a, Ch 8", "43, pid=7, name=a, Ch 9"]);
    assert_eq!(node.told, [("Xid 13, an exception in a kernel or shader (Warp)".into(), Some(7))]);
    assert_eq!((node.repair(), node.bursts.overdue(u64::MAX)), (None, Vec::new()));
}

#[test]
fn a_burst_is_blamed_on_its_first_line_and_the_driver_names_the_cure() {
    let mut node = Node::default();
    node.logs(&["94, Contained", TO_RESET, "79, gone", "45, pid=7, Ch 1"]);
    let fault = &node.health.faults[CARD];
    assert!(fault.evidence.starts_with("Xid 94") && node.told.is_empty(), "{fault:?}");
    assert_eq!((&*fault.cause, fault.repair), ("uncorrectable-ecc", RepairAction::Reset));

    assert_eq!(Node::default().logs(&["79, gone", TO_RESET]).repair(), Some(RepairAction::Reset));
    assert_eq!(
        Node::default().logs(&[TO_RESET, "154, changed to 0x0 (None)"]).passes().repair(),
        None
    );
}

#[test]
fn the_policy_overrules_the_catalogue() {
    let rules = HealthRules { ignored_xids: vec![119], fatal_xids: vec![31], ..Default::default() };
    let mut node = Node { rules, ..Node::default() };
    assert_eq!(
        [node.logs(&["119"]).repair(), node.logs(&["31"]).repair()],
        [None, Some(RepairAction::Reset)]
    );
}

#[test]
fn a_card_returns_only_after_its_cure_and_a_test() {
    let mut node = Node::default();
    node.logs(&["79"]).health.start(None);
    assert_eq!(node.passes().repair(), Some(RepairAction::Reboot));
    assert_eq!(node.reboots().reads(Vitals::default()).repair(), Some(RepairAction::Reboot));
    assert_eq!(node.passes().repair(), None);
}

#[test]
fn two_failed_tries_mark_it_for_replacement() {
    let mut node = Node::default();
    assert_eq!(
        node.logs(&["119"]).reboots().passes().logs(&["119"]).repair(),
        Some(RepairAction::Reset)
    );
    assert_eq!(node.reboots().reads(errors(0, 1)).repair(), Some(RepairAction::Replace));
    assert_eq!(node.reboots().passes().repair(), Some(RepairAction::Replace));
}

#[test]
fn an_order_counts_for_one_try() {
    let mut node = Node::default();
    let order = node.logs(&["79"]).health.faults[CARD].order(Action::Reboot);
    assert!(node.health.faults[CARD].is_due(&order));
    assert!(!node.reboots().health.faults[CARD].is_due(&order));
    assert!(!node.logs(&["79"]).health.faults[CARD].is_due(&order));
}

#[test]
fn a_card_found_worn_on_the_way_down_is_not_rebooted_again() {
    let mut node = Node::default();
    let fault = node.logs(&["79"]).health.faults.get_mut(CARD).unwrap();
    let order = fault.order(Action::Reboot);
    fault.stage = Stage::Rebooting;
    node.reads(Vitals { has_remap_failed: true, ..Vitals::default() }).reboots();
    assert!(!node.health.faults[CARD].is_due(&order));
}

#[test]
fn a_reset_that_cannot_run_leaves_the_card_curable() {
    let mut node = Node::default();
    (0..5).for_each(|_| node.logs(&["119"]).health.faults.get_mut(CARD).unwrap().hinder("in use"));
    assert_eq!(node.reboots().passes().repair(), None);
}

#[test]
fn each_process_is_told_of_its_own_line() {
    let mut node = Node::default();
    node.logs(&["31, pid=7, name=a", "13, pid=8, name=b"]);
    assert!(node.told[1].0.starts_with("Xid 13") && node.told[1].1 == Some(8));
}

#[test]
fn correctable_errors_alone_only_warn() {
    let counts = Counts { correctable: u64::MAX, uncorrectable: 0 };
    let worn = Vitals { retired_pages: counts, is_repair_pending: true, ..errors(u64::MAX, 0) };
    let seen = examine(&Reading::Vitals(worn), History::default(), &HealthRules::default());
    assert_eq!((seen.symptoms.len(), seen.warnings.len()), (0, 3));
    assert_eq!(Node::default().reads(errors(20_000, 1)).repair(), Some(RepairAction::Replace));
}

#[test]
fn a_release_holds_until_something_new() {
    let mut node = Node::default();
    node.reads(errors(0, 1)).health.release(&CARD.into(), 0);
    assert_eq!(node.reads(errors(0, 1)).reads(errors(5, 1)).repair(), None);
    assert_eq!(node.reads(errors(0, 2)).repair(), Some(RepairAction::Reset));
}

#[test]
fn a_release_does_not_offer_a_card_that_cannot_be_read() {
    for reading in [Reading::Lost, Reading::Unreadable("not found".into()), Reading::Silent] {
        let mut node = Node::default();
        node.answers(&reading).health.release(&CARD.into(), 0);
        assert!(node.answers(&reading).repair().is_some(), "{reading:?}");
    }
}

#[test]
fn a_release_outlasts_a_reading_that_fails() {
    let mut node = Node::default();
    node.reads(errors(0, 1)).health.release(&CARD.into(), 0);
    assert_eq!(node.answers(&Reading::Silent).reads(errors(0, 1)).repair(), None);
}

#[test]
fn a_fabric_that_is_not_ready_needs_only_time() {
    let mut node = Node::default();
    let waiting = Vitals { fabric: Some(Err("in progress".into())), ..Vitals::default() };
    assert_eq!(node.reads(waiting).reboots().repair(), Some(RepairAction::Wait));
    assert_eq!(node.reads(Vitals::default()).repair(), None);
}
