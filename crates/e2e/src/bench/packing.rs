//! How well `gpuyard replay` packs Alibaba's 2023 trace, by the method of the FGD paper.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use testbed::{
    build::{Profile, build},
    data_dir,
    run::Run,
};

/// Each list, with the figure that FGD's authors published for it.
const LISTS: [(&str, f64); 4] =
    [("default", 95.39), ("gpushare100", 86.90), ("multigpu20", 95.65), ("gpuspec33", 94.55)];
const SEEDS: std::ops::Range<u64> = 42..52;

pub(super) fn run() -> Result<()> {
    let folder = data_dir().join("trace");
    let nodes = folder.join("openb_node_list_gpu_node.csv");
    ensure!(
        nodes.exists(),
        "{} is missing; docs/figures.md says where the trace comes from",
        nodes.display()
    );
    let gpuyard = build(Profile::Dist)?.gpuyard;

    println!("\nGPUs allocated at 130% demand, in percent: means of {} seeds", SEEDS.count());
    println!("list            FGD   gpuyard   only shares   binpack     DRA   slowest replay");
    for (list, published) in LISTS {
        let mut slowest = Duration::ZERO;
        let mut mean = |options: &str| {
            let percent = |seed: u64| {
                let mut replay = Command::new(&gpuyard);
                replay
                    .words(&format!("replay -o json --inflate 1.3 --seed {seed} {options} --nodes"))
                    .arg(&nodes);
                let start = Instant::now();
                let output = replay
                    .arg("--pods")
                    .arg(folder.join(format!("openb_pod_list_{list}.csv")))
                    .read()?;
                slowest = slowest.max(start.elapsed());
                serde_json::from_str::<Value>(&output)?["allocatedPercent"]
                    .as_f64()
                    .context("no figure")
            };
            SEEDS.map(percent).sum::<Result<f64>>().map(|sum| sum / SEEDS.count() as f64)
        };
        let [all, shares, binpack, dra] =
            [mean("")?, mean("--only-shares")?, mean("--policy binpack")?, mean("--dra")?];
        let moves = (list == "default").then(|| mean("--moves 8")).transpose()?;
        println!(
            "{list:12} {published:6.2} {all:9.2} {shares:13.2} {binpack:9.2} {dra:7.2} {:14.2} s",
            slowest.as_secs_f64()
        );
        moves.inspect(|moves| println!("  with --moves 8, which is the slowest: {moves:.2}"));
    }
    Ok(())
}
