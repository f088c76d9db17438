//! Amounts of GPU memory.

use std::{fmt, iter::Sum};

use serde::{Deserialize, Serialize};

/// Its arithmetic saturates, since users and drivers supply the figures. It prints as a bare number.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Mib(pub u64);

impl Mib {
    pub const ZERO: Self = Self(0);

    pub fn bytes(self) -> u64 {
        self.0.saturating_mul(1 << 20)
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Mib {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        Self(all.fold(0, |sum, mib| sum.saturating_add(mib.0)))
    }
}

impl From<u64> for Mib {
    fn from(mib: u64) -> Self {
        Self(mib)
    }
}

impl From<Mib> for u64 {
    fn from(mib: Mib) -> Self {
        mib.0
    }
}

impl fmt::Display for Mib {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
