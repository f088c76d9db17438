//! `why` and `doctor --fix`. These are steps of other stories, whose clusters they use.

use anyhow::Result;
use serde_json::json;
use testbed::{
    cluster::Cluster,
    run::{Run, wait_for},
};

use crate::support::{Steps, container, eventually, list, pod, pod_with, workload};

/// node1 has a card that is held whole, one with a share, and a faulty one. node2's is idle.
pub(crate) fn why_explains_each_pod(cluster: &Cluster) -> Result<()> {
    cluster.kubectl().words("taint node node2 team=other:NoSchedule").read()?;
    let mut shadowed = pod_with("shadowed", json!({ "gpuyard.io/gpu-memory": 1024 }));
    container(&mut shadowed)["env"] =
        json!([{ "name": "LD_LIBRARY_PATH", "value": "/usr/local/cuda/compat" }]);
    container(&mut shadowed)["command"][2] =
        "echo Error 803: system has unsupported display driver / cuda driver combination; false"
            .into();
    cluster.apply(&list([pod("plain", 0), pod("one", 1), pod("nine", 9), shadowed]))?;
    cluster.kubectl().words("create quota gpus --hard requests.nvidia.com/gpu=1").read()?;
    cluster.wait_until("quota/gpus", r"{.status.hard.requests\.nvidia\.com/gpu}", "1")?;
    cluster.apply(&workload("Deployment", &pod("over", 1)))?;
    for (pod, part) in [
        ("notebook", "[share-exhausted]"),
        ("train", "Nothing about GPUs stands in its way"),
        ("plain", "[gpu-not-requested]"),
        ("one", "Seen:  node1: GPU 2"),
        ("one", "node2 has room, but the pod does not tolerate its taint team:NoSchedule"),
        ("nine", "[request-fits-no-node]"),
        ("shadowed", "its LD_LIBRARY_PATH is /usr/local/cuda/compat"),
        ("deployment/over", "[gpu-quota-exceeded]"),
        ("absent", "there is no pod absent"),
    ] {
        eventually(part, || cluster.diagnose(&format!("why {pod}")))?;
    }
    cluster.delete("deployment/over quota/gpus")?;
    let pair = pod_with("pair", json!({ "nvidia.com/gpu": 2, "nvidia.com/gpumem": 14000 }));
    wait_for("the quota to go", || cluster.apply(&pair))?;
    eventually("held by default/", || cluster.diagnose("why pair"))
}

/// On a node that has booted with no agent, and so has neither `nvidia-uvm` nor device nodes.
pub(crate) fn doctor_fixes_the_driver(cluster: &Cluster) -> Result<()> {
    let script = "modprobe -r nvidia; echo y | gpuyard doctor --fix 2>&1 || true";
    let report = cluster.on_node("node1", script)?;
    let has =
        |link: &str| report.lines().any(|line| line.split_whitespace().take(2).eq([link, "ok"]));
    assert!(report.contains("- load the module nvidia") && has("cuda"), "{report}");

    let script = "modprobe -r nvidia; card=/sys/bus/pci/devices/0000:1a:00.0; ln -s nouveau $card/driver
        printf '#!/bin/sh\\necho $1 >/run/rebuilt' >/usr/local/sbin/update-initramfs; chmod +x /usr/local/sbin/update-initramfs
        gpuyard doctor --fix --yes >/dev/null 2>&1 || cat /run/rebuilt /etc/modprobe.d/gpuyard-blacklist.conf
        rm $card/driver; modprobe nvidia";
    assert!(cluster.on_node("node1", script)?.starts_with("-u\nblacklist nouveau\n"));
    Ok(())
}
