//! The hardware kit's `run`. It tries the `gpuyard` beside it on this machine's GPU, and writes one report.

mod bare_root;
mod commands;
mod contract;
mod machine;
mod mig;
mod program;
mod report;
mod shares;
mod workload;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use gpuyard_core::model::gpu::Gpu;
use serde::{Deserialize, Serialize};

use crate::{
    machine::Machine,
    report::{Recorder, Report, Section},
};

const REPORT: &str = "gpuyard-hardware.md";
/// A call into the driver can hang for ever, and the report must be written all the same.
const DEADLINE: Duration = Duration::from_secs(450);

/// Try gpuyard on this machine's GPU, and write one report. It changes no setting of the GPU, unless it is told to.
#[derive(Parser)]
#[command(name = "run", version)]
struct Args {
    /// The folder for the report
    #[arg(default_value = ".")]
    out: PathBuf,
    /// Only make and destroy MIG instances, on a card that is in MIG mode and has none. Needs root
    #[arg(long)]
    make_mig_instances: bool,
    #[arg(long, hide = true)]
    child: Option<String>,
}

/// Work that needs a process of its own.
#[derive(Serialize, Deserialize)]
enum Child {
    /// By its place in the contract.
    Assumption(usize, Gpu),
    Workload(workload::Task),
    BareRoot(bare_root::Plan),
    Mig(Gpu),
}

impl Child {
    fn command(&self) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.arg("--child").arg(serde_json::to_string(self)?);
        Ok(command)
    }

    fn run(self) -> Result<()> {
        match self {
            Self::Assumption(index, gpu) => contract::observe(index, &gpu),
            Self::Workload(task) => task.run(),
            Self::BareRoot(plan) => plan.enter(),
            Self::Mig(gpu) => mig::exercise(&gpu),
        }
    }
}

fn main() -> ExitCode {
    let Args { out, make_mig_instances, child } = Args::parse();
    let outcome = match child {
        Some(json) => serde_json::from_str(&json).map_err(Into::into).and_then(Child::run),
        None => run(&out, make_mig_instances),
    };
    outcome
        .map_err(|error| eprintln!("{error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(out: &Path, makes_instances: bool) -> Result<()> {
    let (path, mut report) = (out.join(REPORT), Report::default());
    let save = |report: &Report| {
        let write = || {
            fs::create_dir_all(out)?;
            gpuyard_host::Root::this_machine()
                .write(std::path::absolute(&path)?, &report.to_string())
        };
        write().with_context(|| format!("cannot write {}; name a writable folder", path.display()))
    };
    save(&report)?;
    let scratch = tempfile::tempdir()
        .context("cannot make a temporary folder; set TMPDIR to a writable one")?;
    _ = tempfile::env::override_temp_dir(scratch.path());

    let ((sender, entries), start) = (mpsc::channel(), Instant::now());
    let checks = thread::spawn(move || check(&Recorder::new(sender), makes_instances));
    let ended = loop {
        match entries.recv_timeout(DEADLINE.saturating_sub(start.elapsed())) {
            Ok(entry) => {
                println!("{entry}");
                report.add(entry);
                save(&report)?;
            }
            Err(RecvTimeoutError::Timeout) => break Err(anyhow!("the kit ran out of time")),
            Err(RecvTimeoutError::Disconnected) => {
                break checks.join().unwrap_or_else(|_| Err(anyhow!("the kit crashed")));
            }
        }
    };
    report.end(start.elapsed(), ended);
    save(&report)?;
    let summary = format!("{}\nThe report is {}", report.summary(), path.display());
    anyhow::ensure!(report.has_passed(), summary);
    println!("{summary}");
    Ok(())
}

fn check(recorder: &Recorder, makes_instances: bool) -> Result<()> {
    let gpuyard = env::current_exe()?.with_file_name("gpuyard");
    // Before all else, since it says the most about a machine where nothing works.
    commands::doctor(&gpuyard, &recorder.section(Section::Commands));
    let machine = Machine::open(gpuyard)?;
    machine.describe(&recorder.section(Section::Machine));
    commands::compare(&machine, &recorder.section(Section::Commands));

    if makes_instances {
        mig::check(&machine, &recorder.section(Section::Contract));
        return Ok(());
    }
    let gpu = machine.idle_gpu()?;
    commands::selftest(&machine, gpu, &recorder.section(Section::Commands));
    contract::check(&machine, gpu, &recorder.section(Section::Contract));
    bare_root::check(&machine, gpu, &recorder.section(Section::BareRoot));
    shares::check_cuda(&machine, gpu, &recorder.section(Section::Shares));
    shares::check_pytorch(&machine, gpu, &recorder.section(Section::PyTorch));
    Ok(())
}
