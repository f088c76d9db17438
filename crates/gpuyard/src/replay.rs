//! `gpuyard replay`

use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use gpuyard_core::{
    model::{mig::Profile, policy::Strategy},
    scheduling::{replay, trace},
};
use gpuyard_formats::{Convert, v1alpha1};
use gpuyard_host::output;
use serde_json::{Value, json};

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
    /// What `gpuyard gpus -o json` prints on a node with MIG. All cards get its first one's profiles, for pods with a mig column
    #[arg(long, value_name = "JSON", conflicts_with = "dra")]
    mig_profiles: Option<PathBuf>,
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

fn mig_profiles(text: &str) -> Result<Vec<Profile>> {
    let listing: Value =
        serde_json::from_str(text).context("it is not what `gpuyard gpus -o json` prints")?;
    let found = listing["gpus"]
        .as_array()
        .into_iter()
        .flatten()
        .find_map(|gpu| gpu.pointer("/mig/profiles"));
    let found =
        found.context("it has no card with MIG profiles; run `gpuyard gpus -o json` as root")?;
    let profiles: Vec<Profile> =
        serde_json::from_value::<Vec<v1alpha1::Profile>>(found.clone())?.convert();
    let is_sound = |it: &Profile| {
        (1..=8).contains(&it.size)
            && it.starts.len() <= 8
            && it.starts.iter().all(|&start| start <= 8 - it.size)
    };
    ensure!(
        profiles.len() <= 16 && profiles.iter().all(is_sound),
        "a card has at most 16 profiles, within 8 slices"
    );
    Ok(profiles)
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
    let (mut nodes, mut pods) = (
        read(&args.nodes, trace::nodes)?,
        read(&args.pods, |text| trace::pods(text, args.timeline))?,
    );
    let gpus: usize = nodes.iter().map(|node| node.capacity.devices.len()).sum();
    ensure!(gpus > 0, "{} lists no GPU", args.nodes.display());
    ensure!(!pods.is_empty(), "{} lists no pod", args.pods.display());
    if pods.iter().any(|pod| !pod.request.selector.models.is_empty())
        && nodes.iter().all(trace::Node::has_no_model)
    {
        eprintln!(
            "note: {} names no model, so no pod with a gpu_spec is placed",
            args.nodes.display()
        );
    }
    let profiles = args.mig_profiles.map(|path| read(&path, mig_profiles)).transpose()?;
    replay::mig::equip(&mut nodes, &mut pods, profiles.as_deref().unwrap_or_default())?;
    if let Some(ratio) = args.inflate {
        pods =
            trace::inflate(pods, (gpus as f64 * 1000.0 * ratio) as u64, args.seed.unwrap_or(42))?;
    }

    let options = replay::Options {
        strategy: args.policy,
        only_shares: args.only_shares,
        dra: args.dra,
        first_fit: false,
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
    let mut result = json!({ "allocatedPercent": percent, "gpus": gpus, "pods": count, "placed": placed, "moves": moves });
    let moves = if args.moves > 0 { format!(", with {moves} move(s)") } else { String::new() };
    let mut table =
        format!("{percent:.2}% of {gpus} GPUs allocated; {placed} of {count} pods placed{moves}\n");
    if let Some(baselines) =
        profiles.map(|profiles| replay::mig::baselines(&nodes, &pods, &profiles))
    {
        let [first_fit, fixed] =
            [baselines.first_fit, baselines.best_static].map(|milli| milli / (gpus as f64 * 10.0));
        let layout = Vec::from_iter(baselines.layout.iter().map(ToString::to_string));
        table += &format!(
            "{first_fit:.2}% with first-fit; {fixed:.2}% with the best static layout, which is {}\n",
            layout.join(", ")
        );
        result["mig"] =
            json!({ "firstFitPercent": first_fit, "staticPercent": fixed, "staticLayout": layout });
    }
    let text = match args.output {
        Output::Json => format!("{result:#}\n"),
        Output::Table => table,
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
