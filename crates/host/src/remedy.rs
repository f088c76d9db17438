//! Resets a card, or reboots the machine.

use std::{path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use gpuyard_core::driver::{STAGED_LIBRARIES, STAGED_PROGRAMS};

use crate::{Root, programs};

const RESET_DEADLINE: Duration = Duration::from_secs(180);

/// Nothing may hold the card, NVML included. `staged` is the staged driver, as this process finds it:
/// unlike the host's own folders, that works wherever the driver was installed.
pub fn reset(staged: &Path, address: &str) -> Result<()> {
    let mut command = Command::new(staged.join(STAGED_PROGRAMS).join("nvidia-smi"));
    command
        .args(["-r", "-i", address])
        .env_clear()
        .env("LD_LIBRARY_PATH", staged.join(STAGED_LIBRARIES));
    let (status, output) =
        programs::run_within(command, RESET_DEADLINE, || {}).context("nvidia-smi -r")?;
    // It complains on standard output.
    ensure!(
        status.success(),
        "nvidia-smi -r ended with {status}: {}",
        output.trim().lines().next().unwrap_or_default()
    );
    Ok(())
}

/// In good order, through the machine's init. Returns once that has taken the request.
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
