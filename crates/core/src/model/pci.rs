//! NVIDIA cards as the PCI bus shows them, with or without a driver.

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PciCard {
    pub address: String,
    pub class: u32,
    pub product: u32,
    pub numa_node: Option<u32>,
    /// Its root complex, such as `pci0000:00`.
    pub root: Option<String>,
    /// The kernel driver that holds the card.
    pub driver: Option<String>,
    /// Its names in `/dev/dri`.
    pub drm_nodes: Vec<String>,
    pub vgpu: Option<Vgpu>,
    /// Its configuration reads as all ones, as that of a card that has fallen off the bus does.
    pub is_silent: bool,
}

/// What a hypervisor tells its guest about a virtual card.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Vgpu {
    pub host_driver_version: String,
    pub host_driver_branch: String,
}

impl PciCard {
    /// Each of its nodes in `/dev/dri`, and udev's other name for it.
    pub fn drm_paths(&self) -> impl Iterator<Item = [String; 2]> {
        self.drm_nodes.iter().filter_map(|name| {
            let kind = ["card", "render"].into_iter().find(|kind| name.starts_with(kind))?;
            Some([
                format!("/dev/dri/{name}"),
                format!("/dev/dri/by-path/pci-{}-{kind}", self.address),
            ])
        })
    }

    pub const VENDOR: u32 = 0x10de;
    pub const CLASS_VGA: u32 = 0x03_0000;
    pub const CLASS_3D: u32 = 0x03_0200;
    /// With that vendor, an NVSwitch.
    pub const CLASS_BRIDGE: u32 = 0x06_8000;

    /// False for a card that the admin has given to virtual machines.
    pub fn is_for_this_host(&self) -> bool {
        !self.driver.as_ref().is_some_and(|name| name.contains("vfio") || name == "pci-stub")
    }
}

impl Vgpu {
    /// Reads the vendor capability, signed `VF`, from a card's configuration space.
    pub fn parse(config: &[u8]) -> Option<Self> {
        const FIRST_CAPABILITY: usize = 0x34;
        const VENDOR_SPECIFIC: u8 = 0x09;
        let follow =
            |pointer: usize| config.get(pointer).filter(|&&at| at != 0).map(|&at| at.into());
        let capability =
            std::iter::successors(follow(FIRST_CAPABILITY), |&at: &usize| follow(at + 1))
                .take(64) // The list may loop.
                .filter_map(|at| config.get(at..))
                .find(|bytes| matches!(bytes, [VENDOR_SPECIFIC, _, _, b'V', b'F', ..]))?;

        // Records are a kind, a length and a body; kind 0 describes the host's driver.
        let mut records = &capability[5..];
        while let [1..=255, length @ 1..=255, ..] = *records {
            records = records.get(length.into()..).unwrap_or_default();
        }
        let text = |at: usize| match records {
            [0, _, body @ ..] if body.len() >= 20 => {
                String::from_utf8_lossy(&body[at..at + 10]).trim_matches('\0').to_owned()
            }
            _ => String::new(),
        };
        Some(Self { host_driver_version: text(0), host_driver_branch: text(10) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    fn config(records: &[u8]) -> Vec<u8> {
        let mut config = vec![0; 0x50];
        config[0x34] = 0x40;
        config[0x40..0x42].copy_from_slice(&[0x01, 0x50]);
        [&config, &b"\x09\0\x1fVF"[..], records].concat()
    }

    #[test]
    fn reads_the_host_driver_of_a_virtual_card() {
        let vgpu = Vgpu::parse(&config(b"\x01\x04..\0\x16535.54.06\0r535_00\0\0\0")).unwrap();
        assert_eq!(
            (&*vgpu.host_driver_version, &*vgpu.host_driver_branch),
            ("535.54.06", "r535_00")
        );
        assert_eq!(Vgpu::parse(&[0; 256]), None);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn damaged_records_still_mean_a_virtual_card(records: Vec<u8>) {
            prop_assert!(Vgpu::parse(&config(&records)).is_some());
        }
    }
}
