//! `gpuyard agent`

use std::{io, path::PathBuf};

use anyhow::Result;
use gpuyard_agent::Config;

use crate::options::{Machine, absolute};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The name of this machine's Node
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node_name: String,
    #[command(flatten)]
    machine: Machine,
    /// Where the ledger and the staged driver are kept
    #[arg(long, value_name = "DIR", default_value = "/var/lib/gpuyard", value_parser = absolute)]
    state_dir: PathBuf,
    /// The kubelet's --root-dir
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet", value_parser = absolute)]
    kubelet_dir: PathBuf,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let Args { node_name, machine: Machine { root, driver_root }, state_dir, kubelet_dir } = args;
    tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).init();
    tracing::info!("gpuyard {} on {node_name}", env!("CARGO_PKG_VERSION"));
    gpuyard_agent::run(Config { node_name, root, driver_root, state_dir, kubelet_dir })
}
