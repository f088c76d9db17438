//! What each check saw, and the Markdown that it becomes.

use std::{
    fmt::{self, Display},
    sync::mpsc::Sender,
    time::Duration,
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Section {
    Machine,
    Contract,
    Commands,
    BareRoot,
    Shares,
    PyTorch,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    Passed,
    Failed,
    Skipped,
    /// A fact or a figure, which is neither right nor wrong.
    Noted,
}

/// A verdict, and what was seen.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Outcome(pub(crate) Verdict, pub(crate) String);

/// The error of a check that this machine cannot do, with the reason.
#[derive(Debug)]
pub(crate) struct Skip(pub(crate) String);

pub(crate) struct Entry {
    section: Section,
    name: String,
    outcome: Outcome,
}

/// Sends the entries of one section to the report.
pub(crate) struct Recorder(Sender<Entry>, Section);

#[derive(Default)]
pub(crate) struct Report {
    entries: Vec<Entry>,
    /// How long the run took, and what cut it short.
    end: Option<(Duration, Option<String>)>,
}

pub(crate) fn skip<T>(reason: impl Display) -> Result<T> {
    Err(Skip(reason.to_string()).into())
}

/// What was seen, as a success or a failure.
pub(crate) fn judge(is_right: bool, seen: String) -> Result<String> {
    if is_right { Ok(seen) } else { Err(anyhow::Error::msg(seen)) }
}

impl Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

impl From<Result<String>> for Outcome {
    fn from(result: Result<String>) -> Self {
        match result {
            Ok(seen) => Self(Verdict::Passed, seen),
            Err(error) if error.is::<Skip>() => Self(Verdict::Skipped, format!("{error:#}")),
            Err(error) => Self(Verdict::Failed, format!("{error:#}")),
        }
    }
}

impl Recorder {
    pub(crate) fn new(sender: Sender<Entry>) -> Self {
        Self(sender, Section::Machine)
    }

    pub(crate) fn section(&self, section: Section) -> Self {
        Self(self.0.clone(), section)
    }

    pub(crate) fn record(&self, name: impl Display, outcome: impl Into<Outcome>) {
        // Nobody listens once the time is up.
        _ = self.0.send(Entry { section: self.1, name: name.to_string(), outcome: outcome.into() });
    }

    pub(crate) fn note(&self, name: impl Display, figure: Result<String>) {
        self.record(
            name,
            figure.map_or_else(|e| Err(e).into(), |seen| Outcome(Verdict::Noted, seen)),
        );
    }
}

impl Section {
    fn title(self) -> &'static str {
        match self {
            Self::Machine => "The machine",
            Self::Contract => "The driver contract",
            Self::Commands => "gpuyard against nvidia-smi",
            Self::BareRoot => "CUDA in a root that has only gpuyard's edits",
            Self::Shares => "Shares, with a CUDA program",
            Self::PyTorch => "Shares, with PyTorch",
        }
    }
}

impl Entry {
    /// Further lines are indented, so that none can end the report's code block.
    fn seen(&self) -> String {
        self.outcome.1.trim_end().replace('\n', "\n        ")
    }

    fn as_diff(&self) -> String {
        let (claim, seen) = (&self.name, self.seen());
        match self.outcome.0 {
            Verdict::Passed | Verdict::Noted => format!(" {claim} ({seen})"),
            Verdict::Skipped => format!(" {claim} (skipped: {seen})"),
            Verdict::Failed => format!("-{claim}\n+{seen}"),
        }
    }
}

impl Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.outcome.0 {
            Verdict::Passed => "passed",
            Verdict::Failed => "FAILED",
            Verdict::Skipped => "skipped",
            Verdict::Noted => "noted",
        };
        write!(f, "{verdict:7} {}: {}", self.name, self.seen())
    }
}

impl Report {
    pub(crate) fn add(&mut self, entry: Entry) {
        self.entries.insert(self.entries.partition_point(|e| e.section <= entry.section), entry);
    }

    pub(crate) fn end(&mut self, took: Duration, ended: Result<()>) {
        self.end = Some((took, ended.err().map(|error| format!("{error:#}"))));
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.entries.iter().filter(|entry| entry.outcome.0 == verdict).count()
    }

    pub(crate) fn has_passed(&self) -> bool {
        matches!(self.end, Some((_, None))) && self.count(Verdict::Failed) == 0
    }

    pub(crate) fn summary(&self) -> String {
        let [passed, failed, skipped] =
            [Verdict::Passed, Verdict::Failed, Verdict::Skipped].map(|verdict| self.count(verdict));
        let end = match &self.end {
            None => "The run has not ended.".into(),
            Some((took, None)) => format!("The run took {} s.", took.as_secs()),
            Some((took, Some(why))) => format!("The run stopped after {} s: {why}", took.as_secs()),
        };
        format!("{passed} passed, {failed} failed, {skipped} skipped. {end}")
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# The hardware report of gpuyard {}\n", env!("CARGO_PKG_VERSION"))?;
        writeln!(f, "{}", self.summary())?;
        for entries in self.entries.chunk_by(|a, b| a.section == b.section) {
            writeln!(f, "\n## {}\n", entries[0].section.title())?;
            if entries[0].section == Section::Contract {
                writeln!(f, "```diff\n--- what gpuyard assumes\n+++ what this driver does")?;
                entries.iter().try_for_each(|entry| writeln!(f, "{}", entry.as_diff()))?;
            } else {
                writeln!(f, "```text")?;
                entries.iter().try_for_each(|entry| writeln!(f, "{entry}"))?;
            }
            writeln!(f, "```")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_broken_assumption_is_a_diff_and_fails_the_run() {
        let (sender, entries) = mpsc::channel();
        let contract = Recorder::new(sender).section(Section::Contract);
        contract.record("A holds", judge(true, "1".into()));
        contract.record("B holds", judge(false, "it does not\n```".into()));
        contract.record("C holds", skip::<String>("too old"));
        let mut report = Report::default();
        entries.try_iter().for_each(|entry| report.add(entry));
        report.end(Duration::ZERO, Ok(()));

        let diff =
            " A holds (1)\n-B holds\n+it does not\n        ```\n C holds (skipped: too old)\n```\n";
        assert!(report.to_string().ends_with(diff), "{report}");
        assert_eq!(report.summary(), "1 passed, 1 failed, 1 skipped. The run took 0 s.");
        assert!(!report.has_passed());
    }

    #[test]
    fn a_run_that_was_cut_short_has_not_passed() {
        let mut report = Report::default();
        assert!(!report.has_passed());
        report.end(Duration::ZERO, judge(false, "no driver".into()).map(drop));
        assert!(!report.has_passed() && report.summary().ends_with("no driver"));
    }
}
