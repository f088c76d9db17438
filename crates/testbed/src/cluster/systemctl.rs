//! A node's `systemctl`, for the verbs that gpuyard uses. Nodes have no systemd.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, bail, ensure};

use super::{Cluster, keeper};
use crate::run::{Run, wait_for};

pub(super) fn run(cluster: &Cluster, verb: &str, unit: &str) -> Result<()> {
    if verb == "reboot" {
        // By its disk, since the agent that asks has a host name of its own.
        let node = fs::read_to_string("/etc/hostname")?;
        return Ok(fs::write(cluster.dir().join(node).join(keeper::REBOOT), "")?);
    }
    let (daemon, client) = match unit {
        "containerd" => ("containerd", "ctr --connect-timeout 1s version"),
        "docker" => ("dockerd", "docker version"),
        _ => bail!("Unit {unit}.service not found."),
    };
    let pid = || fs::read_to_string(format!("/run/{daemon}.pid")).unwrap_or_default();
    let is_alive = |pid: &str| !pid.is_empty() && Path::new("/proc").join(pid).exists();
    match verb {
        "reset-failed" => {}
        "is-active" => ensure!(is_alive(&pid()), "inactive"),
        "restart" => {
            let old = pid();
            _ = Command::new("sh").args(["-c", "kill $0", &old]).read();
            let new = wait_for("a new process", || {
                Some(pid())
                    .filter(|new| !new.is_empty() && *new != old)
                    .ok_or_else(|| anyhow::anyhow!("none"))
            })?;
            // As for a unit of Type=notify: returns when it serves, or has died.
            wait_for(unit, || {
                if is_alive(&new) {
                    Command::new("env").words(client).read().map(drop)
                } else {
                    Ok(())
                }
            })?;
            ensure!(is_alive(&new), "Job for {unit}.service failed.");
        }
        _ => bail!("a node's systemctl knows only reboot, restart, is-active and reset-failed"),
    }
    Ok(())
}
