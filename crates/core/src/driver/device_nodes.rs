//! The device nodes that a loaded driver needs in `/dev`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{
    gpu::{Gpu, MigInstance},
    policy::ExtraDevice,
};

pub const CONTROL: &str = "/dev/nvidiactl";
pub const MODESET: &str = "/dev/nvidia-modeset";
pub const UVM: &str = "/dev/nvidia-uvm";
pub const UVM_TOOLS: &str = "/dev/nvidia-uvm-tools";
pub const IMEX_CHANNEL: &str = "/dev/nvidia-caps-imex-channels/channel0";

const NVIDIA_MAJOR: u32 = 195;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

/// Character devices by path.
pub type DeviceNodes = BTreeMap<String, DeviceNumber>;

impl ExtraDevice {
    pub fn owns(self, node: &str) -> bool {
        match self {
            Self::Infiniband => {
                node.starts_with("/dev/infiniband/uverbs") || node == "/dev/infiniband/rdma_cm"
            }
            Self::Gdrcopy => node == "/dev/gdrdrv",
            Self::Imex => node == IMEX_CHANNEL,
        }
    }
}

pub fn card_node(minor: u32) -> String {
    format!("/dev/nvidia{minor}")
}

pub fn card_minor(node: &str) -> Option<u32> {
    node.strip_prefix("/dev/nvidia")?.parse().ok()
}

pub fn imex_channel(number: u32) -> String {
    format!("/dev/nvidia-caps-imex-channels/channel{number}")
}

/// The major number that the text of `/proc/devices` gives a character driver.
pub fn major_of(proc_devices: &str, driver: &str) -> Option<u32> {
    let mut lines = proc_devices.lines().take_while(|line| !line.starts_with("Block"));
    lines.find_map(|line| line.trim().strip_suffix(driver)?.strip_suffix(' ')?.parse().ok())
}

/// The nodes that should exist. Only the major of the cards is fixed: the others move between boots.
pub fn wanted(proc_devices: &str, minors: &[u32], extras: &[ExtraDevice]) -> DeviceNodes {
    let major = |driver| major_of(proc_devices, driver);
    let imex = major("nvidia-caps-imex-channels").filter(|_| extras.contains(&ExtraDevice::Imex));
    let shared = [
        (CONTROL, Some(NVIDIA_MAJOR), 255),
        (MODESET, major("nvidia-modeset"), 254),
        (UVM, major("nvidia-uvm"), 0),
        (UVM_TOOLS, major("nvidia-uvm"), 1),
        (IMEX_CHANNEL, imex, 0),
    ];
    let cards = minors.iter().map(|&minor| (card_node(minor), Some(NVIDIA_MAJOR), minor));
    (shared.into_iter().map(|(path, major, minor)| (path.to_owned(), major, minor)))
        .chain(cards)
        .filter_map(|(path, major, minor)| Some((path, DeviceNumber { major: major?, minor })))
        .collect()
}

/// The two capability nodes that open a MIG instance. `mig_minors` is the driver's table of them.
pub fn mig_nodes(
    proc_devices: &str,
    mig_minors: &str,
    gpu: &Gpu,
    mig: &MigInstance,
) -> DeviceNodes {
    let gpu_instance = format!("gpu{}/gi{}", gpu.minor, mig.gpu_instance);
    let names = [
        format!("{gpu_instance}/access"),
        format!("{gpu_instance}/ci{}/access", mig.compute_instance),
    ];
    capability_nodes(proc_devices, mig_minors, |name| names.iter().any(|own| own == name))
}

/// The nodes of the capabilities that are wanted, by their names in the driver's table.
pub fn capability_nodes(
    proc_devices: &str,
    mig_minors: &str,
    is_wanted: impl Fn(&str) -> bool,
) -> DeviceNodes {
    let node = |(_, minor): (&str, &str)| {
        let (major, minor) = (major_of(proc_devices, "nvidia-caps")?, minor.trim().parse().ok()?);
        Some((format!("/dev/nvidia-caps/nvidia-cap{minor}"), DeviceNumber { major, minor }))
    };
    let rows = mig_minors.lines().filter_map(|line| line.split_once(' '));
    rows.filter(|(name, _)| is_wanted(name)).filter_map(node).collect()
}

/// The module's parameters as a container should see them, unless they are so already. With these,
/// the driver's libraries make no node for the cards that it was not given.
pub fn without_node_making(parameters: &str) -> Option<String> {
    let line = "ModifyDeviceFiles: 1\n";
    parameters.contains(line).then(|| parameters.replace(line, "ModifyDeviceFiles: 0\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_the_majors_that_the_kernel_gave() {
        let text = "Character devices:\n195 nvidia\n508 nvidia-uvm\n243 nvidia-caps-imex-channels\n\n\
                    Block devices:\n  7 nvidia-modeset\n";
        let nodes = wanted(text, &[3], &[]);
        assert!(nodes.keys().eq([UVM, UVM_TOOLS, "/dev/nvidia3", CONTROL]));
        assert_eq!(nodes[UVM_TOOLS], DeviceNumber { major: 508, minor: 1 });
        assert_eq!(wanted(text, &[], &[ExtraDevice::Imex])[IMEX_CHANNEL].major, 243);
    }
}
