//! The one catalogue of causes. Whatever reports a failure takes its id and remedy from here.
//!
//! The entries are in `causes/*.toml`; `docs/development.md` says how to add one.

#[cfg(test)]
mod page;

use std::fmt;

use serde::{Deserialize, Serialize};

use super::id::Uuid;

/// A known reason for GPUs not to work.
#[derive(Debug)]
pub struct Cause {
    /// Programs match on it, so it never changes.
    pub id: &'static str,
    pub area: &'static str,
    pub severity: Severity,
    pub meaning: &'static str,
    /// What tells it from causes with the same signs.
    pub check: &'static str,
    pub fix: &'static str,
    /// The commands, by the distribution's family, or for `any`.
    pub commands: &'static [(&'static str, &'static str)],
    /// Each sign with all its forms, which count once together.
    pub signs: &'static [(Weight, &'static [&'static str])],
    pub example: &'static str,
}

/// What a sign in a text says for its cause.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Weight {
    Decides,
    /// The sign suggests the cause, with its rank among the causes that have this sign.
    Suggests(u32),
    /// Counts only beside a sign that suggests it.
    Supports,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
    Info,
}

/// A cause that was seen on a machine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// The cause's id.
    pub cause: String,
    pub severity: Severity,
    /// What was seen.
    pub evidence: String,
    /// What to do about it.
    pub fix: String,
    /// Absent where the whole node is concerned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub card: Option<Uuid>,
}

impl Cause {
    pub fn found(&self, evidence: impl fmt::Display) -> Finding {
        Finding {
            cause: self.id.to_owned(),
            severity: self.severity,
            // Engines and node conditions show a single line.
            evidence: evidence.to_string().split_whitespace().collect::<Vec<_>>().join(" "),
            fix: self.fix.to_owned(),
            card: None,
        }
    }
}

impl Finding {
    pub fn about(self, card: &Uuid) -> Self {
        Self { card: Some(card.clone()), ..self }
    }

    /// A card's fault, for the owner of a pod that is on the card.
    pub fn for_holder(self) -> Self {
        let fix = format!(
            "delete the pod, so that its successor gets a sound card; for the card itself, {}",
            self.fix
        );
        if self.card.is_some() && self.severity == Severity::Error {
            Self { fix, ..self }
        } else {
            self
        }
    }
}

pub fn by_id(id: &str) -> Option<&'static Cause> {
    ALL.iter().find(|cause| cause.id == id)
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {} [{}]", self.evidence, self.fix, self.cause)
    }
}

impl std::error::Error for Finding {}

include!(concat!(env!("OUT_DIR"), "/causes.rs"));

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finding_is_one_line() {
        assert_eq!(
            DRIVER_NOT_INSTALLED.found("no\r\n  module").to_string(),
            "no module; install the NVIDIA driver on the host [driver-not-installed]"
        );
    }
}
