//! The webhook and the scheduler: how shares are written, edited, capped, confined and preempted.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, Containerd, Options},
    run::{Run, wait_for},
};

use crate::support::{Steps, assert_fails, container, eventually, list, pod_with, workload};

fn gpus(name: &str, amount: impl Into<Value>) -> Value {
    pod_with(name, json!({ "nvidia.com/gpu": amount.into() }))
}

fn mib(name: &str, amount: u32) -> Value {
    pod_with(name, json!({ "gpuyard.io/gpu-memory": amount }))
}

/// The object as the API server would store it.
fn admitted(cluster: &Cluster, object: &Value) -> Result<Value> {
    Ok(serde_json::from_str(
        &cluster
            .kubectl()
            .words("create --dry-run=server --output json -f -")
            .feed(&object.to_string())?,
    )?)
}

#[test]
fn shares_are_admitted_and_placed() -> Result<()> {
    let cluster =
        Cluster::named("test-requests")?.start(&Options::new(Containerd::V2, &["t4*2", "p4"]))?;
    cluster.install_for_shares("--set controller.gpushareRoutes=true")?;

    every_kind_takes_a_fraction_and_refuses_nonsense(&cluster)?;
    edits_roll_out_once(&cluster)?;
    quota_caps_shares(&cluster)?;
    containers_get_cards_of_their_own(&cluster)?;
    a_selector_confines_sharing(&cluster)?;
    preemption_frees_one_card(&cluster)?;
    gpushares_routes_serve_another_scheduler(&cluster)?;
    the_certificate_is_made_again(&cluster)?;
    only_shares_need_the_webhook(&cluster)?;
    cluster.end();
    Ok(())
}

fn every_kind_takes_a_fraction_and_refuses_nonsense(cluster: &Cluster) -> Result<()> {
    for kind in [
        "Deployment",
        "ReplicaSet",
        "StatefulSet",
        "DaemonSet",
        "Job",
        "CronJob",
        "ReplicationController",
        "PodTemplate",
    ] {
        assert!(
            admitted(cluster, &workload(kind, &gpus("half", 0.5)))?
                .to_string()
                .contains(r#""nvidia.com/gpu":"1000000500""#),
            "{kind}"
        );
    }
    let at_odds = pod_with("odd", json!({ "aliyun.com/gpu-mem": 3, "nvidia.com/gpumem": 1000 }));
    for (object, reason) in [
        (gpus("more", 1.5), "never spread over cards"),
        (workload("Deployment", &at_odds), "disagree on how much memory"),
    ] {
        let error = admitted(cluster, &object).expect_err("it is nonsense").to_string();
        assert!(error.contains(reason), "{error}");
    }
    Ok(())
}

fn edits_roll_out_once(cluster: &Cluster) -> Result<()> {
    let chart = tempfile::tempdir()?;
    fs::create_dir(chart.path().join("templates"))?;
    fs::write(chart.path().join("Chart.yaml"), "{apiVersion: v2, name: app, version: 0.0.1}")?;
    for way in ["client", "server", "helm"] {
        let mut generation = 0;
        for (amount, is_new) in
            [(0.5, true), (0.5, false), (1.0, true), (0.5, true), (0.5, false), (0.0, true)]
        {
            let mut deployment = workload("Deployment", &gpus(way, amount));
            deployment["spec"]["replicas"] = 0.into();
            // In a namespace that Helm does not pick for itself.
            deployment["metadata"]["namespace"] = "default".into();
            if way == "helm" {
                fs::write(chart.path().join("templates/app.yaml"), deployment.to_string())?;
                cluster.helm().words("upgrade --install app").arg(chart.path()).read()?;
            } else {
                cluster
                    .kubectl()
                    .words("apply -f -")
                    .arg(format!("--server-side={}", way == "server"))
                    .feed(&deployment.to_string())?;
            }
            generation += u64::from(is_new);
            let stored = cluster.json(&format!("deployment/{way}"))?;
            let limit = &stored["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]
                ["nvidia.com/gpu"];
            let expected = if amount == 0.5 { "1000000500".into() } else { amount.to_string() };
            assert_eq!(
                json!([limit, stored["metadata"]["generation"]]),
                json!([expected, generation]),
                "{way}"
            );
        }
    }
    Ok(())
}

fn quota_caps_shares(cluster: &Cluster) -> Result<()> {
    cluster
        .kubectl()
        .words("create quota shares --hard requests.gpuyard.io/gpu-milli=400")
        .read()?;
    eventually("exceeded quota", || {
        Ok(admitted(cluster, &gpus("half", 0.5))
            .err()
            .map(|error| error.to_string())
            .unwrap_or_default())
    })?;
    admitted(cluster, &gpus("quarter", 0.25))?;
    cluster.delete("quota/shares")
}

/// HAMi's spelling, its scheduler's name and its selector, in a pod that is not root.
fn containers_get_cards_of_their_own(cluster: &Cluster) -> Result<()> {
    cluster.kubectl().words("taint nodes --all nvidia.com/gpu=present:NoSchedule").read()?;
    let mut pod = pod_with(
        "hami",
        json!({ "nvidia.com/gpu": 2, "nvidia.com/gpumem": 3000, "nvidia.com/gpucores": 30 }),
    );
    pod["metadata"]["annotations"] = json!({ "nvidia.com/use-gputype": "T4" });
    pod["spec"]["schedulerName"] = "hami-scheduler".into();
    pod["spec"]["securityContext"] = json!({ "runAsUser": 1000 });
    let extra = |name: &str, amount| {
        let mut extra = container(&mut mib(name, amount)).clone();
        extra["name"] = name.into();
        extra
    };
    let (mut init, mut sidecar) = (extra("init", 14000), extra("sidecar", 1000));
    (init["command"], sidecar["restartPolicy"]) = (json!(["cuda-client"]), "Always".into());
    pod["spec"]["initContainers"] = json!([init, sidecar]);
    cluster.run_pod(&pod)?;
    assert_eq!(cluster.cards_of("hami")?.len(), 2);
    assert_eq!(cluster.kubectl().words("logs hami --container sidecar").read()?.lines().count(), 1);
    eventually("14000/14912", || cluster.kubectl().words("gpuyard status").read())?;
    cluster.kubectl().words("taint nodes --all nvidia.com/gpu-").read()?;
    cluster.delete("pod/hami")
}

fn a_selector_confines_sharing(cluster: &Cluster) -> Result<()> {
    cluster.set_policy(json!({ "sharing": { "nodeSelector": { "gpushare": "true" } }, "scheduling": { "wholeGpus": true } }))?;
    for node in ["node1", "node2"] {
        cluster.wait_until(
            &format!("node/{node}"),
            r"{.status.allocatable.gpuyard\.io/gpu-milli}",
            "",
        )?;
    }
    cluster.apply(&gpus("confined", 0.5))?;
    cluster.kubectl().words("label node node1 gpushare=true").read()?;
    cluster.running("confined")?;
    cluster.run_pod(&gpus("whole", 1))?;
    assert_eq!(
        cluster.get(
            "pod/confined pod/whole",
            "{.items[*].spec.schedulerName} {.items[0].spec.nodeName}"
        )?,
        "gpuyard gpuyard node1"
    );
    cluster.delete("pods --all")
}

/// By the node's totals, the scheduler would evict whichever two pods came last.
fn preemption_frees_one_card(cluster: &Cluster) -> Result<()> {
    cluster.kubectl().words("create priorityclass urgent --value 100").read()?;
    let cards = cluster.get("gpunode/node1", "{.status.cards[*].uuid}")?;
    let cards: Vec<_> = cards.split(' ').collect();
    for (name, amount, card) in
        [("big", 10000, 0), ("small", 4000, 0), ("left", 7000, 1), ("right", 7000, 1)]
    {
        let mut pod = mib(name, amount);
        pod["metadata"]["annotations"] = json!({ "nvidia.com/use-gpuuuid": cards[card] });
        cluster.apply(&pod)?;
    }
    cluster.wait_until("pods", "{.items[*].status.phase}", &["Running"; 4].join(" "))?;
    let mut urgent = mib("urgent", 10000);
    urgent["spec"]["priorityClassName"] = "urgent".into();
    cluster.run_pod(&urgent)?;
    assert_eq!(cluster.get("pods", "{.items[*].metadata.name}")?, "left right small urgent");
    cluster.delete("pods --all")
}

/// A second stock scheduler, with gpushare's own configuration.
fn gpushares_routes_serve_another_scheduler(cluster: &Cluster) -> Result<()> {
    let config = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration",
        "leaderElection": { "leaderElect": false },
        "profiles": [{ "schedulerName": "admins" }],
        "extenders": [{
            "urlPrefix": "http://198.51.100.11:32766/gpushare-scheduler", "filterVerb": "filter", "bindVerb": "bind",
            "nodeCacheCapable": true, "managedResources": [{ "name": "aliyun.com/gpu-mem" }],
        }],
    });
    let image = cluster.get(
        "--namespace gpuyard deployment/gpuyard-controller",
        "{.spec.template.spec.containers[1].image}",
    )?;
    let scheduler = json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "admins", "namespace": "gpuyard" },
        "spec": {
            "serviceAccountName": "gpuyard-controller",
            "volumes": [{ "name": "config", "configMap": { "name": "admins" } }],
            "containers": [{
                "name": "main", "image": image, "command": ["kube-scheduler", "--config=/config/file", "--secure-port=0"],
                "volumeMounts": [{ "name": "config", "mountPath": "/config" }],
            }],
        },
    });
    let file = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": scheduler["metadata"], "data": { "file": config.to_string() } });
    cluster.apply(&list([file, scheduler]))?;

    let mut pod = pod_with("classic", json!({ "aliyun.com/gpu-mem": 3 }));
    assert_eq!(admitted(cluster, &pod)?["spec"]["schedulerName"], "default-scheduler");
    pod["spec"]["schedulerName"] = "admins".into();
    cluster.run_pod(&pod)?;
    assert!(
        cluster
            .get("pod/classic", r"{.metadata.annotations.gpuyard\.io/plan}")?
            .contains(&cluster.cards_of("classic")?[0])
    );
    let inspect = "curl --silent --noproxy '*' --max-time 5 http://198.51.100.11:32766/gpushare-scheduler/inspect/node1";
    eventually(r#""pods":[{"name":"classic","namespace":"default","usedGPU":3}]"#, || {
        cluster.on_node("node1", inspect)
    })
}

fn the_certificate_is_made_again(cluster: &Cluster) -> Result<()> {
    let bundle = || {
        cluster.get(
            "mutatingwebhookconfiguration/gpuyard-controller",
            "{.webhooks[0].clientConfig.caBundle}",
        )
    };
    let before = bundle()?;
    cluster.kubectl().words(r#"--namespace gpuyard patch secret gpuyard-controller --type merge --patch {"data":null}"#).read()?;
    wait_for("a new certificate", || {
        ensure!(bundle()? != before, "it is the old one");
        admitted(cluster, &gpus("half", 0.5)).map(drop)
    })
}

fn only_shares_need_the_webhook(cluster: &Cluster) -> Result<()> {
    cluster.apply(&workload("Deployment", &gpus("running", 0.25)))?;
    cluster
        .kubectl()
        .words("--namespace gpuyard scale deployment/gpuyard-controller --replicas 0")
        .read()?;
    cluster.wait_until(
        "--namespace gpuyard pods --selector app.kubernetes.io/component=controller",
        "{.items}",
        "[]",
    )?;
    for share in [gpus("half", 0.5), mib("native", 1)] {
        assert_fails(admitted(cluster, &share), "failed calling webhook");
    }
    admitted(cluster, &pod_with("plain", json!({})))?;
    admitted(cluster, &workload("Deployment", &gpus("whole", 1)))?;
    cluster.kubectl().words("label deployment running edited=yes").read()?;
    cluster.run_pod(&gpus("whole", 1))
}
