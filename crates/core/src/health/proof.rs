//! A card is offered only once a CUDA program has run on it, with the driver that it has now.

use super::{Health, RepairAction, Symptom};
use crate::model::{cause, id::Uuid};

#[derive(Debug, Clone, PartialEq)]
pub struct Proof {
    pub driver: String,
    pub failure: Option<String>,
}

impl Proof {
    /// It asks for no reset or reboot, since a new driver is likelier at fault than the card.
    pub(super) fn symptom(&self) -> Option<Symptom> {
        Some(Symptom::new(cause::SELFTEST_FAILED.found(self.failure.as_ref()?), RepairAction::Wait))
    }
}

impl Health {
    /// Whether the card has had its test with that driver, whatever came of it.
    pub fn is_tried(&self, card: &Uuid, driver: &str) -> bool {
        self.proofs.get(card).is_some_and(|proof| proof.driver == driver)
    }

    /// Whether its only fault is that it has failed the test.
    pub fn has_failed_proof(&self, card: &Uuid) -> bool {
        self.faults.get(card).is_some_and(|fault| fault.cause == cause::SELFTEST_FAILED.id)
    }

    pub fn record_proof(&mut self, card: &Uuid, driver: &str, failure: Option<String>, now: u64) {
        let proof = Proof { driver: driver.into(), failure };
        if self.proofs.get(card) == Some(&proof) {
            return;
        }
        if self.has_failed_proof(card) {
            self.faults.remove(card);
        }
        proof.symptom().into_iter().for_each(|symptom| self.suffer(card, symptom, now));
        self.proofs.insert(card.clone(), proof);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_lasts_until_a_pass_or_a_release() {
        let (mut health, card) = (Health::default(), &"GPU-0".into());
        health.record_proof(card, "590", Some("wrong results".into()), 1);
        health.observe(card, Vec::new(), 2);
        assert!(health.has_failed_proof(card) && !health.is_tried(card, "580"));

        let mut released = health.clone();
        released.release(card, 1);
        (3..5).for_each(|now| released.observe(card, Vec::new(), now));
        health.record_proof(card, "580", None, 3);
        assert!(health.faults.is_empty() && released.faults.is_empty());
    }
}
