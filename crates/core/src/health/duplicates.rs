//! NVML repeats each Xid of the kernel log, and can do so late. After a release or a repair, that
//! copy must not pass for a new fault. In doubt it does, since a faulty card must not stay on offer.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::log::Report;

/// An event that has not come by then is lost, and excuses no later one.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy)]
pub enum Source {
    Log,
    Nvml,
}

/// When we read the Xids that NVML has yet to repeat, by device and code. A line's own time is no
/// use here, since the log's clock drifts from ours.
#[derive(Debug, Default)]
pub struct Duplicates(BTreeMap<(String, u32), Instant>);

impl Duplicates {
    /// Notes a report, and says whether it is NVML's copy of a line. One event stands for all the
    /// lines before it, since the driver worker merges like events.
    pub fn is_copy(&mut self, report: &Report, source: Source, now: Instant) -> bool {
        let key = (report.device.clone(), report.code);
        match source {
            Source::Log => {
                self.0.insert(key, now);
                false
            }
            Source::Nvml => self.0.remove(&key).is_some_and(|read| now - read <= PATIENCE),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Source::*, *};

    const GSP: (&str, u32) = ("0000:01:00", 119);

    /// Each report has its source and its second.
    fn copies<const N: usize>(reports: [((&str, u32), Source, u64); N]) -> [bool; N] {
        let (mut duplicates, start) = (Duplicates::default(), Instant::now());
        reports.map(|((device, code), source, second)| {
            let report = Report { device: device.into(), code, ..Report::default() };
            duplicates.is_copy(&report, source, start + Duration::from_secs(second))
        })
    }

    #[test]
    fn lines_excuse_one_event_for_a_minute() {
        assert_eq!(copies([(GSP, Log, 0), (GSP, Nvml, 60)]), [false, true]);
        assert_eq!(copies([(GSP, Log, 0), (GSP, Nvml, 61)]), [false, false]);
        let twice = [Log, Log, Nvml, Nvml].map(|source| (GSP, source, 0));
        assert_eq!(copies(twice), [false, false, true, false]);
    }

    #[test]
    fn an_event_excuses_nothing() {
        assert_eq!(copies([Nvml, Nvml, Log].map(|source| (GSP, source, 0))), [false; 3]);
    }

    #[test]
    fn another_card_or_code_is_news() {
        for other in [("0000:02:00", 119), ("0000:01:00", 120)] {
            assert_eq!(copies([(GSP, Log, 0), (other, Nvml, 0)]), [false; 2], "{other:?}");
        }
    }
}
