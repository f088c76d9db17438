//! What a share's owner can rely on, and is told, on a node with two T4s.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, Containerd, Options},
    run::{Run, wait_for},
};

use crate::support::{ALLOCATABLE, Steps, container, eventually, pod, pod_with, workload};

#[test]
fn a_share_gets_what_it_asked_for() -> Result<()> {
    let cluster =
        Cluster::named("test-promises")?.start(&Options::new(Containerd::V2, &["t4*2"]))?;
    cluster.install_for_shares("--set controller.replicas=1")?;
    let steps = [
        a_reservation_takes_no_shares_floor,
        an_init_container_stays_on_its_pods_card,
        a_whole_init_container_shows_as_holding_its_card,
        a_refused_allocation_is_told,
        a_cordoned_node_is_not_idle,
        a_time_sliced_card_drains,
        a_pod_can_opt_into_eviction,
    ];
    for step in steps {
        step(&cluster)?;
        cluster.delete("deployments,pods --all")?;
    }
    cluster.end();
    Ok(())
}

fn gpus(name: &str, amount: f64) -> Value {
    pod_with(name, json!({ "nvidia.com/gpu": amount }))
}

fn init(limits: Value) -> Value {
    let mut init = container(&mut pod_with("", limits)).take();
    (init["name"], init["command"]) = ("init".into(), json!(["nvidia-smi", "-L"]));
    json!([init])
}

fn why(cluster: &Cluster, pod: &str, part: &str) -> Result<()> {
    eventually(part, || cluster.diagnose(&format!("why {pod}")))
}

/// This is a step of the stories in `shares`. It needs a node with just one idle card.
pub(crate) fn a_new_container_waits_for_the_memory_of_a_deleted_one(
    cluster: &Cluster,
) -> Result<()> {
    let asks = [json!({ "nvidia.com/gpu": 0.9 }), json!({ "nvidia.com/gpu": 1 })];
    for (number, limits) in [&asks[0], &asks[0], &asks[1]].into_iter().enumerate() {
        let name = format!("greedy{number}");
        let mut pod = pod_with(&name, limits.clone());
        // As PID 1, it ignores the signal, and so lasts for all of its grace period.
        container(&mut pod)["command"] = json!(["cuda-client", "linear=12000", "hold"]);
        pod["spec"]["terminationGracePeriodSeconds"] = 5.into();
        cluster.apply(&pod)?;
        if let Some(last) = number.checked_sub(1) {
            cluster.delete(&format!("pod/greedy{last} --force --grace-period 0"))?;
        }
        cluster.running(&name)?;
        eventually("linear=12000:", || cluster.logs(&name))?;
        assert_eq!(cluster.logs(&name)?, "linear=12000: ok");
    }
    cluster.delete("pod/greedy2 --now")
}

fn a_reservation_takes_no_shares_floor(cluster: &Cluster) -> Result<()> {
    let reserving = |name, percent| {
        pod_with(name, json!({ "gpuyard.io/gpu-memory": 1024, "gpuyard.io/gpu-compute": percent }))
    };
    cluster.run_pod(&gpus("large", 0.9))?;
    cluster.run_pod(&reserving("all", 100))?;
    ensure!(cluster.cards_of("large")? != cluster.cards_of("all")?, "they are on one card");
    cluster.apply(&reserving("more", 30))?;
    why(cluster, "more", "it needs 30% of a card's time, and at most 11% is free")
}

fn an_init_container_stays_on_its_pods_card(cluster: &Cluster) -> Result<()> {
    cluster.run_pod(&gpus("first", 0.5))?;
    let mut second = gpus("second", 0.5);
    second["spec"]["initContainers"] = init(json!({ "nvidia.com/gpu": 0.6 }));
    cluster.run_pod(&second)?;
    let seen = cluster.kubectl().words("logs second --container init").read()?;
    ensure!(seen.contains(&cluster.cards_of("second")?[0]), "its init container had {seen}");

    // The way to look inside that the docs give.
    cluster.kubectl().words("debug first --copy-to copy --container main -- sleep 999").read()?;
    cluster.running("copy")?;
    eventually("/ 7456 MiB", || cluster.in_pod("copy", "nvidia-smi"))
}

fn a_whole_init_container_shows_as_holding_its_card(cluster: &Cluster) -> Result<()> {
    let mut prepared = pod("prepared", 0);
    prepared["spec"]["initContainers"] = init(json!({ "nvidia.com/gpu": 1 }));
    cluster.run_pod(&prepared)?;
    eventually("default/prepared (14912)", || cluster.diagnose("status"))?;
    cluster.apply(&pod("pair", 2))?;
    why(cluster, "pair", "held by default/prepared")
}

fn a_refused_allocation_is_told(cluster: &Cluster) -> Result<()> {
    cluster.apply(&workload(
        "Deployment",
        &pod_with("web", json!({ "gpuyard.io/gpu-memory": 2048 })),
    ))?;
    wait_for("the pod", || cluster.in_pod("deploy/web", "cuda-client linear=3000 linear=3000"))?;
    let figures = "was refused 3000 MiB while it held 526 MiB of its share of 2048 MiB";
    why(cluster, "deploy/web", figures)?;
    let events = cluster
        .get("events --field-selector reason=GpuAllocationRefused", "{.items[*].message}")?;
    assert_eq!(events.matches(figures).count(), 1, "{events}");
    wait_for("top to count them", || {
        let top: Value = serde_json::from_str(&cluster.diagnose("top node1 -n default -o json")?)?;
        ensure!(top.to_string().contains(r#""refusals":2"#), "{top}");
        Ok(())
    })?;
    let elsewhere = cluster.diagnose("status -n elsewhere")?;
    assert!(elsewhere.contains("2048/14912") && !elsewhere.contains("default/web"), "{elsewhere}");
    Ok(())
}

fn a_cordoned_node_is_not_idle(cluster: &Cluster) -> Result<()> {
    cluster.kubectl().words("cordon node1").read()?;
    cluster.apply(&gpus("waiting", 0.5))?;
    why(cluster, "waiting", "node1 has room, but it is cordoned")?;
    let top = cluster.diagnose("top")?;
    cluster.kubectl().words("uncordon node1").read()?;
    ensure!(top.contains(": 0 idle") && top.contains("cordoned"), "{top}");
    Ok(())
}

fn a_time_sliced_card_drains(cluster: &Cluster) -> Result<()> {
    let slicing = json!({ "resources": [{ "replicas": 2 }] });
    cluster.set_policy(json!({ "timeSlicing": slicing, "excludedCards": [1] }))?;
    cluster.wait_until("gpunode/node1", "{.status.cards[*].offer}", "TimeSliced")?;
    cluster.run_pod(&pod("a", 1))?;
    cluster.run_pod(&pod("b", 1))?;
    cluster.apply(&pod("queued", 1))?;
    cluster.set_policy(json!({ "timeSlicing": null }))?;
    cluster.wait_until("gpunode/node1", "{.status.cards[0].draining}", "true")?;
    cluster.delete("pod/a")?;
    cluster.wait_until("gpunode/node1", "{.status.grants[*].pod}", "b")?;
    why(cluster, "queued", "held by default/b")?;
    cluster.delete("pod/b")?;
    cluster.wait_until("gpunode/node1", "{.status.grants[*]['pod','kind']}", "queued Whole")?;
    cluster.set_policy(json!({ "excludedCards": null }))?;
    cluster.wait_until("node/node1", ALLOCATABLE, "2")
}

fn a_pod_can_opt_into_eviction(cluster: &Cluster) -> Result<()> {
    let mut willing = gpus("willing", 0.5);
    willing["metadata"]["annotations"] = json!({ "gpuyard.io/evict-on-fault": "true" });
    cluster.run_pod(&willing)?;
    cluster.run_pod(&gpus("staying", 0.5))?;
    let card = &cluster.cards_of("staying")?[0];
    let index = cluster
        .get("gpunode/node1", &format!(r#"{{.status.cards[?(@.uuid=="{card}")].index}}"#))?;
    cluster.fault("node1", &index, "xid=79")?;
    cluster.wait_until("pods", "{.items[*].metadata.name}", "staying")?;
    why(cluster, "staying", "delete the pod")?;

    let pool = json!({ "name": "all", "nodeSelector": {}, "health": { "remediation": "Evict" } });
    cluster.set_policy(json!({ "pools": [pool] }))?;
    cluster.wait_until("pods", "{.items}", "[]")
}
