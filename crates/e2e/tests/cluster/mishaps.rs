//! One bad object, disk or path stops nothing else, and a node that cannot grant a share attracts none.

use anyhow::Result;
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, Containerd, Options},
    run::{Run, wait_for},
};

use crate::{
    shares::hold_the_agent,
    support::{AGENTS, Steps, assert_fails, container, eventually, pod_with, restart_agents},
};

const LEDGER: &str = "/run/small/ledger.json";
const OFFERS: &str = "{.status.cards[*].offer}";

#[test]
fn one_bad_thing_stops_nothing_else() -> Result<()> {
    let cluster =
        Cluster::named("test-mishaps")?.start(&Options::new(Containerd::V2, &["t4*2"]))?;
    cluster.on_node("node1", "mkdir /run/small; mount -t tmpfs -o size=100m tmpfs /run/small")?;
    cluster
        .install_for_shares("--set kubeletDir=/wrong,stateDir=/run/small,controller.replicas=1")?;
    a_share_runs(&cluster, "first")?;
    a_gated_pod_is_not_waiting(&cluster)?;
    unreadable_objects_are_reported(&cluster)?;
    deleted_objects_offer_no_card(&cluster)?;
    a_full_disk_attracts_no_share(&cluster)?;
    a_newer_ledger_attracts_no_share(&cluster)?;
    a_late_copy_of_an_xid_undoes_no_release(&cluster)?;
    a_rebuilt_ledger_replays_no_xid(&cluster)?;
    an_init_container_keeps_its_card(&cluster)?;
    cluster.end();
    Ok(())
}

fn half(name: &str) -> Value {
    pod_with(name, json!({ "nvidia.com/gpu": 0.5 }))
}

fn a_share_runs(cluster: &Cluster, name: &str) -> Result<()> {
    wait_for("the webhook", || cluster.apply(&half(name)))?;
    cluster.running(name)?;
    assert!(cluster.in_pod(name, "cuda-client")?.ends_with(" 7456 MiB"));
    cluster.delete(&format!("pod/{name}"))
}

fn has_finding(cluster: &Cluster, text: &str) -> Result<()> {
    eventually(text, || cluster.get("gpunode/node1", "{.status.findings}"))
}

/// Leaves the pod waiting.
fn a_share_is_kept_away(cluster: &Cluster, name: &str, cause: &str) -> Result<()> {
    has_finding(cluster, cause)?;
    cluster.apply(&half(name))?;
    cluster.wait_until(
        &format!("pod/{name}"),
        "{.status.conditions[0].reason}",
        "Unschedulable",
    )?;
    eventually(&format!("[{cause}]"), || cluster.diagnose(&format!("why {name}")))
}

fn patch(cluster: &Cluster, object: &str, patch: Value) -> Result<()> {
    cluster
        .kubectl()
        .arg("patch")
        .words(object)
        .arg("--patch")
        .arg(patch.to_string())
        .read()
        .map(drop)
}

fn a_gated_pod_is_not_waiting(cluster: &Cluster) -> Result<()> {
    let mut gated = half("gated");
    gated["spec"]["schedulingGates"] = json!([{ "name": "queue" }]);
    cluster.apply(&gated)?;
    assert!(cluster.diagnose("top -o json")?.contains(r#""waiting": []"#));
    assert!(cluster.diagnose("why gated")?.contains("held back by its scheduling gates: queue"));
    assert_eq!(cluster.get("pod/gated", r"{.metadata.annotations.gpuyard\.io/woken}")?, "");
    patch(cluster, "pod/gated", json!({ "spec": { "schedulingGates": null } }))?;
    cluster.running("gated")?;
    cluster.delete("pod/gated --wait=false")
}

fn unreadable_objects_are_reported(cluster: &Cluster) -> Result<()> {
    let xids = |xids: &[u64]| cluster.set_policy(json!({ "health": { "ignoredXids": xids } }));
    assert_fails(xids(&[5_000_000_000]), "less than or equal to 4294967295");
    cluster.set_policy(json!({ "excludedCards": [1] }))?;
    cluster.wait_until("gpunode/node1", "{.status.cards[1].excluded}", "true")?;

    e2e::soak::loosen_crds(cluster)?;
    wait_for("the looser CRD", || xids(&[5_000_000_000]))?;
    let condition =
        json!({ "type": "Other", "status": "True", "lastHeartbeatTime": "9999-12-31T23:59:59Z" });
    patch(
        cluster,
        "node/node1 --subresource status",
        json!({ "status": { "conditions": [condition] } }),
    )?;
    cluster.delete("--namespace gpuyard pod --selector app.kubernetes.io/component=controller")?;
    restart_agents(cluster)?;
    let mut mangled = half("mangled");
    mangled["metadata"]["annotations"] =
        json!({ "gpuyard.io/plan": "{\"main\": 7", "nvidia.com/nouse-gputype": ",,\u{0}" });
    wait_for("the webhook", || cluster.apply(&mangled))?;
    cluster.running("mangled")?;
    assert_fails(
        cluster.apply(&pod_with("units", json!({ "aliyun.com/gpu-mem": 1 }))),
        "[object-unreadable]",
    );
    assert_eq!(cluster.get("gpunode/node1", "{.status.offered}")?, "1");
    has_finding(cluster, "the GpuPolicy cannot be read: ")?;
    cluster.wait_until("gpupolicy/default", "{.status.conditions[0].reason}", "Unreadable")?;
    eventually("5000000000", || {
        cluster.get("events --field-selector involvedObject.kind=GpuPolicy", "{..message}")
    })?;
    xids(&[])?;
    cluster.policy_is("NodesReady")?;

    let order = |order| {
        patch(
            cluster,
            "gpunode/node1 --type merge",
            json!({ "spec": { "orders": { "none": order } } }),
        )
    };
    order(json!({ "action": "Release", "fault": 1, "tries": 5_000_000_000_u64 }))?;
    a_share_is_kept_away(cluster, "second", "object-unreadable")?;
    order(Value::Null)?;
    cluster.running("second")?;
    cluster.delete("pods --all")
}

fn deleted_objects_offer_no_card(cluster: &Cluster) -> Result<()> {
    cluster.diagnose("card isolate node1 0")?;
    cluster.wait_until("gpunode/node1", "{.status.offered}", "0")?;
    let secret = || cluster.get("--namespace gpuyard secret/gpuyard-controller", "{.data}");
    let certificates = secret()?;
    cluster.delete("--namespace gpuyard --wait=false gpupolicy/default gpunode/node1 secret/gpuyard-controller")?;
    eventually(&certificates, secret)?;
    has_finding(cluster, "policy-missing")?;
    restart_agents(cluster)?;
    has_finding(cluster, "policy-missing")?;
    assert_eq!(cluster.get("gpunode/node1", "{.status.offered}")?, "0");
    eventually("GpuNodeRestored", || cluster.get("events", "{..reason}"))?;

    cluster.diagnose("card release node1 0")?;
    cluster.helm().words("upgrade gpuyard --reuse-values").arg(testbed::cluster::chart()).read()?;
    cluster.wait_until("gpunode/node1", OFFERS, "Whole Whole")
}

fn a_full_disk_attracts_no_share(cluster: &Cluster) -> Result<()> {
    cluster.on_node("node1", "! cat /dev/zero >/run/small/ballast")?;
    a_share_is_kept_away(cluster, "full", "ledger-not-saved")?;
    cluster.on_node("node1", "rm /run/small/ballast")?;
    cluster.running("full")?;
    cluster.delete("pod/full --wait=false")
}

fn a_newer_ledger_attracts_no_share(cluster: &Cluster) -> Result<()> {
    hold_the_agent(cluster, true)?;
    cluster.on_node(
        "node1",
        &format!(r#"mv {LEDGER} /run/small/old; echo '{{"version": 2}}' >{LEDGER}"#),
    )?;
    hold_the_agent(cluster, false)?;
    a_share_is_kept_away(cluster, "newer", "ledger-not-saved")?;
    cluster
        .on_node("node1", &format!("grep -q 'version.: 2' {LEDGER}; mv /run/small/old {LEDGER}"))?;
    cluster.running("newer")?;
    assert_eq!(cluster.get(AGENTS, "{..restartCount}")?, "0");
    cluster.delete("pod/newer")
}

/// The agent waits a minute for the copy, and the release takes about a second.
fn a_late_copy_of_an_xid_undoes_no_release(cluster: &Cluster) -> Result<()> {
    cluster.fault("node1", "0", "xid-line=119")?;
    cluster.wait_until("gpunode/node1", "{.status.offered}", "1")?;
    cluster.diagnose("card release node1 0")?;
    cluster.wait_until("gpunode/node1", OFFERS, "Whole Whole")?;
    cluster.fault("node1", "0", "xid-event=119")?;
    // Events are judged in order, so this one shows when the late one has been passed.
    cluster.fault("node1", "1", "xid-event=119")?;
    cluster.wait_until(
        "gpunode/node1",
        "{.status.cards[1].fault.cause}",
        "gsp-firmware-failure",
    )?;
    assert_eq!(cluster.get("gpunode/node1", "{.status.cards[0].fault}")?, "");
    Ok(())
}

/// By now, the log has the Xid of a card that was released, and the other card is faulty.
fn a_rebuilt_ledger_replays_no_xid(cluster: &Cluster) -> Result<()> {
    let faults = "{.status.cards[*].fault.id}";
    let before = cluster.get("gpunode/node1", faults)?;

    hold_the_agent(cluster, true)?;
    cluster.on_node("node1", &format!("truncate -s 99 {LEDGER}"))?;
    // The log is judged in order, so this one shows when the older lines have been passed.
    cluster.fault("node1", "0", "xid=31")?;
    hold_the_agent(cluster, false)?;
    eventually("Xid 31", || cluster.get("events --field-selector reason=GpuXid", "{..message}"))?;
    a_share_runs(cluster, "rebuilt")?;
    assert_eq!(cluster.get("gpunode/node1", faults)?, before);
    Ok(())
}

/// One card is left by now.
fn an_init_container_keeps_its_card(cluster: &Cluster) -> Result<()> {
    let mut pod = pod_with("init", json!({ "nvidia.com/gpu": 1 }));
    pod["spec"]["initContainers"] = json!([container(&mut pod).clone()]);
    pod["spec"]["initContainers"][0]["name"] = "first".into();
    container(&mut pod)["resources"] = json!({});
    cluster.apply(&pod)?;
    cluster.wait_until("pod/init", "{.status.initContainerStatuses[0].started}", "true")?;
    hold_the_agent(cluster, true)?;
    cluster.on_node("node1", &format!("truncate -s 99 {LEDGER}"))?;
    let mut share = half("squatter");
    share["spec"]["nodeName"] = "node1".into();
    cluster.apply(&share)?;
    hold_the_agent(cluster, false)?;
    eventually("no card of this node has room", || cluster.get("pod/squatter", "{..message}"))?;
    assert_eq!(cluster.get("gpunode/node1", "{.status.grants[*].pod}")?, "init");
    Ok(())
}
