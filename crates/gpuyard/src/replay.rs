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
    /// Has the columns name, cpu_milli, memory_mib, num_gpu, gpu_milli and, if it likes, gpu_spec
    #[arg(long, value_name = "CSV")]
    pods: PathBuf,
    /// least-fragmentation, binpack or spread
    #[arg(long, default_value = "least-fragmentation", value_parser = strategy)]
    policy: Strategy,
    /// Leave the pods that have no share to the default scheduler, as with scheduling.wholeGpus off
    #[arg(long)]
    only_shares: bool,
    /// Shuffle the pods, and add or drop some until they ask for this many times the GPUs
    #[arg(long, value_name = "RATIO", value_parser = ratio)]
    inflate: Option<f64>,
    /// For the shuffle and the draws [default: 42]
    #[arg(long, value_name = "N", requires = "inflate")]
    seed: Option<u64>,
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

fn read<T>(path: &Path, parse: fn(&str) -> Result<T>) -> Result<T> {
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
    let (nodes, mut pods) = (read(&args.nodes, trace::nodes)?, read(&args.pods, trace::pods)?);
    let gpus: usize = nodes.iter().map(|node| node.capacity.devices.len()).sum();
    ensure!(gpus > 0, "{} lists no GPU", args.nodes.display());
    if let Some(ratio) = args.inflate {
        pods =
            trace::inflate(pods, (gpus as f64 * 1000.0 * ratio) as u64, args.seed.unwrap_or(42))?;
    }

    let placements = replay::replay(&nodes, &pods, args.policy, args.only_shares);
    if let Some(path) = args.placements {
        output::write(&path, replay::to_csv(&nodes, &pods, &placements)?.as_bytes(), 0o644)?;
    }
    let placed = || pods.iter().zip(&placements).filter(|(_, placed)| placed.is_some());
    let percent = placed().map(|(pod, _)| pod.gpu_milli).sum::<u64>() as f64 / (gpus as f64 * 10.0);
    let text = match args.output {
        Output::Json => format!(
            "{:#}\n",
            json!({ "allocatedPercent": percent, "gpus": gpus, "pods": pods.len(), "placed": placed().count() })
        ),
        Output::Table => format!(
            "{percent:.2}% of {gpus} GPUs allocated; {} of {} pods placed\n",
            placed().count(),
            pods.len()
        ),
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
