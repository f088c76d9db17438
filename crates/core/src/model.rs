//! The nouns that all else speaks of: ids, units, devices, allocations, the policy and findings.

pub mod allocation;
pub mod cause;
pub mod device;
pub mod gpu;
pub mod id;
pub mod mig;
pub mod pci;
pub mod policy;
pub mod resource;
pub mod units;
pub mod version;
