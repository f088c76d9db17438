//! `GpuPolicy`: what the admin wants.

use gpuyard_core::policy::{ExtraDevice, Scheduling, Sharing};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The name of a cluster's one policy.
pub const NAME: &str = "default";

#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "gpuyard.io",
    version = "v1alpha1",
    kind = "GpuPolicy",
    plural = "gpupolicies",
    doc = "How the cluster's GPUs are offered. Changes apply live.",
    validation = kube::core::Rule::new("self.metadata.name == 'default'").message("a cluster has one GpuPolicy, named default"),
    printcolumn = r#"{"name":"Strategy","type":"string","jsonPath":".spec.scheduling.strategy"}"#,
    printcolumn = r#"{"name":"Extra devices","type":"string","jsonPath":".spec.extraDevices"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct GpuPolicySpec {
    /// Devices that GPU pods created from now on get beside their cards.
    #[serde(default)]
    pub extra_devices: Vec<ExtraDevice>,
    #[serde(default)]
    pub sharing: Sharing,
    #[serde(default)]
    pub scheduling: Scheduling,
}
