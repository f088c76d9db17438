//! A card is offered only once a CUDA program has run on it, with the driver that it has now.

use serde::{Deserialize, Serialize};

use super::{Health, RepairAction, Symptom};
use crate::model::cause;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Proof {
    driver: String,
    failure: Option<String>,
}

impl Proof {
    /// It asks for no reset or reboot, since a new driver is likelier at fault than the card.
    pub(super) fn symptom(&self) -> Option<Symptom> {
        Some(Symptom::new(cause::SELFTEST_FAILED.found(self.failure.as_ref()?), RepairAction::Wait))
    }
}

impl Health {
    /// Whether the card has had its test with that driver, whatever came of it.
    pub fn is_tried(&self, card: &str, driver: &str) -> bool {
        self.proofs.get(card).is_some_and(|proof| proof.driver == driver)
    }

    /// Whether its only fault is that it has failed the test.
    pub fn has_failed_proof(&self, card: &str) -> bool {
        self.faults.get(card).is_some_and(|fault| fault.cause == cause::SELFTEST_FAILED.id)
    }

    pub fn record_proof(
        &mut self,
        card: &str,
        driver: &str,
        outcome: Result<(), String>,
        now: u64,
    ) {
        let proof = Proof { driver: driver.into(), failure: outcome.err() };
        if self.proofs.get(card) == Some(&proof) {
            return;
        }
        if self.has_failed_proof(card) {
            self.faults.remove(card);
        }
        proof.symptom().into_iter().for_each(|symptom| self.suffer(card, symptom, now));
        self.proofs.insert(card.into(), proof);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_lasts_until_a_pass_or_a_release() {
        let mut health = Health::default();
        health.record_proof("GPU-0", "590", Err("wrong results".into()), 1);
        health.observe("GPU-0", Vec::new(), 2);
        assert!(health.has_failed_proof("GPU-0") && !health.is_tried("GPU-0", "580"));

        let mut released = health.clone();
        released.release("GPU-0", 1);
        (3..5).for_each(|now| released.observe("GPU-0", Vec::new(), now));
        health.record_proof("GPU-0", "580", Ok(()), 3);
        assert!(health.faults.is_empty() && released.faults.is_empty());
    }
}
