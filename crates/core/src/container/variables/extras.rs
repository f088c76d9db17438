//! The devices that a container asks for beside its cards.

use std::collections::BTreeMap;

use crate::{
    container::edits::{Edits, Mount},
    driver::device_nodes::{self, DeviceNodes},
    model::{
        cause::{self, Finding},
        gpu::DeviceRef,
        policy::ExtraDevice,
    },
};

const STORAGE: &str = "NVIDIA_GDS";
/// Each variable that `enabled` turns on, and which nodes are its own.
type Switch = (&'static str, fn(&str) -> bool);
const SWITCHES: [Switch; 4] = [
    (STORAGE, |node| node.starts_with("/dev/nvidia-fs")),
    ("NVIDIA_MOFED", |node| ExtraDevice::Infiniband.owns(node)),
    ("NVIDIA_GDRCOPY", |node| ExtraDevice::Gdrcopy.owns(node)),
    ("NVIDIA_NVSWITCH", |node| node.starts_with("/dev/nvidia-nvswitch")),
];
/// GPUDirect Storage looks its disks up in the first, and has its settings in the second.
const STORAGE_FILES: [&str; 2] = ["/run/udev", "/etc/cufile.json"];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Extras {
    /// Names from [`SWITCHES`].
    enabled: Vec<&'static str>,
    imex_channels: Vec<u32>,
    configures_mig: bool,
    monitors_mig: bool,
}

/// The texts from which the numbers of MIG's nodes follow.
#[derive(Debug, Clone, Default)]
pub struct KernelTables {
    pub devices: String,
    pub mig_minors: String,
}

impl Extras {
    pub const IMEX: &str = "NVIDIA_IMEX_CHANNELS";
    /// They count only for a container that has `CAP_SYS_ADMIN`.
    pub const MIG: [&str; 2] = ["NVIDIA_MIG_CONFIG_DEVICES", "NVIDIA_MIG_MONITOR_DEVICES"];

    pub(super) fn from_env(env: &BTreeMap<&str, &str>) -> Result<Self, Finding> {
        let value = |name| env.get(name).map_or(String::new(), |text| text.trim().to_lowercase());
        let bad = |name: &str, text: &str, wanted: &str| {
            cause::BAD_NVIDIA_VARIABLE.found(format!("{name} has {text:?}, and not {wanted}"))
        };
        let [configures_mig, monitors_mig] = Self::MIG.map(|name| match &*value(name) {
            "" | "none" | "void" => Ok(false),
            "all" => Ok(true),
            other => Err(bad(name, other, "all")),
        });
        // NVIDIA's runtime gives no channel for `all` either.
        let imex_channels = (value(Self::IMEX).split(',').map(str::trim))
            .filter(|text| !["", "all", "none", "void"].contains(text))
            .map(|text| text.parse().map_err(|_| bad(Self::IMEX, text, "a channel's number")))
            .collect::<Result<_, _>>()?;
        let names = SWITCHES.iter().map(|&(name, _)| name);
        Ok(Self {
            enabled: names.filter(|name| value(name) == "enabled").collect(),
            imex_channels,
            configures_mig: configures_mig?,
            monitors_mig: monitors_mig?,
        })
    }

    /// A switch whose devices the host lacks gives nothing, since images set them just in case.
    pub fn add_to(
        &self,
        edits: &mut Edits,
        nodes: &DeviceNodes,
        exists: impl Fn(&str) -> bool,
    ) -> Result<(), Finding> {
        for (name, owns) in SWITCHES.iter().filter(|(name, _)| self.enabled.contains(name)) {
            let mut own = nodes.clone();
            own.retain(|node, _| owns(node));
            if *name == STORAGE && !own.is_empty() {
                let files = STORAGE_FILES.into_iter().filter(|path| exists(path));
                edits.mounts.extend(files.map(|path| Mount::read_only(path, path)));
            }
            edits.devices.append(&mut own);
        }
        for path in self.imex_channels.iter().map(|&channel| device_nodes::imex_channel(channel)) {
            let number = nodes.get(&path).ok_or_else(|| Finding {
                severity: cause::Severity::Error,
                fix: "make it with `nvidia-modprobe -i CHANNEL`, or ask for one that exists".into(),
                ..cause::EXTRA_DEVICE_MISSING
                    .found(format!("{} asks for {path}, which this host lacks", Self::IMEX))
            })?;
            edits.devices.insert(path, *number);
        }
        Ok(())
    }

    /// Whoever makes instances also needs the nodes of all that it could make on its cards.
    pub fn mig_nodes(
        &self,
        granted: &[DeviceRef<'_>],
        tables: impl FnOnce() -> KernelTables,
    ) -> DeviceNodes {
        if !self.configures_mig && !self.monitors_mig {
            return DeviceNodes::new();
        }
        let cards =
            Vec::from_iter(granted.iter().map(|device| format!("gpu{}/", device.gpu.minor)));
        let KernelTables { devices: majors, mig_minors } = tables();
        device_nodes::capability_nodes(&majors, &mig_minors, |name| match name {
            "config" => self.configures_mig,
            "monitor" => self.monitors_mig,
            _ => self.configures_mig && cards.iter().any(|card| name.starts_with(card)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{driver::device_nodes::DeviceNumber, fixtures::inventory};

    #[track_caller]
    fn check(env: &str, expected: &str) {
        let nodes = "gdrdrv infiniband/uverbs0 infiniband/umad0 nvidia-fs0 nvidia-nvswitchctl nvidia-caps-imex-channels/channel7";
        let nodes = nodes
            .split(' ')
            .map(|name| (format!("/dev/{name}"), DeviceNumber { major: 1, minor: 1 }));
        let tables = || KernelTables {
            devices: "242 nvidia-caps\n".into(),
            mig_minors: "config 1\nmonitor 2\ngpu1/gi0/access 138\ngpu10/gi0/access 1353\n".into(),
        };
        let (inventory, mut edits) = (inventory(2), Edits::default());
        let outcome =
            Extras::from_env(&env.split_once('=').into_iter().collect()).and_then(|extras| {
                edits.devices =
                    extras.mig_nodes(&[DeviceRef { gpu: &inventory.gpus[0], mig: None }], tables);
                extras.add_to(&mut edits, &nodes.collect(), |path| path == "/run/udev")
            });
        let targets = edits.mounts.iter().map(|mount| mount.target.display().to_string());
        let given = Vec::from_iter(edits.devices.into_keys().chain(targets)).join(" ");
        assert_eq!(outcome.map_or_else(|finding| finding.cause, |()| given), expected, "{env}");
    }

    #[test]
    fn each_variable_gives_its_own_devices() {
        check("NVIDIA_GDS=enabled", "/dev/nvidia-fs0 /run/udev");
        check("NVIDIA_MOFED=Enabled", "/dev/infiniband/uverbs0");
        check("NVIDIA_GDRCOPY=enabled", "/dev/gdrdrv");
        check("NVIDIA_GDRCOPY=disabled", "");
        check("NVIDIA_NVSWITCH=enabled", "/dev/nvidia-nvswitchctl");
        check("NVIDIA_IMEX_CHANNELS=7", "/dev/nvidia-caps-imex-channels/channel7");
        check("NVIDIA_IMEX_CHANNELS=all", "");
        check("NVIDIA_MIG_MONITOR_DEVICES=all", "/dev/nvidia-caps/nvidia-cap2");
        check(
            "NVIDIA_MIG_CONFIG_DEVICES=all",
            "/dev/nvidia-caps/nvidia-cap1 /dev/nvidia-caps/nvidia-cap138",
        );
    }

    #[test]
    fn what_cannot_be_given_is_refused() {
        check("NVIDIA_IMEX_CHANNELS=7, 8", "extra-device-missing");
        check("NVIDIA_IMEX_CHANNELS=../nvidia0", "bad-nvidia-variable");
        check("NVIDIA_MIG_CONFIG_DEVICES=0", "bad-nvidia-variable");
    }
}
