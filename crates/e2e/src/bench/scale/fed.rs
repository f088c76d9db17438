//! The controller alone, fed with up to 5,000 nodes and 100,000 pods.

use std::{
    collections::HashMap,
    fs,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::{Value, json};
use testbed::{
    cluster::Cluster,
    run::{Run, wait_for},
};

use super::{
    Daemon, client,
    objects::{self, CARD_MIB, Size},
    program, stub,
};

const CALLS: usize = 2000;
const EXTENDER: u16 = 8080;

pub(super) fn run(cluster: &Cluster) -> Result<()> {
    println!("The controller alone, with 8 GPUs and 20 pods a node");
    println!(
        "  nodes   serving after   peak memory   filter p50, p99   with affinity   webhook p50, p99"
    );
    [500, 5000].into_iter().try_for_each(|nodes| measure(cluster, nodes))
}

fn draw(random: &mut Rng, name: String, gpus: u64, milli: u64) -> Size {
    Size {
        name,
        cpu_milli: 500 * random.u64(1..=6),
        ram_mib: 2048 * random.u64(1..=4),
        gpus,
        milli,
    }
}

/// The bulk that real objects have, and that the controller must read past.
fn fattened(mut object: Value, uid: &str) -> String {
    let fields = Value::from_iter(
        (0..60).map(|n| (format!("f:some-field-{n}"), json!({ ".": {}, "f:value": {} }))),
    );
    object["metadata"]["uid"] = uid.into();
    object["metadata"]["managedFields"] =
        json!([{ "manager": "kubelet", "fieldsType": "FieldsV1", "fieldsV1": fields }]);
    object["metadata"]["labels"] =
        (0..8).map(|n| (format!("example.com/label-{n}"), "some-value")).collect();
    object.to_string()
}

/// No two nodes are alike, which is the worst case for the scores' cache.
fn world(names: &[String], random: &mut Rng) -> HashMap<&'static str, Vec<String>> {
    let mut lists = HashMap::<_, Vec<_>>::new();
    for node in names {
        let (size, mut grants) = (
            Size { name: node.clone(), cpu_milli: 96_000, ram_mib: 393_216, gpus: 8, milli: 0 },
            Vec::new(),
        );
        let uid = |number: u64| format!("{number:08}-0000-0000-{node:0>17}");
        for number in 0..20 {
            let (gpus, milli, card) = match number {
                0..8 => (0, 0, 0),
                8..10 => (1, 1000, number - 8),
                _ => (1, 50 * random.u64(1..=6), 2 + number % 4),
            };
            let name = format!("workload-{node}-{number}");
            let mut grant = json!({ "card": objects::card(node, card), "kind": "Whole", "namespace": "default", "pod": name, "container": "main" });
            let mut pod = objects::pod(&draw(random, name, gpus, milli));
            (pod["spec"]["nodeName"], pod["status"]) = (json!(node), objects::running());
            if (1..1000).contains(&milli) {
                pod["metadata"]["annotations"]["gpuyard.io/plan"] =
                    json!({ "main": [grant["card"]] }).to_string().into();
                grant["kind"] = "Shared".into();
                grant["share"] = json!({ "podUid": uid(number), "memoryMiB": milli * CARD_MIB / 1000, "compute": 0, "steps": { "first": 0, "last": 0 } });
            }
            grants.extend((gpus > 0).then_some(grant));
            lists.entry("pods").or_default().push(fattened(pod, &uid(number)));
        }
        lists.entry("nodes").or_default().push(fattened(objects::node(&size), node));
        lists
            .entry("gpunodes")
            .or_default()
            .push(fattened(objects::gpu_node(&size, &uid(0), &grants), node));
    }
    lists
}

fn measure(cluster: &Cluster, nodes: usize) -> Result<()> {
    let (mut random, mut names) =
        (Rng::with_seed(1), Vec::from_iter((0..nodes).map(|n| format!("gpu-node-{n:05}"))));
    let server = format!("http://127.0.0.1:{}", stub::serve(world(&names, &mut random))?);
    let config = json!({ "current-context": "c", "contexts": [{ "name": "c", "context": { "cluster": "c" } }], "clusters": [{ "name": "c", "cluster": { "server": server } }] });
    let path = cluster.dir().join("stub.conf");
    fs::write(&path, config.to_string())?;

    let mut filter = |number: usize, has_affinity: bool| {
        let milli = [100, 250, 500, 1000][number % 4];
        let mut pod = objects::pod(&draw(&mut random, format!("new-{number}"), 1, milli));
        pod["metadata"]["uid"] = format!("new-{number}").into();
        pod["spec"]["affinity"] = has_affinity.then_some(json!({})).into();
        // As the scheduler does.
        names.rotate_left(nodes / 7);
        let body = json!({ "Pod": pod, "NodeNames": names }).to_string();
        let start = Instant::now();
        let reply = client::send(EXTENDER, "POST", "/filter", &body)?;
        let time = start.elapsed();
        ensure!(reply.contains(r#""NodeNames":["gpu"#), "nothing fits");
        Ok(time)
    };
    let start = Instant::now();
    let controller = Daemon(
        program(cluster, "gpuyard")
            .words("controller --name bench")
            .env("KUBECONFIG", path)
            .stderr(std::process::Stdio::null())
            .spawn()?,
    );
    wait_for("the controller", || filter(0, false))?;
    let serving = start.elapsed().as_secs_f64();
    let mut filters = |has_affinity| {
        (0..CALLS.min(nodes))
            .map(|n| filter(n % (nodes / 5), has_affinity))
            .collect::<Result<Vec<_>>>()
            .map(percentiles)
    };
    let (plain, with_affinity, webhook) =
        (filters(false)?, filters(true)?, percentiles(admissions()?));
    let status = fs::read_to_string(format!("/proc/{}/status", controller.0.id()))?;
    let kib: u64 = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse().ok())
        .context("no memory")?;
    println!(
        "  {nodes:5} {serving:13.2} s {:9} MiB {plain:>17} {with_affinity:>15} {webhook:>18}",
        kib >> 10
    );
    Ok(())
}

/// Over one TLS connection, as the API server has it.
fn admissions() -> Result<Vec<Duration>> {
    let pod: Value = serde_json::from_str(&fattened(
        objects::pod(&Size { gpus: 1, milli: 500, ..objects::nothing("new".into()) }),
        "new",
    ))?;
    let request = json!({
        "uid": "1", "operation": "CREATE", "userInfo": {}, "namespace": "default", "object": pod,
        "kind": { "group": "", "version": "v1", "kind": "Pod" },
        "resource": { "group": "", "version": "v1", "resource": "pods" },
    });
    let review = json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request });
    let output = Command::new("curl")
        .words(r"--silent --fail --insecure --noproxy * --data-binary @- --write-out \n%{time_total}\n")
        .arg(format!("https://127.0.0.1:8443/?[1-{CALLS}]"))
        .feed(&review.to_string())?;
    ensure!(output.matches(r#""allowed":true"#).count() == CALLS, "the webhook refused");
    Ok(output.lines().filter_map(|line| line.parse().ok()).map(Duration::from_secs_f64).collect())
}

fn percentiles(mut times: Vec<Duration>) -> String {
    times.sort();
    let [median, tail] =
        [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e3);
    format!("{median:.1}, {tail:.1} ms")
}
