//! The one binary: arguments in, text out.

mod agent;
mod gpus;
mod options;
mod table;

use std::{io, path::PathBuf, process::ExitCode};

use clap::Parser;
use gpuyard_host::worker;

/// NVIDIA GPUs on Kubernetes, in one binary
#[derive(Parser)]
#[command(name = "gpuyard", version)]
enum Command {
    /// List this machine's GPUs
    Gpus(gpus::Args),
    /// Offer this node's GPUs to Kubernetes; the chart runs it on every node
    Agent(agent::Args),
    #[command(name = worker::SUBCOMMAND, hide = true)]
    Worker { libraries: PathBuf },
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Gpus(args) => gpus::run(args),
        Command::Agent(args) => agent::run(args).map(|()| ExitCode::SUCCESS),
        Command::Worker { libraries } => worker::serve(&libraries).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        // A reader such as `head` may leave early.
        if error
            .downcast_ref::<io::Error>()
            .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe)
        {
            eprintln!("gpuyard: {error:#}");
        }
        ExitCode::FAILURE
    })
}
