//! The plugin's answers. They come from the state alone, and never wait for the driver.

use std::path::Path;

use gpuyard_api::kubelet::device_plugin as wire;
use gpuyard_core::{
    closeness::closest,
    diagnose,
    edits::{Edits, Files, Request, container_edits},
    gpu::{Device, Gpu},
    ledger::Offer,
};

use crate::state::State;

pub(super) const OPTIONS: wire::Options = wire::Options { has_preferences: true };

pub(super) fn device_list(state: &State) -> wire::DeviceList {
    let device = |gpu: &Gpu| wire::Device {
        id: gpu.uuid.clone(),
        health: if state.offer(gpu).is_some() { wire::HEALTHY } else { wire::UNHEALTHY }.into(),
        topology: state
            .numa_node(gpu)
            .map(|id| wire::Topology { nodes: vec![wire::NumaNode { id: id.into() }] }),
    };
    wire::DeviceList { devices: state.unshared().map(device).collect() }
}

pub(super) fn preferred(state: &State, choices: wire::Choices) -> wire::Selections {
    let select = |wire::Choice { mut available, required, size }| {
        // The kubelet may not have heard yet.
        available.retain(|id| {
            state.gpus().iter().any(|gpu| gpu.uuid == *id && state.offer(gpu) == Some(Offer::Whole))
        });
        let size = usize::try_from(size).unwrap_or(0);
        let inventory = state.ledger.inventory.as_ref();
        // The kubelet tops up a short answer.
        wire::Selection {
            ids: inventory
                .map(|inventory| closest(inventory, &available, &required, size))
                .unwrap_or(required),
        }
    };
    wire::Selections { containers: choices.containers.into_iter().map(select).collect() }
}

/// The error's text ends up in the pod's status.
pub(super) fn allocate(
    state: &State,
    staged: &Path,
    selections: &wire::Selections,
) -> Result<wire::Allocations, String> {
    let supply = state.supply.as_ref().ok_or("the driver has not been examined yet")?;
    let supply = supply.as_ref().map_err(ToString::to_string)?;
    let offered = |id: &String| {
        let gpu = state.gpus().iter().find(|gpu| gpu.uuid == *id);
        let gpu =
            gpu.ok_or_else(|| format!("{id} is not on this node any more; recreate the pod"))?;
        if state.ledger.is_shared(id) {
            return Err(format!("{id} has just been shared; recreate the pod"));
        }
        if let Some(finding) = state.objection(gpu) {
            return Err(finding.to_string());
        }
        diagnose::offer(supply, gpu)
            .map(|_| Device { gpu, mig: None })
            .map_err(|finding| finding.to_string())
    };
    let allocate_one = |selection: &wire::Selection| {
        let devices = selection.ids.iter().map(offered).collect::<Result<Vec<_>, _>>()?;
        let request = Request {
            devices: &devices,
            extras: &state.ledger.policy.extra_devices,
            files: Files::Staged(staged),
        };
        Ok(allocation(container_edits(supply, request)))
    };
    let containers =
        selections.containers.iter().map(allocate_one).collect::<Result<_, String>>()?;
    Ok(wire::Allocations { containers })
}

fn allocation(Edits { devices, mounts, env }: Edits) -> wire::Allocation {
    let mounts = mounts.iter().map(|mount| wire::Mount {
        container_path: mount.target.display().to_string(),
        host_path: mount.source.display().to_string(),
        read_only: !mount.writable,
    });
    let devices = (devices.into_keys()).map(|path| wire::DeviceNode {
        container_path: path.clone(),
        host_path: path,
        permissions: "rw".into(),
    });
    wire::Allocation { env, mounts: mounts.collect(), devices: devices.collect() }
}
