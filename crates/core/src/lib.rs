//! gpuyard's decisions as pure functions: values in, plans out.
//!
//! Each module may use those above it in this list, and none below. `tests/layers.rs` checks that.

pub mod model;

pub mod request;

pub mod driver;

pub mod container;

pub mod engine;

pub mod health;

pub mod sharing;

pub mod scheduling;

pub mod node;

pub mod maintenance;

pub mod diagnosis;

pub mod metrics;

pub mod import;

#[cfg(test)]
mod fixtures;
#[cfg(test)]
mod model_based;
