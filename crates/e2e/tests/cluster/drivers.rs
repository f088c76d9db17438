//! Nodes with no driver, and the stand-in for NVIDIA's driver image.

use anyhow::Result;
use gpuyard_sim::machine::DEFAULT_DRIVER;
use serde_json::json;
use testbed::{
    cluster::{Cluster, Containerd, Options},
    image::{self, BAD_DRIVER, NEWER_DRIVER},
    run::{Run, wait_for},
};

use crate::support::{ALLOCATABLE, Steps, eventually, pod, pod_with, workload};

const DRIVERS: &str = "--namespace gpuyard pods --selector gpuyard.io/driver";
const ROLLOUT: &str = r#"{.status.conditions[?(@.type=="DriversCurrent")].reason}"#;

#[test]
fn bare_nodes_get_a_driver_and_change_it() -> Result<()> {
    let options = Options {
        late: vec!["node3".into()],
        ..Options::new(Containerd::V2, &["bare:t4*1", "bare:t4*1", "bare:t4*2", "none"])
    };
    let cluster = Cluster::named("test-drivers")?.start(&options)?;
    cluster.install_chart("--set controller.replicas=1")?;

    a_node_joins(&cluster)?;
    an_upgrade_outlasts_the_controller(&cluster)?;
    a_bad_version_stops_at_one_node(&cluster)?;
    a_deleted_driver_pod_comes_back(&cluster)?;

    cluster.helm().words("uninstall gpuyard --wait").read()?;
    for node in ["node1", "node2"] {
        assert_eq!(cluster.traces(node)?, [""; 0]);
        wait_for("the driver to go", || {
            cluster.on_node(node, "test ! -e /proc/driver/nvidia -a ! -e /run/nvidia/driver/usr")
        })?;
    }
    // The node that has a GPU pod keeps its driver.
    assert_eq!(cluster.traces("node3")?, ["gpuyard.io/driver"]);
    cluster.in_pod("deployment/busy", "cuda-client")?;
    cluster.end();
    Ok(())
}

fn a_node_joins(cluster: &Cluster) -> Result<()> {
    cluster.apply(&pod("waiting", 2))?;
    cluster.on_node(
        "node3",
        "for bus in 1a 21; do ln -s ../nouveau /sys/bus/pci/devices/0000:$bus:00.0/driver; done; touch /run/display",
    )?;
    cluster.join("node3")?;
    eventually("nouveau cannot be unloaded: modprobe: FATAL: Module nouveau is in use", || {
        cluster.get("gpunode/node3", "{.status.findings[*].evidence}")
    })?;
    assert_eq!(cluster.get("gpunode/node3", "{.spec.driver}")?, "");

    cluster.on_node("node3", "rm /run/display")?;
    cluster.running("waiting")?;
    assert_eq!(cluster.in_pod("waiting", "cuda-client")?.lines().count(), 2);
    // Linked from the container's layer, not copied.
    cluster
        .on_node("node3", "test $(stat -c %h /var/lib/gpuyard/driver/lib64/libcuda.so.1) = 2")?;
    cluster.policy_is("NodesReady")?;
    assert_eq!(cluster.get("gpupolicy/default", "{.status.nodes}")?, "3/3");

    let on_cpu_node = cluster.get(
        "--namespace gpuyard pods --field-selector spec.nodeName=node4",
        "{.items[*].metadata.name}",
    )?;
    assert!(
        !on_cpu_node.contains("driver") && cluster.traces("node4")?.is_empty(),
        "{on_cpu_node}"
    );
    Ok(())
}

fn an_upgrade_outlasts_the_controller(cluster: &Cluster) -> Result<()> {
    let mut plain = pod("plain", 0);
    plain["spec"]["nodeName"] = "node1".into();
    let mut guarded = pod_with("guarded", json!({ "nvidia.com/gpu": "0.5" }));
    guarded["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": "node2" });
    cluster.run_pod(&plain)?;
    cluster.run_pod(&guarded)?;
    cluster
        .kubectl()
        .words("create poddisruptionbudget guard --selector app=guarded --min-available 1")
        .read()?;

    cluster.set_policy(json!({ "driver": { "version": NEWER_DRIVER } }))?;
    // The budget holds the second node, and with it all that come later.
    cluster.wait_until(
        "gpunodes",
        "{.items[*].status.installation.phase}",
        "Ready Draining Ready",
    )?;
    assert_eq!(cluster.get("gpunode/node2", "{.status.driverVersion}")?, DEFAULT_DRIVER);
    cluster.wait_until("node/node2", ALLOCATABLE, "0")?;
    cluster.in_pod("guarded", "cuda-client")?;
    cluster.delete("--namespace gpuyard pod --selector app.kubernetes.io/component=controller")?;
    cluster.delete("poddisruptionbudget guard")?;

    cluster.policy_is("DriversCurrent")?;
    cluster.wait_until("gpunodes", "{..driverVersion}", &[NEWER_DRIVER; 3].join(" "))?;
    assert_eq!(cluster.get("pods", "{.items[*].metadata.name}")?, "plain");
    // No container found its predecessor's modules in use.
    assert_eq!(
        cluster.get(DRIVERS, "{.items[*].status.containerStatuses[0].restartCount}")?,
        "0 0 0"
    );
    let image = format!("{}:{NEWER_DRIVER}-ubuntu24.04", image::DRIVER);
    cluster.wait_until(
        "--namespace gpuyard daemonsets --selector gpuyard.io/driver",
        "{..image}",
        &image,
    )
}

fn a_bad_version_stops_at_one_node(cluster: &Cluster) -> Result<()> {
    cluster.run_pod(&pod("bystander", 2))?;
    cluster.set_policy(json!({ "driver": { "version": BAD_DRIVER }, "maxUnavailable": 3 }))?;
    cluster.wait_until("gpupolicy/default", ROLLOUT, "Halted")?;
    // It is the node whose agent first heard of the policy.
    let failed = cluster.get("gpunodes", "{.items[?(@.status.offered==0)].metadata.name}")?;
    assert!(["node1", "node2", "node3"].contains(&&*failed), "{failed}");
    eventually("do not build for this kernel", || {
        cluster.get(&format!("node/{failed}"), "{.status.conditions[*].message}")
    })?;

    cluster.set_policy(json!({ "driver": { "version": NEWER_DRIVER } }))?;
    cluster.policy_is("DriversCurrent")?;
    cluster.wait_until("gpunodes", "{.items[*].status.offered}", "1 1 2")?;
    if failed != "node3" {
        cluster.in_pod("bystander", "cuda-client")?;
    }
    Ok(())
}

/// Its successor can load only once the agent and the GPU pods have let go.
fn a_deleted_driver_pod_comes_back(cluster: &Cluster) -> Result<()> {
    cluster.delete("pod/bystander --ignore-not-found")?;
    let mut busy = pod("busy", 2);
    busy["spec"]["containers"][0]["command"] = json!(["cuda-client", "hold"]);
    cluster.apply(&workload("Deployment", &busy))?;
    let ready = || cluster.kubectl().words("rollout status deployment/busy --timeout 3m").read();
    let before = ready().and_then(|_| cluster.get("pods --selector app=busy", "{..uid}"))?;
    // Until the old container's files have gone too.
    cluster
        .kubectl()
        .words("create poddisruptionbudget guard --selector app=busy --min-available 1")
        .read()?;
    cluster.delete(&format!("{DRIVERS} --field-selector spec.nodeName=node3"))?;
    cluster.wait_until(
        "gpunode/node3",
        "{.status.findings[0].cause} {.status.installation.phase}",
        "libnvidia-ml-missing-on-host Draining",
    )?;
    cluster.delete("poddisruptionbudget guard")?;
    cluster.policy_is("DriversCurrent")?;
    ready()?;
    assert_ne!(cluster.get("pods --selector app=busy", "{..uid}")?, before);
    Ok(())
}
