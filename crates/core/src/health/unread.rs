//! How long a card has given no vitals, which tells a slow card from a hung or a hopeless one.

use std::time::{Duration, Instant};

use super::{Fault, Stage, vitals::Reading};

/// More than the 6 s after which the driver gives up on its firmware.
const HUNG_AFTER: Duration = Duration::from_secs(10);
const HOPELESS_AFTER: Duration = Duration::from_secs(120);

#[derive(Debug, Default)]
pub struct Unread {
    since: Option<Instant>,
    /// The stage and the failed tries of the repair that the card was having at its last reading.
    repair: Option<(Stage, u32)>,
}

impl Unread {
    /// Notes a reading, and drops it if it is a silence too short for a hang.
    pub fn note(
        &mut self,
        reading: Option<Reading>,
        fault: Option<&Fault>,
        now: Instant,
    ) -> Option<Reading> {
        let repair = fault
            .filter(|fault| matches!(fault.stage, Stage::Resetting | Stage::Treated))
            .map(|fault| (fault.stage, fault.failed_tries));
        // NVML starts anew after a reset, and until then the card reads as it did before.
        if std::mem::replace(&mut self.repair, repair) != repair && repair.is_some() {
            self.since = None;
        }
        if matches!(reading, None | Some(Reading::Vitals(_))) {
            self.since = None;
            return reading;
        }
        let unread_for = now - *self.since.get_or_insert(now);
        reading.filter(|reading| *reading != Reading::Silent || unread_for > HUNG_AFTER)
    }

    /// Whether the card will not recover by itself.
    pub fn is_long(&self, now: Instant) -> bool {
        self.since.is_some_and(|since| now - since > HOPELESS_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use super::{Stage::*, *};
    use crate::{
        health::{
            Health, RepairAction, Symptom,
            vitals::{History, Vitals, examine},
        },
        model::{cause, id::Uuid, policy::HealthRules},
    };

    /// A card whose driver has asked for a reset, polled as the agent polls it.
    struct Card {
        uuid: Uuid,
        health: Health,
        unread: Unread,
        start: Instant,
    }

    impl Card {
        fn unread_for_long(reading: &Reading) -> Self {
            let (health, unread) = Default::default();
            let mut card = Self { uuid: "GPU-0".into(), health, unread, start: Instant::now() };
            let symptom = Symptom::new(cause::GPU_FAULT.found("Xid 154"), RepairAction::Reset);
            card.health.suffer(&card.uuid, Symptom { by_driver: true, ..symptom }, 0);
            card.poll(reading, 0);
            assert_eq!(card.poll(reading, 300), (Isolated, 0));
            card
        }

        fn enter(&mut self, stage: Stage) {
            self.health.faults.get_mut(&self.uuid).unwrap().stage = stage;
        }

        /// Returns the fault's stage and its failed tries.
        fn poll(&mut self, reading: &Reading, second: u64) -> (Stage, u32) {
            let now = self.start + Duration::from_secs(second);
            let fault = self.health.faults.get(&self.uuid);
            if let Some(reading) = self.unread.note(Some(reading.clone()), fault, now) {
                let history =
                    History { is_long_unread: self.unread.is_long(now), ..History::default() };
                let seen = examine(&reading, history, &HealthRules::default());
                self.health.observe(&self.uuid, seen.symptoms, second);
            }
            let fault = &self.health.faults[&self.uuid];
            (fault.stage, fault.failed_tries)
        }
    }

    fn bad_readings() -> [Reading; 2] {
        [Reading::Unreadable("Unknown Error".into()), Reading::Silent]
    }

    #[test]
    fn a_reset_is_not_judged_by_the_time_before_it() {
        for reading in bad_readings() {
            let mut card = Card::unread_for_long(&reading);
            card.enter(Treated);
            assert_eq!(card.poll(&reading, 305), (Treated, 0), "{reading:?}");
            assert_eq!(card.poll(&Reading::Vitals(Vitals::default()), 310), (Testing, 0));
        }
    }

    #[test]
    fn a_reset_has_failed_if_the_card_stays_unread_for_two_minutes() {
        for reading in bad_readings() {
            let mut card = Card::unread_for_long(&reading);
            card.enter(Treated);
            let polls = [305, 425, 426].map(|second| card.poll(&reading, second));
            assert_eq!(polls, [(Treated, 0), (Treated, 0), (Isolated, 1)], "{reading:?}");
        }
    }

    #[test]
    fn each_try_has_its_own_two_minutes() {
        let [reading, _] = bad_readings();
        let mut card = Card::unread_for_long(&reading);
        card.enter(Treated);
        card.poll(&reading, 305);
        assert_eq!(card.poll(&reading, 426), (Isolated, 1));
        card.enter(Treated);
        assert_eq!(card.poll(&reading, 431), (Treated, 1));
    }

    /// The reset may end before that reading is judged.
    #[test]
    fn a_reading_during_a_reset_is_not_long_unread() {
        let [reading, _] = bad_readings();
        let mut card = Card::unread_for_long(&reading);
        card.enter(Resetting);
        card.poll(&reading, 305);
        assert!(!card.unread.is_long(card.start + Duration::from_secs(306)));
    }

    #[test]
    fn a_silence_is_a_hang_after_ten_seconds() {
        let (mut unread, start) = (Unread::default(), Instant::now());
        let hangs = [0, 10, 11].map(|second| {
            unread.note(Some(Reading::Silent), None, start + Duration::from_secs(second)).is_some()
        });
        assert_eq!(hangs, [false, false, true]);
    }
}
