//! Resets a card or sets its time slice or its MIG mode, or reboots the machine.

use std::{path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use gpuyard_core::{
    driver::files::{Driver, STAGED_LIBRARIES, STAGED_PROGRAMS},
    request::claim::TimeSlice,
};

use crate::{Root, namespaces, programs};

const RESET_DEADLINE: Duration = Duration::from_secs(180);
const SETTING_DEADLINE: Duration = Duration::from_secs(10);

/// `staged` is the host's path of the staged driver: unlike the host's own folders, that works wherever
/// the driver was installed.
fn nvidia_smi(root: &Root, staged: &Path, arguments: &[&str]) -> Command {
    let staged = root.unresolved(staged);
    let mut command = Command::new(staged.join(STAGED_PROGRAMS).join("nvidia-smi"));
    command.args(arguments).env_clear().env("LD_LIBRARY_PATH", staged.join(STAGED_LIBRARIES));
    command
}

/// NVML has no public call for it.
pub fn set_time_slice(root: &Root, staged: &Path, card: &str, slice: TimeSlice) -> Result<()> {
    let number = (slice as u8).to_string();
    let command =
        nvidia_smi(root, staged, &["compute-policy", "-i", card, "--set-timeslice", &number]);
    let (status, output) = programs::run_within(command, SETTING_DEADLINE, || {})
        .context("nvidia-smi compute-policy")?;
    ensure!(status.success(), "cannot set the time slice of {card}: {}", output.trim());
    Ok(())
}

/// Nothing may hold the cards, NVML included.
pub fn reset(root: &Root, driver: &Driver, staged: &Path, addresses: &[&str]) -> Result<()> {
    run_on_idle_cards(root, driver, staged, &["-r", "-i", &addresses.join(",")])
}

/// Likewise. On Ampere, the new mode may be left pending until a reset.
pub fn set_mig_mode(
    root: &Root,
    driver: &Driver,
    staged: &Path,
    address: &str,
    is_on: bool,
) -> Result<()> {
    run_on_idle_cards(root, driver, staged, &["-i", address, "-mig", if is_on { "1" } else { "0" }])
}

fn run_on_idle_cards(
    root: &Root,
    driver: &Driver,
    staged: &Path,
    arguments: &[&str],
) -> Result<()> {
    let command = nvidia_smi(root, staged, arguments);
    let name = if arguments.contains(&"-mig") { "nvidia-smi -mig" } else { "nvidia-smi -r" };
    let run = || programs::run_within(command, RESET_DEADLINE, || {});
    // It asks the persistence daemon and Fabric Manager to let go, and finds them in its own /var/run.
    let sockets = Vec::from_iter(driver.sockets.iter().filter_map(|folder| {
        Some((folder.target.strip_prefix("/run/")?, root.unresolved(&folder.path)))
    }));
    let outcome =
        if root.is_this_machine() { run() } else { namespaces::with_run_folder(&sockets, run) };
    let (status, output) = outcome.context(name)?;
    // It complains on standard output, with the reason on the second line.
    ensure!(
        status.success(),
        "{name} ended with {status}: {}",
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
