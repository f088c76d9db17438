//! What DRA costs on a real kubelet with 8 simulated GPUs, and how soon the slice follows a fault.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use testbed::{
    build::Profile,
    cluster::{Cluster, Containerd, Options},
    image,
    run::{Run, wait_for},
};

use super::summary;

const RUNS: usize = 21;
const SLICE: &str = "resourceslice/node1-gpu.nvidia.com";

pub(super) fn run() -> Result<()> {
    let options =
        Options { profile: Profile::Dist, dra: true, ..Options::new(Containerd::V2, &["h100*8"]) };
    let cluster = Cluster::named("bench")?.start(&options)?;
    cluster.install_for_shares("--set controller.replicas=1")?;
    let weigh = |title: &str| {
        println!("Resident memory {title}");
        cluster.xtask_on("node1")?.words("bench-agent memory").run()
    };
    (0..RUNS).try_for_each(|_| run_a_pod(&cluster))?;
    weigh(&format!("after {RUNS} pods, with the device plugin"))?;

    cluster
        .kubectl()
        .words(r#"patch gpupolicy default --type merge --patch {"spec":{"dra":true}}"#)
        .read()?;
    wait_for("all cards", || devices_are(&cluster, 8))?;
    let version = || cluster.get(SLICE, "{.metadata.resourceVersion}");
    let (before, mut times, mut spent) = (version()?, Vec::new(), Duration::ZERO);
    for _ in 0..RUNS {
        run_a_pod(&cluster)?;
        let total = spent_preparing(&cluster)?;
        times.push(total - std::mem::replace(&mut spent, total));
    }
    weigh("after as many more, with DRA")?;
    println!("Preparing a whole card     {}", summary(&mut times));
    sleep(Duration::from_secs(60));
    println!("The slice was rewritten:   {}", version()? != before);

    let time_fault = |card: usize| {
        let start = Instant::now();
        cluster.fault("node1", &card.to_string(), "xid=79")?;
        while devices_are(&cluster, 7 - card).is_err() {
            ensure!(start.elapsed().as_secs() < 30, "the card stays in its slice");
        }
        Ok(start.elapsed())
    };
    println!(
        "From a fault to the slice  {}",
        summary(&mut (0..7).map(time_fault).collect::<Result<Vec<_>>>()?)
    );
    cluster.end();
    Ok(())
}

fn devices_are(cluster: &Cluster, count: usize) -> Result<()> {
    let names = cluster.get(SLICE, "{..devices[*].name}")?;
    ensure!(names.split(' ').count() == count, "it has {names}");
    Ok(())
}

fn run_a_pod(cluster: &Cluster) -> Result<()> {
    let container = json!({ "name": "main", "image": image::WORKLOAD, "command": ["true"], "resources": { "limits": { "nvidia.com/gpu": 1 } } });
    let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "one" }, "spec": { "restartPolicy": "Never", "containers": [container] } });
    cluster.kubectl().words("create -f -").feed(&pod.to_string())?;
    cluster.wait_until("pod/one", "{.status.phase}", "Succeeded")?;
    cluster.kubectl().words("delete pod one").read().map(drop)
}

/// By the kubelet's own clock, over all its calls.
fn spent_preparing(cluster: &Cluster) -> Result<Duration> {
    let metrics = cluster.kubectl().words("get --raw /api/v1/nodes/node1/proxy/metrics").read()?;
    let is_it = |line: &&str| {
        line.starts_with("dra_grpc_operations_duration_seconds_sum")
            && line.contains("/NodePrepareResources")
    };
    let (_, seconds) = metrics
        .lines()
        .find(is_it)
        .and_then(|line| line.rsplit_once(' '))
        .context("the kubelet has prepared nothing")?;
    Ok(Duration::from_secs_f64(seconds.parse()?))
}
