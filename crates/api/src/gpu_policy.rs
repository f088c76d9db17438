//! `GpuPolicy`: what the admin wants.

use gpuyard_core::{
    health::repair::Turn,
    policy::{ExtraDevice, HealthRules, Scheduling, Sharing},
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// The name of a cluster's one policy.
pub const NAME: &str = "default";

#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "gpuyard.io",
    version = "v1alpha1",
    kind = "GpuPolicy",
    plural = "gpupolicies",
    status = "GpuPolicyStatus",
    doc = "How the cluster's GPUs are offered. Changes apply live.",
    validation = kube::core::Rule::new("self.metadata.name == 'default'").message("a cluster has one GpuPolicy, named default"),
    printcolumn = r#"{"name":"Strategy","type":"string","jsonPath":".spec.scheduling.strategy"}"#,
    printcolumn = r#"{"name":"Remediation","type":"string","jsonPath":".spec.health.remediation"}"#,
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
    #[serde(default)]
    pub health: HealthRules,
    /// How many GPU nodes gpuyard may disturb at once: a number, or a percentage. It is 10% by
    /// default, and never less than one node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "number_or_percentage")]
    pub max_unavailable: Option<IntOrString>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GpuPolicyStatus {
    /// The nodes that are being disturbed, within maxUnavailable.
    pub turns: Vec<Turn>,
}

fn number_or_percentage(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "x-kubernetes-int-or-string": true, "minimum": 1, "maximum": 1_000_000, "pattern": "^(100|[1-9][0-9]?)%$" })
}
