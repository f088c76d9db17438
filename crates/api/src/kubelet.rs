//! The parts of the kubelet's gRPC APIs that we use. The cluster tests prove them on a real kubelet.

pub mod checkpoint;
pub mod device_plugin;
pub mod dra;
pub mod pod_resources;

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Empty {}
