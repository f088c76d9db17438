//! From the last release to this one and back, under running pods of every kind.

use std::fs;

use anyhow::Result;
use e2e::interface::{self, Facts, is_recording, only_adds, record, shape};
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, Containerd, Options, chart},
    release,
    run::{Run, wait_for},
};

use crate::support::{AGENTS, Steps, eventually, pod_with};

const PODS: [&str; 4] = ["instance", "replica", "share", "whole"];
const SETTINGS: &str =
    "--wait --timeout 3m --set runtime.configure=true,controller.replicas=1,metrics.cce=true";
/// Cards 4 to 7 of the node, one for each repair action.
const FAULTS: [(&str, &str); 4] =
    [("4", "remap-unreadable"), ("5", "ecc"), ("6", "xid=79"), ("7", "remap-failed")];

#[test]
#[cfg_attr(not(has_history), ignore = "needs the repository's whole history")]
fn pods_and_faults_outlast_an_upgrade_and_a_rollback() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let cards = scratch.path().join("cards.xml");
    fs::write(&cards, one_mig_card_and_seven_more())?;
    let options = Options::new(Containerd::V1_7, &[&cards.to_string_lossy()]);
    let cluster =
        Cluster::named("test-upgrade")?.start(&Options { with_release: true, ..options })?;
    let values = scratch.path().join("values.json");
    let slicing =
        json!({ "renameByDefault": true, "resources": [{ "replicas": 2, "cards": [1] }] });
    let pool =
        json!({ "name": "all", "nodeSelector": {}, "timeSlicing": slicing, "unsharedCards": [3] });
    let policy =
        json!({ "migStrategy": "mixed", "health": { "fatalXids": [45] }, "pools": [pool] });
    fs::write(&values, json!({ "policy": policy }).to_string())?;
    let helm =
        |words: &str| cluster.helm().words(words).words(SETTINGS).arg("-f").arg(&values).read();

    let old_chart = release::build()?.source.join("charts/gpuyard");
    let tag = release::TAG;
    helm(&format!(
        "install gpuyard {} --create-namespace --set image.tag={tag}",
        old_chart.display()
    ))?;
    fill_the_node(&cluster)?;
    if is_recording() {
        record_files(&cluster)?;
        check_interface(&cluster)?;
    }
    let before = stored(&cluster)?;

    helm(&format!("upgrade gpuyard {}", chart().display()))?;
    all_is_as_before(&cluster, env!("CARGO_PKG_VERSION"), &before)?;
    if !is_recording() {
        // A new agent counts Xids from its own start.
        cluster.fault("node1", "6", "xid=13")?;
        check_interface(&cluster)?;
    }

    // The old release must read what the new one has written.
    cluster.run_pod(&pod_with("newer", json!({ "gpuyard.io/gpu-memory": 1024 })))?;
    let before = stored(&cluster)?;
    cluster.helm().words("rollback gpuyard --wait --timeout 3m").read()?;
    all_is_as_before(&cluster, tag, &before)?;
    cluster.end();
    Ok(())
}

fn one_mig_card_and_seven_more() -> String {
    let (start, rest) = include_str!("mig.xml").rsplit_once("<gpu ").unwrap_or_default();
    let (card, end) = rest.rsplit_once("</gpu>").unwrap_or_default();
    let copy = |n: u32| {
        let card = card.replace("3B:00", &format!("4{n}:00")).replace("GPU-2", &format!("GPU-{n}"));
        format!("<gpu {}</gpu>", card.replace(">0<", &format!(">{}<", n + 1)))
    };
    format!("{start}{}{end}", String::from_iter((1..8).map(copy)))
}

fn fill_the_node(cluster: &Cluster) -> Result<()> {
    cluster.wait_until("gpunode/node1", "{.status.offered} {.status.sharing.via}", "8 Shim")?;
    FAULTS.iter().try_for_each(|(card, kind)| cluster.fault("node1", card, kind))?;
    cluster.kubectl().words("gpuyard card isolate node1 7").read()?;
    cluster.wait_until(
        "gpunode/node1",
        "{.status.cards[*].fault.cure}",
        "Wait Reset Reboot Replace",
    )?;

    let limits = [
        json!({ "nvidia.com/mig-3g.20gb": 1 }),
        json!({ "nvidia.com/gpu.shared": 1 }),
        json!({ "gpuyard.io/gpu-memory": 2048, "gpuyard.io/gpu-compute": 30 }),
        json!({ "nvidia.com/gpu": 1 }),
    ];
    PODS.iter()
        .zip(limits)
        .try_for_each(|(name, limits)| cluster.run_pod(&pod_with(name, limits)))?;
    is_capped(cluster)?;
    cluster.wait_until("gpunode/node1", "{.status.grants[*].pod}", "replica share whole instance")
}

fn is_capped(cluster: &Cluster) -> Result<()> {
    let answer = cluster.in_pod("share", "cuda-client linear=4096")?;
    assert_eq!(answer, "linear=4096: cuMemAlloc_v2 gave 2");
    Ok(())
}

/// What no change of release may alter.
fn stored(cluster: &Cluster) -> Result<Value> {
    let ledger = cluster.on_node("node1", "cat /var/lib/gpuyard/ledger.json")?;
    let ledger: Value = serde_json::from_str(&ledger)?;
    let cards = PODS.iter().map(|pod| cluster.cards_of(pod)).collect::<Result<Vec<_>>>()?;
    Ok(json!({
        "grants": ledger["grants"], "faults": ledger["health"]["faults"], "isolated": ledger["health"]["isolated"],
        "cards": cards,
        "engine": cluster.on_node("node1", "cat /etc/containerd/config.toml")?,
        "secret": cluster.json("--namespace gpuyard secret/gpuyard-controller")?["data"],
    }))
}

fn all_is_as_before(cluster: &Cluster, tag: &str, before: &Value) -> Result<()> {
    let image = format!("gpuyard.local/gpuyard:{tag}");
    cluster.wait_until(AGENTS, "{.items[*].spec.containers[0].image}", &image)?;
    let agent = cluster.get(AGENTS, "{.items[0].metadata.uid}")?;
    cluster.wait_until(
        "gpunode/node1",
        "{.status.sharing.agent} {.status.offered}",
        &format!("{agent} 4"),
    )?;

    // A container that restarts gets its card again from the other release, and a new share is placed.
    let restarts = "{.status.containerStatuses[0].restartCount}";
    for pod in PODS {
        let count: u32 = cluster.get(&format!("pod/{pod}"), restarts)?.parse()?;
        assert_eq!(count, u32::from(tag == release::TAG), "{pod} has restarted by itself");
        _ = cluster.in_pod(pod, "kill 1");
    }
    let count = if tag == release::TAG { "2" } else { "1" };
    for pod in PODS {
        cluster.wait_until(&format!("pod/{pod}"), restarts, count)?;
        cluster.running(pod)?;
    }
    is_capped(cluster)?;
    wait_for("the webhook", || cluster.apply(&pod_with("half", json!({ "nvidia.com/gpu": 0.5 }))))?;
    cluster.running("half")?;
    cluster.delete("pod/half")?;
    eventually(&before.to_string(), || Ok(stored(cluster)?.to_string()))
}

fn check_interface(cluster: &Cluster) -> Result<()> {
    let page = |component: &str| {
        let pods = AGENTS.replace("=agent", &format!("={component}"));
        let pod = cluster.get(&pods, "{.items[0].metadata.name}")?;
        let path = format!("/api/v1/namespaces/gpuyard/pods/{pod}:9400/proxy/metrics");
        cluster.kubectl().args(["get", "--raw", &path]).read()
    };
    // A share's counters are the last series to appear.
    eventually("throttled_seconds_total{", || page("agent"))?;
    only_adds("metrics", &interface::metrics(&(page("agent")? + "\n" + &page("controller")?)))?;

    let mut facts = Facts::new();
    let released = is_recording().then(release::build).transpose()?.map(|release| release.gpuyard);
    for command in ["status", "top", "why share"] {
        let mut gpuyard = cluster.on("node1")?;
        gpuyard.arg(format!("KUBECONFIG={}", cluster.kubeconfig().display()));
        let text = gpuyard
            .arg(released.clone().unwrap_or("gpuyard".into()))
            .words(command)
            .words("-o json")
            .output()?
            .stdout;
        facts.extend(shape(&format!("{command} "), &serde_json::from_slice(&text)?));
    }
    let node = cluster.json("node/node1")?;
    facts.extend(
        shape("node labels ", &node["metadata"]["labels"])
            .into_iter()
            .filter(|fact| fact.contains("nvidia")),
    );
    facts.extend(
        shape("node resources ", &node["status"]["allocatable"])
            .into_iter()
            .filter(|fact| fact.contains('/')),
    );
    only_adds("cluster", &facts)
}

fn record_files(cluster: &Cluster) -> Result<()> {
    let share =
        format!("/run/gpuyard/shares/{}/main", cluster.get("pod/share", "{.metadata.uid}")?);
    for (name, path) in [
        ("ledger.json", "/var/lib/gpuyard/ledger.json".into()),
        ("share/budget", format!("{share}/budget")),
        ("share/usage", format!("{share}/usage")),
    ] {
        record(name, cluster.on("node1")?.args(["cat", &path]).output()?.stdout)?;
    }
    for (name, object) in [
        ("gpunode", "gpunode/node1"),
        ("gpupolicy", "gpupolicy/default"),
        ("secret", "--namespace gpuyard secret/gpuyard-controller"),
    ] {
        record(&format!("{name}.json"), format!("{:#}\n", cluster.json(object)?))?;
    }
    Ok(())
}
