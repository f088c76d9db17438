//! MIG instances that gpuyard makes: for pods, and for a declared layout.

use std::thread;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, Containerd, Options},
    run::{Run, wait_for},
    tools,
};

use crate::support::{Steps, assert_fails, eventually, list, pod_with, series};

const STATE: &str = r"{.metadata.labels.nvidia\.com/mig\.config\.state}";

#[test]
fn instances_are_made_for_pods_and_layouts() -> Result<()> {
    let dra = tools::kubernetes()?.version() >= "1.34";
    let options = Options { dra, ..Options::new(Containerd::V2, &["a100*1", "h100*1"]) };
    let cluster = Cluster::named("test-mig")?.start(&options)?;
    cluster.kubectl().words("label nodes --all nvidia.com/mig.config=all-disabled").read()?;
    cluster.install_for_shares(
        "--set controller.replicas=1,policy.migStrategy=on-demand,policy.mig.followLabel=true,policy.mig.leaveForWholeCards=true",
    )?;
    thread::scope(|scope| {
        let ampere =
            scope.spawn(|| pods_take_turns_on_a_card(&cluster, "node1", ["1g.5gb", "3g.20gb"]));
        pods_take_turns_on_a_card(&cluster, "node2", ["1g.10gb", "3g.40gb"])
            .and(ampere.join().unwrap())
    })?;
    an_instance_is_chosen_by_size_and_outlasts_trouble(&cluster)?;
    a_layout_drains_its_card_and_comes_back(&cluster)?;
    match dra {
        true => claims_get_instances(&cluster)?,
        false => eprintln!("skipped: this Kubernetes has no DRA"),
    }
    cluster.end();
    Ok(())
}

fn on(node: &str, name: &str, limits: Value) -> Value {
    let mut pod = pod_with(&format!("{name}-{node}"), limits);
    pod["metadata"]["labels"]["node"] = node.into();
    pod["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": node });
    pod
}

fn asking(node: &str, name: &str, profile: &str) -> Value {
    on(node, name, json!({ format!("nvidia.com/mig-{profile}"): 1 }))
}

/// The one instance that the pod sees.
fn instance_of(cluster: &Cluster, pod: &str) -> Result<String> {
    cluster.running(pod)?;
    let [_, instance] = &cluster.cards_of(pod)?[..] else {
        anyhow::bail!("{pod} has not one instance")
    };
    Ok(instance.clone())
}

fn instances_on(cluster: &Cluster, node: &str) -> Result<usize> {
    let list = "LD_LIBRARY_PATH=/usr/lib/x86_64-linux-gnu/nvidia/current nvidia-smi -L";
    Ok(cluster.on_node(node, list)?.matches("MIG-").count())
}

fn pods_take_turns_on_a_card(
    cluster: &Cluster,
    node: &str,
    [small, large]: [&str; 2],
) -> Result<()> {
    let all = list((0..7).map(|number| asking(node, &format!("small{number}"), small)));
    wait_for("the webhook", || {
        cluster
            .kubectl()
            .words("create --dry-run=server -f -")
            .feed(&on(node, "half", json!({ "nvidia.com/gpu": 0.5 })).to_string())
    })?;
    cluster.apply(&all)?;
    let mut seen = (0..7)
        .map(|number| instance_of(cluster, &format!("small{number}-{node}")))
        .collect::<Result<Vec<_>>>()?;
    seen.sort();
    seen.dedup();
    assert_eq!(seen.len(), 7);
    cluster.in_pod(&format!("small0-{node}"), "cuda-client linear=100")?;
    // The same manifests again change nothing.
    cluster.apply(&all)?;

    cluster.apply(&list(["large0", "large1"].map(|name| asking(node, name, large))))?;
    eventually("all-gpus-in-use", || cluster.diagnose(&format!("why large0-{node}")))?;
    cluster.kubectl().words("delete -f -").feed(&all.to_string())?;
    assert_ne!(
        instance_of(cluster, &format!("large0-{node}"))?,
        instance_of(cluster, &format!("large1-{node}"))?
    );

    cluster.apply(&on(node, "whole", json!({ "nvidia.com/gpu": 1 })))?;
    cluster.delete(&format!("pods large0-{node} large1-{node}"))?;
    cluster.running(&format!("whole-{node}"))?;
    cluster.in_pod(&format!("whole-{node}"), "cuda-client linear=30000")?;
    assert_eq!(instances_on(cluster, node)?, 0);
    cluster.delete(&format!("pod whole-{node}"))
}

fn an_instance_is_chosen_by_size_and_outlasts_trouble(cluster: &Cluster) -> Result<()> {
    cluster.kubectl().words("create quota cards --hard requests.nvidia.com/gpu=1").read()?;
    cluster.fault("node2", "0", "mig-halfway")?;
    cluster.run_pod(&on("node2", "sized", json!({ "gpuyard.io/mig-memory": 30000 })))?;
    cluster.wait_until("gpunode/node2", "{..grants[*].instance.partition.profile}", "3g.40gb")?;
    assert_fails(
        cluster.apply(&asking("node2", "huge", "7g.80gb")),
        "used: requests.nvidia.com/gpu=500m",
    );
    cluster.delete("quota/cards")?;
    let status = cluster.diagnose("status")?;
    assert!(status.contains("default/sized-node2 (40448)"), "{status}");
    eventually(r#"pod="sized-node2""#, || {
        let used = series(&cluster, "node2", "DCGM_FI_DEV_FB_USED")?;
        Ok(used.lines().filter(|line| line.contains("3g.40gb")).collect())
    })?;

    // An H100 comes back with MIG off.
    cluster.reboot("node2")?;
    cluster.wait_until("pod/sized-node2", "{..restartCount} {..ready}", "1 true")?;
    instance_of(cluster, "sized-node2").map(drop)
}

fn a_layout_drains_its_card_and_comes_back(cluster: &Cluster) -> Result<()> {
    let label = |node: &str, name: &str| {
        cluster
            .kubectl()
            .words(&format!("label --overwrite node {node} nvidia.com/mig.config={name}"))
            .read()
    };
    cluster.set_policy(json!({ "mig": { "dryRun": true } }))?;
    label("node1", "all-1g.10gb")?;
    label("node2", "all-balanced")?;
    eventually("3g.40gb, 2g.20gb, 1g.10gb, 1g.10gb, for which 1 pod(s) must leave", || {
        cluster.diagnose("status")
    })?;
    assert_eq!((instances_on(cluster, "node1")?, instances_on(cluster, "node2")?), (0, 1));

    cluster.set_policy(json!({ "mig": { "dryRun": false } }))?;
    cluster.wait_until("pods", "{.items}", "[]")?;
    for (node, count) in [("node1", "4"), ("node2", "2")] {
        cluster.wait_until(&format!("node/{node}"), STATE, "success")?;
        cluster.wait_until(
            &format!("node/{node}"),
            r"{.status.allocatable.nvidia\.com/mig-1g\.10gb}",
            count,
        )?;
    }
    cluster.apply(&asking("node2", "static", "2g.20gb"))?;
    instance_of(cluster, "static-node2")?;
    cluster.delete("pod static-node2")?;

    cluster.reboot("node1")?;
    wait_for("the layout", || {
        ensure!(instances_on(cluster, "node1")? == 4, "not yet");
        Ok(())
    })?;
    label("node1", "all-3g.40gb")?;
    cluster.wait_until("node/node1", STATE, "failed")?;
    label("node2", "all-enabled")?;
    cluster.wait_until("gpunode/node2", "{..instancesMiB} {..reshaping}", "")?;
    label("node2", "all-disabled").map(drop)
}

fn claims_get_instances(cluster: &Cluster) -> Result<()> {
    cluster.set_policy(json!({ "dra": true }))?;
    eventually("gpu-0-mig-3g40gb-9-4", || cluster.get("resourceslices", "{..devices[*].name}"))?;
    cluster.kubectl().words("create quota none --hard requests.nvidia.com/gpu=0").read()?;
    let requests = json!([{ "name": "a", "exactly": { "deviceClassName": "mig.nvidia.com" } }]);
    let claim = json!({ "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": { "name": "any" }, "spec": { "devices": { "requests": requests } } });
    eventually("exceeded quota", || {
        let made = cluster.kubectl().words("create --dry-run=server -f -").feed(&claim.to_string());
        Ok(format!("{made:?}"))
    })?;
    cluster.delete("quota/none")?;
    let pods =
        [("a", "1g.10gb"), ("b", "4g.40gb")].map(|(name, profile)| asking("node2", name, profile));
    cluster.run_pod(&pods[0])?;
    cluster.apply(&list([pods[1].clone()]))?;
    assert_ne!(instance_of(cluster, "a-node2")?, instance_of(cluster, "b-node2")?);
    cluster.apply(&on("node2", "whole", json!({ "nvidia.com/gpu": 1 })))?;
    eventually("claim-not-allocated", || cluster.diagnose("why whole-node2"))?;
    cluster.delete("pods a-node2 b-node2")?;
    cluster.running("whole-node2")?;
    assert_eq!(instances_on(cluster, "node2")?, 0);
    Ok(())
}
