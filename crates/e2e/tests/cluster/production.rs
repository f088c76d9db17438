//! What a platform team checks before it trusts an install.

use std::{collections::BTreeSet, fs};

use anyhow::Result;
use e2e::soak;
use serde_json::{Value, json};
use testbed::{
    cluster::{CONTROL_PLANE, Cluster, Containerd, Options, chart},
    dist, image,
    run::{Run, wait_for},
    tools, workspace,
};

use crate::support::{AGENTS, Steps, container, eventually, pod_with};

#[test]
fn every_kind_of_fault_is_survived() -> Result<()> {
    soak::run("test-soak", soak::Options { faults: 16, seed: 1, plain: true })
}

#[test]
fn it_is_confined_quiet_and_upgradable() -> Result<()> {
    let cluster = Cluster::named("test-production")?
        .start(&Options::new(Containerd::V2, &["t4*4", "t4*1"]))?;
    cluster.install_for_shares("--set controller.replicas=1")?;
    a_restricted_pod_gets_a_share(&cluster)?;
    an_agent_can_change_only_its_own_node(&cluster)?;
    an_idle_cluster_is_left_alone(&cluster)?;
    an_upgrade_and_its_rollback_disturb_no_share(&cluster)?;
    the_examples_work(&cluster)?;
    the_plain_manifest_can_be_applied_again(&cluster)?;
    cluster.end();
    Ok(())
}

fn restricted(name: &str) -> Value {
    let mut pod = pod_with(name, json!({ "nvidia.com/gpu": "0.25" }));
    container(&mut pod)["securityContext"] = json!({
        "runAsNonRoot": true, "runAsUser": 1000, "allowPrivilegeEscalation": false,
        "capabilities": { "drop": ["ALL"] }, "seccompProfile": { "type": "RuntimeDefault" },
    });
    pod
}

fn is_held_to_its_share(cluster: &Cluster, pod: &str) -> Result<()> {
    assert!(cluster.in_pod(pod, "cuda-client")?.ends_with(" 3728 MiB"));
    assert_eq!(cluster.get(&format!("pod/{pod}"), "{..restartCount}")?, "0");
    Ok(())
}

fn a_restricted_pod_gets_a_share(cluster: &Cluster) -> Result<()> {
    let level = |level| {
        cluster
            .kubectl()
            .words("label namespace default --overwrite")
            .arg(format!("pod-security.kubernetes.io/enforce={level}"))
            .read()
    };
    level("restricted")?;
    cluster.run_pod(&restricted("share"))?;
    is_held_to_its_share(cluster, "share")?;
    // So would the controller.
    let mut spec = cluster.json("--namespace gpuyard deployment/gpuyard-controller")?["spec"]["template"]["spec"].take();
    spec["serviceAccountName"] = "default".into();
    let controller = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "controller" }, "spec": spec });
    cluster.kubectl().words("create --dry-run=server -f -").feed(&controller.to_string())?;
    level("privileged").map(drop)
}

fn an_agent_can_change_only_its_own_node(cluster: &Cluster) -> Result<()> {
    let agent = cluster.get(
        &format!("{AGENTS} --field-selector spec.nodeName=node1"),
        "{.items[0].metadata.name}",
    )?;
    let token = cluster.kubectl().words("--namespace gpuyard create token gpuyard-agent --bound-object-kind Pod --bound-object-name").arg(agent).read()?;
    let server = cluster.kubectl().words("config view --output jsonpath={..server}").read()?;
    // kubectl would first get the object, which the agent may not.
    let attempt = |path: &str, patch: Value| {
        let mut curl = cluster.on(CONTROL_PLANE)?;
        curl.words("curl --silent --noproxy * --request PATCH --write-out %{http_code} --cacert")
            .arg(cluster.dir().join("pki/ca.crt"))
            .args(["--oauth2-bearer", &token, "--data", &patch.to_string()])
            .args(["--header", "Content-Type: application/merge-patch+json"])
            .arg(format!("{server}/{path}?dryRun=All"))
            .read()
    };
    let label = |name: &str| json!({ "metadata": { "labels": { name: "x" } } });
    for (object, patch, verdict) in [
        ("api/v1/nodes/node1", label("nvidia.com/any"), "}200"),
        ("api/v1/nodes/node2", label("nvidia.com/any"), "only for its own node"),
        (
            "api/v1/nodes/node2/status",
            json!({ "status": { "capacity": { "nvidia.com/gpu": "9" } } }),
            "only for its own node",
        ),
        (
            "apis/gpuyard.io/v1alpha1/gpunodes/node2/status",
            json!({ "status": { "offered": 9 } }),
            "only for its own node",
        ),
        ("api/v1/nodes/node1", label("trusted"), "only its Node's status"),
        (
            "api/v1/nodes/node1",
            json!({ "spec": { "unschedulable": true } }),
            "only its Node's status",
        ),
        ("apis/gpuyard.io/v1alpha1/gpupolicies/default", label("any"), "forbidden"),
    ] {
        let outcome = attempt(object, patch)?;
        assert!(outcome.contains(verdict), "{object}: {outcome}");
    }
    Ok(())
}

fn an_idle_cluster_is_left_alone(cluster: &Cluster) -> Result<()> {
    let requests = || {
        let log =
            cluster.shell(CONTROL_PLANE, &format!("cat {}/audit.log", cluster.dir().display()))?;
        anyhow::Ok(Vec::from_iter(
            log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()),
        ))
    };
    cluster.policy_is("NodesReady")?;
    // The scheduler renews its lease every 2 s, which is the clock: longer than any of the agent's rounds but the slowest.
    let start = requests()?.len();
    let writes = wait_for("20 s of leases", || {
        let is_write = |request: &Value| {
            request["stage"] == "RequestReceived"
                && !["get", "list", "watch"].iter().any(|verb| request["verb"] == *verb)
        };
        let writes = Vec::from_iter(requests()?.split_off(start).into_iter().filter(is_write));
        anyhow::ensure!(writes.len() >= 10, "too few");
        Ok(writes)
    })?;
    for write in writes {
        assert_eq!(write["objectRef"]["resource"], "leases", "{write}");
    }

    let is_agents_watch = |request: &Value| {
        request["verb"] == "watch"
            && request["user"]["username"] == "system:serviceaccount:gpuyard:gpuyard-agent"
    };
    let mut watched = BTreeSet::new();
    for watch in requests()?.into_iter().filter(is_agents_watch) {
        let (uri, node) = (
            watch["requestURI"].as_str().unwrap_or_default(),
            &watch["user"]["extra"]["authentication.kubernetes.io/node-name"][0],
        );
        assert!(
            uri.contains("/gpupolicies?")
                || uri.contains(&format!("ame%3D{}", node.as_str().unwrap_or("none"))),
            "{uri}"
        );
        watched.insert(watch["objectRef"]["resource"].to_string());
    }
    assert_eq!(watched.len(), 4);
    Ok(())
}

fn an_upgrade_and_its_rollback_disturb_no_share(cluster: &Cluster) -> Result<()> {
    // As from a release whose CRD lacked a field.
    let field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/migStrategy";
    let patch = json!([{ "op": "remove", "path": field }]).to_string();
    cluster
        .kubectl()
        .words("patch crd gpupolicies.gpuyard.io --type json --patch")
        .arg(patch)
        .read()?;
    let agents = || cluster.get(AGENTS, "{.items[*].metadata.uid}");
    let before = agents()?;
    cluster
        .helm()
        .words(
            "upgrade gpuyard --wait --reuse-values --set policy.migStrategy=mixed,metrics.cce=true",
        )
        .arg(chart())
        .read()?;
    assert_eq!(cluster.get("gpupolicy/default", "{.spec.migStrategy}")?, "mixed");
    assert_ne!(agents()?, before);
    is_held_to_its_share(cluster, "share")?;
    cluster.helm().words("rollback gpuyard --wait").read()?;
    is_held_to_its_share(cluster, "share")?;
    cluster.run_pod(&restricted("later"))
}

/// Those whose images can be had here are run, and the rest validated.
fn the_examples_work(cluster: &Cluster) -> Result<()> {
    cluster.delete("pod/later")?;
    for file in fs::read_dir(workspace().join("examples"))? {
        let path = file?.path();
        let mode =
            if fs::read_to_string(&path)?.contains(image::WORKLOAD) { "none" } else { "server" };
        cluster
            .kubectl()
            .words("apply --validate=strict -f")
            .arg(path)
            .arg(format!("--dry-run={mode}"))
            .read()?;
    }
    cluster
        .kubectl()
        .words("wait deployments --all --for condition=Available --timeout 3m")
        .read()?;
    eventually("Unschedulable", || cluster.get("pod/too-large", "{.status.conditions[0].reason}"))?;
    cluster.delete("deployments --all --wait=false")?;
    for platform in ["k3s", "eks", "gke"] {
        let values = chart().join(format!("values-{platform}.yaml"));
        let rendered = cluster
            .helm()
            .words("template other")
            .arg(chart())
            .arg("--values")
            .arg(values)
            .read()?;
        // A RuntimeClass cannot change its handler.
        let rendered = rendered.replace("  name: nvidia\n", "  name: other\n");
        cluster.kubectl().words("apply --dry-run=server -f -").feed(&rendered)?;
    }
    Ok(())
}

fn the_plain_manifest_can_be_applied_again(cluster: &Cluster) -> Result<()> {
    cluster.helm().words("uninstall gpuyard --wait").read()?;
    cluster.delete("crd gpunodes.gpuyard.io gpupolicies.gpuyard.io")?;
    let options = dist::Options {
        repository: "gpuyard.local/gpuyard".into(),
        kubernetes: tools::kubernetes()?.version().into(),
        arm: false,
    };
    let manifest = dist::manifest(&options)?;
    assert_eq!(manifest, dist::manifest(&options)?);
    for name in ["first", "second"] {
        cluster.kubectl().words("apply -f -").feed(&manifest)?;
        wait_for("the webhook", || cluster.apply(&restricted(name)))?;
        cluster.running(name)?;
    }
    ["share", "first", "second"].iter().try_for_each(|pod| is_held_to_its_share(cluster, pod))
}
