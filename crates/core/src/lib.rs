//! gpuyard's decisions as pure functions: values in, plans out.

pub mod capability;
pub mod cause;
pub mod cdi;
pub mod cgroup;
pub mod closeness;
pub mod devices;
pub mod diagnose;
pub mod doctor;
pub mod driver;
pub mod edits;
pub mod engine;
pub mod explain;
pub mod gpu;
pub mod health;
pub mod import;
pub mod installer;
pub mod labels;
pub mod ledger;
pub mod loader;
pub mod metrics;
pub mod module;
pub mod oci;
pub mod offer;
pub mod overlay;
pub mod pace;
pub mod pci;
pub mod placement;
pub mod policy;
pub mod require;
pub mod rollout;
pub mod runc;
pub mod share;
pub mod usage;
pub mod variables;
pub mod version;
pub mod why;

#[cfg(test)]
mod fixtures;
