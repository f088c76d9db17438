//! What a container is given for its GPUs, and how OCI bundles, CDI specs and variables say it.

pub mod capability;
pub mod cdi;
pub mod cgroup;
pub mod edits;
pub mod loader;
pub mod oci;
pub mod require;
pub mod runc;
pub mod variables;
