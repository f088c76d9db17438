//! Whole-GPU pods and shares that come and go quickly, and want the same cards.

use anyhow::{Result, ensure};
use serde_json::json;
use testbed::{
    cluster::{Cluster, Containerd, Options},
    run::wait_for,
};

use crate::support::{Steps, container, list, pod_with, workload};

/// `GPUYARD_PODS` sets the number of each Job's pods.
#[test]
fn no_whole_pod_fails_because_of_shares() -> Result<()> {
    let pods = std::env::var("GPUYARD_PODS").map_or(Ok(30), |pods| pods.parse())?;
    let cluster = Cluster::named("test-contention")?
        .start(&Options::new(Containerd::V2, &["t4*8", "t4*2"]))?;
    cluster.install_for_shares("")?;
    let failures = race(&cluster, pods, "gpuyard")?;
    ensure!(failures.is_empty(), "{failures}");
    // The default scheduler stands for any other, and for the time that the webhook is down.
    cluster.set_policy(json!({ "scheduling": { "wholeGpus": false } }))?;
    let failures = race(&cluster, pods, "default-scheduler")?;
    // The kubelet may report a count that has just become too high, which nobody can prevent.
    ensure!(failures.lines().count() <= 1 + pods / 500, "{failures}");
    cluster.end();
    Ok(())
}

/// Gives a line for each pod that has failed.
fn race(cluster: &Cluster, pods: usize, scheduler: &str) -> Result<String> {
    let job = |(name, limits)| {
        let mut pod = pod_with(name, limits);
        container(&mut pod)["command"] = json!(["sh", "-ec", "nvidia-smi -L; sleep 1"]);
        let mut job = workload("Job", &pod);
        for (field, value) in [("completions", pods), ("backoffLimit", pods), ("parallelism", 8)] {
            job["spec"][field] = value.into();
        }
        job
    };
    let asks = [
        ("whole", json!({ "nvidia.com/gpu": 1 })),
        ("share", json!({ "gpuyard.io/gpu-milli": 600 })),
    ];
    cluster.apply(&list(asks.map(job)))?;
    let mut done = 0;
    while done < 2 * pods {
        done = wait_for("more pods to succeed", || {
            let counts = cluster.get("jobs", "{.items[*].status.succeeded}")?;
            let sum = counts.split(' ').filter_map(|count| count.parse::<usize>().ok()).sum();
            ensure!(sum >= (done + 20).min(2 * pods), "{sum} have");
            Ok(sum)
        })?;
    }
    let failures = cluster.get(
        "pods --field-selector status.phase=Failed",
        r#"{range .items[*]}{.metadata.name} {.status.reason} {.status.message}{"\n"}{end}"#,
    )?;
    let schedulers = cluster.get("pods --selector app=whole", "{.items[*].spec.schedulerName}")?;
    // The webhook may be late for a few, and they fall back on the default scheduler.
    ensure!(
        schedulers.split(' ').filter(|&name| name == scheduler).count() > pods / 2,
        "{schedulers}"
    );
    eprintln!(
        "{pods} + {pods} pods have run, with {scheduler} for the whole ones. These have failed: {failures}"
    );
    cluster.delete("jobs --all --cascade=foreground").map(|()| failures)
}
