//! The one binary: arguments in, text out.

mod card;
mod cdi;
mod defragment;
mod doctor;
mod explain;
mod gpus;
mod import;
mod inspect;
mod manuals;
mod options;
mod replay;
mod runtime;
mod selftest;
mod services;
mod status;
mod table;
mod top;
mod ui;
mod usage;

use std::{env, io, path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser};
use gpuyard_core::{
    container::oci::HOOK,
    engine::{NVIDIA_SHIM, SHIM},
    model::cause,
};
use gpuyard_host::{shim, validator, worker};

/// NVIDIA GPUs on Kubernetes, in one binary
#[derive(Parser)]
#[command(name = "gpuyard", version)]
enum Command {
    /// List this machine's GPUs
    Gpus(gpus::Args),
    /// Find where this machine's GPUs break; through kubectl, check the controller and every node
    Doctor(doctor::Args),
    /// Name the cause in an error or a log
    Explain(explain::Args),
    /// Say why a pod has no GPU
    Why(explain::Why),
    /// Prove this machine's GPUs, and the limits on a share, with a CUDA program
    Selftest(selftest::Args),
    /// Show each card in the cluster, and who holds it
    Status(status::Args),
    /// Watch what each card and pod uses
    Top(top::Args),
    /// Serve a read-only web page of the cluster, on this machine
    Ui(ui::Args),
    /// Print the GPU-hours that each team was granted and has used, from Prometheus
    Usage(usage::Args),
    /// Isolate, release or reset one card of the cluster
    #[command(subcommand)]
    Card(card::Command),
    /// Move running pods, once, so that waiting ones fit
    Defragment(defragment::Args),
    /// Show how a list of pods would pack on a list of nodes
    Replay(replay::Args),
    /// Turn the settings of NVIDIA's device plugin or GPU Operator into the chart's values
    Import(import::Args),
    /// Undo gpuyard's work on every node, before its removal; `helm uninstall` runs it
    Leave(services::Leave),
    /// Set up a container engine to run GPU containers
    #[command(subcommand)]
    Runtime(runtime::Command),
    /// Describe this machine's GPUs to Podman and other readers of CDI
    #[command(subcommand)]
    Cdi(cdi::Command),
    /// Offer this node's GPUs to Kubernetes; the chart runs it on every node
    Agent(services::Agent),
    /// Serve the webhook and the scheduler's extender; the chart runs it
    Controller(services::Controller),
    #[command(hide = true)]
    Manuals { dir: PathBuf },
    #[command(hide = true)]
    UpgradeCrds,
    #[command(hide = true)]
    Pause,
    #[command(name = gpuyard_host::selftest::SUBCOMMAND, hide = true)]
    Probe { request: String },
}

fn main() -> ExitCode {
    let mut words = env::args_os();
    let program = PathBuf::from(words.next().unwrap_or_default());
    let words = Vec::from_iter(words);
    // runc's arguments are not ours to parse, and every container's start waits for this.
    let outcome = match program.file_name().and_then(|name| name.to_str()) {
        Some(SHIM | NVIDIA_SHIM) => return shim::run(&words).unwrap_or_else(fail),
        Some(HOOK) => Err(cause::RUNTIME_NOT_DEFAULT
            .found("the container asked for GPUs, but did not run on the nvidia runtime")
            .into()),
        Some(validator::PROGRAM) => gpuyard_agent::run_validator().map(|()| ExitCode::SUCCESS),
        Some(inspect::NAME) => inspect::run(Parser::parse()).map(|()| ExitCode::SUCCESS),
        // The shim waits for a worker, and the agent's would keep the parser's pages for life.
        _ if let [command, libraries] = &words[..]
            && command == worker::SUBCOMMAND =>
        {
            worker::serve(libraries.as_ref()).map(|()| ExitCode::SUCCESS)
        }
        name => run(Command::parse(), name == Some("kubectl-gpuyard")),
    };
    outcome.unwrap_or_else(|error| match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        // A reader such as `head` may leave early.
        Some(io::ErrorKind::BrokenPipe) => ExitCode::FAILURE,
        Some(io::ErrorKind::PermissionDenied) => fail(anyhow::anyhow!("{error:#}; run it as root")),
        _ => fail(error),
    })
}

fn run(command: Command, is_plugin: bool) -> anyhow::Result<ExitCode> {
    match command {
        Command::Gpus(args) => return gpus::run(args),
        Command::Doctor(args) => return doctor::run(args, is_plugin),
        Command::Explain(args) => return explain::run(args),
        Command::Why(args) => return explain::why(args),
        Command::Selftest(args) => return selftest::run(args),
        Command::Probe { request } => gpuyard_host::selftest::serve(&request)?,
        Command::Status(args) => status::run(args)?,
        Command::Top(args) => top::run(args)?,
        Command::Ui(args) => ui::run(args)?,
        Command::Usage(args) => usage::run(args)?,
        Command::Pause => services::pause()?,
        Command::Card(command) => card::run(command)?,
        Command::Defragment(args) => defragment::run(args)?,
        Command::Replay(args) => replay::run(args)?,
        Command::Import(args) => import::run(args)?,
        Command::Leave(args) => services::leave(args)?,
        Command::Manuals { dir } => manuals::write(Command::command(), &dir)?,
        Command::UpgradeCrds => gpuyard_controller::release::upgrade_crds()?,
        Command::Runtime(command) => runtime::run(command)?,
        Command::Cdi(command) => cdi::run(command)?,
        Command::Agent(args) => services::agent(args)?,
        Command::Controller(args) => services::controller(args)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn fail(error: anyhow::Error) -> ExitCode {
    eprintln!("gpuyard: {}", gpuyard_api::error_text(&*error));
    ExitCode::FAILURE
}
