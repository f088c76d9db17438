//! What the kernel shows of the hardware and the modules: `/sys`, `/proc` and `/dev`.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{PermissionsExt, chown},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::{
    health, install, library, link, live,
    machine::{Gpu, Machine, capability_minors},
    make_room, mig, put,
    state::State,
};

pub(crate) const CAPS_MAJOR: u32 = 2999;
/// Not the real one, behind which this machine may have a display.
const DRM_MAJOR: u32 = 2997;
const RENDER_GROUP: u32 = 109;

/// Puts the cards on the bus, with no module loaded.
pub fn power_on(root: &Path, machine: &Machine) -> Result<()> {
    let device = |address: &str, vendor: u32, product: u32, class: u32, numa_node: Option<u32>| {
        let folder = root.join("sys/bus/pci/devices").join(address);
        put(&folder.join("vendor"), format!("{vendor:#06x}\n"))?;
        put(&folder.join("device"), format!("{product:#06x}\n"))?;
        put(&folder.join("class"), format!("{class:#08x}\n"))?;
        put(&folder.join("numa_node"), format!("{}\n", numa_node.map_or(-1, i64::from)))
    };
    // A host bridge, a server's own display chip and an NVSwitch, none of which is a GPU of ours.
    device("0000:00:00.0", 0x8086, 0x09a2, 0x06_0000, None)?;
    device("0000:ff:00.0", 0x1a03, 0x2000, 0x03_0000, None)?;
    if machine.gpus.iter().any(|gpu| gpu.nvlinks > 0) {
        device("0000:fe:00.0", 0x10de, 0x22a3, 0x06_8000, None)?;
        link(
            &root.join("sys/bus/pci/devices/0000:fe:00.0/driver"),
            "../../../bus/pci/drivers/nvidia-nvswitch",
        )?;
    }
    for gpu in &machine.gpus {
        let class = if gpu.pci.is_vga { 0x03_0000 } else { 0x03_0200 };
        device(&gpu.pci.address(), 0x10de, gpu.pci.product, class, gpu.numa_node)?;
    }
    put(&root.join(health::LOG), "")?;
    if machine.gpus.is_empty() {
        return Ok(());
    }
    let mut machine = machine.clone();
    health::restore_wear(root, &mut machine.gpus);
    mig::restore_modes(root, &mut machine.gpus);
    show(root, &State { machine, module: None, uvm_major: None })?;
    Ok(live::create(root)?)
}

/// Loads the installed `nvidia` module, and `nvidia-uvm` if asked. Neither makes device nodes.
pub fn load(root: &Path, with_uvm: bool) -> Result<()> {
    let mut state = State::load(root)?;
    if state.module.is_none() {
        state.module = Some(install::version(root).context("Module nvidia not found")?);
    }
    if with_uvm && state.uvm_major.is_none() {
        // Different at each load, as on a real machine, and clear of the ones that real drivers get.
        state.uvm_major = Some(3000 + std::process::id() % 1000);
    }
    show(root, &state)
}

/// As a driver container does, with modules of its own.
pub fn insert(root: &Path, version: &str) -> Result<()> {
    let state = State::load(root)?;
    ensure!(state.module.is_none(), "Module nvidia is loaded already");
    show(root, &State { module: Some(version.into()), ..state })?;
    load(root, true)
}

/// Whether a process holds a card, if only through NVML.
pub fn is_in_use(root: &Path) -> Result<bool> {
    let users = State::load(root)?
        .machine
        .gpus
        .iter()
        .map(|gpu| library::users(root, gpu))
        .collect::<Result<Vec<_>, _>>()?;
    Ok(users.iter().any(|users| users.contexts.or(users.monitors).is_some()))
}

pub fn unload(root: &Path) -> Result<()> {
    show(root, &State { module: None, uvm_major: None, ..State::load(root)? })
}

/// Makes the device nodes, or plain files where this user or this file system cannot have any.
pub fn make_nodes(root: &Path) -> Result<()> {
    let state = State::load(root)?;
    let cards =
        state.machine.gpus.iter().map(|gpu| (format!("nvidia{}", gpu.minor), 195, gpu.minor));
    let uvm = state
        .uvm_major
        .into_iter()
        .flat_map(|major| [("nvidia-uvm".into(), major, 0), ("nvidia-uvm-tools".into(), major, 1)]);
    let instances =
        state.machine.gpus.iter().flat_map(|gpu| {
            gpu.mig_instances.iter().flat_map(|mig| mig.capability_minors(gpu.minor))
        });
    let capabilities =
        instances.map(|minor| (format!("nvidia-caps/nvidia-cap{minor}"), CAPS_MAJOR, minor));
    fs::create_dir_all(root.join("dev/nvidia-caps"))?;
    for (name, major, minor) in
        cards.chain(uvm).chain(capabilities).chain([("nvidiactl".into(), 195, 255)])
    {
        make_node(&root.join("dev").join(name), major, minor, 0o666)?;
    }
    Ok(())
}

fn make_node(path: &Path, major: u32, minor: u32, mode: u32) -> Result<()> {
    make_room(path)?;
    let made = mknodat(CWD, path, FileType::CharacterDevice, Mode::RWXU, makedev(major, minor));
    if made.is_err()
        || File::open(path).is_err_and(|error| error.raw_os_error() != Some(libc::ENXIO))
    {
        put(path, "")?;
    }
    Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
}

/// As udev does for `nvidia-drm`: nodes that only a group may open, and links to them by PCI address.
fn make_drm_nodes(root: &Path, gpu: &Gpu) -> Result<()> {
    let address = gpu.pci.address();
    for (kind, name, minor) in
        [("card", "card", gpu.minor + 1), ("render", "renderD", gpu.minor + 128)]
    {
        let name = format!("{name}{minor}");
        fs::create_dir_all(root.join(format!("sys/bus/pci/devices/{address}/drm/{name}")))?;
        let path = root.join("dev/dri").join(&name);
        make_node(&path, DRM_MAJOR, minor, 0o660)?;
        // Only root can give a file away.
        _ = chown(&path, None, Some(RENDER_GROUP));
        link(&root.join(format!("dev/dri/by-path/pci-{address}-{kind}")), format!("../{name}"))?;
    }
    Ok(())
}

/// As `modprobe -r nouveau`, which a display on one of its cards stands in the way of.
pub fn unload_nouveau(root: &Path) -> Result<()> {
    ensure!(!root.join("run/display").exists(), "FATAL: Module nouveau is in use.");
    for card in fs::read_dir(root.join("sys/bus/pci/devices"))? {
        let driver = card?.path().join("driver");
        if fs::read_link(&driver).is_ok_and(|name| name.ends_with("nouveau")) {
            fs::remove_file(driver)?;
        }
    }
    Ok(())
}

fn show(root: &Path, state: &State) -> Result<()> {
    state.save(root)?;
    let proc = root.join("proc/driver/nvidia");
    let driver_link = |address: &str| root.join("sys/bus/pci/devices").join(address).join("driver");
    let mut majors = String::from("Character devices:\n  1 mem\n  5 /dev/tty\n136 pts\n");
    if state.module.is_some() {
        majors += &format!(
            "195 nvidia\n195 nvidiactl\n{CAPS_MAJOR} nvidia-caps\n2998 nvidia-caps-imex-channels\n"
        );
    }
    majors.extend(state.uvm_major.map(|major| format!("{major} nvidia-uvm\n")));
    fs::create_dir_all(root.join("proc"))?;
    // In place, since on a node it is a mount point.
    fs::write(root.join("proc/devices"), majors + "\nBlock devices:\n  7 loop\n")?;

    let Some(version) = &state.module else {
        _ = fs::remove_dir_all(proc);
        state
            .machine
            .gpus
            .iter()
            .for_each(|gpu| _ = fs::remove_file(driver_link(&gpu.pci.address())));
        return Ok(());
    };
    if proc.join("version").exists() {
        return Ok(());
    }
    for gpu in &state.machine.gpus {
        let address = gpu.pci.address();
        link(&driver_link(&address), "../../../bus/pci/drivers/nvidia")?;
        let information = format!(
            "Model: \t\t {}\nGPU UUID: \t {}\nBus Type: \t PCIe\nBus Location: \t {address}\nDevice Minor: \t {}\nGPU Excluded:\t No\n",
            gpu.name, gpu.uuid, gpu.minor
        );
        put(&proc.join("gpus").join(address).join("information"), information)?;
        make_drm_nodes(root, gpu)?;
    }
    let mut mig_minors = String::from("config 1\nmonitor 2\n");
    for Gpu { minor, .. } in state.machine.gpus.iter().filter(|gpu| gpu.mig_enabled.is_some()) {
        for id in 0..15 {
            mig_minors +=
                &format!("gpu{minor}/gi{id}/access {}\n", capability_minors(*minor, id, 0)[0]);
            mig_minors.extend((0..8).map(|part| {
                format!(
                    "gpu{minor}/gi{id}/ci{part}/access {}\n",
                    capability_minors(*minor, id, part)[1]
                )
            }));
        }
    }
    put(&root.join("proc/driver/nvidia-caps/mig-minors"), mig_minors)?;
    put(
        &proc.join("params"),
        "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n",
    )?;
    // Blackwell has no other flavour.
    let is_open = state.machine.gpus.iter().any(|gpu| gpu.compute_capability.0 >= 10);
    let flavour = if is_open { "Open Kernel Module for x86_64" } else { "x86_64 Kernel Module" };
    put(
        &proc.join("version"),
        format!(
            "NVRM version: NVIDIA UNIX {flavour}  {version}  Release Build\nGCC version:  gcc version 12.2.0\n"
        ),
    )
}
