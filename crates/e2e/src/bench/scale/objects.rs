//! Nodes that have no kubelet, and pods as the webhook leaves them.

use serde_json::{Value, json};

/// So that thousandths come out whole.
pub(super) const CARD_MIB: u64 = 16_000;

#[derive(Debug, Clone)]
pub(super) struct Size {
    pub(super) name: String,
    pub(super) cpu_milli: u64,
    pub(super) ram_mib: u64,
    pub(super) gpus: u64,
    /// Of each of a pod's cards.
    pub(super) milli: u64,
}

pub(super) fn node(Size { name, cpu_milli, ram_mib, gpus, .. }: &Size) -> Value {
    let resources = json!({
        "cpu": format!("{cpu_milli}m"), "memory": format!("{ram_mib}Mi"), "pods": "1000",
        "nvidia.com/gpu": gpus.to_string(), "gpuyard.io/gpu-milli": (1000 * gpus).to_string(),
    });
    let status = json!({ "capacity": resources, "allocatable": resources, "conditions": [{ "type": "Ready", "status": "True" }] });
    json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name, "labels": { "kubernetes.io/hostname": name } }, "status": status })
}

pub(super) fn card(node: &str, index: u64) -> String {
    format!("GPU-{index:08}-0000-0000-{node:0>17}")
}

pub(super) fn gpu_node(Size { name, gpus, .. }: &Size, agent: &str, grants: &[Value]) -> Value {
    let card = |index| json!({ "index": index, "uuid": card(name, index), "name": "Tesla T4", "minor": index, "pci": "", "memoryMiB": CARD_MIB, "offer": "Whole" });
    let status = json!({ "cards": Vec::from_iter((0..*gpus).map(card)), "grants": grants, "sharing": { "via": "NRI", "agent": agent } });
    json!({ "apiVersion": "gpuyard.io/v1alpha1", "kind": "GpuNode", "metadata": { "name": name }, "spec": {}, "status": status })
}

pub(super) fn pod(&Size { ref name, cpu_milli, ram_mib, gpus, milli }: &Size) -> Value {
    let limits = match (gpus, milli) {
        (0, _) => json!({}),
        (_, 1000) => json!({ "nvidia.com/gpu": gpus.to_string() }),
        _ => json!({ "gpuyard.io/gpu-milli": milli.to_string() }),
    };
    let resources = json!({ "limits": limits, "requests": { "cpu": format!("{cpu_milli}m"), "memory": format!("{ram_mib}Mi") } });
    let containers = json!([{ "name": "main", "image": "none", "resources": resources }]);
    let spec = json!({ "schedulerName": "gpuyard", "automountServiceAccountToken": false, "tolerations": [{ "operator": "Exists" }], "containers": containers });
    json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name, "namespace": "default" }, "spec": spec })
}

pub(super) fn running() -> Value {
    json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] })
}

pub(super) fn nothing(name: String) -> Size {
    Size { name, cpu_milli: 0, ram_mib: 0, gpus: 0, milli: 0 }
}
