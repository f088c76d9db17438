//! What a working driver has to give to containers, and what it may lack.

use std::{collections::BTreeMap, path::Path};

use super::{
    device_nodes::{self, DeviceNodes},
    files::{self, Driver},
};
use crate::model::{
    cause::{self, Finding},
    gpu::Gpu,
    id::Uuid,
    pci::PciCard,
    version::Version,
};

/// What a machine has to give.
#[derive(Debug, Clone, PartialEq)]
pub struct DriverResources {
    pub driver: Driver,
    pub nodes: DeviceNodes,
    pub cards: Vec<PciCard>,
    /// The nodes of each MIG instance, by its UUID.
    pub mig_nodes: BTreeMap<Uuid, DeviceNodes>,
    /// For each node that only its owner or group may open, a copy that any user may.
    pub open_nodes: BTreeMap<String, String>,
}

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
        (None, _) => cause::LIBNVIDIA_ML_MISSING_ON_HOST.found(missing(files::NVML, loaded)),
    }
}

/// A working `nvidia-smi` proves little: this checks what CUDA needs beyond NVML.
pub fn check_cuda(resources: &DriverResources) -> Result<(), Finding> {
    let Driver { version, .. } = &resources.driver;
    if resources.driver.library(files::CUDA).is_none() {
        return Err(cause::LIBCUDA_MISSING_ON_HOST.found(missing(files::CUDA, version)));
    }
    if !resources.nodes.contains_key(device_nodes::UVM) {
        return Err(cause::UVM_DEVICE_NODES_MISSING
            .found(format!("{} is missing on this host", device_nodes::UVM)));
    }
    Ok(())
}

fn missing(soname: &str, version: &Version) -> String {
    format!("{soname} is missing on this host, whose driver is {version}")
}

/// Whether a container could open the card.
pub fn check_node(resources: &DriverResources, gpu: &Gpu) -> Result<(), Finding> {
    let node = device_nodes::card_node(gpu.minor);
    match resources.nodes.contains_key(&node) {
        true => Ok(()),
        false => Err(cause::DEVICE_NODES_MISSING.found(format!("{node} is missing on this host"))),
    }
}
