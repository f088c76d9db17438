//! `docs/queues.md`: what Kueue, a gang scheduler and the autoscalers see of shares.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, Containerd, Options},
    run::{Run, wait_for},
};

use crate::support::{
    ALLOCATABLE, Steps, eventually, examples, list, pod_with, restart_agents, workload,
};

const PAGE: &str = include_str!("../../../../docs/queues.md");
const RESERVATIONS: &str =
    "--namespace gpuyard pods --selector app.kubernetes.io/component=reservation";
const STAND_INS: &str = "--namespace gpuyard pods --selector app.kubernetes.io/component=stand-in";

fn half(name: &str) -> Value {
    pod_with(name, json!({ "nvidia.com/gpu": "0.5" }))
}

#[test]
fn queues_and_autoscalers_see_shares() -> Result<()> {
    let cluster = Cluster::named("test-queues")?.start(&Options::new(Containerd::V2, &["t4*2"]))?;
    cluster.install_for_shares(
        "--set policy.scheduling.autoscaler=true,policy.scheduling.wholeGpus=false",
    )?;
    a_job_is_stored_as_its_queue_counts(&cluster)?;
    a_gang_keeps_its_scheduler(&cluster)?;
    shared_cards_look_taken(&cluster)?;
    waiting_shares_look_like_whole_cards(&cluster)?;
    the_cards_come_back(&cluster)?;
    cluster.end();
    Ok(())
}

/// Only Kueue's objects are here, and not its controller.
fn a_job_is_stored_as_its_queue_counts(cluster: &Cluster) -> Result<()> {
    cluster.apply(&list([("ClusterQueue", "Cluster"), ("LocalQueue", "Namespaced")].map(|(kind, scope)| {
        let (plural, schema) = (kind.to_lowercase() + "s", json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true }));
        let version = json!({ "name": "v1beta2", "served": true, "storage": true, "schema": { "openAPIV3Schema": schema } });
        let name = format!("{plural}.kueue.x-k8s.io");
        json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": { "name": name },
            "spec": { "group": "kueue.x-k8s.io", "scope": scope, "names": { "kind": kind, "plural": plural }, "versions": [version] },
        })
    })))?;
    let in_thousandths = examples(PAGE)[1];
    let in_cards = in_thousandths
        .replace("gpuyard.io/gpu-milli", "nvidia.com/gpu")
        .replace("name: gpus", "name: cards");
    for (queue, text, stored) in [
        ("gpus", in_thousandths, r#"{"gpuyard.io/gpu-milli":"500"}"#),
        ("cards", &in_cards, r#"{"nvidia.com/gpu":"1"}"#),
    ] {
        wait_for("the kind", || cluster.kubectl().words("apply -f -").feed(text))?;
        let local = json!({ "apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "LocalQueue", "metadata": { "name": queue }, "spec": { "clusterQueue": queue } });
        wait_for("the kind", || cluster.apply(&local))?;
        let mut job = workload("Job", &half(queue));
        job["metadata"]["labels"] = json!({ "kueue.x-k8s.io/queue-name": queue });
        // The second time, the manifest meets what is stored.
        (0..2).try_for_each(|_| cluster.apply(&job))?;
        assert_eq!(
            cluster.get(
                &format!("job/{queue}"),
                "{.spec.template.spec.containers[0].resources.limits}"
            )?,
            stored
        );
        let pod = "{.items[*].status.phase} {.items[*].spec.containers[0].resources.limits}";
        cluster.wait_until(
            &format!("pods --selector app={queue}"),
            pod,
            r#"Running {"gpuyard.io/gpu-milli":"500"}"#,
        )?;
    }
    cluster.delete("jobs --all --cascade=foreground")
}

fn a_gang_keeps_its_scheduler(cluster: &Cluster) -> Result<()> {
    for (annotations, scheduler, warning) in [
        (json!({ "scheduling.k8s.io/group-name": "gang" }), "volcano", "volcano places this share"),
        (json!({}), "gpuyard", "in place of volcano"),
    ] {
        let mut pod = half("member");
        (pod["metadata"]["annotations"], pod["spec"]["schedulerName"]) =
            (annotations, "volcano".into());
        let file = cluster.dir().join("member.json");
        std::fs::write(&file, pod.to_string())?;
        let output = cluster
            .kubectl()
            .words("create --dry-run=server -o jsonpath={.spec.schedulerName} -f")
            .arg(file)
            .output()?;
        assert_eq!(String::from_utf8(output.stdout)?, scheduler);
        assert!(String::from_utf8(output.stderr)?.contains(warning));
    }
    Ok(())
}

/// Both autoscalers run the stock scheduler's filters on the Node and its pods.
fn shared_cards_look_taken(cluster: &Cluster) -> Result<()> {
    let is_reserved = |phases| {
        cluster.wait_until(RESERVATIONS, "{.items[*].status.phase}", phases)?;
        cluster.wait_until("node/node1", ALLOCATABLE, "2")
    };
    cluster.run_pod(&half("a"))?;
    is_reserved("Running")?;
    cluster.run_pod(&pod_with("whole", json!({ "nvidia.com/gpu": 1 })))?;
    assert_ne!(cluster.cards_of("whole")?, cluster.cards_of("a")?);
    cluster.delete("pod/whole")?;

    ["b", "c", "d"].into_iter().try_for_each(|name| cluster.run_pod(&half(name)))?;
    is_reserved("Running Running")?;
    // One that its agent has not reported yet may still be made anew.
    let names = || cluster.get(RESERVATIONS, "{.items[*].metadata.name}");
    wait_for("both cards to be reserved", || {
        let (held, names) = (cluster.get("gpunode/node1", "{..reservedBy}")?, names()?);
        ensure!(
            held.split(' ').count() == 2 && names.split(' ').all(|it| held.contains(it)),
            "{held}"
        );
        Ok(())
    })?;
    let reservations = cluster.get(RESERVATIONS, "{.items[*].metadata.uid}")?;
    restart_agents(cluster)?;
    is_reserved("Running Running")?;
    cluster.apply(&pod_with("whole", json!({ "nvidia.com/gpu": 1 })))?;
    eventually("Insufficient nvidia.com/gpu", || {
        cluster.get("pod/whole", "{.status.conditions[0].message}")
    })?;
    assert_eq!(cluster.get(RESERVATIONS, "{.items[*].metadata.uid}")?, reservations);
    assert!(!cluster.diagnose("status")?.contains("reservation"));
    cluster.delete("pod/whole")
}

fn waiting_shares_look_like_whole_cards(cluster: &Cluster) -> Result<()> {
    let seen = r"{range .items[*]}{.status.conditions[0].reason} {.spec.containers[0].resources.limits.nvidia\.com/gpu} {.spec.nodeSelector.pool};{end}";
    cluster.apply(&list(["e", "f", "g"].map(half)))?;
    cluster.wait_until(STAND_INS, seen, "Unschedulable 1 ;Unschedulable 1 ;")?;
    cluster.delete("pod/a")?;
    cluster.wait_until(STAND_INS, seen, "Unschedulable 1 ;")?;
    cluster.delete("pod/e pod/f pod/g")?;

    let mut from_zero = pod_with("elsewhere", json!({ "gpuyard.io/gpu-memory": 3072 }));
    from_zero["spec"]["nodeSelector"] = json!({ "pool": "empty" });
    cluster.apply(&from_zero)?;
    cluster.wait_until(STAND_INS, seen, "Unschedulable 1 empty;")?;
    cluster.kubectl().words("label node node1 pool=empty").read()?;
    cluster.running("elsewhere")?;
    cluster.wait_until(STAND_INS, "{.items}", "[]")
}

fn the_cards_come_back(cluster: &Cluster) -> Result<()> {
    cluster.apply(&pod_with("both", json!({ "nvidia.com/gpu": 2 })))?;
    cluster.delete("pods --selector app!=both")?;
    cluster.running("both")?;
    cluster.wait_until(RESERVATIONS, "{.items}", "[]")
}
