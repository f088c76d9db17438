//! A bundle's `config.json`. It stays untyped, so that fields we do not know survive.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Value, json};

use super::{
    edits::{Edits, TRITON_PATH, inside_volumes},
    loader,
    variables::{DeviceRequest, Extras},
};
use crate::{
    driver::{device_nodes, resources::DriverResources},
    model::{
        cause::Finding,
        gpu::{DeviceRef, Inventory},
    },
    request,
};

/// dockerd looks for a program of this name before it accepts `--gpus`, and adds it as a hook.
pub const HOOK: &str = "nvidia-container-runtime-hook";

const VISIBLE: &str = "NVIDIA_VISIBLE_DEVICES";
/// Under its volume-mounts strategy, NVIDIA's plugin names each device by a mount in this folder.
const DEVICE_MOUNTS: &str = "/var/run/nvidia-container-devices";

/// What an admin has told NVIDIA's runtime to believe of a container, which still holds for us.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Trust {
    pub unprivileged_variables: bool,
    pub mounts: bool,
    pub imex_requests: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Spec(pub Value);
impl Spec {
    /// An engine makes the process of an `exec` from its own copy of the spec, which lacks our variables.
    pub fn lend_variables(&self, process: &mut Value) {
        let is_ours = |name: &str| {
            [VISIBLE, TRITON_PATH, request::MARKER].contains(&name)
                || name.starts_with(request::GPUSHARE_PREFIX)
        };
        let ours = self.env().into_iter().filter(|(name, _)| is_ours(name));
        let mut spec = Self(json!({ "process": process.take() }));
        spec.apply(&Edits {
            env: ours.map(|(name, value)| (name.into(), value.into())).collect(),
            ..Edits::default()
        });
        if self.has_hook_program() {
            spec.extend_search_paths();
        }
        *process = spec.0["process"].take();
    }

    /// Whether the container has gpuyard's mounts, from whichever side.
    pub fn has_hook_program(&self) -> bool {
        self.has_mount(loader::HOOK.as_ref())
    }

    /// What the device plugin's mounts and a CDI spec cannot do. NRI or CDI may have done a part.
    pub fn lead_loader(&mut self) {
        let unwanted = Vec::from_iter(
            inside_volumes(&Vec::from_iter(self.mount_targets()))
                .into_iter()
                .map(|path| json!(path)),
        );
        if let Some(Value::Array(mounts)) = self.0.pointer_mut("/mounts") {
            mounts.retain(|mount| !unwanted.contains(&mount["destination"]));
        }
        if !self.has_mount(loader::SCRATCH.as_ref()) {
            let tmpfs = json!({ "destination": loader::SCRATCH, "type": "tmpfs", "source": "tmpfs", "options": loader::SCRATCH_OPTIONS });
            self.push(&["mounts"], tmpfs);
        }
        if self.list("/hooks/startContainer").iter().all(|hook| hook["path"] != loader::HOOK) {
            self.push(
                &["hooks", "startContainer"],
                json!({ "path": loader::HOOK, "args": [loader::HOOK] }),
            );
        }
        self.extend_search_paths();
    }

    pub fn extend_search_paths(&mut self) {
        let own = self.env();
        let env = loader::search_paths(|name| own.get(name).copied()).into_iter().collect();
        self.apply(&Edits { env, ..Edits::default() });
    }

    fn mount_targets(&self) -> impl Iterator<Item = &Path> {
        self.list("/mounts").iter().filter_map(|own| own["destination"].as_str().map(Path::new))
    }

    fn has_mount(&self, target: &Path) -> bool {
        self.mount_targets().any(|own| own == target)
    }

    /// In one, the runtime cannot take `noexec` off a mount.
    pub fn has_user_namespace(&self) -> bool {
        self.list("/linux/namespaces").iter().any(|namespace| namespace["type"] == "user")
    }

    fn has_device(&self, path: &str) -> bool {
        self.list("/linux/devices").iter().any(|device| device["path"] == path)
    }

    pub fn card_minors(&self) -> Vec<u32> {
        let paths = self.list("/linux/devices").iter().filter_map(|device| device["path"].as_str());
        paths.filter_map(device_nodes::card_minor).collect()
    }

    /// Whether the engine has given it the driver, as Docker does from a CDI spec.
    pub fn has_driver(&self) -> bool {
        self.has_device(device_nodes::CONTROL) && self.env().get(VISIBLE) == Some(&"void")
    }

    /// The cards and MIG instances whose nodes it has.
    pub fn devices<'a>(
        &self,
        resources: &DriverResources,
        inventory: &'a Inventory,
    ) -> Vec<DeviceRef<'a>> {
        let has = |device: &DeviceRef<'_>| {
            let own = device.mig.and_then(|mig| resources.mig_nodes.get(&mig.uuid));
            self.has_device(&device_nodes::card_node(device.gpu.minor))
                && own.is_none_or(|nodes| nodes.keys().all(|node| self.has_device(node)))
        };
        inventory.devices().filter(has).collect()
    }

    /// False for most containers, which then need not even be parsed.
    pub fn may_want_gpus(text: &str) -> bool {
        [VISIBLE, "CUDA_VERSION", HOOK, request::MARKER].iter().any(|sign| text.contains(sign))
    }

    fn list(&self, pointer: &str) -> &[Value] {
        self.0.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    /// Makes what is missing on the way.
    fn push(&mut self, keys: &[&str], item: Value) {
        let place = keys.iter().fold(&mut self.0, |value, key| {
            if !value.is_object() {
                *value = json!({});
            }
            &mut value[key]
        });
        match place {
            Value::Array(items) => items.push(item),
            _ => *place = json!([item]),
        }
    }

    /// The last of a name wins: Docker appends to the image's.
    pub fn env(&self) -> BTreeMap<&str, &str> {
        self.list("/process/env").iter().filter_map(|pair| pair.as_str()?.split_once('=')).collect()
    }

    /// What it asks for by NVIDIA's conventions, as far as it is to be believed.
    pub fn wish(&self, trust: Trust) -> Option<Result<DeviceRequest, Finding>> {
        let mounts = self.list("/mounts").iter().filter(|mount| mount["source"] == "/dev/null");
        let mounted = mounts.filter_map(|mount| {
            mount["destination"].as_str()?.strip_prefix(DEVICE_MOUNTS)?.strip_prefix('/')
        });
        let (channels, mounted): (Vec<_>, Vec<_>) =
            mounted.partition(|name| name.starts_with("imex/"));
        let (channels, mounted) = (channels.join(",").replace("imex/", ""), mounted.join(","));
        let is_admin =
            self.list("/process/capabilities/bounding").contains(&"CAP_SYS_ADMIN".into());
        let (is_believed, mut env) = (trust.unprivileged_variables || is_admin, self.env());
        env.retain(|name, _| is_admin || !Extras::MIG.contains(name));
        if trust.imex_requests && trust.mounts && !channels.is_empty() {
            env.insert(Extras::IMEX, &channels);
        } else if !(trust.imex_requests && is_believed) {
            env.remove(Extras::IMEX);
        }
        if (trust.mounts && !mounted.is_empty())
            || (is_believed && env.get(VISIBLE) == Some(&DEVICE_MOUNTS))
        {
            env.insert(VISIBLE, &mounted);
        } else if !is_believed {
            return None;
        }
        DeviceRequest::from_env(&env)
    }

    /// This goes by signs that a pod's author cannot remove. cri-dockerd leaves no annotation, so the kubelet's
    /// cgroup and its mounts count too.
    pub fn is_in_a_pod(&self) -> bool {
        let annotated = ["io.kubernetes.cri.sandbox-id", "io.kubernetes.pod.uid"]
            .iter()
            .any(|name| self.0["annotations"][name].is_string());
        let mut sources = self.list("/mounts").iter().filter_map(|mount| mount["source"].as_str());
        annotated
            || self.0["linux"]["cgroupsPath"].as_str().is_some_and(|path| path.contains("kubepods"))
            || sources.any(|source| {
                source.contains("/pods/")
                    && (source.ends_with("/etc-hosts") || source.contains("/containers/"))
            })
    }

    /// The pod's UID and the container's name, if it still waits for a share.
    pub fn awaited_share(&self) -> Option<(&str, &str)> {
        let names = [
            ("io.kubernetes.cri.sandbox-uid", "io.kubernetes.cri.container-name"),
            ("io.kubernetes.pod.uid", "io.kubernetes.container.name"),
        ];
        let annotation = |name| self.0["annotations"][name].as_str();
        (self.env().get(request::MARKER) == Some(&request::REQUESTED)).then_some(())?;
        names.into_iter().find_map(|(pod, container)| annotation(pod).zip(annotation(container)))
    }

    /// Takes out NVIDIA's hook, and tells whether there was one.
    pub fn strip_hook(&mut self) -> bool {
        let is_nvidias = |hook: &Value| {
            let path = Path::new(hook["path"].as_str().unwrap_or_default());
            path.ends_with(HOOK) || path.ends_with("nvidia-container-toolkit")
        };
        let stages = self
            .0
            .get_mut("hooks")
            .and_then(Value::as_object_mut)
            .into_iter()
            .flat_map(|stages| stages.values_mut());
        let stripped = stages
            .filter_map(Value::as_array_mut)
            .map(|hooks| hooks.extract_if(.., |hook| is_nvidias(hook)).count());
        stripped.sum::<usize>() > 0
    }

    /// What the user has mounted stays.
    pub fn apply(&mut self, edits: &Edits) {
        for (path, number) in &edits.devices {
            if !self.has_device(path) {
                let device = json!({ "path": path, "type": "c", "major": number.major, "minor": number.minor, "fileMode": 0o666, "uid": 0, "gid": 0 });
                self.push(&["linux", "devices"], device);
            }
            // The runtime hands these rules to systemd, so that a reload keeps them.
            let rule = json!({ "allow": true, "type": "c", "major": number.major, "minor": number.minor, "access": "rw" });
            self.push(&["linux", "resources", "devices"], rule);
        }
        for mount in &edits.mounts {
            if !self.mount_targets().any(|own| mount.gives_way_to(own)) {
                let (source, target) =
                    (mount.source.to_string_lossy(), mount.target.to_string_lossy());
                self.push(&["mounts"], json!({ "destination": target, "type": "bind", "source": source, "options": mount.options() }));
            }
        }
        if let Some(Value::Array(env)) = self.0.pointer_mut("/process/env") {
            let is_ours = |name: &str| name != TRITON_PATH && edits.env.contains_key(name);
            env.retain(|pair| {
                pair.as_str()
                    .and_then(|pair| pair.split_once('='))
                    .is_none_or(|(name, _)| !is_ours(name))
            });
        }
        for (name, value) in &edits.env {
            if !self.env().contains_key(name.as_str()) {
                self.push(&["process", "env"], format!("{name}={value}").into());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{container::edits::Mount, driver::device_nodes::DeviceNumber};

    #[test]
    fn adds_to_the_spec_and_keeps_the_rest() {
        let mut spec = Spec(json!({
            "future": { "limit": u64::MAX },
            "process": { "env": ["NVIDIA_VISIBLE_DEVICES=all", "TRITON_LIBCUDA_PATH=1", "NVIDIA_VISIBLE_DEVICES=0"] },
            "mounts": [{ "destination": "/own/" }],
            "hooks": { "prestart": [{ "path": "/bin/network" }, { "path": "/usr/bin/nvidia-container-runtime-hook" }] },
            "linux": { "resources": null },
        }));
        assert_eq!(spec.env()["NVIDIA_VISIBLE_DEVICES"], "0");
        let mount = |target: &str| Mount {
            source: "/source".into(),
            target: target.into(),
            writable: false,
            noexec: false,
        };
        assert!(spec.strip_hook() && !spec.strip_hook());
        spec.apply(&Edits {
            devices: [("/dev/nvidia3".into(), DeviceNumber { major: 195, minor: 3 })].into(),
            mounts: vec![mount("/own"), mount("/ours")],
            env: [
                ("NVIDIA_VISIBLE_DEVICES".into(), "void".into()),
                (TRITON_PATH.into(), "2".into()),
            ]
            .into(),
            ..Edits::default()
        });
        let expected = json!({
            "future": { "limit": u64::MAX },
            "process": { "env": ["TRITON_LIBCUDA_PATH=1", "NVIDIA_VISIBLE_DEVICES=void"] },
            "mounts": [
                { "destination": "/own/" },
                { "destination": "/ours", "type": "bind", "source": "/source", "options": ["bind", "rprivate", "nosuid", "nodev", "ro"] },
            ],
            "hooks": { "prestart": [{ "path": "/bin/network" }] },
            "linux": {
                "resources": { "devices": [{ "allow": true, "type": "c", "major": 195, "minor": 3, "access": "rw" }] },
                "devices": [{ "path": "/dev/nvidia3", "type": "c", "major": 195, "minor": 3, "fileMode": 438, "uid": 0, "gid": 0 }],
            },
        });
        assert_eq!(spec.0, expected);
    }

    #[test]
    fn a_hardened_host_believes_only_the_plugins_mounts() {
        let by_mount =
            json!({ "source": "/dev/null", "destination": format!("{DEVICE_MOUNTS}/GPU-1") });
        let wish = |mounts: &[&Value]| {
            let spec = Spec(
                json!({ "process": { "env": ["NVIDIA_VISIBLE_DEVICES=all"] }, "mounts": mounts }),
            );
            spec.wish(Trust { unprivileged_variables: false, mounts: true, imex_requests: true })
        };
        assert_eq!(
            [wish(&[]), wish(&[&by_mount])],
            [None, DeviceRequest::from_env(&[(VISIBLE, "GPU-1")].into())]
        );
    }

    #[test]
    fn channels_and_mig_rights_are_only_for_those_who_may_ask() {
        let extras = |variable: &str, capability: &str, imex_requests| {
            let process = json!({ "env": ["NVIDIA_VISIBLE_DEVICES=0", variable], "capabilities": { "bounding": [capability] } });
            let trust = Trust { unprivileged_variables: true, mounts: false, imex_requests };
            Spec(json!({ "process": process })).wish(trust).unwrap().unwrap().extras
                != Extras::default()
        };
        let (mig, imex) = ("NVIDIA_MIG_CONFIG_DEVICES=all", "NVIDIA_IMEX_CHANNELS=1");
        assert!(extras(mig, "CAP_SYS_ADMIN", true) && !extras(mig, "CAP_CHOWN", true));
        assert!(extras(imex, "CAP_CHOWN", true) && !extras(imex, "CAP_SYS_ADMIN", false));
    }

    #[test]
    fn the_loader_is_led_once_however_many_sides_do_it() {
        let mut spec = Spec(json!({ "process": { "env": ["LD_LIBRARY_PATH=/opt"] } }));
        spec.lead_loader();
        let once = spec.clone();
        spec.lead_loader();
        assert_eq!((spec.env()["LD_LIBRARY_PATH"], &spec), ("/opt:/usr/local/nvidia/lib64", &once));
        assert!(spec.0["hooks"].as_object().unwrap().keys().eq(["startContainer"]));
    }

    #[test]
    fn knows_a_pod_under_each_runtime() {
        let in_a_pod = |spec| Spec(spec).is_in_a_pod();
        assert!(in_a_pod(json!({ "annotations": { "io.kubernetes.cri.sandbox-id": "1" } })));
        assert!(in_a_pod(json!({ "annotations": { "io.kubernetes.pod.uid": "1" } })));
        assert!(in_a_pod(
            json!({ "linux": { "cgroupsPath": "kubepods-besteffort-pod1.slice:docker:2" } })
        ));
        assert!(in_a_pod(json!({ "mounts": [{ "source": "/var/lib/kubelet/pods/1/etc-hosts" }] })));
        assert!(!in_a_pod(
            json!({ "annotations": { "io.kubernetes.cri-o.TTY": "podman" }, "linux": { "cgroupsPath": "/docker/1" } })
        ));
    }
}
