//! `GpuNode`: a node's cards, troubles and grants, as its agent sees them.

use std::collections::BTreeMap;

use gpuyard_core::node::status::NodeSpec;
use gpuyard_formats::{
    Convert,
    v1alpha1::{GpuNodeStatus, Order},
};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "gpuyard.io",
    version = "v1alpha1",
    kind = "GpuNode",
    status = "GpuNodeStatus",
    derive = "PartialEq",
    doc = "The GPUs of the Node of the same name. Its agent writes the status.",
    printcolumn = r#"{"name":"Model","type":"string","jsonPath":".status.cards[0].name"}"#,
    printcolumn = r#"{"name":"Offered","type":"integer","jsonPath":".status.offered"}"#,
    printcolumn = r#"{"name":"Sharing","type":"string","jsonPath":".status.sharing.via"}"#,
    printcolumn = r#"{"name":"Driver","type":"string","jsonPath":".status.driverVersion"}"#,
    printcolumn = r#"{"name":"Problem","type":"string","jsonPath":".status.findings[?(@.severity!=\"info\")].cause"}"#,
    printcolumn = r#"{"name":"Phase","type":"string","priority":1,"jsonPath":".status.installation.phase"}"#,
    printcolumn = r#"{"name":"Pool","type":"string","priority":1,"jsonPath":".status.pool"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[schemars(transform = gpuyard_formats::v1alpha1::bound_integers)]
pub struct GpuNodeSpec {
    /// Cards that an admin keeps from new pods: the UUID, and the reason.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub isolated: BTreeMap<String, String>,
    /// What the agent is to do about a card's fault, by the card's UUID.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub orders: BTreeMap<String, Order>,
    /// The recipe of the driver that the controller wants the node to have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    /// The UID of the latest share with a limit of nvidia.com/gpu: 0 that the controller has sent here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub admitting: Option<String>,
}

impl Convert<NodeSpec> for GpuNodeSpec {
    fn convert(self) -> NodeSpec {
        NodeSpec {
            isolated: self.isolated.convert(),
            orders: self.orders.convert(),
            driver: self.driver,
            admitting: self.admitting.convert(),
        }
    }
}
