//! Resets a card, or reboots the machine.

use std::{path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use gpuyard_core::driver::files::{Driver, STAGED_LIBRARIES, STAGED_PROGRAMS};

use crate::{Root, namespaces, programs};

const RESET_DEADLINE: Duration = Duration::from_secs(180);

/// Nothing may hold the cards, NVML included. `staged` is the host's path of the staged driver: unlike
/// the host's own folders, that works wherever the driver was installed.
pub fn reset(root: &Root, driver: &Driver, staged: &Path, addresses: &[&str]) -> Result<()> {
    let staged = root.unresolved(staged);
    let mut command = Command::new(staged.join(STAGED_PROGRAMS).join("nvidia-smi"));
    command
        .args(["-r", "-i", &addresses.join(",")])
        .env_clear()
        .env("LD_LIBRARY_PATH", staged.join(STAGED_LIBRARIES));
    let run = || programs::run_within(command, RESET_DEADLINE, || {});
    // It asks the persistence daemon and Fabric Manager to let go, and finds them in its own /var/run.
    let sockets = Vec::from_iter(driver.sockets.iter().filter_map(|folder| {
        Some((folder.target.strip_prefix("/run/")?, root.unresolved(&folder.path)))
    }));
    let outcome =
        if root.is_this_machine() { run() } else { namespaces::with_run_folder(&sockets, run) };
    let (status, output) = outcome.context("nvidia-smi -r")?;
    // It complains on standard output, with the reason on the second line.
    ensure!(
        status.success(),
        "nvidia-smi -r ended with {status}: {}",
        Vec::from_iter(output.lines().filter(|line| !line.is_empty()).take(2)).join(" ")
    );
    Ok(())
}

/// Reboots in good order, through the machine's init. Returns once that has taken the request.
pub fn reboot(root: &Root) -> Result<()> {
    ensure!(root.is_running_machine(), "the agent's root is not the running machine's");
    match programs::find(root, "systemctl") {
        Some(systemctl) => programs::run(root, &systemctl, &["reboot"]),
        None => {
            let reboot = programs::find(root, "reboot")
                .context("the host has neither systemctl nor reboot")?;
            programs::run(root, &reboot, &[""; 0])
        }
    }
    .map(drop)
}
