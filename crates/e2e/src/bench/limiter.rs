//! What the limiter adds to a launch, and how well shares of time hold, in pods of the real cluster.

use std::thread;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use testbed::{
    build::Profile,
    cluster::{Cluster, Containerd, Options},
    image,
    run::Run,
};

const PERCENTS: [u32; 3] = [10, 30, 60];
const LOADS: [(&str, &str); 5] = [
    ("23 us kernels", "23,30"),
    ("1.4 ms kernels", "1400,30"),
    ("50 ms kernels", "50000,30"),
    ("graphs", "140,30,graph"),
    ("synchronising", "1400,30,sync"),
];

pub(super) fn run() -> Result<()> {
    let options = Options { profile: Profile::Dist, ..Options::new(Containerd::V2, &["t4*8"]) };
    let cluster = Cluster::named("bench")?.start(&options)?;
    cluster.install_for_shares("")?;
    let cards = cluster.get("gpunode/node1", "{.status.cards[*].uuid}")?;
    let cards = Vec::from_iter(cards.split(' '));
    let share =
        |percent: u32| json!({ "gpuyard.io/gpu-memory": 2048, "gpuyard.io/gpu-compute": percent });
    let mut pods = vec![pod("counting", cards[6], share(0))];
    for (at, percent) in PERCENTS.into_iter().enumerate() {
        pods.push(pod(&format!("alone-{percent}"), cards[at], share(percent)));
        pods.push(pod(&format!("beside-{percent}"), cards[3 + at], share(percent)));
        pods.push(pod(&format!("neighbour-{percent}"), cards[3 + at], share(0)));
    }
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": pods });
    cluster.kubectl().words("apply -f -").feed(&list.to_string())?;
    cluster.kubectl().words("wait pods --all --for condition=Ready --timeout 3m").read()?;

    let figure = |pod: &str, step: &str| {
        let output = cluster.kubectl().args(["exec", pod, "--", "cuda-client", step]).read()?;
        number(&output)
    };
    let (mut bare, mut limited) = (f64::MAX, f64::MAX);
    // In turns, since a machine's speed drifts by more than the difference that is sought.
    for _ in 0..10 {
        let script = "exec -a cuda-client /usr/sbin/modprobe time-launch";
        bare = bare.min(number(&cluster.on("node1")?.args(["bash", "-c", script]).read()?)?);
        limited = limited.min(figure("counting", "time-launch")?);
    }
    println!(
        "\nA launch: {bare:.1} ns bare, {limited:.1} ns limited, {:.1} ns added",
        limited - bare
    );

    println!("\nPercent of the card's time over 30 s, for shares of {PERCENTS:?}");
    println!("{:16}{:^18}{:^24}{:^21}", "", "alone", "beside a busy neighbour", "the neighbour");
    for (name, load) in LOADS {
        let figures = thread::scope(|scope| {
            let kinds = [("alone", load), ("beside", load), ("neighbour", "1400,30")];
            let runs = kinds.map(|(kind, load)| {
                PERCENTS.map(|percent| {
                    scope.spawn(move || {
                        figure(&format!("{kind}-{percent}"), &format!("burn={load}"))
                    })
                })
            });
            let figures =
                runs.into_iter().flatten().map(|run| run.join().ok().context("a panic")?);
            figures.collect::<Result<Vec<_>>>()
        })?;
        let group =
            |group: &[f64]| String::from_iter(group.iter().map(|figure| format!("{figure:6.1}")));
        println!("{name:16}{}", Vec::from_iter(figures.chunks(3).map(group)).join("    "));
    }
    cluster.end();
    Ok(())
}

fn number(output: &str) -> Result<f64> {
    let number = output
        .split_once(": ")
        .and_then(|(_, rest)| rest.trim_end_matches([' ', 'n', 's', '%']).parse().ok());
    number.with_context(|| format!("the client says {output}"))
}

fn pod(name: &str, card: &str, limits: Value) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "name": name, "annotations": { "nvidia.com/use-gpuuuid": card } },
        "spec": { "containers": [{ "name": "main", "image": image::WORKLOAD, "resources": { "limits": limits } }] },
    })
}
