//! What the kernel says of the NVIDIA modules.

use std::{
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use gpuyard_core::version::Version;

use crate::Root;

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

/// The minor numbers of the cards that the module holds.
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
    let modprobe_in = |root: Root| {
        let paths = ["/usr/sbin/modprobe", "/sbin/modprobe", "/usr/bin/modprobe"];
        Some((paths.into_iter().find(|path| root.exists(path))?, root))
    };
    let (modprobe, root) = (modprobe_in(root.nested(driver_root)))
        .or_else(|| modprobe_in(root.clone()))
        .context("the host has no modprobe")?;
    let mut command = Command::new(modprobe);
    command
        .arg(module)
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .stdin(Stdio::null());
    crate::enter::chroot(&mut command, &root)?;
    let output = command.output().context("cannot run modprobe")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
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
