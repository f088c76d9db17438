//! The libraries as the host's loader finds them, and the device nodes.

use std::{
    env::consts::ARCH,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use gpuyard_core::{
    driver::{device_nodes, files, resources::DriverResources},
    model::cause::{self, Finding},
};

use crate::{Root, elf, kernel};

/// gpuyard finds the driver's files by their version, but every other program goes by these names.
pub(super) fn libraries(root: &Root, resources: &DriverResources) -> Result<(), Finding> {
    let configs =
        root.glob("/etc/ld.so.conf.d/*.conf").into_iter().filter_map(|path| root.read(path).ok());
    let listed = Vec::from_iter(
        configs
            .flat_map(|text| Vec::from_iter(text.lines().map(|line| PathBuf::from(line.trim())))),
    );
    let standard = [format!("/usr/lib/{ARCH}-linux-gnu"), "/usr/lib64".into()].map(PathBuf::from);
    let folders = listed.iter().filter(|folder| folder.is_absolute()).chain(&standard);
    let loaded = &resources.driver.version;
    for (name, missing) in [
        (files::NVML, cause::LIBNVIDIA_ML_MISSING_ON_HOST),
        (files::CUDA, cause::LIBCUDA_MISSING_ON_HOST),
    ] {
        // The loader passes over a 32-bit twin.
        let is_native = |path: &PathBuf| root.exists(path) && !elf::is_32_bit(&root.local(path));
        let beside = resources.driver.library(name).map(|file| file.path.with_file_name(name));
        let Some(path) =
            folders.clone().map(|folder| folder.join(name)).chain(beside.clone()).find(is_native)
        else {
            let Some(link) = beside else { continue };
            let unlinked = missing.found(format!(
                "the driver's library is there, but not its link {}",
                link.display()
            ));
            return Err(Finding {
                fix: format!("run `ldconfig`; if that does not make it, {}", unlinked.fix),
                ..unlinked
            });
        };
        let real = root.resolve(&path);
        let seen = format!("{} leads to {}", path.display(), real.display());
        let is_in = |folder: &str| real.iter().any(|part| part == folder);
        match real.file_name().and_then(|name| files::version_in(name.to_str()?)) {
            _ if is_in("stubs") => return Err(cause::CUDA_STUB_LIBRARY_LOADED.found(seen)),
            Some(version) if is_in("compat") && version.number(0) < loaded.number(0) => {
                return Err(cause::CUDA_COMPAT_SHADOWS_HOST_DRIVER.found(seen));
            }
            Some(version)
                if version != *loaded
                    && !is_in("compat")
                    && resources.driver.root == Path::new("/") =>
            {
                return Err(cause::DRIVER_LIBRARY_MISMATCH
                    .found(format!("{seen}, but the kernel module is {loaded}")));
            }
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn device_nodes(
    root: &Root,
    DriverResources { nodes, .. }: &DriverResources,
) -> Option<Finding> {
    let (cards, majors) =
        (kernel::card_count(root), root.read("/proc/devices").unwrap_or_default());
    let present =
        (0..255).filter(|&minor| nodes.contains_key(&device_nodes::card_node(minor))).count();
    let file = |path| root.local(path).metadata().ok();
    let is_misnumbered = |major| {
        file(device_nodes::UVM).is_some_and(|uvm| uvm.file_type().is_char_device())
            && nodes[device_nodes::UVM].major != major
    };
    let uvm = |evidence: &str| cause::UVM_DEVICE_NODES_MISSING.found(evidence);
    Some(match (file("/dev/nvidiactl"), device_nodes::major_of(&majors, "nvidia-uvm")) {
        (None, _) => cause::DEVICE_NODES_MISSING.found("/dev/nvidiactl is missing"),
        _ if present < cards => cause::DEVICE_NODES_MISSING
            .found(format!("the module has {cards} card(s), and /dev has nodes for {present}")),
        (_, None) => uvm("the module nvidia-uvm is not loaded"),
        _ if !nodes.contains_key(device_nodes::UVM) => uvm("/dev/nvidia-uvm is missing"),
        (_, Some(major)) if is_misnumbered(major) => {
            uvm("/dev/nvidia-uvm has the number of an earlier load of its module")
        }
        (Some(control), _) if control.mode() & 0o6 != 0o6 => cause::DEVICE_NODE_MODE_OR_GROUP
            .found(format!(
                "/dev/nvidiactl has mode {:04o} and group {}",
                control.mode() & 0o777,
                control.gid()
            )),
        _ => return None,
    })
}
