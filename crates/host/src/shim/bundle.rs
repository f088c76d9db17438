//! Gives a bundle what it asks for: a share, cards by NVIDIA's variables, or a cap on cards that it has.

use std::{fs, path::Path};

use anyhow::Result;
use gpuyard_core::{
    container::{
        capability::Capabilities,
        edits::{Access, Edits, Files, Mount, container_edits},
        oci::Spec,
        variables::{Cap, DeviceRequest, KernelTables},
    },
    model::gpu::DeviceRef,
};

use super::is_served;
use crate::{
    Root,
    agent_socket::{self, Question},
    engine::trust,
    limits, stage,
};

/// Where the GPU Operator puts NVIDIA's runtime and its settings.
const OPERATORS_RUNTIME: &str = "/usr/local/nvidia/toolkit/nvidia-container-runtime";
/// Folders in the bundle, which the engine removes with the container.
const LIMITS: &str = "gpuyard";
const LINKS: &str = "gpuyard-driver";
const STATE_DIR: &str = "/var/lib/gpuyard";

/// Tells whether the container has gpuyard's mounts now.
pub(super) fn edit(root: &Root, bundle: &Path) -> Result<bool> {
    let config = bundle.join("config.json");
    // What cannot be read is for the runtime to complain of.
    let text = fs::read_to_string(&config).ok().filter(|text| Spec::may_want_gpus(text));
    let Some(original) = text.and_then(|text| serde_json::from_str(&text).ok()).map(Spec) else {
        return Ok(false);
    };
    let mut spec = original.clone();
    spec.strip_hook();
    spec.apply(&edits(root, bundle, &original)?);
    if spec.has_hook_program() {
        // A hook that cannot run would stop the container, and Docker's bundles are in /run.
        if spec.has_user_namespace() && root.is_noexec(&bundle.join(LINKS)) {
            spec.extend_search_paths();
        } else {
            spec.lead_loader();
        }
    }
    if spec != original {
        root.write(config, &spec.0.to_string())?;
    }
    Ok(spec.has_hook_program())
}

fn edits(root: &Root, bundle: &Path, spec: &Spec) -> Result<Edits> {
    if let Some((pod_uid, container)) = spec.awaited_share()
        && let question =
            (Question { pod_uid: pod_uid.into(), container: container.into(), minors: Vec::new() })
        && let Some(edits) = agent_socket::ask(root, &question)?
    {
        return Ok(edits);
    }
    if spec.is_in_a_pod() && is_served(root) {
        let minors = spec.card_minors();
        // A privileged container has every card's node, but not the device plugin's mounts.
        if !minors.is_empty() && spec.has_hook_program() {
            // If the wait is in vain, the program is left to find out, as it would with no agent.
            _ = agent_socket::ask(root, &Question { minors, ..Question::default() });
        }
        return Ok(Edits::default());
    }
    match spec.wish(trust(root, OPERATORS_RUNTIME.as_ref())) {
        Some(wish) => edits_for(root, bundle, spec, &wish?),
        // Docker serves `--gpus` from CDI where it can, and leaves us only the nodes to go by.
        None if spec.has_driver() && Cap::from_env(&spec.env())?.is_some() => {
            let (resources, inventory) = crate::prepare(root, None, Capabilities::DEFAULT)?;
            let mounts = cap(root, bundle, spec, &spec.devices(&resources, &inventory))?;
            Ok(Edits { mounts, ..Edits::default() })
        }
        None => Ok(Edits::default()),
    }
}

fn edits_for(root: &Root, bundle: &Path, spec: &Spec, wish: &DeviceRequest) -> Result<Edits> {
    let (links, mut linked) = (&root.resolve(bundle.join(LINKS)), Ok(()));
    let (resources, inventory) = crate::prepare_while(root, None, wish.capabilities, |driver| {
        linked = stage::link(root, driver, wish.capabilities, links);
    })?;
    linked?;
    let devices = &wish.resolve(&inventory)?;
    let files = Files::Installed(wish.capabilities, links);
    let mut edits = container_edits(&resources, Access { devices, extras: &[], files });
    wish.extras.add_to(&mut edits, &resources.nodes, |path| root.exists(path))?;
    edits.devices.extend(wish.extras.mig_nodes(devices, || KernelTables {
        devices: root.read("/proc/devices").unwrap_or_default(),
        mig_minors: root.read("/proc/driver/nvidia-caps/mig-minors").unwrap_or_default(),
    }));
    edits.mounts.extend(cap(root, bundle, spec, devices)?);
    stage::complete(root, &edits)?;
    Ok(edits)
}

fn cap(root: &Root, bundle: &Path, spec: &Spec, devices: &[DeviceRef<'_>]) -> Result<Vec<Mount>> {
    match Cap::from_env(&spec.env())?.filter(|_| !devices.is_empty()) {
        Some(cap) => {
            let mut mounts = limits::prepare(root, &bundle.join(LIMITS), &cap.on(devices)?)?;
            if spec.has_user_namespace() {
                limits::ensure_executable(root, STATE_DIR.as_ref(), &mut mounts)?;
            }
            Ok(mounts)
        }
        None => Ok(Vec::new()),
    }
}
