//! NVIDIA's driver on a machine: its files, device nodes and kernel module, and how it is installed.

pub mod device_nodes;
pub mod files;
pub mod installer;
pub mod module;
pub mod overlay;
pub mod resources;
