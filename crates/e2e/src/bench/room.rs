//! What moves gain on Alibaba's 2023 trace while pods come and go. The figures are read off replay's log.

use std::{
    collections::{HashMap, HashSet},
    fmt::Write,
    fs,
    path::Path,
    process::Command,
};

use anyhow::{Context, Result};
use testbed::{
    build::{Profile, build},
    data_dir,
    run::Run,
    workspace,
};

const PODS: usize = 8000;
const LOAD: f64 = 0.9;
const SEEDS: std::ops::Range<u64> = 42..52;
/// The most moves for a pod, and the part of the pods that cannot be moved.
const CASES: [(u32, f64); 3] = [(0, 0.0), (8, 0.0), (8, 0.4)];

struct Drawn {
    milli: f64,
    start: f64,
    end: f64,
}

fn column(row: &str, at: usize) -> f64 {
    row.split(',').nth(at).and_then(|text| text.parse().ok()).unwrap_or(0.0)
}

pub(super) fn run() -> Result<()> {
    let read = |name: &str| {
        fs::read_to_string(data_dir().join(format!("trace/openb_{name}.csv")))
            .context("docs/figures.md says where the trace comes from")
    };
    let (gpuyard, scratch, all) =
        (build(Profile::Dist)?.gpuyard, tempfile::tempdir()?, read("node_list_gpu_node")?);
    let nodes = Vec::from_iter(all.lines().take(1).chain(all.lines().skip(1).step_by(20)));
    fs::write(scratch.path().join("nodes.csv"), nodes.join("\n"))?;
    let milli: f64 = nodes.iter().map(|row| 1000.0 * column(row, 3)).sum();

    println!("\nlist         moves   immovable   allocated   multi-GPU pods placed   moves made");
    for list in ["multigpu20", "default", "gpushare100", "gpuspec33"] {
        let text = read(&format!("pod_list_{list}"))?;
        for (moves, immovable) in CASES {
            let mut sums = [0.0; 3];
            for seed in SEEDS {
                let pods = draw(&text, milli, immovable, seed, &scratch.path().join("pods.csv"))?;
                let words = format!(
                    "replay --nodes nodes.csv --pods pods.csv --timeline --moves {moves} --log log.csv"
                );
                Command::new(&gpuyard).words(&words).current_dir(&scratch).read()?;
                let figures =
                    measure(&pods, milli, &fs::read_to_string(scratch.path().join("log.csv"))?);
                sums.iter_mut()
                    .zip(figures)
                    .for_each(|(sum, figure)| *sum += figure / SEEDS.count() as f64);
            }
            let [allocated, multi, made] = sums;
            let multi =
                if multi.is_nan() { "none in the list".into() } else { format!("{multi:.0}%") };
            println!(
                "{list:12} {moves:5} {:10.0}% {allocated:10.1}% {multi:>23} {made:12.0}",
                100.0 * immovable
            );
        }
    }
    Command::new("cargo")
        .words("bench --quiet --package gpuyard-core --bench planner")
        .current_dir(workspace())
        .run()
}

/// One pod a second, with exponential lifetimes that offer [`LOAD`] of `milli`.
fn draw(list: &str, milli: f64, immovable: f64, seed: u64, path: &Path) -> Result<Vec<Drawn>> {
    let (rows, mut random) = (Vec::from_iter(list.lines().skip(1)), fastrand::Rng::with_seed(seed));
    let size = |row: &str| column(row, 3) * column(row, 4);
    let mean_life =
        LOAD * milli * rows.len() as f64 / rows.iter().map(|row| size(row)).sum::<f64>();
    let mut text = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,movable\n".to_owned();
    let mut pods = Vec::new();
    for at in 0..PODS {
        let (row, start) = (rows[random.usize(..rows.len())], at as f64);
        let end = start + (-(1.0 - random.f64()).ln() * mean_life).ceil();
        let asks = Vec::from_iter(row.split(',').skip(1).chain([""]).take(5)).join(",");
        writeln!(text, "{at},{asks},{start},{end},{}", u8::from(random.f64() >= immovable))?;
        pods.push(Drawn { milli: size(row), start, end });
    }
    fs::write(path, text)?;
    Ok(pods)
}

/// The percent of the GPUs allocated and of the multi-GPU pods placed in the second half, and all moves.
fn measure(pods: &[Drawn], milli: f64, log: &str) -> [f64; 3] {
    let mut steps = HashMap::<_, Vec<usize>>::new();
    for row in log.lines().skip(1) {
        steps.entry(row.split(',').next()).or_default().push(column(row, 1) as usize);
    }
    let placed = HashSet::<usize>::from_iter(steps.remove(&Some("place")).unwrap_or_default());
    let (half, all) = (PODS as f64 / 2.0, PODS as f64);
    let held = placed
        .iter()
        .map(|&at| pods[at].milli * (pods[at].end.min(all) - pods[at].start.max(half)).max(0.0));
    let multi = Vec::from_iter((PODS / 2..PODS).filter(|&at| pods[at].milli > 1000.0));
    let multi = multi.iter().filter(|at| placed.contains(at)).count() as f64 / multi.len() as f64;
    [
        100.0 * held.sum::<f64>() / (milli * half),
        100.0 * multi,
        steps.get(&Some("evict")).map_or(0, Vec::len) as f64,
    ]
}
