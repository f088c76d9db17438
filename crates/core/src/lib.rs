//! gpuyard's decisions as pure functions: values in, plans out.

pub mod cause;
pub mod closeness;
pub mod devices;
pub mod diagnose;
pub mod driver;
pub mod edits;
pub mod gpu;
pub mod labels;
pub mod ledger;
pub mod pci;
pub mod policy;
pub mod version;

#[cfg(test)]
mod fixtures;
