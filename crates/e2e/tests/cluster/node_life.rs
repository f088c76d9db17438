//! What the agent makes of its node: labels, topology, policy, and a driver that comes and goes.

use anyhow::Result;
use gpuyard_sim::{install::Layout, machine::DEFAULT_DRIVER};
use serde_json::json;
use testbed::{
    cluster::{Cluster, Containerd, Options},
    run::Run,
};

use crate::support::{ALLOCATABLE, Steps, assert_fails, eventually, pod};

#[test]
fn a_node_is_described_and_heals() -> Result<()> {
    let cluster =
        Cluster::named("test-node")?.start(&Options::new(Containerd::V2, &["h100*8", "none"]))?;
    // Leftovers of another stack, and a taint of the admin's own.
    cluster.apply(&json!({ "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": { "name": "nvidia" }, "handler": "nvidia" }))?;
    cluster.kubectl().words("taint node node2 special=yes:NoExecute").read()?;
    // On the libraries' own file system, so that they are staged by hard link.
    cluster.install_chart("--set stateDir=/usr/local/state,controller.enabled=false")?;
    assert_eq!(cluster.get("runtimeclass/nvidia", "{.handler}")?, "nvidia");
    assert_eq!(
        cluster.on_node("node1", "stat -c %h /usr/local/state/driver/lib64/libcuda.so.1")?,
        "2"
    );

    a_node_without_gpus_is_left_alone(&cluster)?;
    labels_are_written_and_restored(&cluster)?;
    device_nodes_are_made(&cluster)?;
    a_pod_gets_neighbouring_cards(&cluster)?;
    extra_devices_follow_the_policy(&cluster)?;
    a_leftover_default_runtime_is_reported(&cluster)?;
    a_broken_driver_is_named_and_recovers(&cluster)?;
    assert_eq!(
        cluster.get(
            "--namespace gpuyard pods",
            "{.items[*].status.containerStatuses[0].restartCount}"
        )?,
        "0 0"
    );
    cluster.end();
    Ok(())
}

fn a_node_without_gpus_is_left_alone(cluster: &Cluster) -> Result<()> {
    let node = cluster.json("node/node2")?.to_string();
    assert!(!node.contains("nvidia.com") && !node.contains("GpuDriverReady"), "{node}");
    assert_eq!(cluster.get("gpunodes", "{.items[*].metadata.name}")?, "node1");
    cluster.on_node("node2", "test ! -e /usr/local/state").map(drop)
}

fn labels_are_written_and_restored(cluster: &Cluster) -> Result<()> {
    let selector = "nvidia.com/gpu.present=true,nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3,nvidia.com/gpu.count=8,\
                    nvidia.com/gpu.family=hopper,nvidia.com/gpu.mode=compute,nvidia.com/cuda.runtime-version.full=13.0";
    let selected = || {
        cluster.wait_until(
            &format!("nodes --selector {selector}"),
            "{.items[*].metadata.name}",
            "node1",
        )
    };
    selected()?;
    cluster
        .kubectl()
        .words("label node node1 --overwrite nvidia.com/gpu.count=1 nvidia.com/gpu.family-")
        .read()?;
    cluster.delete("gpunode/node1 --wait=false")?;
    selected()?;
    cluster.wait_until("gpunode/node1", "{.status.cards[*].numaNode}", "0 0 0 0 1 1 1 1")?;
    assert_eq!(cluster.get("gpunode/node1", "{.status.cards[*].minor}")?, "1 2 3 4 5 6 7 0");

    let checkpoint = cluster
        .on_node("node1", "cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")?;
    assert_eq!(checkpoint.matches("GPU-").count(), 8);
    Ok(())
}

/// The node booted with neither `nvidia-uvm` nor any device node.
fn device_nodes_are_made(cluster: &Cluster) -> Result<()> {
    let script = "uvm=$(sed -n 's/ nvidia-uvm$//p' /proc/devices); stat -Lc '%F %a' /dev/char/$uvm:0; realpath /dev/char/195:7 /dev/char/$uvm:1";
    assert_eq!(
        cluster.on_node("node1", script)?,
        "character special file 666\n/dev/nvidia7\n/dev/nvidia-uvm-tools"
    );
    Ok(())
}

fn a_pod_gets_neighbouring_cards(cluster: &Cluster) -> Result<()> {
    let all = cluster.get("gpunode/node1", "{.status.cards[*].uuid}")?;
    let all: Vec<_> = all.split(' ').collect();
    // One card breaks the first switch's pair, and with it the first socket's four.
    for (name, cards) in [("one", 0..1), ("four", 4..8), ("two", 2..4)] {
        cluster.run_pod(&pod(name, cards.len() as u32))?;
        assert_eq!(cluster.cards_of(name)?, all[cards]);
    }
    let checkpoint = cluster
        .on_node("node1", "cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")?;
    assert!(
        checkpoint.contains(r#""DeviceIDs":{"1":["#),
        "the kubelet knows no NUMA node: {checkpoint}"
    );
    Ok(())
}

fn extra_devices_follow_the_policy(cluster: &Cluster) -> Result<()> {
    cluster.on_node("node1", "mkdir /dev/infiniband; mknod /dev/infiniband/uverbs0 c 2997 0")?;
    let extras = "find /dev -name 'uverbs*' -o -name 'channel*' | sort";
    cluster.run_pod(&pod("plain", 1))?;
    assert_eq!(cluster.in_pod("plain", extras)?, "");
    cluster.delete("pods --all")?;

    let set = |list| cluster.set_policy(json!({ "extraDevices": list }));
    assert_fails(set(json!(["ethernet"])), "Unsupported value");
    set(json!(["infiniband", "imex", "gdrcopy"]))?;
    cluster.wait_until(
        "gpunode/node1",
        "{.status.findings[*].evidence}",
        "this host has no Gdrcopy device",
    )?;
    cluster.run_pod(&pod("rdma", 1))?;
    assert_eq!(
        cluster.in_pod("rdma", extras)?,
        "/dev/infiniband/uverbs0\n/dev/nvidia-caps-imex-channels/channel0"
    );
    set(json!([]))?;
    cluster.delete("pod/rdma")
}

/// containerd is not restarted, so it never runs the absent program.
fn a_leftover_default_runtime_is_reported(cluster: &Cluster) -> Result<()> {
    let edit = r#"cd /etc/containerd; cp config.toml clean
        echo 'containerd.default_runtime_name = "nvidia"' >>config.toml
        echo 'containerd.runtimes.nvidia.options.BinaryName = "/opt/toolkit/nvidia-container-runtime"' >>config.toml"#;
    cluster.on_node("node1", edit)?;
    eventually("leftover-default-runtime-after-uninstall", || cluster.condition("DriverReady"))?;
    cluster.on_node("node1", "cd /etc/containerd; mv clean config.toml")?;
    cluster.wait_until("gpunode/node1", "{.status.findings[*].cause}", "")
}

fn a_broken_driver_is_named_and_recovers(cluster: &Cluster) -> Result<()> {
    cluster.on_node("node1", "rm /usr/lib/x86_64-linux-gnu/libcuda.so*; nvidia-smi -L")?;
    cluster.condition("LibcudaMissingOnHost")?;
    cluster.install_driver("node1", DEFAULT_DRIVER, Layout::Ubuntu)?;
    cluster.condition("DriverReady")?;
    cluster.on_node("node1", "rm /usr/lib/x86_64-linux-gnu/libcuda.so*; nvidia-smi -L")?;
    assert!(
        cluster
            .condition("LibcudaMissingOnHost")?
            .starts_with("libcuda.so.1 is missing on this host")
    );
    cluster.wait_until("node/node1", ALLOCATABLE, "0")?;
    cluster.apply(&pod("waiting", 8))?;
    for words in ["why waiting", "doctor"] {
        eventually("node1: libcuda.so.1 is missing on this host", || cluster.diagnose(words))?;
    }
    let report = cluster.on_node("node1", "! gpuyard doctor")?;
    assert!(
        report.contains("[libcuda-missing-on-host]") && report.matches("Fix:").count() == 1,
        "{report}"
    );

    // A fresh agent, with no memory of a working driver.
    cluster.install_driver("node1", "none", Layout::Ubuntu)?;
    cluster.on_node("node1", "modprobe -r nvidia")?;
    cluster.condition("DriverNotInstalled")?;
    cluster.on_node("node1", "rm /usr/local/state/ledger.json /run/gpuyard/ledger.json")?;
    cluster.delete("--namespace gpuyard pod --field-selector spec.nodeName=node1")?;
    cluster.wait_until(
        "node/node1",
        r"{.metadata.labels.nvidia\.com/gpu\.count}{.metadata.labels.nvidia\.com/gpu\.present}",
        "true",
    )?;

    // A driver container's files are on another file system, so now they are staged by copy.
    cluster.install_driver("node1", "590.48.01", Layout::Container)?;
    cluster.on_node("node1", "modprobe nvidia")?;
    assert_eq!(cluster.condition("DriverReady")?, "driver 590.48.01 has 8 GPU(s)");
    cluster.on_node(
        "node1",
        "cd /usr/local/state/driver; test $(stat -c %h lib64/libcuda.so.1) = 1",
    )?;
    cluster.running("waiting")?;
    assert_eq!(cluster.in_pod("waiting", "cuda-client")?.lines().count(), 8);
    Ok(())
}
