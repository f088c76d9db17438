//! From what was seen of a machine to the cause of its trouble.

use std::path::Path;

use crate::{
    cause::{self, Finding},
    devices,
    driver::{self, Driver},
    edits::Supply,
    gpu::{Gpu, Inventory},
    module, offer,
    policy::NodePolicy,
    version::Version,
};

/// Why the loaded module has no libraries. `chosen_root` is the admin's, if there is one.
pub fn no_libraries(
    loaded: &Version,
    installed: &[Version],
    chosen_root: Option<&Path>,
) -> Finding {
    match (installed.iter().find(|&version| version != loaded), chosen_root) {
        (Some(version), _) => cause::DRIVER_LIBRARY_MISMATCH.found(format!(
            "the kernel module is {loaded}, but the installed libraries are {version}"
        )),
        (None, Some(root)) if installed.is_empty() => {
            cause::WRONG_DRIVER_ROOT.found(format!("{} holds no driver libraries", root.display()))
        }
        (None, _) => cause::LIBNVIDIA_ML_MISSING_ON_HOST.found(missing(driver::NVML, loaded)),
    }
}

/// A working `nvidia-smi` proves little: this checks what CUDA needs beyond NVML.
pub fn check_cuda(supply: &Supply) -> Result<(), Finding> {
    let Driver { version, .. } = &supply.driver;
    if supply.driver.library(driver::CUDA).is_none() {
        return Err(cause::LIBCUDA_MISSING_ON_HOST.found(missing(driver::CUDA, version)));
    }
    if !supply.nodes.contains_key(devices::UVM) {
        return Err(cause::UVM_DEVICE_NODES_MISSING
            .found(format!("{} is missing on this host", devices::UVM)));
    }
    Ok(())
}

fn missing(soname: &str, version: &Version) -> String {
    format!("{soname} is missing on this host, whose driver is {version}")
}

/// Whether a container could open the card.
pub fn check_node(supply: &Supply, gpu: &Gpu) -> Result<(), Finding> {
    let node = devices::card_node(gpu.minor);
    match supply.nodes.contains_key(&node) {
        true => Ok(()),
        false => Err(cause::DEVICE_NODES_MISSING.found(format!("{node} is missing on this host"))),
    }
}

/// What is amiss on a machine whose driver works.
pub fn shortcomings(supply: &Supply, inventory: &Inventory, policy: &NodePolicy) -> Vec<Finding> {
    let unreadable =
        inventory.unreadable.iter().map(|error| cause::GPU_HARDWARE_INIT_FAILURE.found(error));
    let withheld = inventory.gpus.iter().filter_map(|gpu| {
        offer::planned(gpu, &inventory.gpus, &policy.offering)
            .err()
            .or(check_node(supply, gpu).err())
    });
    let absent = (policy.extra_devices.iter())
        .filter(|extra| !supply.nodes.keys().any(|node| extra.owns(node)))
        .map(|extra| {
            cause::EXTRA_DEVICE_MISSING.found(format!("this host has no {extra:?} device"))
        });
    // An unreadable card has no address to match.
    let unlisted = (supply.cards.iter().filter(|_| inventory.unreadable.is_empty()))
        .filter(|card| card.driver.as_ref().is_none_or(|driver| driver == "nvidia"))
        .filter(|card| {
            module::last_branch(card).is_none_or(|last| last >= supply.driver.version.number(0))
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
                cause::GPU_COMPUTE_MODE_EXCLUSIVE.found(format!(
                    "{} takes no shares or replicas, since its compute mode is {:?}",
                    gpu.label(),
                    gpu.compute_mode
                ))
            },
        );
    unreadable.chain(unlisted).chain(withheld).chain(exclusive).chain(absent).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{inventory, supply},
        policy::ExtraDevice,
    };

    #[test]
    fn a_card_in_mig_mode_is_withheld_alone() {
        let (supply, mut inventory) = (supply("550.1"), inventory(2));
        inventory.gpus[0].mig_enabled = Some(true);
        let policy = NodePolicy {
            extra_devices: vec![ExtraDevice::Gdrcopy, ExtraDevice::Imex],
            ..NodePolicy::default()
        };
        let findings = shortcomings(&supply, &inventory, &policy);
        assert!(
            findings.iter().map(|f| &f.cause).eq(["mig-mode-not-offered", "extra-device-missing"])
        );
    }
}
