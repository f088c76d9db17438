//! The driver reports each Xid twice, in the kernel log and through NVML, and either copy can come
//! late. After a release or a repair, that copy must not pass for a new fault. Times are microseconds.

use std::collections::BTreeMap;

use super::log::Report;

/// A copy that has not come by then is lost, and excuses no other.
const PATIENCE: u64 = 60_000_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Source {
    Log,
    Nvml,
}

/// The Xids that only one source has reported so far, by device and code.
#[derive(Debug, Default)]
pub struct Duplicates(BTreeMap<(String, u32), Unpaired>);

#[derive(Debug)]
struct Unpaired {
    source: Source,
    count: u64,
    last: u64,
}

impl Duplicates {
    /// Notes a report, and says whether the other source has given it already. A report pairs with
    /// one copy only, so an error that happens again is news from at least one source.
    pub fn is_copy(&mut self, report: &Report, source: Source, at: u64) -> bool {
        // NVML gives the code alone, so these lines say more than its copy.
        if report.action.is_some() || report.is_fatal {
            return false;
        }
        let none = || Unpaired { source, count: 0, last: at };
        let unpaired = self.0.entry((report.device.clone(), report.code)).or_insert_with(none);
        // A line that is read late still has the time at which it was written.
        if unpaired.count == 0 || unpaired.last.abs_diff(at) > PATIENCE {
            *unpaired = none();
        }
        let is_copy = unpaired.source != source;
        if is_copy {
            unpaired.count -= 1;
        } else {
            (unpaired.count, unpaired.last) = (unpaired.count + 1, at);
        }
        is_copy
    }
}

#[cfg(test)]
mod tests {
    use super::{Source::*, *};

    const GSP: &str = "(PCI:0000:01:00): 119, Timeout";

    /// Each report has its source and its second.
    fn copies<const N: usize>(reports: [(&str, Source, u64); N]) -> [bool; N] {
        let mut duplicates = Duplicates::default();
        reports.map(|(line, source, second)| {
            let report = Report::parse(&format!("NVRM: Xid {line}")).unwrap();
            duplicates.is_copy(&report, source, second * 1_000_000)
        })
    }

    #[test]
    fn the_later_source_is_the_copy() {
        assert_eq!(copies([(GSP, Log, 0), (GSP, Nvml, 30)]), [false, true]);
        assert_eq!(copies([(GSP, Nvml, 1), (GSP, Log, 0)]), [false, true]);
        let twice = [Log, Log, Nvml, Nvml].map(|source| (GSP, source, 0));
        assert_eq!(copies(twice), [false, false, true, true]);
    }

    #[test]
    fn an_error_that_happens_again_is_news() {
        let in_turn = [Log, Nvml, Nvml, Log].map(|source| (GSP, source, 0));
        assert_eq!(copies(in_turn), [false, true, false, true]);
        assert_eq!(copies([(GSP, Nvml, 0), (GSP, Nvml, 1)]), [false; 2]);
        assert_eq!(copies([(GSP, Log, 0), (GSP, Nvml, 61)]), [false; 2]);
    }

    #[test]
    fn another_card_another_code_and_a_line_that_says_more_are_news() {
        for (event, line) in [
            (GSP, "(PCI:0000:02:00): 119, Timeout"),
            (GSP, "(PCI:0000:01:00): 120, Timeout"),
            ("(PCI:0:1:0): 149", "(PCI:0:1:0): 149, EVT Fatal XC0"),
            ("(PCI:0:1:0): 154", "(PCI:0:1:0): 154, from 0x0 (None) to 0x2 (Reboot)"),
        ] {
            assert_eq!(copies([(event, Nvml, 0), (line, Log, 0)]), [false; 2], "{line}");
        }
    }
}
