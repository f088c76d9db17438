//! The limiter in pods. These are steps of the stories in `shares`, whose pods they use.

use anyhow::{Result, ensure};
use serde_json::json;
use testbed::{cluster::Cluster, image, run::wait_for};

use crate::{
    shares::hold_the_agent,
    support::{Steps, container, eventually, pod_with},
};

pub(crate) fn memory_is_capped(cluster: &Cluster) -> Result<()> {
    let script = "env -i cuda-client linear=2000 hold >/tmp/first 2>&1 & until grep -q ok /tmp/first; do sleep 0.1; done";
    cluster.in_pod("three-a", script)?;
    assert!(cluster.in_pod("three-a", "nvidia-smi")?.contains("Memory: 2526 MiB / 3072 MiB"));
    assert_eq!(
        cluster.in_pod("three-a", "env -i cuda-client info linear=32")?,
        "info: 20 of 3072 MiB free\nlinear=32: cuMemAlloc_v2 gave 2"
    );
    assert_eq!(cluster.in_pod("three-b", "cuda-client linear=2500")?, "linear=2500: ok");
    assert_eq!(cluster.in_pod("whole", "cuda-client linear=14000")?, "linear=14000: ok");
    cluster.in_pod("three-a", "killall -KILL cuda-client").map(drop)
}

pub(crate) fn an_overrun_is_reported_and_evicted(cluster: &Cluster) -> Result<()> {
    let uid = cluster.get("pod/three-c", "{.metadata.uid}")?;
    // Code passes no allocator.
    cluster.in_pod("three-c", "cuda-client module=3000 hold >/dev/null 2>&1 &")?;
    eventually("three-c container main holds 3526 MiB", || {
        cluster.get(
            "events --field-selector reason=GpuShareOverrun",
            "{.items[*]['involvedObject.name','message']}",
        )
    })?;
    cluster.set_policy(json!({ "sharing": { "evictOverruns": true } }))?;
    wait_for("the pod and its folder to go", || {
        cluster.on_node("node1", &format!("test ! -e /run/gpuyard/shares/{uid}"))
    })?;
    cluster.running("three-d")
}

pub(crate) fn launches_are_paced(cluster: &Cluster) -> Result<()> {
    let mut pod =
        pod_with("paced", json!({ "gpuyard.io/gpu-memory": 2048, "gpuyard.io/gpu-compute": 10 }));
    container(&mut pod)["image"] = image::WORKLOAD_RHEL.into();
    pod["spec"]["securityContext"] = json!({ "runAsUser": 1000 });
    cluster.run_pod(&pod)?;
    let percent = || {
        let output = cluster.in_pod("paced", "cuda-client burn=1400,4")?;
        anyhow::Ok(output.trim_start_matches("burn=1400,4: ").trim_end_matches('%').parse::<f64>()?)
    };
    wait_for("it to be held back", || {
        let percent = percent()?;
        ensure!((5.0..20.0).contains(&percent), "it ran at {percent}%");
        Ok(())
    })?;
    hold_the_agent(cluster, true)?;
    let free = percent()?;
    ensure!(free > 30.0, "without the agent it ran at {free}%");
    Ok(())
}
