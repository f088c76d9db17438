//! Asking for part of a card: the dialects, the one form that they become, and its admission.

pub mod admission;
pub mod dialect;
pub mod node;
pub mod pod;
pub mod quantity;

pub const WHOLE: &str = "nvidia.com/gpu";

// What an admitted Pod has. Each is the sum over the container's cards, which is what quotas count.
pub const MILLI: &str = "gpuyard.io/gpu-milli";
pub const MEMORY: &str = "gpuyard.io/gpu-memory";
pub const COMPUTE: &str = "gpuyard.io/gpu-compute";
/// Only where it is more than one.
pub const CARDS: &str = "gpuyard.io/gpu-cards";

pub const GPUSHARE_MEMORY: &str = "aliyun.com/gpu-mem";
pub const GPUSHARE_COUNT: &str = "aliyun.com/gpu-count";

/// A variable that tells the node which containers to ask about. It grants nothing: limits do.
pub const MARKER: &str = "GPUYARD_SHARE";
pub const REQUESTED: &str = "requested";
pub const GRANTED: &str = "granted";

/// One container's request, whatever its dialect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Share {
    pub cards: u32,
    /// On each card.
    pub memory: Memory,
    /// Percent of each card's time; 0 reserves none.
    pub compute: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Memory {
    /// Thousandths of whichever card it lands on.
    Milli(u64),
    Mib(u64),
}

impl Memory {
    pub fn on_card_of(self, sellable_mib: u64) -> u64 {
        match self {
            Self::Milli(milli) => (sellable_mib * milli / 1000).max(1),
            Self::Mib(mib) => mib,
        }
    }
}
