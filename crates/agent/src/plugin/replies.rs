//! The plugin's answers. They come from the state alone, and never wait for the driver.

use std::time::Instant;

use gpuyard_api::{GPU_RESOURCE, kubelet::device_plugin as wire};
use gpuyard_core::{
    container::edits::Edits,
    node::state::{Advertised, NodeState},
};

const PLACEHOLDER: &str = "gpuyard-placeholder";

pub(super) const OPTIONS: wire::Options = wire::Options { has_preferences: true };

pub(super) fn device_list(state: &NodeState, resource: &str) -> wire::DeviceList {
    let device = |Advertised { device, numa_node, is_healthy }: &Advertised| wire::Device {
        id: device.id.clone(),
        health: if *is_healthy { wire::HEALTHY } else { wire::UNHEALTHY }.into(),
        topology: numa_node
            .map(|id| wire::Topology { nodes: vec![wire::NumaNode { id: id.into() }] }),
    };
    let own = state.plan.advertised.iter().filter(|it| it.device.resource == resource);
    let placeholder = (state.plan.needs_placeholder && resource == GPU_RESOURCE).then(|| {
        wire::Device { id: PLACEHOLDER.into(), health: wire::HEALTHY.into(), topology: None }
    });
    wire::DeviceList { devices: own.map(device).chain(placeholder).collect() }
}

pub(super) fn preferred(
    state: &mut NodeState,
    resource: &str,
    choices: wire::Choices,
) -> wire::Selections {
    let select = |wire::Choice { available, required, size }| {
        let size = usize::try_from(size).unwrap_or(0);
        wire::Selection { ids: state.prefer(resource, available, &required, size, Instant::now()) }
    };
    wire::Selections { containers: choices.containers.into_iter().map(select).collect() }
}

pub(super) fn allocation(
    Edits { devices, mounts, env, .. }: Edits,
    state: &NodeState,
) -> wire::Allocation {
    let mounts = mounts.iter().map(|mount| wire::Mount {
        container_path: mount.target.display().to_string(),
        host_path: mount.source.display().to_string(),
        read_only: !mount.writable,
    });
    let devices = (devices.into_keys()).map(|path| wire::DeviceNode {
        host_path: state
            .resources()
            .and_then(|it| it.open_nodes.get(&path))
            .unwrap_or(&path)
            .clone(),
        container_path: path,
        permissions: "rw".into(),
    });
    wire::Allocation { env, mounts: mounts.collect(), devices: devices.collect() }
}
