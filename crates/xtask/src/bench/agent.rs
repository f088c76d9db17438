//! The agent's memory and its time to a full device list, on a real kubelet with 8 simulated GPUs.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::{driver_start, median, summary};
use crate::{
    build::Profile,
    cluster::{Cluster, Containerd, Options},
    run::{Run, wait_for},
};

const RUNS: usize = 21;
pub(super) const CHECKPOINT: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";

#[derive(Clone, clap::Subcommand)]
pub enum OnNode {
    Memory,
    Starts { kubeconfig: PathBuf },
}

pub(super) fn run() -> Result<()> {
    let options =
        Options { profile: Profile::Dist, ..Options::new(Containerd::V2, &["h100*8", "none"]) };
    let cluster = Cluster::named("bench")?.start(&options)?;
    cluster.install_chart("--set controller.enabled=false")?;
    let measure = |node: &str| {
        let mut command = cluster.xtask_on(node)?;
        command.arg("bench-agent");
        anyhow::Ok(command)
    };
    println!("\nResident memory, 8 GPUs");
    measure("node1")?.arg("memory").run()?;
    println!("Resident memory, no GPU");
    measure("node2")?.arg("memory").run()?;

    // Started by hand from here on, so that the clock can start at exec.
    cluster
        .kubectl()
        .words("--namespace gpuyard delete daemonset gpuyard-agent --cascade=foreground")
        .read()?;
    println!("From exec until the kubelet has stored all 8 devices");
    measure("node1")?.arg("starts").arg(cluster.kubeconfig()).run()?;
    cluster.end();
    Ok(())
}

pub fn on_node(what: OnNode) -> Result<()> {
    match what {
        OnNode::Memory => memory(),
        OnNode::Starts { kubeconfig } => starts(&kubeconfig),
    }
}

pub(super) fn memory() -> Result<()> {
    let (mut processes, mut ours, mut drivers) = (0, 0.0, 0.0);
    for process in fs::read_dir("/proc")?.flatten().map(|entry| entry.path()) {
        if !fs::read_link(process.join("exe")).is_ok_and(|exe| exe.ends_with("gpuyard")) {
            continue;
        }
        processes += 1;
        let mut is_drivers = false;
        for line in fs::read_to_string(process.join("smaps"))?.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["Rss:", kib, _] => {
                    *(if is_drivers { &mut drivers } else { &mut ours }) +=
                        kib.parse::<f64>()? / 1024.0
                }
                [first, ..] if !first.ends_with(':') => {
                    is_drivers = line.contains("libnvidia") || line.contains("libcuda")
                }
                _ => {}
            }
        }
    }
    ensure!(processes > 0, "no agent runs on this node");
    println!(
        "  ours, {processes} process(es)      {ours:6.1} MiB\n  the driver's own         {drivers:6.1} MiB"
    );
    Ok(())
}

fn starts(kubeconfig: &Path) -> Result<()> {
    let time_agent = |forget: bool| {
        if forget {
            fs::remove_file("/var/lib/gpuyard/ledger.json")?;
        }
        // The kubelet replaces its checkpoint for each list that it gets.
        let stamp = || fs::metadata(CHECKPOINT).map(|file| (file.ino(), file.mtime_nsec()));
        let (before, start) = (stamp()?, Instant::now());
        let mut agent = Command::new("gpuyard")
            .words("agent --node-name node1")
            .env("KUBECONFIG", kubeconfig)
            .stderr(Stdio::null())
            .spawn()?;
        while stamp()? == before && start.elapsed() < Duration::from_secs(10) {
            sleep(Duration::from_micros(200));
        }
        let time = start.elapsed();
        let devices = fs::read_to_string(CHECKPOINT)?.matches("GPU-").count();
        let saved = wait_for("the ledger", || Ok(fs::metadata("/var/lib/gpuyard/ledger.json")?));
        // Lets it finish starting, so that the next run has the machine to itself.
        sleep(Duration::from_millis(500));
        agent.kill()?;
        agent.wait()?;
        ensure!(devices == 8 && stamp()? != before, "the kubelet got no full list");
        saved.map(|_| time)
    };
    let repeat =
        |time: &dyn Fn() -> Result<Duration>| (0..RUNS).map(|_| time()).collect::<Result<Vec<_>>>();

    let (mut warm, mut cold, mut driver) =
        (repeat(&|| time_agent(false))?, repeat(&|| time_agent(true))?, repeat(&driver_start)?);
    println!("  after a restart          {}", summary(&mut warm));
    println!("  with no ledger           {}", summary(&mut cold));
    println!("    the driver's own       {}", summary(&mut driver));
    println!(
        "    ours                   {:6.1} ms",
        median(&mut cold).saturating_sub(median(&mut driver)).as_secs_f64() * 1e3
    );
    Ok(())
}
