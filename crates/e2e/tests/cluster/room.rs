//! Preemption and defragmenting, on two nodes with two cards each.

use anyhow::Result;
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, Containerd, Options},
    run::{Run, wait_for},
};

use crate::{
    browser,
    support::{Steps, container, eventually, list, pod_with, workload},
};

const CONTROLLERS: &str =
    "--namespace gpuyard pods --selector app.kubernetes.io/component=controller";

fn on(node: &str, name: &str, gpus: &str) -> Value {
    let mut pod = pod_with(name, json!({ "nvidia.com/gpu": gpus }));
    pod["spec"]["volumes"][0]["emptyDir"] = json!({ "medium": "Memory" });
    if !node.is_empty() {
        pod["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": node });
    }
    pod
}

fn runs(cluster: &Cluster, app: &str) -> Result<()> {
    cluster.wait_until(&format!("pods --selector app={app}"), "{.items[*].status.phase}", "Running")
}

fn told(cluster: &Cluster, reason: &str) -> Result<String> {
    cluster.get(
        &format!("events --field-selector reason={reason}"),
        "{range .items[*]}{.involvedObject.name}: {.message};{end}",
    )
}

#[test]
fn room_is_made_for_waiting_pods() -> Result<()> {
    let cluster =
        Cluster::named("test-room")?.start(&Options::new(Containerd::V2, &["t4*2", "t4*2"]))?;
    cluster.install_for_shares("")?;
    cluster.kubectl().words("create priorityclass urgent --value 100").read()?;
    one_move_lets_a_whole_pod_run(&cluster)?;
    a_share_displaces_a_whole_pod_through_a_restart(&cluster)?;
    a_node_is_emptied_on_request(&cluster)?;
    cluster.end();
    Ok(())
}

fn one_move_lets_a_whole_pod_run(cluster: &Cluster) -> Result<()> {
    cluster.run_pod(&on("node1", "bare", "0.5"))?;
    cluster.run_pod(&on("node1", "gap", "0.5"))?;
    cluster.apply(&workload("Deployment", &on("node1", "server", "0.5")))?;
    runs(cluster, "server")?;
    cluster.delete("pod/gap")?;
    cluster.apply(&on("node1", "whole", "1"))?;
    eventually("1 move(s) would let 1 of 1 waiting pod(s) run", || {
        cluster.diagnose("defragment --dry-run")
    })?;

    cluster.kubectl().words("create pdb server --selector app=server --min-available 1").read()?;
    eventually("No move would let", || cluster.diagnose("defragment --dry-run"))?;
    cluster.delete("pdb/server")?;
    assert_eq!(told(cluster, "GpuPodMoved")?, "");

    let moved = cluster.get("pods --selector app=server", "{.items[0].metadata.name}")?;
    cluster.set_policy(json!({ "scheduling": { "defragment": true } }))?;
    cluster.running("whole")?;
    runs(cluster, "server")?;
    let story = format!(
        "to make room for default/whole on node1, gpuyard moves default/{moved} to other cards of node1"
    );
    assert_eq!(told(cluster, "GpuPodMoved")?, format!("{moved}: {story};"));
    assert_eq!(told(cluster, "GpuRoomHeld")?, format!("whole: {story};"));
    for subject in ["whole", "deployment/server", &moved] {
        eventually(&story, || cluster.diagnose(&format!("why {subject}")))?;
    }
    browser::play(cluster, "moved", "")?;
    cluster.set_policy(json!({ "scheduling": { "defragment": false } }))?;
    cluster.delete("deployments,pods --all")
}

fn a_share_displaces_a_whole_pod_through_a_restart(cluster: &Cluster) -> Result<()> {
    let mut slow = on("node2", "slow", "1");
    slow["spec"]["terminationGracePeriodSeconds"] = 600.into();
    container(&mut slow)["command"][2] =
        "trap '' TERM; until [ -e /tmp/end ]; do sleep 0.2; done".into();
    cluster.run_pod(&slow)?;
    cluster.run_pod(&on("node2", "guarded", "1"))?;
    cluster
        .kubectl()
        .words("create pdb guarded --selector app=guarded --min-available 1")
        .read()?;

    let mut urgent = on("node2", "urgent", "0.8");
    urgent["spec"]["priorityClassName"] = "urgent".into();
    cluster.apply(&urgent)?;
    cluster.wait_until(
        "pod/slow",
        r#"{.status.conditions[?(@.type=="DisruptionTarget")].reason}"#,
        "PreemptionByScheduler",
    )?;
    cluster.delete(CONTROLLERS)?;
    cluster
        .kubectl()
        .words("--namespace gpuyard rollout status deployment/gpuyard-controller")
        .read()?;

    wait_for("the webhook", || cluster.apply(&on("node2", "small", "0.3")))?;
    eventually("InsufficientResourceOnSingleGPU", || {
        cluster.get("pod/small", "{.status.conditions[0].message}")
    })?;
    _ = cluster.in_pod("slow", "touch /tmp/end");
    cluster.running("urgent")?;
    assert_eq!(
        cluster.get("pod/guarded pod/small", "{.items[*].status.phase}")?,
        "Running Pending"
    );
    assert_eq!(told(cluster, "Preempted")?.matches(';').count(), 1);

    // No room stays held.
    cluster.delete("pdb,pods --all")?;
    cluster.run_pod(&on("node2", "both", "2"))?;
    cluster.delete("pods --all")
}

fn a_node_is_emptied_on_request(cluster: &Cluster) -> Result<()> {
    cluster.run_pod(&on("node1", "anchor", "0.5"))?;
    cluster.kubectl().words("cordon node1").read()?;
    cluster.apply(&list([workload("Deployment", &on("", "light", "0.25"))]))?;
    runs(cluster, "light")?;
    cluster.kubectl().words("uncordon node1").read()?;
    eventually("1 move(s) will leave node2 with no GPU pod", || {
        cluster.diagnose("defragment --empty")
    })?;
    cluster.wait_until(
        "pods --selector app=light",
        "{.items[*].spec.nodeName} {.items[*].status.phase}",
        "node1 Running",
    )
}
