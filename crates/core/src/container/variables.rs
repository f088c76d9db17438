//! How a container outside Kubernetes asks for GPUs: by NVIDIA's variables.

mod cap;
mod extras;

use std::collections::BTreeMap;

use super::{capability::Capabilities, cdi, require};
use crate::model::{
    cause::{self, Finding},
    gpu::{DeviceRef, Inventory},
    version::Version,
};

pub use self::{
    cap::Cap,
    extras::{Extras, KernelTables},
};

#[derive(Debug, Clone, PartialEq)]
pub struct DeviceRequest {
    /// Empty for `none`: the driver's files, but no GPU.
    names: Vec<String>,
    pub capabilities: Capabilities,
    /// Variable and expression.
    requirements: Vec<(String, String)>,
    pub extras: Extras,
}

impl DeviceRequest {
    /// Nothing for a container that wants nothing of the driver.
    pub fn from_env(env: &BTreeMap<&str, &str>) -> Option<Result<Self, Finding>> {
        // Images older than these variables say only which CUDA they have.
        let legacy_cuda = env
            .get("CUDA_VERSION")
            .filter(|version| !version.is_empty() && !env.contains_key("NVIDIA_REQUIRE_CUDA"));
        let list = env.get("NVIDIA_VISIBLE_DEVICES").copied().or(legacy_cuda.map(|_| "all"))?;
        let mut names: Vec<_> = list
            .split(',')
            .map(|name| name.trim().to_lowercase())
            .filter(|name| !name.is_empty())
            .collect();
        if names.is_empty() || names.contains(&"void".into()) {
            return None;
        }
        names.retain(|name| name != "none");

        let capabilities = match env.get("NVIDIA_DRIVER_CAPABILITIES") {
            Some(list) if !list.trim().is_empty() => Capabilities::parse(list),
            None if legacy_cuda.is_some() => Ok(Capabilities::ALL),
            _ => Ok(Capabilities::DEFAULT),
        };

        let stated = env.iter().filter(|(name, _)| {
            name.starts_with("NVIDIA_REQUIRE_") && !name.starts_with("NVIDIA_REQUIRE_JETPACK")
        });
        let mut requirements: Vec<_> =
            stated.map(|(&name, &expression)| (name.into(), expression.into())).collect();
        requirements.extend(legacy_cuda.and_then(|text| {
            let version = Version::parse(text)?;
            Some((
                "CUDA_VERSION".into(),
                format!("cuda>={}.{}", version.number(0), version.number(1)),
            ))
        }));
        if env
            .get("NVIDIA_DISABLE_REQUIRE")
            .is_some_and(|value| ["1", "t", "true", "yes"].contains(&&*value.to_lowercase()))
        {
            requirements.clear();
        }
        Some(capabilities.and_then(|capabilities| {
            // The limiter asks NVML what a context takes.
            let for_cap = Cap::from_env(env)?.map_or(capabilities, |_| Capabilities::UTILITY);
            let (capabilities, extras) = (capabilities.and(for_cap), Extras::from_env(env)?);
            Ok(Self { names, capabilities, requirements, extras })
        }))
    }

    /// The devices that it names, if they exist and meet its requirements.
    pub fn resolve<'a>(&self, inventory: &'a Inventory) -> Result<Vec<DeviceRef<'a>>, Finding> {
        let mut granted = Vec::new();
        for name in &self.names {
            let bare = name
                .split_once('=')
                .filter(|(kind, _)| kind.ends_with(cdi::KIND))
                .map_or(&**name, |(_, bare)| bare);
            let found: Vec<_> = inventory
                .devices()
                .filter(|device| bare == "all" || answers_to(device, bare))
                .collect();
            if found.len() != 1 && bare != "all" {
                let known: Vec<_> =
                    inventory.devices().map(|device| device.names()[0].clone()).collect();
                let problem =
                    if found.is_empty() { "is not on this host" } else { "fits several devices" };
                return Err(cause::STALE_GPU_UUID.found(format!(
                    "NVIDIA_VISIBLE_DEVICES has {name:?}, which {problem} (it has {})",
                    known.join(", ")
                )));
            }
            granted.extend(found);
        }
        for (name, expression) in &self.requirements {
            require::check(name, expression, inventory, &granted)?;
        }
        Ok(granted)
    }
}

/// `name` is in lower case. The start of a UUID is enough.
fn answers_to(device: &DeviceRef<'_>, name: &str) -> bool {
    let [index, uuid] = device.names();
    let before_470 = device.mig.map(|mig| {
        format!("MIG-{}/{}/{}", device.gpu.uuid, mig.gpu_instance, mig.compute_instance)
    });
    name == index
        || (name.len() > "gpu-".len() && uuid.to_lowercase().starts_with(name))
        || before_470.is_some_and(|id| id.eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{fixtures::inventory, model::gpu::MigInstance};

    /// Checks a request on two cards, of which the second has one MIG instance.
    #[track_caller]
    fn check(env: &str, expected: &str) {
        let mut inventory = inventory(2);
        inventory.gpus[1].mig_instances = vec![MigInstance {
            index: 0,
            uuid: "MIG-ab".into(),
            gpu_instance: 3,
            compute_instance: 0,
            profile: String::new(),
            shape: Default::default(),
        }];
        let env = env.replace("SEE", "NVIDIA_VISIBLE_DEVICES");
        let wish = DeviceRequest::from_env(
            &env.split(';').filter_map(|pair| pair.split_once('=')).collect(),
        );
        let outcome = match wish.map(|wish| wish?.resolve(&inventory)) {
            None => "untouched".into(),
            Some(Err(finding)) => finding.cause,
            Some(Ok(devices)) => {
                devices.iter().map(|device| device.names()[0].clone()).collect::<Vec<_>>().join(" ")
            }
        };
        assert_eq!(outcome, expected, "{env}");
    }

    #[test]
    fn devices_are_named_in_every_way() {
        check("SEE=all", "0 1 1:0");
        check("SEE=1, gpu-0", "1 0");
        check("SEE=nvidia.com/gpu=1,management.nvidia.com/gpu=0", "1 0");
        for mig in ["1:0", "MIG-a", "MIG-GPU-1/3/0"] {
            check(&format!("SEE={mig}"), "1:0");
        }
        check("SEE=none", "");
        for absent in ["2", "GPU-", "0:0"] {
            check(&format!("SEE={absent}"), "stale-gpu-uuid");
        }
    }

    #[test]
    fn a_cap_that_makes_no_sense_is_refused() {
        for bad in [
            "MEMORY=0",
            "MEMORY=3221225472",
            "MEMORY=1,5g",
            "MEMORY=half",
            "MILLI=0.5",
            "MILLI=5;GPUYARD_GPU_MEMORY=5",
        ] {
            check(&format!("SEE=0;GPUYARD_GPU_{bad}"), "bad-nvidia-variable");
        }
    }

    #[test]
    fn wanting_nothing_cannot_fail() {
        for env in ["", "SEE=", "SEE=void;CUDA_VERSION=9.0", "NVIDIA_DRIVER_CAPABILITIES=nonsense"]
        {
            check(env, "untouched");
        }
        check("SEE=0;NVIDIA_DRIVER_CAPABILITIES=nonsense", "bad-nvidia-variable");
    }

    #[test]
    fn requirements_all_hold_unless_turned_off() {
        check(
            "SEE=0;NVIDIA_REQUIRE_CUDA=cuda>=12;NVIDIA_REQUIRE_ARCH=arch>=10",
            "cuda-too-new-for-driver",
        );
        check("SEE=0;NVIDIA_REQUIRE_CUDA=cuda>=13;NVIDIA_DISABLE_REQUIRE=True", "0");
        check("SEE=0;NVIDIA_REQUIRE_JETPACK=csv-mounts=all", "0");
        check("CUDA_VERSION=12.4.1", "0 1 1:0");
        check("CUDA_VERSION=12.5.0", "cuda-too-new-for-driver");
    }
}
