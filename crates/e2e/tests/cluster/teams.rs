//! `docs/teams.md`, followed with two teams.

use std::{
    thread,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, Containerd, Options},
    run::{Run, wait_for},
};

use crate::{
    browser,
    prometheus::{self, holds},
    support::{Steps, assert_fails, busy, eventually, examples, list, pod_with, restart_agents},
};

const PAGE: &str = include_str!("../../../../docs/teams.md");
const AS_ADA: &str = "--as ada --namespace vision";

fn of(team: &str, mut pod: Value) -> Value {
    pod["metadata"]["namespace"] = team.into();
    pod["metadata"]["labels"]["cost.example/centre"] = "research".into();
    pod
}

fn is_running(cluster: &Cluster, team: &str, name: &str) -> Result<()> {
    cluster.wait_until(&format!("--namespace {team} pod/{name}"), "{.status.phase}", "Running")
}

#[test]
fn two_teams_go_from_a_quota_to_a_bill() -> Result<()> {
    let cluster = Cluster::named("test-teams")?.start(&Options::new(Containerd::V2, &["t4*3"]))?;
    cluster.install_for_shares("--set controller.replicas=2")?;
    prometheus::start(&cluster)?;
    for team in ["vision", "speech"] {
        cluster.kubectl().args(["create", "namespace", team]).read()?;
    }
    cluster.kubectl().words("apply -f -").feed(examples(PAGE)[0])?;
    cluster
        .kubectl()
        .words("create rolebinding ada --namespace vision --clusterrole edit --user ada")
        .read()?;

    a_quota_holds_under_a_burst(&cluster)?;
    every_dialect_counts(&cluster)?;
    a_team_sees_only_its_own(&cluster)?;
    the_bill_outlasts_restarts_and_pods(&cluster)?;
    an_idle_pod_gives_way(&cluster)?;
    cluster.end();
    Ok(())
}

fn a_quota_holds_under_a_burst(cluster: &Cluster) -> Result<()> {
    let quarter = |name: &str| {
        let mut pod = of("vision", pod_with(name, json!({ "nvidia.com/gpu": "0.25" })));
        pod["spec"]["schedulingGates"] = json!([{ "name": "test" }]);
        pod
    };
    let create = |pod: &Value, options: &str| {
        cluster.kubectl().words("create -f -").words(options).feed(&pod.to_string())
    };
    // The namespace's account and quota must be ready.
    wait_for("a pod to pass", || create(&quarter("probe"), "--dry-run=server"))?;
    let outcomes = thread::scope(|scope| {
        let creates = Vec::from_iter(
            (0..50).map(|at| scope.spawn(move || create(&quarter(&format!("burst-{at}")), ""))),
        );
        Vec::from_iter(creates.into_iter().map(|create| create.join().unwrap()))
    });
    let refused = Vec::from_iter(outcomes.into_iter().filter(Result::is_err));
    assert_eq!(refused.len(), 44);
    refused.into_iter().for_each(|outcome| assert_fails(outcome, "exceeded quota: gpus"));
    cluster.delete("--namespace vision pods --all")
}

fn every_dialect_counts(cluster: &Cluster) -> Result<()> {
    let pods = [
        of("vision", busy("train", json!({ "nvidia.com/gpu": 1 }), "linear=9000 burn=20000,600")),
        of("vision", pod_with("notebook", json!({ "gpuyard.io/gpu-memory": 7456 }))),
        of(
            "speech",
            pod_with("whisper", json!({ "nvidia.com/gpu": 1, "nvidia.com/gpumem-percentage": 50 })),
        ),
        of("speech", pod_with("wav", json!({ "nvidia.com/gpu": 1 }))),
    ];
    // A replica may not have heard yet that the burst has gone.
    wait_for("the pods to pass", || cluster.apply(&list(pods.clone())))?;
    let refusal = PAGE
        .lines()
        .find(|line| line.contains("is forbidden"))
        .context("the page has no refusal")?;
    assert_fails(
        cluster.apply(&of("vision", pod_with("extra", json!({ "nvidia.com/gpu": "0.5" })))),
        refusal,
    );
    // Kubernetes alone would let this one pass.
    assert_fails(
        cluster.apply(&of("speech", pod_with("extra", json!({ "nvidia.com/gpu": 1 })))),
        "used: requests.nvidia.com/gpu=1500m",
    );
    [("vision", "train"), ("vision", "notebook"), ("speech", "whisper"), ("speech", "wav")]
        .into_iter()
        .try_for_each(|(team, name)| is_running(cluster, team, name))?;
    eventually("speech      gpus    1.5/2\nvision      gpus    1.5/1.5", || {
        cluster.diagnose("status")
    })
}

fn a_team_sees_only_its_own(cluster: &Cluster) -> Result<()> {
    assert_fails(cluster.kubectl().words("get gpunodes --as ada").read(), "Forbidden");
    cluster
        .kubectl()
        .words("create rolebinding bo --namespace speech --clusterrole edit --user bo")
        .read()?;
    cluster.apply(&of("speech", pod_with("late", json!({ "nvidia.com/gpu": "0.5" }))))?;
    let why = || cluster.diagnose("why late --as bo --namespace speech");
    eventually("speech/wav, speech/whisper and 2 more", why)?;
    assert!(!why()?.contains("vision"));

    for command in ["status", "top", "status -o json", "top -o json"] {
        let shown = || cluster.diagnose(&format!("{command} {AS_ADA}"));
        eventually("train", shown)?;
        let shown = shown()?;
        assert!(
            shown.contains("1.5")
                && ["speech", "whisper", "wav", "late"].iter().all(|it| !shown.contains(it)),
            "{shown}"
        );
    }
    assert!(
        cluster
            .diagnose("status --as ada --namespace speech")?
            .contains("name one that you may edit")
    );
    eventually("idle; no GPU would do", || cluster.diagnose(&format!("top {AS_ADA}")))?;
    browser::play(cluster, "team", AS_ADA)?;
    cluster.delete("--namespace speech pod/late")
}

fn the_bill_outlasts_restarts_and_pods(cluster: &Cluster) -> Result<()> {
    let now = || anyhow::Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64());
    holds(cluster, r#"namespace:gpuyard_granted_gpus:sum{namespace="vision"} == 1.5"#)?;
    holds(cluster, r#"namespace:gpuyard_used_gpus:rate5m{namespace="vision"} > 0"#)?;
    holds(
        cluster,
        r#"container_gpu_allocation{pod="whisper",container="main",node="node1"} == 0.5"#,
    )?;
    let since = cluster.on_node("node1", "date -u +%FT%TZ")?;
    let start = now()?;
    cluster.delete("--namespace speech pod/wav")?;
    let wav_seconds = now()? - start;
    holds(cluster, r#"absent(gpuyard_pod_granted_gpus{pod="wav"})"#)?;
    restart_agents(cluster)?;
    holds(
        cluster,
        &format!(
            r#"gpuyard_pod_used_gpu_seconds_total{{pod="train"}} > 10 and on () vector(time()) > {start} + 25 and on () absent({{pod="wav"}})"#
        ),
    )?;

    let usage = |options: &str| {
        cluster.on_node(
            "node1",
            &format!("gpuyard usage --prometheus {} {options} 2>&1", prometheus::URL),
        )
    };
    let bill: Value = serde_json::from_str(&usage(&format!("--since {since} -o json"))?)?;
    let seconds = now()? - start;
    let is_near = |group: usize, column: &str, wanted: f64, within: f64| {
        let billed = bill["groups"][group][column].as_f64().context("no figure")? * 3600.0;
        ensure!((billed - wanted).abs() < within, "{column} is not {wanted} s in {bill:#}");
        Ok(())
    };
    is_near(0, "grantedGpuHours", 0.5 * seconds + wav_seconds, 5.0)?;
    is_near(0, "usedGpuHours", 0.0, 0.1)?;
    is_near(1, "grantedGpuHours", 1.5 * seconds, 6.0)?;
    is_near(1, "usedGpuHours", 0.7 * seconds, 0.4 * seconds)?;

    let month = usage("")?;
    assert!(
        month.contains("speech/wav")
            && !month.contains("vision/train")
            && month.contains("hours may be missing"),
        "{month}"
    );
    let csv = usage(&format!("--since {since} --by cost.example/centre -o csv"))?;
    assert!(
        csv.starts_with(
            "cost.example/centre,granted_gpu_hours,used_gpu_hours,idle_gpu_hours\nresearch,0.0"
        ) && csv.lines().count() == 2,
        "{csv}"
    );
    Ok(())
}

fn an_idle_pod_gives_way(cluster: &Cluster) -> Result<()> {
    let told = |reason: &str| {
        cluster.get(
            &format!("events --all-namespaces --field-selector reason={reason}"),
            "{.items[*].involvedObject.name}",
        )
    };
    let mut policy = serde_saphyr::from_str::<Value>(examples(PAGE)[1])?["policy"].take();
    (policy["idlePods"]["warnAfterSeconds"], policy["idlePods"]["graceSeconds"]) =
        (1.into(), 1.into());
    cluster.set_policy(policy)?;
    eventually("notebook", || told("GpuIdle"))?;
    assert_eq!(told("GpuIdleWouldEvict")?, "");

    // Only the card of the two idle halves can be added to the free one.
    cluster.apply(&pod_with("urgent", json!({ "nvidia.com/gpu": 2 })))?;
    eventually("notebook", || told("GpuIdleWouldEvict"))?;
    is_running(cluster, "vision", "notebook")?;
    cluster.set_policy(json!({ "idlePods": { "evict": true } }))?;
    cluster.running("urgent")?;
    eventually("whisper", || told("GpuIdleEvicted"))?;
    assert!(!told("GpuIdle")?.contains("train"));
    is_running(cluster, "vision", "train")
}
