//! Dotted version numbers, as drivers, CUDA and compute capabilities have them.

use std::{cmp::Ordering, fmt};

use serde::{Deserialize, Serialize};

/// Keeps its spelling, since `550.107.02` is part of file names and labels.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Version(String);

impl Version {
    pub fn new(major: u32, minor: u32) -> Self {
        Self(format!("{major}.{minor}"))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let is_number = |part: &str| part.parse::<u32>().is_ok() && !part.starts_with('+');
        text.split('.').all(is_number).then(|| Self(text.to_owned()))
    }

    /// The `n`th part as it is spelled, or nothing.
    pub fn part(&self, n: usize) -> &str {
        self.0.split('.').nth(n).unwrap_or_default()
    }

    /// The `n`th part; a missing one is 0.
    pub fn number(&self, n: usize) -> u32 {
        self.part(n).parse().unwrap_or(0)
    }

    /// Orders by value, so that `12` equals `12.0`.
    pub fn compare(&self, other: &Self) -> Ordering {
        let value = |version: &Self| [0, 1, 2, 3].map(|n| version.number(n));
        value(self).cmp(&value(other))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compares_by_value_and_keeps_its_spelling() {
        let version = |text| Version::parse(text).unwrap();
        assert_eq!(version("550.107.02").part(2), "02");
        assert!(version("12.10").compare(&version("12.9")).is_gt());
        assert!(version("12").compare(&version("12.0")).is_eq());
        for text in ["", "12.", "v12", "+1", "1.x"] {
            assert_eq!(Version::parse(text), None, "{text}");
        }
    }
}
