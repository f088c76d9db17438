//! The plugin's answers. They come from the state alone, and never wait for the driver.

use std::{collections::BTreeSet, path::Path};

use gpuyard_api::kubelet::device_plugin as wire;
use gpuyard_core::{
    container::edits::{Access, Edits, Files, container_edits},
    driver::resources::DriverResources,
    model::{
        cause,
        device::{AdvertisedDevice, Offer},
        gpu::Gpu,
    },
    node::advertise,
};
use gpuyard_host::{Root, stage};

use crate::state::State;

pub(super) const OPTIONS: wire::Options = wire::Options { has_preferences: true };

pub(super) fn device_list(state: &State, resource: &str) -> wire::DeviceList {
    let device = |(listing, gpu, is_healthy): (&AdvertisedDevice, &Gpu, bool)| wire::Device {
        id: listing.id.clone(),
        health: if is_healthy { wire::HEALTHY } else { wire::UNHEALTHY }.into(),
        topology: state
            .numa_node(gpu)
            .map(|id| wire::Topology { nodes: vec![wire::NumaNode { id: id.into() }] }),
    };
    wire::DeviceList {
        devices: state
            .listings()
            .filter(|(listing, ..)| listing.resource == resource)
            .map(device)
            .collect(),
    }
}

pub(super) fn preferred(state: &State, choices: wire::Choices) -> wire::Selections {
    let healthy = BTreeSet::from_iter(
        state.listings().filter(|listed| listed.2).map(|(listing, ..)| &listing.id),
    );
    let select = |wire::Choice { mut available, required, size }| {
        // The kubelet may not have heard yet. It tops up a short answer.
        available.retain(|id| healthy.contains(id));
        let (inventory, size) =
            (state.ledger.inventory.as_ref(), usize::try_from(size).unwrap_or(0));
        wire::Selection {
            ids: inventory
                .map(|inventory| advertise::preferred(inventory, &available, &required, size))
                .unwrap_or(required),
        }
    };
    wire::Selections { containers: choices.containers.into_iter().map(select).collect() }
}

/// The error's text ends up in the pod's status.
pub(super) fn allocate(
    state: &State,
    resource: &str,
    root: &Root,
    staged: &Path,
    selections: &wire::Selections,
) -> Result<wire::Allocations, String> {
    let supply = state.supply.as_ref().ok_or("the driver has not been examined yet")?;
    let supply = supply.as_ref().map_err(ToString::to_string)?;
    let offered = |id: &String| {
        let device = state.ledger.inventory.as_ref().and_then(|inventory| inventory.device(id));
        let device =
            device.ok_or_else(|| format!("{id} is not on this node any more; recreate the pod"))?;
        let is_it = |(listing, _, is_healthy): (&AdvertisedDevice, _, bool)| {
            is_healthy && listing.id == *id && listing.resource == resource
        };
        match state.objection(device.gpu) {
            Some(finding) => Err(finding.to_string()),
            None if state.listings().any(is_it) => Ok(device),
            None if state.ledger.is_shared(id) => {
                Err(format!("{id} has just been shared; recreate the pod"))
            }
            None => Err(format!("{id} has just been withdrawn; recreate the pod")),
        }
    };
    let allocate_one = |wire::Selection { ids }: &wire::Selection| {
        let has_replica =
            ids.iter().any(|id| AdvertisedDevice::whole(id).kind() == Offer::TimeSliced);
        if has_replica
            && ids.len() > 1
            && state.ledger.policy.offering.time_slicing.fail_requests_greater_than_one
        {
            let evidence = format!(
                "the container asks for {} of {resource}, which this node time-slices",
                ids.len()
            );
            return Err(cause::SHARED_GPU_REQUEST_ABOVE_ONE.found(evidence).to_string());
        }
        let devices = ids.iter().map(offered).collect::<Result<Vec<_>, _>>()?;
        let request = Access {
            devices: &devices,
            extras: &state.ledger.policy.extra_devices,
            files: Files::Staged(staged),
        };
        let edits = container_edits(supply, request);
        // A full disk is no reason to fail the pod, which may never draw.
        if let Err(error) = stage::complete(root, &edits) {
            tracing::warn!("EGL will list cards that a pod cannot open: {error:#}");
        }
        Ok(allocation(edits, supply))
    };
    let containers =
        selections.containers.iter().map(allocate_one).collect::<Result<_, String>>()?;
    Ok(wire::Allocations { containers })
}

fn allocation(
    Edits { devices, mounts, env, .. }: Edits,
    supply: &DriverResources,
) -> wire::Allocation {
    let mounts = mounts.iter().map(|mount| wire::Mount {
        container_path: mount.target.display().to_string(),
        host_path: mount.source.display().to_string(),
        read_only: !mount.writable,
    });
    let devices = (devices.into_keys()).map(|path| wire::DeviceNode {
        host_path: supply.open_nodes.get(&path).unwrap_or(&path).clone(),
        container_path: path,
        permissions: "rw".into(),
    });
    wire::Allocation { env, mounts: mounts.collect(), devices: devices.collect() }
}
