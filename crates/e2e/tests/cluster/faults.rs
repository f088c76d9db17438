//! Faulty cards: found, isolated, cured and offered again.

use anyhow::{Result, ensure};
use serde_json::json;
use testbed::{
    cluster::{Cluster, Containerd, Options},
    run::{Run, wait_for},
};

use crate::support::{AGENTS, ALLOCATABLE, Steps, eventually, list, pod, pod_with, workload};

const TURNS: &str = "{.status.turns[*].node}";

fn allow(cluster: &Cluster, remediation: &str) -> Result<()> {
    cluster.set_policy(json!({ "health": { "remediation": remediation } }))
}

/// The kind of each one's object, and its message.
fn events(cluster: &Cluster, reason: &str) -> Result<String> {
    let each = r#"{range .items[*]}{.involvedObject.kind} {.message}{"\n"}{end}"#;
    cluster.get(&format!("events --field-selector reason={reason}"), each)
}

fn card(cluster: &Cluster, words: &str) -> Result<String> {
    cluster.kubectl().words("gpuyard card").words(words).read()
}

fn status(cluster: &Cluster, part: &str) -> Result<()> {
    eventually(part, || cluster.kubectl().words("gpuyard status").read())
}

fn offers(cluster: &Cluster, count: &str) -> Result<()> {
    cluster.wait_until("gpunode/node1", "{.status.offered}", count)
}

#[test]
fn one_node_heals_itself() -> Result<()> {
    let cluster = Cluster::named("test-faults")?.start(&Options::new(Containerd::V2, &["t4*2"]))?;
    cluster.install_for_shares("--set controller.replicas=1")?;
    cluster.apply(&workload("Deployment", &pod("train", 1)))?;
    cluster.wait_until("deployment/train", "{.status.readyReplicas}", "1")?;
    let first = cluster.cards_of("deployment/train")?.remove(0);

    an_applications_xid_is_only_an_event(&cluster, &first)?;
    a_fatal_xid_moves_the_pod_and_outlives_the_agent(&cluster, &first)?;
    a_reboot_cures_it(&cluster)?;
    a_reset_cures_bad_memory_and_two_failures_end_the_tries(&cluster)?;
    cluster.end();
    Ok(())
}

fn an_applications_xid_is_only_an_event(cluster: &Cluster, card: &str) -> Result<()> {
    cluster.in_pod(
        "deployment/train",
        "cuda-client linear=1 hold >/tmp/log 2>&1 & until grep -q ok /tmp/log; do sleep 0.1; done",
    )?;
    cluster.fault("node1", card, "xid=31")?;
    eventually("Xid 31, an illegal memory access (pid=", || events(cluster, "GpuXid"))?;
    assert!(events(cluster, "GpuXid")?.starts_with("Pod "));
    assert_eq!(cluster.get("gpunode/node1", "{.status.offered} {.status.findings}")?, "2 []");
    Ok(())
}

fn a_fatal_xid_moves_the_pod_and_outlives_the_agent(cluster: &Cluster, card: &str) -> Result<()> {
    cluster.fault("node1", card, "xid=79")?;
    cluster.wait_until("node/node1", ALLOCATABLE, "1")?;
    let condition = r#"{.status.conditions[?(@.type=="GpusHealthy")]['status','reason']}"#;
    cluster.wait_until("node/node1", condition, "False GpuFallenOffBus")?;
    status(cluster, "drain and reboot the node [gpu-fallen-off-bus]")?;
    eventually("Pod GPU", || events(cluster, "GpuIsolated"))?;

    allow(cluster, "Evict")?;
    wait_for("the pod to move", || {
        ensure!(
            cluster.cards_of("deployment/train")?.pop().is_some_and(|new| new != card),
            "it has not"
        );
        Ok(())
    })?;
    cluster.wait_until("pods", "{.items[*].status.phase}", "Running")?;

    let fault = || cluster.get("gpunode/node1", "{.status.cards[*].fault} {.status.offered}");
    let before = fault()?;
    cluster.delete(AGENTS)?;
    let agent = wait_for("a new agent", || cluster.get(AGENTS, "{.items[0].metadata.uid}"))?;
    cluster.wait_until("gpunode/node1", "{.status.sharing.agent}", &agent)?;
    assert_eq!(fault()?, before);
    Ok(())
}

/// The drain takes the controller too, which comes back and goes on.
fn a_reboot_cures_it(cluster: &Cluster) -> Result<()> {
    let boot = cluster.get("node/node1", "{.status.nodeInfo.bootID}")?;
    allow(cluster, "Reboot")?;
    offers(cluster, "2")?;
    cluster.wait_until("gpupolicy/default", TURNS, "")?;
    cluster.wait_until("pods", "{.items[*].status.phase}", "Running")?;
    assert_ne!(cluster.get("node/node1", "{.status.nodeInfo.bootID}")?, boot);
    assert_eq!(cluster.get("node/node1", "{.spec.taints}")?, "");
    let count = |reason| events(cluster, reason).map(|text| text.lines().count());
    assert_eq!([count("GpuXid")?, count("GpuIsolated")?, count("GpuRestored")?], [1, 2, 1]);
    Ok(())
}

fn a_reset_cures_bad_memory_and_two_failures_end_the_tries(cluster: &Cluster) -> Result<()> {
    allow(cluster, "Reset")?;
    cluster.delete("deployment/train")?;
    let restored = events(cluster, "GpuRestored")?;
    let (cured, fresh) = if restored.contains("GPU 0") { ("0", "1") } else { ("1", "0") };
    cluster.fault("node1", fresh, "ecc")?;
    eventually(&format!("GPU {fresh}"), || events(cluster, "GpuRestored"))?;

    // Its relapse is the first failed try, and the self-test after the reset the second.
    cluster.fault("node1", cured, "broken")?;
    cluster.fault("node1", cured, "xid=119")?;
    status(cluster, "try 2 failed: the self-test failed")?;
    status(cluster, "replace the card")?;
    card(cluster, &format!("release node1 {cured}"))?;
    offers(cluster, "2")
}

#[test]
fn each_sign_is_its_own_cards() -> Result<()> {
    let cluster = Cluster::named("test-signs")?
        .start(&Options::new(Containerd::V2, &["h100*8", "a100*1"]))?;
    cluster.install_for_shares("--set controller.replicas=1")?;
    let kinds = ["hang", "lost", "remap-failed", "needs=reset", "fabric", "thermal"];
    for (index, kind) in kinds.iter().enumerate() {
        cluster.fault("node1", &index.to_string(), kind)?;
    }
    // As with a real hang, the log speaks first.
    cluster.fault("node1", "0", "xid=119")?;
    cluster.fault("node2", "0", "fabric")?;
    cluster.on_node("node1", "CUDA_VISIBLE_DEVICES=6 bash -c 'exec -a cuda-client modprobe linear=70000 hold' >/dev/null 2>&1 &")?;
    let causes = "gsp-firmware-failure gpu-fallen-off-bus gpu-memory-worn gpu-fault fabric-manager-not-running";
    let warnings = "gpu-slowed-down gpu-memory-held-outside-grants";
    cluster.wait_until(
        "gpunode/node1",
        "{.status.findings[*].cause}",
        &format!("{causes} {warnings}"),
    )?;
    cluster.wait_until(
        "gpunode/node2",
        "{.status.findings[*].cause}",
        "fabric-manager-not-running",
    )?;
    assert!(cluster.get("gpunode/node1", "{.status.findings}")?.contains("(modprobe)"));

    // With a card hung, also a new agent answers, and it sells none of the stranger's memory.
    cluster.delete(&format!("{AGENTS} --field-selector spec.nodeName=node1"))?;
    card(&cluster, "isolate node1 5 --reason=fan")?;
    status(&cluster, "is isolated: fan")?;
    cluster.wait_until("gpunode/node1", "{.status.cards[6].foreignMiB}", "70528")?;
    cluster.run_pod(&pod_with("large", json!({ "gpuyard.io/gpu-memory": 20000 })))?;
    assert_eq!(
        cluster.cards_of("large")?,
        [cluster.get("gpunode/node1", "{.status.cards[7].uuid}")?]
    );

    assert!(
        card(&cluster, "reset node1 1")
            .is_err_and(|error| error.to_string().contains("reboot the node"))
    );
    for words in ["reset node1 3", "release node1 5"] {
        card(&cluster, words)?;
    }
    for (node, index) in [("node1", "0"), ("node1", "4"), ("node2", "0")] {
        cluster.fault(node, index, "clear")?;
    }
    offers(&cluster, "5")?;
    cluster.wait_until("node/node2", ALLOCATABLE, "1")?;
    cluster.fault("node2", "0", "hang")?;
    cluster.wait_until("gpunode/node2", "{.status.findings[*].cause}", "driver-hung")?;
    cluster.fault("node2", "0", "clear")?;
    cluster.wait_until("gpunode/node2", "{.status.offered}", "1")?;
    cluster.fault("node2", "0", "sxid=20034")?;
    cluster.wait_until("gpunode/node2", "{.status.cards[0].fault.cause}", "nvlink-failure")?;
    cluster.end();
    Ok(())
}

#[test]
fn old_cards_on_nvlink_are_reset_together_and_a_contained_error_needs_no_reset() -> Result<()> {
    let cluster = Cluster::named("test-peers")?
        .start(&Options::new(Containerd::V2, &["v100*2", "a100*2"]))?;
    cluster.install_for_shares("--set controller.replicas=1")?;
    cluster.fault("node2", "0", "contained")?;
    cluster.fault("node2", "1", "no-samples")?;
    card(&cluster, "isolate node2 0")?;
    let mut paced =
        pod_with("paced", json!({ "gpuyard.io/gpu-memory": 40000, "gpuyard.io/gpu-compute": 10 }));
    paced["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": "node2" });
    cluster.wait_until("gpunode/node2", "{.status.offered}", "1")?;
    cluster.run_pod(&paced)?;
    card(&cluster, "release node2 0")?;

    cluster.fault("node1", "0", "xid=119")?;
    offers(&cluster, "1")?;
    let mut peer = pod("peer", 1);
    peer["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": "node1" });
    cluster.run_pod(&peer)?;
    cluster.wait_until("gpunode/node1", "{.status.grants[*].pod}", "peer")?;
    let refusal = card(&cluster, "reset node1 0").expect_err("its peer is in use").to_string();
    assert!(refusal.contains("default/peer still holds a card that is reset with it"), "{refusal}");

    allow(&cluster, "Reset")?;
    offers(&cluster, "2")?;
    assert_eq!(cluster.get("pods", "{.items[*].metadata.name}")?, "paced");
    assert!(events(&cluster, "GpuIsolated")?.contains("is to be reset together with GPU 0"));

    let warnings = "uncorrectable-ecc gpu-memory-repair-pending compute-cap-not-held";
    cluster.wait_until(
        "gpunode/node2",
        "{.status.offered} {.status.findings[*].cause}",
        &format!("2 {warnings}"),
    )?;
    eventually("Pod container main is not held to 10% of its card", || {
        events(&cluster, "GpuCapNotHeld")
    })?;
    assert!(cluster.diagnose("why paced")?.contains("[compute-cap-not-held]"));
    // The count of errors outlasts both the kernel's log and the agent.
    cluster.on_node("node2", ": >/dev/kmsg")?;
    cluster.delete(&format!("{AGENTS} --field-selector spec.nodeName=node2"))?;
    cluster.fault("node2", "1", "clear")?;
    cluster.fault("node2", "0", "exclusive")?;
    cluster.wait_until("gpunode/node2", "{.status.cards[0].unshared}", "true")?;
    eventually("uncorrectable-ecc", || cluster.get("gpunode/node2", "{.status.findings}"))?;
    assert!(!cluster.get("gpunode/node2", "{.status.findings}")?.contains("compute-cap-not-held"));
    assert_eq!(cluster.get("gpunode/node2", "{.status.cards[*].fault}")?, "");
    cluster.end();
    Ok(())
}

#[test]
fn repairs_keep_to_both_budgets() -> Result<()> {
    const NODES: [&str; 3] = ["node1", "node2", "node3"];
    let cluster =
        Cluster::named("test-budget")?.start(&Options::new(Containerd::V2, &["t4*1"; 3]))?;
    cluster.install_chart("--set policy.health.remediation=Reboot")?;
    let [guarded, witness] = ["guarded", "witness"].map(|name| {
        let mut pod = pod(name, 0);
        pod["spec"]["nodeName"] = "node1".into();
        pod
    });
    let budget = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": { "name": "guarded" },
        "spec": { "minAvailable": 1, "selector": { "matchLabels": { "app": "guarded" } } },
    });
    cluster.apply(&list([guarded, budget, witness]))?;
    cluster.wait_until("pods", "{.items[*].status.phase}", "Running Running")?;
    cluster.kubectl().words("taint node node1 theirs=yes:PreferNoSchedule").read()?;
    cluster.kubectl().words("cordon node1").read()?;
    let boots = || cluster.get("nodes", "{.items[*].status.nodeInfo.bootID}");
    let before = boots()?;

    // The first fault to be noticed gets the turn, which must be the guarded node's.
    for node in NODES {
        cluster.fault(node, "0", "xid=79")?;
        cluster.wait_until("gpupolicy/default", TURNS, "node1")?;
    }
    cluster.wait_until("gpunodes", "{.items[*].status.offered}", "0 0 0")?;
    cluster.wait_until("pods", "{.items[*].metadata.name}", "guarded")?;
    cluster.delete("--namespace gpuyard pods --selector app.kubernetes.io/component=controller")?;
    assert_eq!(
        (cluster.get("gpupolicy/default", TURNS)?, boots()?),
        ("node1".into(), before.clone())
    );
    cluster.running("guarded")?;

    cluster.delete("pdb/guarded")?;
    let mut most = 0;
    let mut look = || {
        let taints = cluster.get("nodes", "{.items[*].spec.taints[*].key}")?;
        most = most.max(taints.matches("gpuyard.io/repair").count());
        let state = cluster.get("gpunodes", "{.items[*].status.offered}")?
            + &cluster.get("gpupolicy/default", TURNS)?;
        ensure!(state == "1 1 1", "it is {state}");
        Ok(())
    };
    wait_for("every node to be cured", &mut look)?;
    assert_eq!(most, 1);
    assert!(boots()?.split(' ').all(|boot| !before.contains(boot)));
    let taints = cluster.get("nodes", "{.items[*].spec.taints[*].key}")?;
    assert!(!taints.contains("gpuyard.io/repair"), "it outlasts its turn: {taints}");
    // Kubernetes takes a moment to remove its own taints from a node that has just booted.
    let theirs = "theirs node.kubernetes.io/unschedulable";
    cluster.wait_until("nodes", "{.items[*].spec.taints[*].key}", theirs)?;
    cluster.end();
    Ok(())
}
