//! `GpuView`: how somebody with rights in one namespace asks the controller about the cluster.
//!
//! The right to create one is the proof of who asks, so gpuyard checks no token and trusts no header.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "gpuyard.io",
    version = "v1alpha1",
    kind = "GpuView",
    namespaced,
    status = "GpuViewStatus",
    doc = "A question of gpuyard's commands, answered with nothing of other namespaces' pods. It lasts a minute at most."
)]
pub struct GpuViewSpec {
    pub command: Command,
    /// The pod for `why`. For the others, the one node to show.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = "^[a-z0-9][-.a-z0-9]*$"))]
    pub name: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Command {
    #[default]
    Status,
    Top,
    Why,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GpuViewStatus {
    /// JSON for the command to read.
    pub answer: String,
    /// Why there is no answer.
    pub error: String,
}
