//! `gpuyard replay`

use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use gpuyard_core::{
    model::policy::Strategy,
    scheduling::{replay, trace},
};
use gpuyard_formats::{Convert, v1alpha1};
use gpuyard_host::output;
use serde_json::json;

use crate::options::Output;

const MAX_BYTES: u64 = 32 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Has the columns sn, cpu_milli, memory_mib, gpu and model
    #[arg(long, value_name = "CSV")]
    nodes: PathBuf,
    /// Has the columns name, cpu_milli, memory_mib, num_gpu, gpu_milli and, if it likes, gpu_spec and movable
    #[arg(long, value_name = "CSV")]
    pods: PathBuf,
    /// least-fragmentation, binpack or spread
    #[arg(long, default_value = "least-fragmentation", value_parser = strategy)]
    policy: Strategy,
    /// Leave the pods that have no share to the default scheduler, as with scheduling.wholeGpus off
    #[arg(long)]
    only_shares: bool,
    /// Place every pod as the default scheduler does with DRA
    #[arg(long, conflicts_with_all = ["only_shares", "moves", "policy"])]
    dra: bool,
    /// Shuffle the pods, and add or drop some until they ask for this many times the GPUs
    #[arg(long, value_name = "RATIO", value_parser = ratio)]
    inflate: Option<f64>,
    /// For the shuffle and the draws [default: 42]
    #[arg(long, value_name = "N", requires = "inflate")]
    seed: Option<u64>,
    /// Let pods arrive at their creation_time, and end at their deletion_time
    #[arg(long, conflicts_with = "inflate")]
    timeline: bool,
    /// Move up to this many pods for each that would be turned away
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=64))]
    moves: u8,
    /// Write every step, as CSV
    #[arg(long, value_name = "OUT")]
    log: Option<PathBuf>,
    /// Write where each placed pod went, as CSV
    #[arg(long, value_name = "OUT")]
    placements: Option<PathBuf>,
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
}

fn strategy(name: &str) -> serde_json::Result<Strategy> {
    serde_json::from_value::<v1alpha1::Strategy>(name.to_lowercase().into()).map(Convert::convert)
}

fn ratio(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|ratio| (0.01..=100.0).contains(ratio))
        .ok_or("give a number from 0.01 to 100, such as 1.3")
}

fn read<T>(path: &Path, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            "it is larger than 32 MiB; drop the columns that are not read, or some rows"
        );
        parse(&trace::decode(&bytes))
    };
    read().with_context(|| path.display().to_string())
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (nodes, mut pods) = (
        read(&args.nodes, trace::nodes)?,
        read(&args.pods, |text| trace::pods(text, args.timeline))?,
    );
    let gpus: usize = nodes.iter().map(|node| node.capacity.devices.len()).sum();
    ensure!(gpus > 0, "{} lists no GPU", args.nodes.display());
    if let Some(ratio) = args.inflate {
        pods =
            trace::inflate(pods, (gpus as f64 * 1000.0 * ratio) as u64, args.seed.unwrap_or(42))?;
    }

    let options = replay::Options {
        strategy: args.policy,
        only_shares: args.only_shares,
        dra: args.dra,
        moves: args.moves.into(),
    };
    let log = replay::replay(&nodes, &pods, options);
    let placements = replay::placements(&log);
    if let Some(path) = args.placements {
        output::write(
            &path,
            replay::to_csv(&nodes, &pods, placements.iter().copied(), false)?.as_bytes(),
            0o644,
        )?;
    }
    if let Some(path) = args.log {
        output::write(&path, replay::to_csv(&nodes, &pods, &log, true)?.as_bytes(), 0o644)?;
    }
    let (percent, count, placed) =
        (replay::allocated_milli(&pods, &log) / (gpus as f64 * 10.0), pods.len(), placements.len());
    let moves = log.iter().filter(|step| step.action == replay::Action::Evict).count();
    let text = match args.output {
        Output::Json => format!(
            "{:#}\n",
            json!({ "allocatedPercent": percent, "gpus": gpus, "pods": count, "placed": placed, "moves": moves })
        ),
        Output::Table => {
            let moves =
                if args.moves > 0 { format!(", with {moves} move(s)") } else { String::new() };
            format!(
                "{percent:.2}% of {gpus} GPUs allocated; {placed} of {count} pods placed{moves}\n"
            )
        }
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
