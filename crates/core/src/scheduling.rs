//! Which node and which card. The extender, the agent and `replay` all decide with this code.

pub mod allocate;
pub mod autoscaling;
pub mod capacity;
pub mod fit;
pub mod footprint;
pub mod mix;
pub mod packer;
pub mod pod;
pub mod replay;
pub mod room;
pub mod scheduler;
pub mod tenants;
pub mod topology;
pub mod trace;
