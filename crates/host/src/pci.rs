//! Finds NVIDIA cards in sysfs.

use std::{fs, io::Read};

use gpuyard_core::model::pci::{PciCard, Vgpu};

use crate::Root;

const DEVICES: &str = "/sys/bus/pci/devices";

/// The cards in PCI order, without NVSwitches, audio functions and cards passed to virtual machines.
pub fn cards(root: &Root) -> Vec<PciCard> {
    all_cards(root).filter(PciCard::is_for_this_host).collect()
}

pub(crate) fn all_cards(root: &Root) -> impl Iterator<Item = PciCard> {
    root.list(DEVICES)
        .into_iter()
        .filter_map(|address| device(root, address, &[PciCard::CLASS_VGA, PciCard::CLASS_3D]))
}

/// Other than one that is passed to a virtual machine.
pub fn has_nvswitch(root: &Root) -> bool {
    let mut switches = root
        .list(DEVICES)
        .into_iter()
        .filter_map(|address| device(root, address, &[PciCard::CLASS_BRIDGE]));
    // NVIDIA's chipsets have bridges too, which this driver does not take.
    switches.any(|switch| switch.driver.as_deref() == Some("nvidia-nvswitch"))
}

fn device(root: &Root, address: String, classes: &[u32]) -> Option<PciCard> {
    let folder = root.local(format!("{DEVICES}/{address}"));
    let text = |name| fs::read_to_string(folder.join(name)).ok();
    let hex = |name| u32::from_str_radix(text(name)?.trim().strip_prefix("0x")?, 16).ok();
    hex("vendor").filter(|&vendor| vendor == PciCard::VENDOR)?;
    let class = hex("class").filter(|class| classes.contains(class))?;

    let driver = fs::read_link(folder.join("driver")).ok();
    let mut config = Vec::new();
    // Reading its configuration would wake a sleeping card.
    if text("power/runtime_status").is_none_or(|status| status.trim() != "suspended") {
        _ = fs::File::open(folder.join("config"))
            .and_then(|file| file.take(256).read_to_end(&mut config));
    }
    Some(PciCard {
        class,
        product: hex("device").unwrap_or(0),
        // -1 means that the firmware does not say.
        numa_node: text("numa_node").and_then(|node| node.trim().parse().ok()),
        root: (root.resolve(format!("{DEVICES}/{address}")).iter())
            .filter_map(|part| part.to_str())
            .find(|part| part.starts_with("pci") && part.contains(':'))
            .map(Into::into),
        driver: driver.and_then(|link| Some(link.file_name()?.to_str()?.to_owned())),
        drm_nodes: root.list(format!("{DEVICES}/{address}/drm")),
        vgpu: Vgpu::parse(&config),
        is_silent: config.starts_with(&[0xff; 16]),
        address,
    })
}
