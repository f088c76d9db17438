//! How many slices `gpuyard replay` allocates on made-up mixes of MIG profiles.

use std::{fs, process::Command};

use anyhow::{Context, Result};
use fastrand::Rng;
use gpuyard_sim::{install::Layout, machine::Machine};
use serde_json::Value;
use testbed::{
    build::{Profile, build},
    run::Run,
};

const PROFILES: [(&str, f64); 5] =
    [("1g.10gb", 1.0), ("2g.20gb", 2.0), ("3g.40gb", 4.0), ("4g.40gb", 4.0), ("7g.80gb", 8.0)];
/// Each profile's percentage of the pods.
const MIXES: [(&str, [usize; 5]); 3] =
    [("small", [60, 20, 10, 5, 5]), ("even", [20; 5]), ("large", [10, 10, 30, 30, 20])];
const CARDS: usize = 64;
const PODS: usize = 4000;
const SEEDS: u64 = 5;

pub(super) fn run() -> Result<()> {
    // Placement is the same in any build.
    let (built, folder) = (build(Profile::Dev)?, tempfile::tempdir()?);
    let [root, profiles, nodes, pods] =
        ["root", "gpus.json", "nodes.csv", "pods.csv"].map(|name| folder.path().join(name));
    testbed::sim::lay_out(
        &root,
        &Machine::from_spec("h100", "bench")?,
        Layout::Ubuntu,
        &built.sim,
    )?;
    fs::write(
        &profiles,
        Command::new(&built.gpuyard).words("gpus -o json --root").arg(root).read()?,
    )?;
    let rows = String::from_iter((0..CARDS / 8).map(|number| format!("node{number},1,1,8\n")));
    fs::write(&nodes, format!("sn,cpu_milli,memory_mib,gpu\n{rows}"))?;

    println!(
        "\nSlices allocated at 100% demand, in percent: means of {SEEDS} seeds\nmix    gpuyard  first-fit  best static"
    );
    for (name, weights) in MIXES {
        let mut means = [0.0; 3];
        for seed in 0..SEEDS {
            fs::write(&pods, timeline(weights, &mut Rng::with_seed(seed)))?;
            let mut replay = Command::new(&built.gpuyard);
            replay
                .words("replay -o json --timeline --mig-profiles")
                .arg(&profiles)
                .arg("--nodes")
                .arg(&nodes)
                .arg("--pods")
                .arg(&pods);
            let result: Value = serde_json::from_str(&replay.read()?)?;
            for (mean, path) in means.iter_mut().zip([
                "/allocatedPercent",
                "/mig/firstFitPercent",
                "/mig/staticPercent",
            ]) {
                *mean += result.pointer(path).and_then(Value::as_f64).context("no figure")?
                    / SEEDS as f64;
            }
        }
        println!("{name:6} {:7.1} {:10.1} {:12.1}", means[0], means[1], means[2]);
    }
    Ok(())
}

/// One pod a second, with exponential lifetimes that offer all slices.
fn timeline(weights: [usize; 5], random: &mut Rng) -> String {
    let urn = Vec::from_iter(
        PROFILES.iter().zip(weights).flat_map(|(profile, weight)| vec![profile; weight]),
    );
    let life = (8 * CARDS * urn.len()) as f64 / urn.iter().map(|(_, size)| size).sum::<f64>();
    let row = |at: usize| {
        let end = at as f64 - life * (1.0 - random.f64()).ln();
        format!("pod{at},0,0,1,,{},{at},{end:.2}\n", urn[random.usize(..urn.len())].0)
    };
    format!(
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,mig,creation_time,deletion_time\n{}",
        String::from_iter((0..PODS).map(row))
    )
}
