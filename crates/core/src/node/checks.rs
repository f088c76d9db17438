//! What is amiss with the cards of a node whose driver works.

use super::advertise;
use crate::{
    driver::{
        module,
        resources::{DriverResources, check_node},
    },
    model::{
        cause::{self, Finding},
        gpu::Inventory,
        policy::NodePolicy,
    },
};

/// What is amiss on a machine whose driver works.
pub fn shortcomings(
    resources: &DriverResources,
    inventory: &Inventory,
    policy: &NodePolicy,
) -> Vec<Finding> {
    let unreadable =
        inventory.unreadable.iter().map(|error| cause::GPU_HARDWARE_INIT_FAILURE.found(error));
    let withheld = inventory.gpus.iter().filter_map(|gpu| {
        advertise::planned(gpu, &inventory.gpus, &policy.offering)
            .err()
            .or(check_node(resources, gpu).err())
            .map(|finding| finding.about(&gpu.uuid))
    });
    let absent = (policy.extra_devices.iter())
        .filter(|extra| !resources.nodes.keys().any(|node| extra.owns(node)))
        .map(|extra| {
            cause::EXTRA_DEVICE_MISSING.found(format!("this host has no {extra:?} device"))
        });
    // An unreadable card has no address to match.
    let unlisted = (resources.cards.iter().filter(|_| inventory.unreadable.is_empty()))
        .filter(|card| card.driver.as_ref().is_none_or(|driver| driver == "nvidia"))
        .filter(|card| {
            module::last_branch(card).is_none_or(|last| last >= resources.driver.version.number(0))
        })
        .filter(|card| inventory.gpus.iter().all(|gpu| gpu.pci != card.address))
        .map(|card| {
            cause::GPU_HARDWARE_INIT_FAILURE.found(format!(
                "the card at {} is on the PCI bus, but NVML does not list it",
                card.address
            ))
        });
    let exclusive =
        inventory.gpus.iter().filter(|gpu| policy.offering.is_blocked_by_compute_mode(gpu)).map(
            |gpu| {
                cause::GPU_COMPUTE_MODE_EXCLUSIVE
                    .found(format!(
                        "{} takes no shares or replicas, since its compute mode is {:?}",
                        gpu.label(),
                        gpu.compute_mode
                    ))
                    .about(&gpu.uuid)
            },
        );
    unreadable.chain(unlisted).chain(withheld).chain(exclusive).chain(absent).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{driver_resources, inventory},
        model::policy::ExtraDevice,
    };

    #[test]
    fn a_card_in_mig_mode_is_withheld_alone() {
        let (resources, mut inventory) = (driver_resources("550.1"), inventory(2));
        inventory.gpus[0].mig_enabled = Some(true);
        let policy = NodePolicy {
            extra_devices: vec![ExtraDevice::Gdrcopy, ExtraDevice::Imex],
            ..NodePolicy::default()
        };
        let findings = shortcomings(&resources, &inventory, &policy);
        assert!(
            findings.iter().map(|f| &f.cause).eq(["mig-mode-not-offered", "extra-device-missing"])
        );
    }
}
