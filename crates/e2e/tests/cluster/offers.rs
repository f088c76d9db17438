//! What the policy makes of a node's cards, from beside another plugin until after the uninstall.

use anyhow::Result;
use serde_json::json;
use testbed::{
    cluster::{Cluster, Containerd, Options, chart},
    run::Run,
};

use crate::{
    browser,
    support::{ALLOCATABLE, Steps, assert_fails, eventually, pod, pod_with},
};

/// No Service could begin with it.
const RELEASE: &str = "1.gpus";
const AGENT: &str = "--namespace elsewhere pod --selector app.kubernetes.io/component=agent --field-selector spec.nodeName=node1";
const OTHER_PLUGIN: &str = "/var/lib/kubelet/device-plugins/nvidia-gpu.sock";

#[test]
fn cards_are_offered_as_the_policy_says() -> Result<()> {
    let mig = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/mig.xml");
    let cluster =
        Cluster::named("test-offers")?.start(&Options::new(Containerd::V1_7, &["t4*3", mig]))?;
    let config = || cluster.on_node("node1", "cat /etc/containerd/config.toml");
    let config_before = config()?;
    cluster
        .kubectl()
        .words("label node node1 nvidia.com/gpu.present=true nvidia.com/gpu.count=9")
        .read()?;
    cluster.fault("node1", "2", "broken")?;
    // Any live socket of that name will do.
    cluster.on_node(
        "node1",
        &format!(
            "touch {OTHER_PLUGIN}; mount --bind /run/containerd/containerd.sock {OTHER_PLUGIN}"
        ),
    )?;
    let helm = |words: &str| cluster.helm().words("--namespace elsewhere").words(words).read();
    helm(&format!(
        "install {RELEASE} {} --create-namespace --wait --set runtime.configure=true,controller.replicas=1",
        chart().display()
    ))?;

    it_stands_back_and_takes_over(&cluster)?;
    a_card_must_pass_its_test(&cluster)?;
    cards_are_time_sliced_one_by_one(&cluster)?;
    mig_instances_are_offered(&cluster)?;

    assert_ne!(config()?, config_before);
    helm(&format!("uninstall {RELEASE} --wait"))?;
    assert_eq!(config()?, config_before);
    // That label was the admin's first.
    eventually(r#"["nvidia.com/gpu.present"] []"#, || {
        Ok(format!("{:?} {:?}", cluster.traces("node1")?, cluster.traces("node2")?))
    })?;
    assert_eq!(
        cluster.get("gpunodes,gpupolicies,mutatingwebhookconfigurations", "{.items}")?,
        "[]"
    );
    cluster.in_pod("replica-a", "cuda-client")?;
    cluster.delete("pods --all")?;
    let mut plain = pod("plain", 0);
    plain["spec"]["nodeName"] = "node1".into();
    cluster.run_pod(&plain)?;
    cluster.end();
    Ok(())
}

fn findings(cluster: &Cluster, node: &str) -> Result<String> {
    cluster.get(&format!("gpunode/{node}"), "{.status.findings[*].cause}")
}

fn it_stands_back_and_takes_over(cluster: &Cluster) -> Result<()> {
    eventually("another-device-plugin", || findings(cluster, "node1"))?;
    assert_eq!(
        cluster.get(
            "node/node1",
            &format!(r"{ALLOCATABLE}{{.metadata.labels.nvidia\.com/gpu\.count}}")
        )?,
        "9"
    );
    assert!(
        !cluster.on_node("node1", "cat /etc/containerd/config.toml")?.contains("gpuyard-runtime")
    );
    cluster.on_node("node1", &format!("umount {OTHER_PLUGIN}"))?;
    cluster.wait_until("node/node1", r"{.metadata.labels.nvidia\.com/gpu\.count}", "3")
}

fn a_card_must_pass_its_test(cluster: &Cluster) -> Result<()> {
    cluster.wait_until(
        "gpunode/node1",
        "{.status.cards[2].fault.cause} {.status.offered}",
        "selftest-failed 2",
    )?;
    cluster.fault("node1", "2", "clear")?;
    cluster.wait_until("gpunode/node1", "{.status.offered} {.status.sharing.via}", "3 Shim")?;
    cluster.policy_is("NodesReady")?;

    let log = || {
        cluster
            .kubectl()
            .words("--namespace elsewhere logs")
            .arg(cluster.get(AGENT, "{.items[0].metadata.name}")?)
            .read()
    };
    assert_eq!(log()?.matches("passed the self-test").count(), 3);
    cluster.delete(AGENT)?;
    eventually("serving nvidia.com/gpu", log)?;
    assert!(!log()?.contains("self-test"));
    Ok(())
}

fn cards_are_time_sliced_one_by_one(cluster: &Cluster) -> Result<()> {
    let on_node1 = |name: &str, limits| {
        let mut pod = pod_with(name, limits);
        pod["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": "node1" });
        pod
    };
    cluster.run_pod(&on_node1("whole", json!({ "nvidia.com/gpu": 2 })))?;
    assert_fails(
        cluster.set_policy(json!({ "timeSlicing": { "resources": [{ "replicas": 0 }] } })),
        "should be greater than or equal to 1",
    );
    // The selector is a label that the pool's own settings change.
    let slicing = json!({ "failRequestsGreaterThanOne": true, "resources": [{ "replicas": 4, "cards": [0] }] });
    let selector =
        json!({ "nvidia.com/gpu.product": "Tesla-T4", "kubernetes.io/hostname": "node1" });
    let mut pool = json!({ "name": "t4", "nodeSelector": selector, "timeSlicing": slicing, "excludedCards": [2], "unsharedCards": [1] });
    cluster.set_policy(json!({ "pools": [pool], "scheduling": { "wholeGpus": true } }))?;
    cluster.wait_until(
        "gpunode/node1",
        "{.status.pool}: {.status.cards[*].offer}",
        "t4: Whole Whole",
    )?;
    let sliced = cluster.get("gpunode/node1", "{.status.cards[0].uuid}")?;
    assert!(cluster.cards_of("whole")?.contains(&sliced));

    cluster.delete("pod/whole")?;
    cluster.wait_until(
        "node/node1",
        &format!(r"{ALLOCATABLE} {{.metadata.labels.nvidia\.com/gpu\.product}}"),
        "5 Tesla-T4-SHARED",
    )?;
    assert_eq!(cluster.get("node/node1", r"{.status.allocatable.gpuyard\.io/gpu-milli}")?, "");
    cluster.run_pod(&on_node1("whole", json!({ "nvidia.com/gpu": 1 })))?;
    for name in ["replica-a", "replica-b"] {
        cluster.run_pod(&on_node1(name, json!({ "nvidia.com/gpu": 1 })))?;
        assert_eq!(cluster.cards_of(name)?, [&*sliced]);
    }
    cluster.apply(&on_node1("greedy", json!({ "nvidia.com/gpu": 2 })))?;
    eventually("shared-gpu-request-above-one", || cluster.get("pod/greedy", "{.status.message}"))?;

    pool["timeSlicing"]["renameByDefault"] = true.into();
    cluster.set_policy(json!({ "pools": [pool] }))?;
    cluster.run_pod(&on_node1("renamed", json!({ "nvidia.com/gpu.shared": 1 })))?;
    eventually("default/renamed", || cluster.diagnose("status"))
}

fn mig_instances_are_offered(cluster: &Cluster) -> Result<()> {
    cluster.set_policy(json!({ "migStrategy": "mixed" }))?;
    let mut seen = Vec::new();
    for name in ["mig-a", "mig-b"] {
        cluster.run_pod(&pod_with(name, json!({ "nvidia.com/mig-3g.20gb": 1 })))?;
        let [_, instance] = &cluster.cards_of(name)?[..] else {
            panic!("{name} does not see one instance")
        };
        seen.push(instance.clone());
    }
    assert_ne!(seen[0], seen[1]);
    assert_eq!(
        cluster.get("node/node2", r"{.metadata.labels.nvidia\.com/mig-3g\.20gb\.count}")?,
        "2"
    );
    let agent = cluster.get(&AGENT.replace("node1", "node2"), "{.items[0].metadata.name}")?;
    let series = || {
        let text = cluster
            .kubectl()
            .words("get --raw")
            .arg(format!("/api/v1/namespaces/elsewhere/pods/{agent}:9400/proxy/metrics"))
            .read()?;
        Ok(text.lines().filter(|line| line.starts_with("DCGM_FI_DEV_FB_USED")).collect())
    };
    eventually(r#"container="main",GPU_I_PROFILE="3g.20gb",GPU_I_ID="2"} 32"#, series)?;
    cluster
        .kubectl()
        .words("create clusterrole viewer --verb list --resource gpunodes,pods")
        .read()?;
    cluster
        .kubectl()
        .words("create clusterrolebinding viewer --clusterrole viewer --user viewer")
        .read()?;
    browser::play(&cluster, "divided", "--as viewer")?;
    cluster.delete("pod mig-a mig-b")?;

    cluster.set_policy(json!({ "migStrategy": "single" }))?;
    eventually("mig-single-strategy-mixed-profiles", || findings(cluster, "node2"))?;
    cluster.set_policy(json!({ "excludedCards": ["T4"] }))?;
    let product = r"{.metadata.labels.nvidia\.com/gpu\.product}";
    cluster.wait_until(
        "node/node2",
        &format!("{ALLOCATABLE} {product}"),
        "2 NVIDIA-A100-SXM4-40GB-MIG-3g.20gb",
    )?;
    let mut single = pod("single", 1);
    single["spec"]["nodeSelector"] =
        json!({ "nvidia.com/mig.strategy": "single", "kubernetes.io/hostname": "node2" });
    cluster.run_pod(&single)?;
    assert!(seen.contains(&cluster.cards_of("single")?[1]));

    cluster.fault("node2", "0", "xid=79")?;
    cluster.wait_until("node/node2", ALLOCATABLE, "0")
}
