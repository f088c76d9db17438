//! What people do with any pod also works with shares: applying again, limits, quotas and kubectl's flags.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, Containerd, Options},
    run::{Run, wait_for},
};

use crate::support::{ALLOCATABLE, Steps, assert_fails, eventually, list, pod_with, workload};

#[test]
fn kubernetes_habits_keep_working() -> Result<()> {
    let cluster = Cluster::named("test-habits")?.start(&Options::new(Containerd::V2, &["t4"]))?;
    cluster.install_for_shares("--set controller.replicas=1")?;
    every_dialect_can_be_applied_again(&cluster)?;
    a_limit_range_admits_a_share(&cluster)?;
    hamis_names_are_honoured_or_refused(&cluster)?;
    hopeless_requests_are_warned_of(&cluster)?;
    kubectls_flags_are_taken(&cluster)?;
    doctor_checks_the_control_plane(&cluster)?;
    cluster.end();
    Ok(())
}

/// What kubectl says when it tries to create the pod, warnings and errors included.
fn said(cluster: &Cluster, limits: Value) -> Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, pod_with("tried", limits).to_string())?;
    let output = cluster.kubectl().words("create --dry-run=server -f").arg(file.path()).output()?;
    Ok(String::from_utf8([output.stderr, output.stdout].concat())?)
}

fn every_dialect_can_be_applied_again(cluster: &Cluster) -> Result<()> {
    let dialects = [
        (json!({ "nvidia.com/gpu": 0.25 }), "default-scheduler"),
        (json!({ "nvidia.com/gpu": 1 }), "default-scheduler"),
        (json!({ "gpuyard.io/gpu-milli": 250, "gpuyard.io/gpu-cards": 1 }), "gpuyard"),
        (json!({ "aliyun.com/gpu-mem": 3 }), "default-scheduler"),
        (json!({ "volcano.sh/gpu-mem.128Mi": 8, "volcano.sh/gpu-core.percentage": 5 }), "volcano"),
        (
            json!({ "nvidia.com/gpu": 2, "nvidia.com/gpumem": 3000, "nvidia.com/priority": 1 }),
            "hami-scheduler",
        ),
    ];
    let kinds = "Pod Deployment ReplicaSet StatefulSet DaemonSet Job CronJob ReplicationController PodTemplate";
    for (namespace, way) in [("client", "--server-side=false"), ("server", "--server-side")] {
        cluster.kubectl().words("create namespace").arg(namespace).read()?;
        cluster.wait_until(&format!("-n {namespace} sa/default"), "{.metadata.name}", "default")?;
        let mut objects = Vec::new();
        for (kind, (number, (limits, scheduler))) in
            kinds.split(' ').flat_map(|kind| dialects.iter().enumerate().map(move |it| (kind, it)))
        {
            let mut pod = pod_with(&format!("{}{number}", kind.to_lowercase()), limits.clone());
            pod["spec"]["schedulerName"] = (*scheduler).into();
            pod["spec"]["tolerations"] = json!([{ "key": "own", "operator": "Exists" }]);
            // No node has it, so nothing runs, and no status changes under the diff.
            pod["spec"]["nodeSelector"] = json!({ "absent": "true" });
            objects.push(if kind == "Pod" { pod } else { workload(kind, &pod) });
        }
        let text = list(objects).to_string();
        let run =
            |verb| cluster.kubectl().args([verb, way, "-n", namespace, "-f", "-"]).feed(&text);
        run("apply")?;
        run("apply")?;
        wait_for("an empty diff", || run("diff"))?;
        let generations = cluster
            .get(&format!("-n {namespace} deploy,sts,ds,job,cj"), "{..metadata.generation}")?;
        ensure!(generations.split(' ').all(|number| number == "1"), "{generations}");
    }
    let mut larger = pod_with("pod0", json!({ "nvidia.com/gpu": 0.5 }));
    larger["metadata"]["namespace"] = "client".into();
    assert_fails(cluster.apply(&larger), "a pod's GPUs cannot change");
    cluster.delete("namespace client server --wait=false")
}

/// The kubelet fails a pod with `nvidia.com/gpu: 0` on a node that has no card left to offer.
fn a_limit_range_admits_a_share(cluster: &Cluster) -> Result<()> {
    let limits = [json!({ "type": "Container", "max": { "nvidia.com/gpu": 1 } })];
    let metadata = json!({ "name": "gpus" });
    cluster.apply(&json!({ "apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": { "limits": limits } }))?;
    eventually("the LimitRange gpus allows at most 1", || {
        said(cluster, json!({ "nvidia.com/gpu": 2, "nvidia.com/gpumem": 1000 }))
    })?;
    let half = pod_with("half", json!({ "nvidia.com/gpu": 0.5 }));
    cluster.run_pod(&half)?;
    cluster.apply(&half)?;
    cluster.wait_until("node/node1", ALLOCATABLE, "0")?;
    cluster.run_pod(&pod_with("other", json!({ "gpuyard.io/gpu-memory": 1024 })))?;
    assert_eq!(cluster.cards_of("other")?, cluster.cards_of("half")?);
    cluster.wait_until("node/node1", r"{.status.capacity.nvidia\.com/gpu}", "0")?;
    cluster.delete("limitrange/gpus pod/half pod/other")
}

fn hamis_names_are_honoured_or_refused(cluster: &Cluster) -> Result<()> {
    let hami = |mib: u32| json!({ "nvidia.com/gpu": 1, "nvidia.com/gpumem": mib, "nvidia.com/priority": 1 });
    cluster.kubectl().words("create quota hami --hard requests.nvidia.com/gpumem=4000").read()?;
    eventually("exceeded quota: hami", || said(cluster, hami(30000)))?;
    cluster.run_pod(&pod_with("within", hami(3000)))?;
    eventually("used: requests.nvidia.com/gpumem=3k", || said(cluster, hami(2000)))?;

    cluster
        .kubectl()
        .words("create quota uncounted --hard limits.nvidia.com/gpumem=4000")
        .read()?;
    eventually("rename it to requests.nvidia.com/gpumem", || said(cluster, hami(600)))?;
    cluster.delete("quota,pods --all")
}

fn hopeless_requests_are_warned_of(cluster: &Cluster) -> Result<()> {
    for (limits, warning) in [
        (json!({ "gpuyard.io/gpu-memory": 4 }), "4 MiB is too little"),
        (json!({ "nvidia.com/gpu": 0.01 }), "149 MiB is too little"),
        (json!({ "gpuyard.io/gpu-mem": 1024 }), "gpuyard does not serve gpuyard.io/gpu-mem"),
    ] {
        let said = said(cluster, limits)?;
        ensure!(said.contains(warning) && said.contains("created"), "{said}");
    }
    cluster.apply(&pod_with("typo", json!({ "gpuyard.io/gpu-mem": 1024 })))?;
    eventually("[gpu-resource-unknown]", || cluster.diagnose("why typo"))?;
    cluster.delete("pod/typo")
}

fn kubectls_flags_are_taken(cluster: &Cluster) -> Result<()> {
    let context = cluster.kubectl().words("config current-context").read()?;
    for (words, part) in [
        (format!("status --context {context} node1"), "Tesla T4"),
        ("status node9".into(), "there is no GPU node node9"),
        ("top --context absent".into(), "absent"),
        ("why web --kubeconfig /absent".into(), "/absent"),
        ("card reset node1 0 --as somebody".into(), r#"User "somebody" cannot"#),
    ] {
        let said = cluster.diagnose(&words)?;
        ensure!(said.contains(part) && !said.contains("unexpected argument"), "{words}: {said}");
    }
    Ok(())
}

fn doctor_checks_the_control_plane(cluster: &Cluster) -> Result<()> {
    let kubectl = |words| cluster.kubectl().words("--namespace gpuyard").words(words).read();
    eventually("0 finding(s)", || cluster.diagnose("doctor"))?;
    let mut gated = pod_with("gated", json!({ "nvidia.com/gpu": 0.5 }));
    gated["spec"]["schedulingGates"] = json!([{ "name": "test" }]);
    cluster.apply(&gated)?;

    kubectl("scale deployment/gpuyard-controller --replicas 0")?;
    eventually("[controller-unavailable]", || cluster.diagnose("doctor"))?;
    cluster
        .kubectl()
        .words(r#"patch pod gated --patch {"spec":{"schedulingGates":null}}"#)
        .read()?;
    eventually("[controller-unavailable]", || cluster.diagnose("why gated"))?;

    kubectl("delete secret/gpuyard-controller")?;
    eventually("its Secret gpuyard/gpuyard-controller is gone", || cluster.diagnose("doctor"))?;
    kubectl("scale deployment/gpuyard-controller --replicas 1")?;
    eventually("0 finding(s)", || cluster.diagnose("doctor"))
}
