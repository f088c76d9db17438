//! What the kernel says of the NVIDIA modules.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use gpuyard_core::{diagnosis::module::Kernel, model::version::Version};

use crate::{Root, kernel_log, programs};

const PROC: &str = "/proc/driver/nvidia";

pub fn loaded_version(root: &Root) -> Option<Version> {
    version_in(&root.read(format!("{PROC}/version")).ok()?)
}

fn version_in(text: &str) -> Option<Version> {
    text.lines()
        .next()?
        .split_whitespace()
        .filter(|word| word.contains('.'))
        .find_map(Version::parse)
}

pub(crate) fn is_open(root: &Root) -> Option<bool> {
    Some(root.read(format!("{PROC}/version")).ok()?.contains("Open Kernel Module"))
}

pub(crate) fn release(root: &Root) -> Option<String> {
    Some(root.read("/proc/sys/kernel/osrelease").ok()?.trim().to_owned())
}

pub(crate) fn survey(root: &Root) -> Kernel {
    const SECURE_BOOT: &str =
        "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c";
    let release = release(root).unwrap_or_default();
    Kernel {
        has_module: has_module(root),
        has_headers: root.exists(format!("/lib/modules/{release}/build")),
        has_source: has_source(root),
        build_error: build_error(root, &release),
        is_secure_boot: fs::read(root.local(SECURE_BOOT))
            .is_ok_and(|variable| variable.last() == Some(&1)),
        log: kernel_log::on_nvidia(root).unwrap_or_default(),
        release,
    }
}

/// Whether the module is on disk, for the running kernel. Nothing where its modules cannot be listed.
pub(crate) fn has_module(root: &Root) -> Option<bool> {
    let list = root
        .read(format!("/lib/modules/{}/modules.dep", release(root).unwrap_or_default()))
        .ok()?;
    // Debian's has its flavour in its name.
    let names = ["nvidia", "nvidia-current", "nvidia-current-open", "nvidia-tesla"];
    Some(names.iter().any(|name| list.contains(&format!("/{name}.ko"))))
}

pub(crate) fn has_source(root: &Root) -> bool {
    !root.glob("/var/lib/dkms/nvidia*").is_empty()
}

/// DKMS leaves its log there after a build that has failed. The first line names the kernel.
fn build_error(root: &Root, release: &str) -> Option<String> {
    let versions =
        root.glob("/var/lib/dkms/nvidia*").into_iter().flat_map(|it| root.glob(it.join("*")));
    let mut logs = versions.filter_map(|it| root.read(it.join("build/make.log")).ok());
    let log = logs.find(|log| log.lines().next().is_some_and(|title| title.contains(release)))?;
    log.lines().find(|line| line.to_lowercase().contains("error:")).map(Into::into)
}

pub(crate) fn has_been_suspended(root: &Root) -> bool {
    root.read("/sys/power/suspend_stats/success").is_ok_and(|count| count.trim() != "0")
}

pub(crate) fn card_count(root: &Root) -> usize {
    root.list(format!("{PROC}/gpus")).len()
}

/// The minor numbers of the cards that the module holds. This wakes the cards, and can hang with them.
pub(crate) fn minors(root: &Root) -> Vec<u32> {
    let minor = |address| {
        field(&root.read(format!("{PROC}/gpus/{address}/information")).ok()?, "Device Minor")
    };
    root.list(format!("{PROC}/gpus")).into_iter().filter_map(minor).collect()
}

/// A numeric module parameter.
pub(crate) fn parameter(root: &Root, name: &str) -> Option<u32> {
    field(&root.read(format!("{PROC}/params")).ok()?, name)
}

fn field(text: &str, name: &str) -> Option<u32> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.trim().parse().ok())
}

pub fn boot_id(root: &Root) -> Option<String> {
    Some(root.read("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned())
}

/// The machine's model, by its firmware.
pub fn product_name(root: &Root) -> Option<String> {
    root.read("/sys/class/dmi/id/product_name").ok()
}

/// Runs the machine's own `modprobe`, which knows its kernel's modules and options. A driver
/// container has both under its own root.
pub(crate) fn load_module(root: &Root, driver_root: &Path, module: &str) -> Result<()> {
    modprobe(root, driver_root, &[module])
}

/// The kernel refuses while a display uses it.
pub fn unload_nouveau(root: &Root) -> Result<()> {
    modprobe(root, "/".as_ref(), &["-r", "nouveau"])
}

fn modprobe(root: &Root, driver_root: &Path, arguments: &[&str]) -> Result<()> {
    let modprobe_in = |root: Root| Some((programs::find(&root, "modprobe")?, root));
    let found = modprobe_in(root.nested(driver_root)).or_else(|| modprobe_in(root.clone()));
    let (modprobe, root) = found.context("the host has no modprobe")?;
    programs::run(&root, &modprobe, arguments).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_version_of_both_module_flavours() {
        for text in [
            "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.107.02  Release Build  (b@h)\nGCC 12.2.0",
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.107.02  Wed Jul 24 23:53:00 UTC 2024",
        ] {
            assert_eq!(version_in(text), Version::parse("550.107.02"));
        }
        assert_eq!(version_in("NVRM version:\nGCC 12.2.0"), None);
    }
}
