//! Alibaba's trace on the real API server and kube-scheduler, with and without the extender.

use std::{
    fs,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testbed::{
    cluster::{CONTROL_PLANE, Cluster, chart},
    data_dir,
    run::{Run, wait_for},
    tools,
};

use super::{
    Daemon,
    client::call,
    objects::{self, Size},
    program, spawn,
};

const PODS: &str = "/api/v1/namespaces/default/pods";
/// The rate is timed between these pods of the list, while all still fit.
const TIMED: [usize; 2] = [500, 4500];

/// Hands over what only the user can read.
pub(super) fn prepare(cluster: &Cluster) -> Result<()> {
    cluster.kubectl().words("apply --server-side -f").arg(chart().join("crds")).read()?;
    let mut helm = Command::new(tools::HELM.program("helm")?);
    let rendered =
        helm.words("template gpuyard --show-only templates/controller.yaml").arg(chart()).read()?;
    let lines = rendered.lines().skip_while(|line| !line.contains("scheduler.yaml: |")).skip(1);
    let config: String =
        lines.map_while(|line| Some(format!("{}\n", line.strip_prefix("    ")?))).collect();
    let trace = |name: &str| {
        fs::read_to_string(data_dir().join("trace").join(name))
            .context("docs/figures.md says where the trace comes from")
    };
    for (name, text) in [
        ("scheduler.yaml", config),
        ("nodes.csv", trace("openb_node_list_gpu_node.csv")?),
        ("trace.csv", trace("openb_pod_list_default.csv")?),
    ] {
        cluster
            .on(CONTROL_PLANE)?
            .args(["sh", "-c", r#"cat >"$0""#])
            .arg(cluster.dir().join(name))
            .feed(&text)?;
    }
    Ok(())
}

fn read(cluster: &Cluster, name: &str) -> Result<Vec<Size>> {
    let row = |line: &str| {
        let cells = Vec::from_iter(line.split(','));
        let number = |at: usize| cells.get(at).and_then(|cell| cell.parse().ok()).unwrap_or(0);
        Size {
            name: cells[0].into(),
            cpu_milli: number(1),
            ram_mib: number(2),
            gpus: number(3),
            milli: number(4),
        }
    };
    Ok(fs::read_to_string(cluster.dir().join(name))?.lines().skip(1).map(row).collect())
}

/// Shuffled and grown to ask for 130% of the GPUs. The scheduler finds them in the order of their names.
fn inflate(mut pods: Vec<Size>, gpus: u64) -> Vec<Size> {
    let (mut random, originals) = (fastrand::Rng::with_seed(42), pods.len());
    random.shuffle(&mut pods);
    while pods.iter().map(|pod| pod.gpus * pod.milli).sum::<u64>() < gpus * 1300 {
        pods.push(pods[random.usize(..originals)].clone());
    }
    pods.into_iter()
        .enumerate()
        .map(|(at, pod)| Size { name: format!("pod-{at:05}"), ..pod })
        .collect()
}

fn in_parallel(all: &[Size], work: impl Fn(&Size) -> Result<Value> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let workers =
            Vec::from_iter(all.chunks(all.len().div_ceil(6)).map(|chunk| {
                scope.spawn(|| chunk.iter().try_for_each(|size| work(size).map(drop)))
            }));
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().ok().context("a worker has panicked")?)
    })
}

fn add_node(size: &Size) -> Result<Value> {
    call("POST", "/api/v1/nodes", &objects::node(size))?;
    let mut agent = objects::pod(&objects::nothing(format!("agent-{}", size.name)));
    agent["spec"]["nodeName"] = json!(size.name);
    call("POST", PODS, &agent)?;
    let agent = call(
        "PATCH",
        &format!("{PODS}/agent-{}/status", size.name),
        &json!({ "status": objects::running() }),
    )?;
    let (path, gpu_node) = (
        "/apis/gpuyard.io/v1alpha1/gpunodes",
        objects::gpu_node(size, agent["metadata"]["uid"].as_str().context("no UID")?, &[]),
    );
    call("POST", path, &gpu_node)?;
    call("PATCH", &format!("{path}/{}/status", size.name), &gpu_node)
}

/// When the scheduler has bound or refused it.
fn tried(pod: &Size) -> Result<Instant> {
    let start = Instant::now();
    while call("GET", &format!("{PODS}/{}", pod.name), &Value::Null)?["status"]["conditions"]
        .is_null()
    {
        ensure!(start.elapsed().as_secs() < 900, "the scheduler has not come to {}", pod.name);
        thread::sleep(Duration::from_millis(100));
    }
    Ok(Instant::now())
}

/// Its nodes, the number of their GPUs, and its pods.
fn trace(cluster: &Cluster) -> Result<(Vec<Size>, u64, Vec<Size>)> {
    let nodes = read(cluster, "nodes.csv")?;
    let gpus = nodes.iter().map(|node| node.gpus).sum();
    Ok((nodes, gpus, inflate(read(cluster, "trace.csv")?, gpus)))
}

/// Makes them all, and then starts the scheduler.
fn schedule(
    cluster: &Cluster,
    nodes: &[Size],
    pods: &[Size],
    is_with_us: bool,
) -> Result<Vec<Daemon>> {
    let dir = cluster.dir();
    // They would take nodes without kubelets for dead, and only cost time.
    Command::new("sh")
        .args(["-c", "kill -STOP $(cat kube-controller-manager.pid) $(cat kube-scheduler.pid)"])
        .current_dir(dir.join(CONTROL_PLANE))
        .run()?;
    wait_for("the proxy", || call("GET", PODS, &Value::Null))?;
    in_parallel(nodes, add_node)?;
    in_parallel(pods, |size| call("POST", PODS, &objects::pod(size)))?;

    let config = fs::read_to_string(dir.join("scheduler.yaml"))?.replace(
        "clientConnection:",
        &format!("clientConnection:\n  kubeconfig: {}", cluster.kubeconfig().display()),
    );
    fs::write(
        dir.join("scheduler.yaml"),
        if is_with_us { &config } else { config.split("extenders:").next().unwrap_or_default() },
    )?;
    let controller =
        is_with_us.then(|| spawn(cluster, "gpuyard", "controller --name bench --no-shares"));
    let scheduler = spawn(
        cluster,
        "kube-scheduler",
        &format!("--config {}/scheduler.yaml --leader-elect=false --secure-port 0", dir.display()),
    );
    controller.into_iter().chain([scheduler]).collect()
}

/// The names of the pods that have no node, once the last has been tried.
fn left_waiting(cluster: &Cluster, pods: &[Size]) -> Result<String> {
    tried(&pods[pods.len() - 1])?;
    // For the bindings that are under way.
    thread::sleep(Duration::from_secs(2));
    program(cluster, "kubectl")
        .words("get pods --field-selector spec.nodeName= --output name")
        .read()
}

/// Prints the pods that are bound in a second.
pub(super) fn rate(cluster: &Cluster, is_with_us: bool) -> Result<()> {
    let (nodes, _, pods) = trace(cluster)?;
    let pods = &pods[..=TIMED[1]];
    let _daemons = schedule(cluster, &nodes, pods, is_with_us)?;
    let start = tried(&pods[TIMED[0]])?;
    let time = tried(&pods[TIMED[1]])? - start;
    let waiting = left_waiting(cluster, pods)?;
    ensure!(waiting.is_empty(), "some pods found no node: {waiting}");
    println!("{}", (TIMED[1] - TIMED[0]) as f64 / time.as_secs_f64());
    Ok(())
}

pub(super) fn packing(cluster: &Cluster) -> Result<()> {
    let (nodes, gpus, pods) = trace(cluster)?;
    let _daemons = schedule(cluster, &nodes, &pods, true)?;
    let waiting = left_waiting(cluster, &pods)?;
    let bound = pods.iter().filter(|pod| !waiting.contains(&pod.name));
    let live = bound.map(|pod| pod.gpus * pod.milli).sum::<u64>() as f64 / (gpus * 10) as f64;
    let rows: String = pods
        .iter()
        .map(|Size { name, cpu_milli, ram_mib, gpus, milli }| {
            format!("{name},{cpu_milli},{ram_mib},{gpus},{milli}\n")
        })
        .collect();
    fs::write(
        cluster.dir().join("pods.csv"),
        format!("name,cpu_milli,memory_mib,num_gpu,gpu_milli\n{rows}"),
    )?;
    let replay = program(cluster, "gpuyard")
        .words("replay --nodes nodes.csv --pods pods.csv")
        .current_dir(cluster.dir())
        .read()?;
    println!("{} nodes\n  live: {live:.2}% allocated\n  replay: {replay}", nodes.len());
    Ok(())
}
