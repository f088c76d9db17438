//! The metrics in a real Prometheus, `top` in a real terminal, and the page in a real Chromium.
//! All three run on the node, and so end with it.

use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, Containerd, Options},
    run::Run,
    tools,
};

use crate::{
    browser, diagnosis,
    prometheus::{self, holds},
    support::{Steps, busy, eventually, list, pod_with},
};

#[test]
fn every_card_and_pod_is_seen() -> Result<()> {
    let cluster = Cluster::named("test-monitoring")?
        .start(&Options::new(Containerd::V2, &["t4*3", "h100*1", "none"]))?;
    cluster.install_for_shares(
        "--set metrics.cce=true,metrics.dashboard=true,controller.replicas=1",
    )?;
    prometheus::start(&cluster)?;
    holds(&cluster, "sum(up) == 4")?;

    cluster.fault("node1", "2", "xid=79")?;
    cluster.wait_until("gpunode/node1", "{.status.offered}", "2")?;
    let share = json!({ "gpuyard.io/gpu-memory": 3072, "gpuyard.io/gpu-compute": 30 });
    let mut pods = [
        busy("train", json!({ "nvidia.com/gpu": 1 }), "linear=9000 burn=20000,600"),
        busy("notebook", share, "linear=2000 linear=2000 burn=20000,600"),
        pod_with("large", json!({ "gpuyard.io/gpu-memory": 14000 })),
    ];
    for pod in &mut pods {
        pod["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": "node1" });
    }
    pods[..2].iter().try_for_each(|pod| cluster.run_pod(pod))?;
    cluster.apply(&list([pods[2].clone()]))?;

    prometheus_has_the_figures(&cluster)?;
    every_query_of_the_dashboard_has_data(&cluster)?;
    promtool_passes_the_metrics(&cluster)?;
    top_sorts_in_a_terminal(&cluster)?;
    cluster.apply(&pod_with("huge", json!({ "nvidia.com/gpu": 8 })))?;
    browser::play(&cluster, "whole", "")?;
    cluster.delete("pod/huge")?;
    diagnosis::why_explains_each_pod(&cluster)?;

    cluster.delete("pod/notebook")?;
    holds(
        &cluster,
        r#"absent({pod="notebook",__name__!~"gpuyard_pod_.*"}) and on () absent(gpuyard_pod_granted_gpus{pod="notebook"})"#,
    )?;
    cluster.end();
    Ok(())
}

fn prometheus_has_the_figures(cluster: &Cluster) -> Result<()> {
    [
        r#"DCGM_FI_DEV_FB_USED{pod="train",container="main",Hostname="node1"} == 9526"#,
        r#"DCGM_FI_DEV_FB_USED{pod=""} == 2526"#,
        r#"DCGM_FI_DEV_GPU_UTIL{pod="train"} > 90"#,
        r#"DCGM_FI_DEV_XID_ERRORS{gpu="2",err_code="79"} == 79"#,
        "count(DCGM_FI_PROF_GR_ENGINE_ACTIVE) == count(DCGM_FI_DEV_MEMORY_TEMP) == 1",
        r#"gpuyard_container_memory_used_bytes{pod="notebook"} == 2526 * 2^20"#,
        r#"0.2 < gpuyard_container_compute_used_ratio{pod="notebook"} < 0.4"#,
        r#"gpuyard_container_throttled_seconds_total{pod="notebook"} > 1"#,
        r#"gpuyard_container_refused_allocations_total{pod="notebook"} == 1"#,
        r#"gpuyard_gpu_xids_total{xid="79"} == 1 and on (uuid) gpuyard_gpu_healthy == 0"#,
        "sum(gpuyard_gpu_readings_stale) == 1",
        r#"gpuyard_placement_refusals_total{reason="no-room-on-one-card"} > 0"#,
        r#"xgpu_core_percentage_total{pod="notebook"} == 30 and on (node, gpu_index) gpu_schedule_policy == 1"#,
        r#"cce_gpu_utilization_process{pod="train"} > 90"#,
    ]
    .into_iter()
    .try_for_each(|query| holds(cluster, query))
}

fn every_query_of_the_dashboard_has_data(cluster: &Cluster) -> Result<()> {
    let dashboard: Value = serde_json::from_str(
        &cluster
            .get("--namespace gpuyard configmap/gpuyard-dashboard", r"{.data.gpuyard\.json}")?,
    )?;
    let all = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let targets = all(&dashboard["panels"]).into_iter().flat_map(|panel| all(&panel["targets"]));
    let variables = all(&dashboard["templating"]["list"]).into_iter().filter_map(|variable| {
        let (series, label) =
            variable["query"].as_str()?.strip_prefix("label_values(")?.rsplit_once(", ")?;
        Some(format!(r#"count by ({label} ({series}) unless on ({label} vector(1)"#))
    });
    let queries = Vec::from_iter(
        targets.filter_map(|target| target["expr"].as_str().map(String::from)).chain(variables),
    );
    assert!(queries.len() > 20);
    for query in queries {
        let query = ["$node", "$gpu", "$namespace", "$pod"]
            .iter()
            .fold(query, |query, name| query.replace(name, ".*"));
        holds(cluster, &query.replace("$__rate_interval", "5m"))?;
    }
    Ok(())
}

/// The peers' names break its conventions, and must. So they only have to parse.
fn promtool_passes_the_metrics(cluster: &Cluster) -> Result<()> {
    let mut with_metrics = 0;
    for pod in cluster.get("--namespace gpuyard pods", "{.items[*].metadata.name}")?.split(' ') {
        let path = format!("/api/v1/namespaces/gpuyard/pods/{pod}:9400/proxy/metrics");
        let text = cluster.kubectl().args(["get", "--raw", &path]).read()?;
        with_metrics += usize::from(text.contains("\ngpuyard_"));
        // Status 3 stands for broken conventions alone.
        let mut check = Command::new("sh");
        check.args(["-c", r#""$0" check metrics 2>&1 || [ $? = 3 ]"#]);
        let complaints = check.arg(tools::PROMTOOL.program("promtool")?).feed(&(text + "\n"))?;
        let is_peers =
            |line: &str| ["DCGM_", "cce_", "xgpu_"].iter().any(|it| line.starts_with(it));
        assert!(complaints.lines().all(is_peers), "{complaints}");
    }
    // The agent of the node with no GPU has none.
    assert!(with_metrics >= 3, "{with_metrics}");
    Ok(())
}

fn top_sorts_in_a_terminal(cluster: &Cluster) -> Result<()> {
    let piped = cluster.kubectl().words("gpuyard top --sort memory").read()?;
    let is_before = |text: &str, first: &str, second: &str| {
        text.find(first).is_some_and(|at| Some(at) < text.find(second))
    };
    assert!(
        is_before(&piped, "default/train", "default/notebook") && !piped.contains('\x1b'),
        "{piped}"
    );

    let tmux = |words: &str| {
        cluster.on_node(
            "node1",
            &format!("LC_ALL=C.UTF-8 KUBECONFIG=/run/admin.conf tmux -S /run/tmux {words}"),
        )
    };
    tmux("new-session -d -x 100 -y 20 'gpuyard top; echo ended with $?; cat'")?;
    let screen = || tmux("capture-pane -p");
    eventually("4 GPU(s) on 2 node(s): 1 idle, 1 faulty. 1 pod(s) waiting.", screen)?;
    assert!(is_before(&screen()?, "default/notebook", "default/train"));
    tmux("send-keys b")?;
    eventually("by busy", screen)?;
    assert!(is_before(&screen()?, "default/train", "default/notebook"));
    tmux("send-keys q")?;
    eventually("ended with 0", screen)
}
