//! The Container Device Interface specs of a machine's GPUs, and of a claim's.

use std::{path::Path, slice};

use gpuyard_hook::{FROM_CDI, egl};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    capability::Capabilities,
    edits::{Access, Edits, Files, Mount, TRITON_PATH, container_edits},
    loader,
};
use crate::{
    driver::resources::DriverResources,
    model::{
        gpu::{DeviceRef, Inventory},
        pci::PciCard,
        policy::ExtraDevice,
    },
};

pub const KIND: &str = "nvidia.com/gpu";
pub const CLAIM_KIND: &str = "k8s.gpu.nvidia.com/claim";
/// Holds the `edits::link_plan` of every spec that gpuyard writes.
pub const FOLDER: &str = "/var/lib/gpuyard/cdi";
/// The first that allows a device's name to start with a digit.
const VERSION: &str = "0.5.0";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    cdi_version: &'static str,
    kind: &'static str,
    devices: Vec<Entry>,
    container_edits: ContainerEdits,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    name: String,
    container_edits: ContainerEdits,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct ContainerEdits {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    env: Vec<String>,
    device_nodes: Vec<DeviceNode>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    mounts: Vec<SpecMount>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    hooks: Vec<Hook>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct DeviceNode {
    path: String,
    permissions: &'static str,
    file_mode: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    host_path: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct SpecMount {
    host_path: String,
    container_path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    options: Vec<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Hook {
    hook_name: &'static str,
    path: &'static str,
    args: [&'static str; 2],
}

/// JSON, which is YAML too, so it serves under either file name. Without [`FOLDER`] it has no hook.
pub fn spec(resources: &DriverResources, inventory: &Inventory, has_folder: bool) -> String {
    let all = Vec::from_iter(inventory.devices());
    let single = all
        .iter()
        .flat_map(|device| device.names().map(|name| (name, slice::from_ref(device), &[][..])));
    let entries = single.chain([("all".into(), &*all, &[][..])]);
    let files = Files::Installed(Capabilities::ALL, FOLDER.as_ref());
    write(KIND, resources, Access { devices: &all, extras: &[], files }, entries, has_folder)
}

/// The name of one of a claim's devices, in the claim's spec.
pub fn claim_device(uid: &str, device: &str) -> String {
    format!("{uid}-{device}")
}

/// Each device has its name, and the mounts that only its containers get.
pub fn claim_spec(
    resources: &DriverResources,
    extras: &[ExtraDevice],
    staged: &Path,
    devices: &[(String, DeviceRef<'_>, &[Mount])],
) -> String {
    let all = Vec::from_iter(devices.iter().map(|it| it.1));
    let entries = devices
        .iter()
        .map(|(name, device, mounts)| (name.clone(), slice::from_ref(device), *mounts));
    write(
        CLAIM_KIND,
        resources,
        Access { devices: &all, extras, files: Files::Staged(staged) },
        entries,
        true,
    )
}

fn write<'a>(
    kind: &'static str,
    resources: &DriverResources,
    access: Access<'a>,
    entries: impl Iterator<Item = (String, &'a [DeviceRef<'a>], &'a [Mount])>,
    has_folder: bool,
) -> String {
    let edits = |devices| container_edits(resources, Access { devices, ..access });
    let shared = edits(&[]);
    // No numbers: the engine reads them from the host, where `nvidia-uvm`'s changes between boots.
    // The mode stands in for `additionalGids`, which only engines with version 0.7.0 know.
    let node = |path: &String| DeviceNode {
        path: path.clone(),
        permissions: "rw",
        file_mode: 0o666,
        // Engines do not follow udev's links.
        host_path: resources
            .cards
            .iter()
            .flat_map(PciCard::drm_paths)
            .find_map(|[real, link]| (link == *path).then_some(real)),
    };
    let bind = |mount: &Mount| SpecMount {
        host_path: mount.source.to_string_lossy().into(),
        container_path: mount.target.to_string_lossy().into(),
        r#type: None,
        options: mount.options(),
    };
    let entry = |(name, devices, mounts): (String, _, &[Mount])| {
        let Edits { devices, .. } = edits(devices);
        let own = devices.keys().filter(|path| !shared.devices.contains_key(*path));
        let container_edits = ContainerEdits {
            device_nodes: own.map(node).collect(),
            mounts: mounts.iter().map(bind).collect(),
            ..Default::default()
        };
        // One device without edits would make the whole file invalid.
        (!container_edits.device_nodes.is_empty()).then_some(Entry { name, container_edits })
    };
    // A spec outlives the check that a folder in /tmp is what it seems. The hook writes the profile.
    let is_lasting = |mount: &&Mount| {
        !mount.source.starts_with("/tmp")
            && mount.target != *egl::PROFILE
            && (has_folder || !mount.source.starts_with(FOLDER))
    };
    let tmpfs = |path: &Path| SpecMount {
        host_path: "tmpfs".into(),
        container_path: path.to_string_lossy().into(),
        r#type: Some("tmpfs"),
        // `docker run --read-only` appends `ro` to each mount that lacks it, and the last of the two counts.
        options: [&["ro", "rw"], &loader::SCRATCH_OPTIONS[..]].concat(),
    };
    let scratch = [Path::new(loader::SCRATCH)].into_iter().chain(Path::new(egl::PROFILE).parent());
    let scratch = scratch.filter(|_| has_folder);
    let hook =
        Hook { hook_name: "startContainer", path: loader::HOOK, args: [loader::HOOK, FROM_CDI] };
    let everything = edits(access.devices);
    let spec = Spec {
        cdi_version: VERSION,
        kind,
        devices: entries.filter_map(entry).collect(),
        container_edits: ContainerEdits {
            env: shared.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            device_nodes: shared.devices.keys().map(node).collect(),
            mounts: everything
                .mounts
                .iter()
                .filter(is_lasting)
                .map(bind)
                .chain(scratch.map(tmpfs))
                .collect(),
            hooks: Vec::from_iter(has_folder.then_some(hook)),
        },
    };
    format!("{:#}\n", json!(spec))
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Author {
    Gpuyard,
    Other,
}

/// Who wrote a spec of our kind. Version 0.5.0 has no field to sign in, but NVIDIA's always have its hooks.
pub fn author(text: &str) -> Option<Author> {
    if let Ok(spec) = serde_json::from_str::<Value>(text) {
        let is_ours = text.contains(TRITON_PATH) && !text.contains("createContainer");
        return (spec["kind"] == KIND).then_some(if is_ours {
            Author::Gpuyard
        } else {
            Author::Other
        });
    }
    let mut kinds = text.lines().filter_map(|line| line.strip_prefix("kind:"));
    kinds.any(|kind| kind.trim().trim_matches(['"', '\'']) == KIND).then_some(Author::Other)
}

/// The host's files that a spec mounts, in JSON or YAML of any author.
pub fn host_paths(text: &str) -> impl Iterator<Item = &str> {
    let values =
        text.split("hostPath").skip(1).map(|rest| rest.trim_start_matches(['"', '\'', ':', ' ']));
    values
        .filter_map(|value| value.split(['"', '\'', '\n', '\r']).next())
        .map(str::trim)
        .filter(|path| path.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{driver_resources, inventory};

    #[test]
    fn names_each_card_twice_and_all_once() {
        let text = spec(&driver_resources("550.1"), &inventory(2), true);
        let spec: Value = serde_json::from_str(&text).unwrap();
        let devices = spec["devices"].as_array().unwrap();
        assert!(
            devices
                .iter()
                .map(|device| &device["name"])
                .eq(["0", "GPU-0", "1", "GPU-1", "all"].iter())
        );
        let nodes = |at: usize| {
            devices[at]["containerEdits"]["deviceNodes"]
                .as_array()
                .unwrap()
                .iter()
                .map(|node| &node["path"])
        };
        assert!(
            nodes(0).eq(["/dev/dri/renderD128", "/dev/nvidia1"].iter()) && nodes(4).count() == 4
        );
        assert_eq!(author(&text), Some(Author::Gpuyard));
    }

    #[test]
    fn tells_nvidias_spec_from_those_of_other_kinds() {
        assert_eq!(author("---\r\nkind: \"nvidia.com/gpu\"\r\n"), Some(Author::Other));
        assert_eq!(author(r#"{"kind": "management.nvidia.com/gpu"}"#), None);
    }
}
