//! The agent's memory and its time to a full device list, on a real kubelet with 8 simulated GPUs.

use std::{
    fs,
    io::{Read, Write},
    net::{IpAddr, TcpStream},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::json;
use testbed::{
    build::Profile,
    cluster::{Cluster, Containerd, Lease, Options},
    image,
    run::{Run, wait_for},
};

use super::{driver_start, median, summary};

const RUNS: usize = 21;
const SHARES: usize = 80;
pub(super) const CHECKPOINT: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";

#[derive(Clone, clap::Subcommand)]
pub enum OnNode {
    Memory,
    Idle { address: IpAddr },
    Starts { kubeconfig: PathBuf },
}

pub(super) fn run() -> Result<()> {
    // Each on a fresh cluster: the kubelet is busy long after 80 pods have gone.
    time_starts()?;
    weigh()
}

fn start() -> Result<Lease> {
    let options =
        Options { profile: Profile::Dist, ..Options::new(Containerd::V2, &["h100*8", "none"]) };
    Cluster::named("bench")?.start(&options)
}

fn measure(cluster: &Cluster, node: &str) -> Result<Command> {
    let mut command = cluster.xtask_on(node)?;
    command.arg("bench-agent");
    Ok(command)
}

fn time_starts() -> Result<()> {
    let cluster = start()?;
    cluster.install_chart("--set controller.enabled=false")?;
    println!("\nResident memory, no GPU");
    measure(&cluster, "node2")?.arg("memory").run()?;
    // Started by hand from here on, so that the clock can start at exec.
    cluster
        .kubectl()
        .words("--namespace gpuyard delete daemonset gpuyard-agent --cascade=foreground")
        .read()?;
    println!("From exec until the kubelet has stored all 8 devices");
    measure(&cluster, "node1")?.arg("starts").arg(cluster.kubeconfig()).run()?;
    cluster.end();
    Ok(())
}

fn weigh() -> Result<()> {
    let cluster = start()?;
    cluster.install_for_shares("--set controller.replicas=1")?;
    let limits = json!({ "gpuyard.io/gpu-milli": 100 });
    let container = json!({ "name": "main", "image": image::WORKLOAD, "command": ["cuda-client", "hold"], "resources": { "limits": limits } });
    let labels = json!({ "app": "share" });
    let template = json!({ "metadata": { "labels": labels }, "spec": { "terminationGracePeriodSeconds": 0, "containers": [container] } });
    let spec =
        json!({ "replicas": SHARES, "selector": { "matchLabels": labels }, "template": template });
    let shares = json!({ "apiVersion": "apps/v1", "kind": "Deployment", "metadata": { "name": "shares" }, "spec": spec });
    cluster.kubectl().words("apply -f -").feed(&shares.to_string())?;
    cluster.kubectl().words("rollout status --timeout 10m deployment/shares").read()?;
    let agent = cluster.get("--namespace gpuyard pods --selector app.kubernetes.io/component=agent --field-selector spec.nodeName=node1", "{.items[0].status.podIP}")?;
    println!("With 8 GPUs and {SHARES} shares, each holding a context");
    measure(&cluster, "node1")?.args(["idle", &agent]).run()?;
    measure(&cluster, "node1")?.arg("memory").run()?;
    cluster.end();
    Ok(())
}

pub fn on_node(what: OnNode) -> Result<()> {
    match what {
        OnNode::Memory => memory(),
        OnNode::Idle { address } => idle(address),
        OnNode::Starts { kubeconfig } => starts(&kubeconfig),
    }
}

/// The agent and its worker.
fn agent_processes() -> Result<Vec<PathBuf>> {
    let is_agents = |process: &PathBuf| {
        fs::read_link(process.join("exe")).is_ok_and(|exe| exe.ends_with("gpuyard"))
            && fs::read_to_string(process.join("cmdline"))
                .is_ok_and(|words| !words.contains("controller"))
    };
    Ok(fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(is_agents).collect())
}

fn cpu_time() -> Result<Duration> {
    let mut nanos = 0;
    for process in agent_processes()? {
        for thread in fs::read_dir(process.join("task"))? {
            let times = fs::read_to_string(thread?.path().join("schedstat"))?;
            nanos += times.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
    }
    Ok(Duration::from_nanos(nanos))
}

fn idle(agent: IpAddr) -> Result<()> {
    const WATCHED: Duration = Duration::from_secs(60);
    let scrape = || {
        let (start, mut text) = (Instant::now(), String::new());
        let mut socket = TcpStream::connect((agent, 9400))?;
        socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        socket.read_to_string(&mut text)?;
        let time = start.elapsed();
        let shares = text.lines().filter(|line| {
            line.starts_with("gpuyard_container_memory_used") && !line.ends_with(" 0")
        });
        ensure!(shares.count() == SHARES, "some shares use no memory yet");
        Ok(time)
    };
    wait_for("every share in the metrics", scrape)?;
    // For the pods' last changes to arrive.
    sleep(Duration::from_secs(15));
    let before = cpu_time()?;
    sleep(WATCHED);
    let percent = 100.0 * cpu_time()?.saturating_sub(before).div_duration_f64(WATCHED);
    println!("  idle CPU                 {percent:6.2}% of a core");
    println!(
        "  a scrape                 {}",
        summary(&mut (0..201).map(|_| scrape()).collect::<Result<Vec<_>>>()?)
    );
    Ok(())
}

pub(super) fn memory() -> Result<()> {
    let (mut processes, mut ours, mut anonymous, mut drivers) = (0, 0.0, 0.0, 0.0);
    for process in agent_processes()? {
        processes += 1;
        let mut is_drivers = false;
        for line in fs::read_to_string(process.join("smaps"))?.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["Rss:", kib, _] => {
                    *(if is_drivers { &mut drivers } else { &mut ours }) +=
                        kib.parse::<f64>()? / 1024.0
                }
                ["Anonymous:", kib, _] if !is_drivers => anonymous += kib.parse::<f64>()? / 1024.0,
                [first, ..] if !first.ends_with(':') => {
                    is_drivers = line.contains("libnvidia") || line.contains("libcuda")
                }
                _ => {}
            }
        }
    }
    ensure!(processes > 0, "no agent runs on this node");
    println!(
        "  ours, {processes} process(es)      {ours:6.1} MiB, of which {anonymous:.1} are anonymous\n  the driver's own         {drivers:6.1} MiB"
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
