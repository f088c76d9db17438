//! NVIDIA's entries in `/dev`, which no udev rule makes.

use std::{
    cell::LazyCell,
    collections::BTreeMap,
    fs::{self, DirBuilder, Permissions},
    os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, chown, symlink},
    path::Path,
};

use anyhow::{Context, Result};
use gpuyard_core::{
    driver::{
        device_nodes::{self, DeviceNodes, DeviceNumber},
        resources::DriverResources,
    },
    model::{
        cause::{self, Finding},
        gpu::Inventory,
        policy::ExtraDevice,
    },
};
use rustix::{
    fs::{CWD, FileType, Mode, major, makedev, minor, mknodat},
    process::geteuid,
};

use crate::{Root, kernel};

const PATTERNS: [&str; 7] = [
    "/dev/nvidia*",
    "/dev/nvidia-caps/*",
    "/dev/nvidia-caps-imex-channels/*",
    "/dev/dri/*",
    "/dev/dri/by-path/*",
    "/dev/infiniband/*",
    "/dev/gdrdrv",
];

/// Only root can enter it, so the host's own users gain nothing.
const OPEN_COPIES: &str = "/run/gpuyard/nodes";

/// Every node that a GPU container might be given.
pub fn present(root: &Root) -> DeviceNodes {
    let node = |path: &Path| {
        let file = fs::metadata(root.local(path)).ok().filter(|file| !file.is_dir())?;
        let number = DeviceNumber { major: major(file.rdev()), minor: minor(file.rdev()) };
        Some((path.to_str()?.to_owned(), number))
    };
    PATTERNS.iter().flat_map(|pattern| root.glob(pattern)).filter_map(|path| node(&path)).collect()
}

/// Loads `nvidia-uvm`, makes the nodes that are missing or misnumbered, and returns all that there are.
pub fn ensure(
    root: &Root,
    driver_root: &Path,
    extras: &[ExtraDevice],
) -> Result<DeviceNodes, Finding> {
    let majors = || root.read("/proc/devices").unwrap_or_default();
    if device_nodes::major_of(&majors(), "nvidia-uvm").is_none() {
        kernel::load_module(root, driver_root, "nvidia-uvm").map_err(|error| {
            cause::UVM_DEVICE_NODES_MISSING.found(format!("cannot load nvidia-uvm: {error:#}"))
        })?;
        tracing::info!("loaded nvidia-uvm");
    }
    let nodes = present(root);
    let has_every_card =
        (0..255).filter(|&minor| nodes.contains_key(&device_nodes::card_node(minor))).count()
            >= kernel::card_count(root);
    let minors = if has_every_card { Vec::new() } else { kernel::minors(root) };
    make_all(root, &device_nodes::wanted(&majors(), &minors, extras), nodes)
}

/// Adds what only NVML can tell: exactly which cards there are, and their MIG instances.
pub fn complete(
    root: &Root,
    resources: &mut DriverResources,
    inventory: &Inventory,
) -> Result<(), Finding> {
    let read = |path| root.read(path).unwrap_or_default();
    let (majors, mig_minors) =
        (read("/proc/devices"), LazyCell::new(|| read("/proc/driver/nvidia-caps/mig-minors")));
    let mig = inventory.devices().filter_map(|device| Some((device.gpu, device.mig?)));
    resources.mig_nodes = mig
        .map(|(gpu, mig)| {
            (mig.uuid.clone(), device_nodes::mig_nodes(&majors, &mig_minors, gpu, mig))
        })
        .collect();

    let mut wanted = device_nodes::wanted(
        &majors,
        &Vec::from_iter(inventory.gpus.iter().map(|gpu| gpu.minor)),
        &[],
    );
    wanted.extend(
        resources.mig_nodes.values().flatten().map(|(path, &number)| (path.clone(), number)),
    );
    if wanted.keys().any(|path| !resources.nodes.contains_key(path)) {
        resources.nodes = make_all(root, &wanted, resources.nodes.clone())?;
    }
    Ok(())
}

/// The device plugin can add no group to a container, whose nodes get the modes of their sources. So
/// each node that a group guards, as in `/dev/dri`, gets a copy that all may open. Returns their paths.
pub fn open_copies(root: &Root, nodes: &DeviceNodes) -> BTreeMap<String, String> {
    let is_guarded = |path: &String| {
        // MIG's nodes are only ever read.
        let needed = if path.starts_with("/dev/nvidia-caps/") { 0o4 } else { 0o6 };
        fs::metadata(root.local(path)).is_ok_and(|node| node.mode() & needed != needed)
    };
    let copy = |path: &String, number: DeviceNumber| -> Result<String> {
        let (copy, device) = (format!("{OPEN_COPIES}{path}"), makedev(number.major, number.minor));
        let local = root.local(&copy);
        if !fs::metadata(&local).is_ok_and(|node| node.rdev() == device) {
            DirBuilder::new().recursive(true).mode(0o700).create(local.with_file_name(""))?;
            _ = fs::remove_file(&local);
            mknodat(CWD, &local, FileType::CharacterDevice, Mode::empty(), device)?;
        }
        fs::set_permissions(&local, Permissions::from_mode(0o666))?;
        Ok(copy)
    };
    let guarded = nodes.iter().filter(|(path, _)| is_guarded(path));
    guarded.filter_map(|(path, &number)| Some((path.clone(), copy(path, number).ok()?))).collect()
}

fn make_all(
    root: &Root,
    wanted: &DeviceNodes,
    mut nodes: DeviceNodes,
) -> Result<DeviceNodes, Finding> {
    let failed = |what: String, error: anyhow::Error| {
        cause::DEVICE_NODES_MISSING.found(format!("{what}: {error:#}"))
    };
    let wrong: Vec<_> =
        wanted.iter().filter(|&(path, number)| nodes.get(path) != Some(number)).collect();
    // With this parameter off, the admin manages the nodes.
    if !wrong.is_empty() && kernel::parameter(root, "ModifyDeviceFiles") != Some(0) {
        for (path, &number) in wrong {
            make(root, path, number)
                .map_err(|error| failed(format!("cannot make {path}"), error))?;
        }
        nodes = present(root);
    }
    // A rootless engine has no device cgroup for systemd to reset.
    for (path, &number) in
        nodes.iter().filter(|(path, _)| path.starts_with("/dev/nvidia") && geteuid().is_root())
    {
        link(root, path, number)
            .map_err(|error| failed(format!("cannot link {path} in /dev/char"), error))?;
    }
    Ok(nodes)
}

fn make(root: &Root, path: &str, number: DeviceNumber) -> Result<()> {
    let (local, device) = (root.local(path), makedev(number.major, number.minor));
    match fs::metadata(&local) {
        Ok(file) if file.file_type().is_char_device() && file.rdev() != device => {
            fs::remove_file(&local)?
        }
        // An engine that was told to mount the missing node leaves a folder.
        Ok(file) if file.is_dir() => fs::remove_dir(&local)?,
        Ok(_) => return Ok(()),
        Err(_) => fs::create_dir_all(local.parent().context("no folder")?)?,
    }
    mknodat(CWD, &local, FileType::CharacterDevice, Mode::empty(), device)?;
    let parameter = |name| kernel::parameter(root, name);
    chown(&local, parameter("DeviceFileUID"), parameter("DeviceFileGID"))?;
    fs::set_permissions(
        &local,
        Permissions::from_mode(parameter("DeviceFileMode").unwrap_or(0o666)),
    )?;
    tracing::info!("made {path}");
    Ok(())
}

/// systemd knows a device only by this link, and revokes it from containers at a reload without it.
fn link(root: &Root, path: &str, DeviceNumber { major, minor }: DeviceNumber) -> Result<()> {
    let folder = root.local("/dev/char");
    let link = folder.join(format!("{major}:{minor}"));
    if !link.exists() {
        fs::create_dir_all(&folder)?;
        _ = fs::remove_file(&link);
        symlink(path.replacen("/dev", "..", 1), &link)?;
    }
    Ok(())
}
