//! Cards through DRA, on the stock scheduler.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use testbed::{
    cluster::{CONTROL_PLANE, Cluster, Containerd, Options},
    image,
    run::{Run, wait_for},
    tools,
};

use crate::support::{
    ALLOCATABLE, Steps, assert_fails, container, eventually, examples, list, pod, pod_with, series,
};

const PAGE: &str = include_str!("../../../../docs/dra.md");
const INSTANCES: &str = "gpu-1-mig-3g20gb-1-0 gpu-1-mig-3g20gb-2-0";

/// node1 has one T4. node2 has a T4, and an A100 with two instances.
#[test]
fn claims_get_cards_and_shares() -> Result<()> {
    if tools::kubernetes()?.version() < "1.34" {
        eprintln!("skipped: this Kubernetes has no DRA");
        return Ok(());
    }
    let mig = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/mig.xml");
    let options = Options { dra: true, ..Options::new(Containerd::V2, &["t4*1", mig]) };
    let cluster = Cluster::named("test-dra")?.start(&options)?;
    cluster.install_for_shares("--set controller.replicas=1")?;
    let scheduler = || {
        cluster.on_node(
            CONTROL_PLANE,
            &format!("cat {}/{CONTROL_PLANE}/kube-scheduler.pid", cluster.dir().display()),
        )
    };
    let first_scheduler = scheduler()?;

    a_switch_loses_no_pod(&cluster)?;
    a_share_is_held_to_its_claim(&cluster)?;
    configs_and_selectors_are_nvidias(&cluster)?;
    a_quota_counts_claims(&cluster)?;
    claims_outlast_restarts(&cluster)?;
    a_faulty_card_leaves_its_slice(&cluster)?;
    assert_eq!(scheduler()?, first_scheduler, "the scheduler has crashed");
    nothing_is_left(&cluster)?;
    cluster.end();
    Ok(())
}

fn claim(name: &str, devices: Value) -> Value {
    json!({ "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": { "name": name }, "spec": { "devices": devices } })
}

/// One request, with more of its fields.
fn asking(mut exactly: Value) -> Value {
    exactly["deviceClassName"] = "gpu.nvidia.com".into();
    json!({ "requests": [{ "name": "gpu", "exactly": exactly }] })
}

fn user(name: &str, claim: &str) -> Value {
    let mut pod = pod(name, 0);
    pod["spec"]["resourceClaims"] = json!([{ "name": claim, "resourceClaimName": claim }]);
    container(&mut pod)["resources"]["claims"] = json!([{ "name": claim }]);
    pod
}

fn on(node: &str, mut pod: Value) -> Value {
    pod["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": node });
    pod
}

fn apply_example(cluster: &Cluster, number: usize) -> Result<()> {
    let example = examples(PAGE)[number].replace("ubuntu:24.04", image::WORKLOAD);
    cluster.kubectl().words("apply -f -").feed(&example).map(drop)
}

fn wait_for_slice(cluster: &Cluster, node: &str, devices: &str) -> Result<()> {
    cluster.wait_until(
        &format!("resourceslices --field-selector spec.nodeName={node}"),
        "{..devices[*].name}",
        devices,
    )
}

fn a_switch_loses_no_pod(cluster: &Cluster) -> Result<()> {
    let half = on("node1", pod_with("half", json!({ "nvidia.com/gpu": 0.5 })));
    wait_for("the webhook", || cluster.apply(&half))?;
    cluster.run_pod(&on("node2", pod("old", 1)))?;
    cluster.running("half")?;
    cluster.wait_until("gpunode/node2", "{.status.grants[*].pod}", "old")?;
    cluster.set_policy(json!({ "dra": true }))?;
    wait_for_slice(cluster, "node2", INSTANCES)?;
    wait_for_slice(cluster, "node1", "")?;

    // A kubelet that starts deletes the slice, and admits its pods anew.
    let slice = || cluster.get("resourceslice/node2-gpu.nvidia.com", "{.metadata.uid}");
    let before = slice()?;
    cluster.on_node(
        "node2",
        "echo '  ResourceHealthStatus: true' >>/etc/kubelet.yaml; kill $(cat /run/kubelet.pid)",
    )?;
    wait_for("the slice to be put back", || {
        ensure!(slice()? != before, "not yet");
        Ok(())
    })?;
    wait_for("the kubelet", || cluster.cards_of("old"))?;
    assert_eq!(cluster.get("pods half old", "{..phase} {..restartCount}")?, "Running Running 0 0");

    cluster.delete("pods half old")?;
    wait_for_slice(cluster, "node1", "gpu-0 end-of-slice")?;
    wait_for_slice(cluster, "node2", &format!("gpu-0 {INSTANCES}"))?;
    assert_eq!(cluster.get("nodes", &ALLOCATABLE.replace("{.", "{.items[*]."))?, "0 0");
    assert!(cluster.diagnose("status")?.contains("dra-shares-unavailable"));
    Ok(())
}

fn a_share_is_held_to_its_claim(cluster: &Cluster) -> Result<()> {
    apply_example(cluster, 1)?;
    let two_shares = asking(json!({ "count": 2, "capacity": { "requests": { "memory": "1Gi" } } }));
    let quarter = on("node1", pod_with("quarter", json!({ "nvidia.com/gpu": 0.25 })));
    let pods = [
        on("node1", user("first", "small")),
        user("second", "small"),
        user("greedy", "two"),
        quarter.clone(),
    ];
    cluster.apply(&claim("two", two_shares))?;
    cluster.run_pod(&pods[0])?;
    cluster.apply(&list(pods))?;
    assert_eq!(
        cluster.in_pod("first", "env -i cuda-client linear=1024 linear=1024")?,
        "linear=1024: ok\nlinear=1024: cuMemAlloc_v2 gave 2"
    );
    cluster.running("second")?;
    cluster.in_pod("first", "cuda-client linear=900 hold >/tmp/log 2>&1 & until grep -q ok /tmp/log; do sleep 0.1; done")?;
    assert_eq!(
        cluster.in_pod("second", "cuda-client linear=900 || true")?.matches("ok").count(),
        0
    );
    eventually("share-exhausted", || cluster.diagnose("why first"))?;
    eventually(r#"pod="first""#, || series(&cluster, "node1", "gpuyard_container_memory_used"))?;
    wait_for("the claim to be held to a quarter of the time", || {
        cluster.in_pod("first", "killall -KILL cuda-client || true")?;
        let output = cluster.in_pod("second", "cuda-client burn=1400,3")?;
        let percent: f64 =
            output.trim_start_matches("burn=1400,3: ").trim_end_matches('%').parse()?;
        ensure!((12.0..35.0).contains(&percent), "it ran at {percent}%");
        Ok(())
    })?;

    cluster.running("quarter")?;
    assert!(cluster.in_pod("quarter", "nvidia-smi")?.contains("/ 3728 MiB"));
    // The same manifest again changes nothing.
    cluster.apply(&quarter)?;
    let status = cluster.diagnose("status")?;
    assert!(status.contains("5776/14912") && status.contains("default/quarter (3728)"), "{status}");
    eventually("claim-not-allocated", || cluster.diagnose("why greedy"))?;
    let mut both = on("node1", user("both", "extra"));
    for list in ["/spec/resourceClaims", "/spec/containers/0/resources/claims"] {
        let small = user("both", "small").pointer(list).map(|claims| claims[0].clone());
        both.pointer_mut(list)
            .and_then(Value::as_array_mut)
            .into_iter()
            .for_each(|claims| claims.extend(small.clone()));
    }
    cluster.apply(&list([
        claim("extra", asking(json!({ "capacity": { "requests": { "memory": "1Gi" } } }))),
        both,
    ]))?;
    eventually("shares from several claims", || cluster.logs("both"))?;
    cluster.delete("pod/greedy pod/both resourceclaim/two resourceclaim/extra")
}

fn configs_and_selectors_are_nvidias(cluster: &Cluster) -> Result<()> {
    let configured = |name, sharing: Value| {
        let expression = "device.attributes['gpu.nvidia.com'].productName.lowerAscii().matches('^.*t4.*$') && device.attributes['gpu.nvidia.com'].index == 1";
        let mut devices = asking(json!({ "selectors": [{ "cel": { "expression": expression } }] }));
        let parameters = json!({ "apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing });
        devices["config"] = json!([{ "requests": ["gpu"], "opaque": { "driver": "gpu.nvidia.com", "parameters": parameters } }]);
        list([claim(name, devices), user(name, name)])
    };
    let instance = |name| {
        let selector = json!({ "cel": { "expression": "device.attributes['gpu.nvidia.com'].profile == '3g.20gb'" } });
        json!({ "name": name, "exactly": { "deviceClassName": "mig.nvidia.com", "selectors": [selector] } })
    };
    let pair = json!({ "requests": [instance("a"), instance("b")], "constraints": [{ "matchAttribute": "gpu.nvidia.com/parentUUID" }] });
    let mut mig = user("mig", "mig");
    container(&mut mig)["resources"]["claims"][0]["request"] = "b".into();
    cluster.apply(&list([claim("mig", pair), mig]))?;

    cluster.apply(&configured("mps", json!({ "strategy": "MPS" })))?;
    eventually("runs no MPS", || cluster.diagnose("why mps"))?;
    cluster.delete("pod/mps resourceclaim/mps")?;
    let time_slice = || cluster.on_node("node2", "cat /run/time-slice-*");
    cluster.apply(&configured(
        "long",
        json!({ "strategy": "TimeSlicing", "timeSlicingConfig": { "interval": "Long" } }),
    ))?;
    cluster.running("long")?;
    assert_eq!(time_slice()?, "3");
    cluster.delete("pod/long resourceclaim/long")?;
    eventually("0", time_slice)?;

    cluster.running("mig")?;
    assert_eq!(cluster.in_pod("mig", "nvidia-smi -L")?.matches("MIG-").count(), 1);
    apply_example(cluster, 0)?;
    cluster.running("trainer")?;
    assert_eq!(cluster.cards_of("trainer")?, ["GPU-22222222-2222-2222-2222-222222222222"]);
    // Its claim must go even so.
    cluster.delete("pod/trainer --force --grace-period 0")?;
    cluster.run_pod(&pod("whole", 1))?;
    assert_eq!(cluster.cards_of("whole")?.len(), 1);
    Ok(())
}

/// The namespace has a whole card, a quarter of one in memory and a quarter in time.
fn a_quota_counts_claims(cluster: &Cluster) -> Result<()> {
    cluster.kubectl().words("create quota cards --hard requests.nvidia.com/gpu=2").read()?;
    let dry_run = |object: Value| {
        cluster.kubectl().words("create --dry-run=server -f -").feed(&object.to_string())
    };
    eventually("used: requests.nvidia.com/gpu=1500m", || {
        Ok(format!("{:?}", dry_run(claim("more", asking(json!({}))))))
    })?;
    assert_fails(dry_run(pod("more", 1)), "exceeded quota");
    dry_run(claim(
        "less",
        asking(json!({ "capacity": { "requests": { "memory": "7Gi", "compute": "10" } } })),
    ))?;
    // It could land on node2, and have all of a card there.
    assert_fails(
        dry_run(claim("loose", asking(json!({ "capacity": { "requests": { "memory": "1Gi" } } })))),
        "exceeded quota",
    );
    cluster.delete("quota/cards")
}

fn claims_outlast_restarts(cluster: &Cluster) -> Result<()> {
    let version =
        || cluster.get("resourceslice/node2-gpu.nvidia.com", "{.metadata.resourceVersion}");
    let before = version()?;
    let last_status = cluster.get("gpunode/node1", "{.metadata.resourceVersion}")?;
    cluster.on_node("node2", "rm /var/lib/gpuyard/ledger.json /run/gpuyard/ledger.json; kill -9 $(grep -lzx -- '--root=/hos[t]' /proc/[0-9]*/cmdline | cut -d/ -f3)")?;
    cluster.reboot("node1")?;
    cluster.wait_until("pod/first", "{..restartCount} {..ready}", "1 true")?;
    eventually("/ 2048 MiB", || cluster.in_pod("first", "nvidia-smi"))?;
    eventually("whole", || cluster.on_node("node2", "cat /var/lib/gpuyard/ledger.json"))?;
    assert_eq!(version()?, before, "a slice was rewritten though nothing had changed");

    // The webhook would have given a whole card to each share that came meanwhile.
    let since = format!(
        "get --raw /apis/gpuyard.io/v1alpha1/gpunodes?watch=1&timeoutSeconds=1&fieldSelector=metadata.name=node1&resourceVersion={last_status}"
    );
    let statuses = cluster.kubectl().words(&since).read()?;
    assert!(!statuses.contains(r#""type":"ERROR""#), "{statuses}");
    assert!(!statuses.contains(r#""unshared":true"#), "the card took no shares for a while");
    Ok(())
}

fn a_faulty_card_leaves_its_slice(cluster: &Cluster) -> Result<()> {
    let health = |wanted| {
        cluster.wait_until("pod/mig", "{..allocatedResourcesStatus[0].resources[0].health}", wanted)
    };
    health("Healthy")?;
    cluster.fault("node2", "0", "xid=79")?;
    wait_for_slice(cluster, "node2", "gpu-0")?;
    health("Unhealthy")?;
    cluster.set_policy(json!({ "health": { "remediation": "Evict" } }))?;
    cluster.wait_until("pods", "{.items[*].metadata.name}", "first quarter second whole")
}

fn nothing_is_left(cluster: &Cluster) -> Result<()> {
    cluster.set_policy(json!({ "dra": false }))?;
    wait_for_slice(cluster, "node2", "")?;
    assert_eq!(cluster.get("node/node2", ALLOCATABLE)?, "0");
    assert_eq!(cluster.cards_of("whole")?.len(), 1);
    cluster.delete("pods,resourceclaims --all")?;
    cluster.wait_until("node/node2", ALLOCATABLE, "1")?;
    for node in ["node1", "node2"] {
        wait_for("the claims' files to go", || {
            cluster.on_node(node, "! ls /run/gpuyard/claims/* && ! ls /run/cdi/*claim*")
        })?;
    }
    cluster.helm().words("uninstall gpuyard").read()?;
    cluster.wait_until(
        "deviceclasses,resourceslices,resourceclaimtemplates",
        "{.items[*].metadata.name}",
        "one-card",
    )?;
    assert_eq!(cluster.on_node("node2", "ls /var/lib/kubelet/plugins_registry")?, "");
    Ok(())
}
