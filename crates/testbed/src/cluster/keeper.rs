//! The keeper: the one process outside the cluster's namespaces. Every machine dies with it, and
//! with a machine go its processes, mounts and network. Only cgroups and the folder need removing.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::Mode,
    io::Errno,
    process::{
        Pid, PidfdFlags, Signal, kill_process, pidfd_open, set_parent_process_death_signal, setsid,
        umask,
    },
};

use super::{Cluster, cgroups, control_plane, init, pass_through, plan::Plan};
use crate::run::{Run, wait_for};

/// By this file in its folder, a node asks for its own reboot.
pub(super) const REBOOT: &str = "reboot";

/// Makes the cluster's folder, starts the keeper, and waits for every machine to boot.
pub(super) fn launch(cluster: &Cluster, plan: Plan) -> Result<()> {
    ensure!(!cluster.is_up(), "the cluster is up already");
    down(cluster).context("cannot clear what an earlier cluster left")?;
    // sudo keeps a stricter mask, under which the user could not read the lock or the PIDs.
    umask(Mode::WGRP | Mode::WOTH);
    let dir = cluster.dir();
    fs::create_dir_all(dir.join("bin"))?;
    fs::copy("/proc/self/exe", dir.join("bin/xtask"))?;
    plan.save(&dir.join("plan.json"))?;

    let mut keeper = helper(cluster, &plan, &["keep"], &dir.join("keeper.log"))?;
    for machine in machines(&plan) {
        wait_for(&format!("{machine} to boot"), || {
            if keeper.try_wait()?.is_some() || dir.join(machine).join("failed").exists() {
                return Ok(Err(()));
            }
            fs::metadata(dir.join(machine).join("ready")).map(Ok).map_err(Into::into)
        })?
        .or_else(|()| {
            let logs = [dir.join("keeper.log"), dir.join(machine).join("init.log")];
            bail!(
                "{machine} did not boot:\n{}",
                logs.map(|log| fs::read_to_string(log).unwrap_or_default()).concat()
            )
        })?;
    }
    Ok(())
}

/// The cluster gets copies, so that a build or a cleaned cache does not pull anything from under it.
fn adopt_files(dir: &Path, mut plan: Plan) -> Result<()> {
    let adopt = |source: &Path, name: &str| {
        let copy = dir.join(name);
        source
            .canonicalize()
            .and_then(|source| fs::hard_link(source, &copy))
            .or_else(|_| fs::copy(source, &copy).map(drop))
            .with_context(|| format!("cannot copy {}", source.display()))?;
        anyhow::Ok(copy)
    };
    for (name, source) in &plan.programs {
        adopt(source, &format!("bin/{name}"))?;
    }
    plan.images = adopt(&plan.images, "images.tar")?;
    plan.sim.nvml = adopt(&plan.sim.nvml, "nvml.so")?;
    plan.sim.cuda = adopt(&plan.sim.cuda, "cuda.so")?;
    adopt(&plan.sim.tools, "bin/nvidia-persistenced")?;
    adopt(&plan.sim.tools, "bin/nv-fabricmanager")?;
    plan.sim.tools = adopt(&plan.sim.tools, "bin/modprobe")?;
    plan.save(&dir.join("plan.json"))
}

fn machines(plan: &Plan) -> impl Iterator<Item = &str> {
    [control_plane::NAME].into_iter().chain(plan.nodes.iter().map(|node| node.name.as_str()))
}

fn helper(cluster: &Cluster, plan: &Plan, arguments: &[&str], log: &Path) -> Result<Child> {
    let log = File::options().create(true).append(true).open(log)?;
    let mut command = Command::new(cluster.dir().join("bin/xtask"));
    command
        .args(["inside", &cluster.name])
        .args(arguments)
        .current_dir("/")
        .env_clear()
        .env("PATH", init::PATH)
        .env("GOGC", plan.go_gc_percent.to_string());
    Ok(command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?)
}

/// Keeps the machines running until told to stop, or until the owner dies.
pub(super) fn keep(cluster: &Cluster, plan: &Plan) -> Result<()> {
    // Out of reach of the terminal's Ctrl-C, after which there is cleaning up to do.
    setsid()?;
    let dir = cluster.dir();
    let lock = File::create(dir.join("lock"))?;
    lock.lock()?;
    let owner = Pid::from_raw(plan.owner.try_into()?).context("no owner")?;
    let owner = match pidfd_open(owner, PidfdFlags::empty()) {
        Err(Errno::SRCH) => return clear(cluster),
        owner => owner?,
    };
    // From another file system this takes seconds, in which a Ctrl-C must find the keeper there.
    adopt_files(&dir, plan.clone())?;

    let boot = |machine: &str| {
        fs::create_dir_all(dir.join(machine))?;
        helper(cluster, plan, &["isolate", machine], &dir.join(machine).join("init.log"))
    };
    let mut running =
        machines(plan).map(|machine| Ok((machine, boot(machine)?))).collect::<Result<Vec<_>>>()?;
    let mut leased = true;
    while dir.exists() && !dir.join("stop").exists() {
        let mut watched = Vec::from_iter(leased.then(|| PollFd::new(&owner, PollFlags::IN)));
        if poll(&mut watched, Some(&Timespec { tv_sec: 0, tv_nsec: 100_000_000 }))
            .is_ok_and(|ready| ready > 0)
        {
            if plan.lease.exists() {
                break;
            }
            leased = false;
        }
        for (machine, child) in &mut running {
            let [ready, failed] = ["ready", "failed"].map(|name| dir.join(&machine).join(name));
            if fs::remove_file(dir.join(&machine).join(REBOOT)).is_ok() {
                cut_power(cluster, machine)?;
            }
            if child.try_wait()?.is_some() && !failed.exists() {
                // A machine that had booted was reset; one that had not will not do better next time.
                match fs::remove_file(ready) {
                    Ok(()) => *child = boot(machine)?,
                    Err(_) => fs::write(failed, "")?,
                }
            }
        }
    }
    for (_, child) in &mut running {
        child.kill()?;
        child.wait()?;
    }
    clear(cluster)
}

/// Becomes the parent of the machine's PID 1, outside its cgroups and dying with the keeper.
pub(super) fn isolate(cluster: &Cluster, machine: &str) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    unshare(cluster, "--mount --pid --net --uts --ipc --fork --kill-child", &["confine", machine])
}

/// Moves PID 1 into its cgroups, which become the root of a cgroup namespace.
pub(super) fn confine(cluster: &Cluster, machine: &str) -> Result<()> {
    cgroups::join(&cgroup_name(cluster, machine), &cgroup_list(cluster))?;
    unshare(cluster, "--cgroup", &["init", machine])
}

fn unshare(cluster: &Cluster, options: &str, next: &[&str]) -> Result<()> {
    let xtask = cluster.dir().join("bin/xtask");
    pass_through(
        Command::new("unshare")
            .words(options)
            .arg(xtask)
            .args(["inside", &cluster.name])
            .args(next),
    )
}

/// Returns the PID that its init had.
fn cut_power(cluster: &Cluster, node: &str) -> Result<u32> {
    let pid = cluster.init_pid(node)?;
    kill_process(Pid::from_raw(pid.try_into()?).context("no PID")?, Signal::KILL)?;
    cgroups::thaw(&cgroup_name(cluster, node), &cgroup_list(cluster));
    Ok(pid)
}

pub(super) fn reboot(cluster: &Cluster, node: &str) -> Result<()> {
    let before = cut_power(cluster, node)?;
    wait_for(&format!("{node} to boot"), || {
        // The kill takes a moment to reach runc, which can freeze a container until then.
        cgroups::thaw(&cgroup_name(cluster, node), &cgroup_list(cluster));
        ensure!(
            cluster.init_pid(node)? != before && cluster.dir().join(node).join("ready").exists(),
            "see its init.log"
        );
        Ok(())
    })
}

/// Also clears what a crashed keeper left.
pub(super) fn down(cluster: &Cluster) -> Result<()> {
    if let Ok(lock) = File::open(cluster.dir().join("lock")) {
        _ = fs::write(cluster.dir().join("stop"), "");
        lock.lock_shared()?;
    }
    clear(cluster)
}

fn cgroup_name(cluster: &Cluster, machine: &str) -> String {
    format!("gpuyard-{}-{machine}", cluster.name)
}

fn cgroup_list(cluster: &Cluster) -> PathBuf {
    cluster.dir().join("cgroups")
}

fn clear(cluster: &Cluster) -> Result<()> {
    // A cgroup goes only once its processes have, so this also waits for the machines.
    wait_for("the machines to stop", || cgroups::remove(&cgroup_list(cluster)))?;
    if cluster.dir().exists() {
        fs::remove_dir_all(cluster.dir())?;
    }
    Ok(())
}
