//! `GpuPolicy`: what the admin wants.

use gpuyard_core::model::policy::{NodePolicy, Policy};
use gpuyard_formats::{
    Convert,
    v1alpha1::{
        DriverPolicy, ExtraDevice, HealthRules, IdlePods, Offering, Pool, Scheduling, Sharing, Turn,
    },
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{CustomResource, ResourceExt};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// The name of a cluster's one policy.
pub const NAME: &str = "default";
/// While the policy has this annotation, the agents undo their work and the controller rests.
pub const LEAVING_ANNOTATION: &str = "gpuyard.io/leaving";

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
    printcolumn = r#"{"name":"Nodes ready","type":"string","jsonPath":".status.nodes"}"#,
    printcolumn = r#"{"name":"Driver","type":"string","jsonPath":".spec.driver.version"}"#,
    printcolumn = r#"{"name":"Rollout","type":"string","jsonPath":".status.conditions[?(@.type==\"DriversCurrent\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = gpuyard_formats::v1alpha1::bound_integers)]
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
    #[serde(default)]
    pub idle_pods: IdlePods,
    /// How many GPU nodes gpuyard may disturb at once: a number, or a percentage. It is 10% by
    /// default, and never less than one node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "number_or_percentage")]
    pub max_unavailable: Option<IntOrString>,
    #[serde(default)]
    pub driver: DriverPolicy,
    #[serde(flatten)]
    pub offering: Offering,
    /// A node is in the first pool that selects it.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub pools: Vec<Pool>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GpuPolicyStatus {
    /// The nodes that are being disturbed, within maxUnavailable.
    pub turns: Vec<Turn>,
    /// The GPU nodes that are ready, of all: 2/3.
    pub nodes: String,
    /// NodesReady and DriversCurrent.
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub observed_generation: i64,
    pub last_transition_time: String,
}

impl Convert<Policy> for GpuPolicySpec {
    fn convert(self) -> Policy {
        let nodes = NodePolicy {
            extra_devices: self.extra_devices.convert(),
            sharing: self.sharing.convert(),
            health: self.health.convert(),
            offering: self.offering.convert(),
            driver: self.driver.convert(),
        };
        let max_unavailable = self.max_unavailable.map(|limit| match limit {
            IntOrString::Int(count) => count.to_string(),
            IntOrString::String(percent) => percent,
        });
        Policy {
            nodes,
            pools: self.pools.convert(),
            scheduling: self.scheduling.convert(),
            idle_pods: self.idle_pods.convert(),
            max_unavailable,
        }
    }
}

/// This goes by the metadata, so that a policy that cannot be read does not stop an uninstall.
pub fn is_leaving(policy: &impl ResourceExt) -> bool {
    policy.annotations().contains_key(LEAVING_ANNOTATION)
}

fn number_or_percentage(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "x-kubernetes-int-or-string": true, "minimum": 1, "maximum": 1_000_000, "pattern": "^(100|[1-9][0-9]?)%$" })
}
