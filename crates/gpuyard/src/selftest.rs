//! `gpuyard selftest`

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Result, ensure};
use gpuyard_core::{
    driver::resources,
    model::{cause, gpu::Gpu},
};
use gpuyard_host::{
    selftest::Bench,
    stage,
    worker::{self, Worker, WorkerConnection, WorkerPool},
};
use serde_json::json;

use crate::options::{Machine, Output};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    machine: Machine,
    /// Test only the GPU with this index or UUID; repeat it for more
    #[arg(long, value_name = "GPU")]
    gpu: Vec<String>,
    /// How to print the results
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
}

enum Outcome {
    Passed(String),
    Failed(String),
    Skipped(&'static str),
}

impl From<Result<String>> for Outcome {
    fn from(result: Result<String>) -> Self {
        result.map_or_else(
            |error| Self::Failed(cause::SELFTEST_FAILED.found(format!("{error:#}")).to_string()),
            Self::Passed,
        )
    }
}

pub(crate) fn run(Args { machine, gpu: names, output }: Args) -> Result<ExitCode> {
    let mut checks = Vec::new();
    let mut report = |gpu: Option<&Gpu>, check: &str, outcome: Outcome| {
        let (result, detail) = match &outcome {
            Outcome::Passed(seen) => ("passed", &**seen),
            Outcome::Failed(why) => ("failed", &**why),
            Outcome::Skipped(why) => ("skipped", *why),
        };
        checks.push(json!({ "gpu": gpu.map(|gpu| &gpu.uuid), "check": check, "result": result, "detail": detail }));
        if let Output::Table = output {
            let place = gpu.map_or("node".into(), |gpu| format!("GPU {}", gpu.index));
            _ = writeln!(io::stdout(), "{place:7} {check:12} {result:8} {detail}");
        }
    };
    if let Err(error) = test_machine(&machine, &names, &mut report) {
        report(None, "inventory", Outcome::Failed(format!("{error:#}")));
    }
    let has_passed = checks.iter().all(|check| check["result"] != "failed");
    if let Output::Json = output {
        writeln!(io::stdout(), "{:#}", json!({ "passed": has_passed, "checks": checks }))?;
    }
    Ok(if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn test_machine(
    Machine { root, driver_root }: &Machine,
    names: &[String],
    report: &mut impl FnMut(Option<&Gpu>, &str, Outcome),
) -> Result<()> {
    let mut resources =
        gpuyard_host::observe(root, &gpuyard_host::cards(root), driver_root.as_deref())?;
    // Only root can, and CUDA's own helper does the same for others.
    if let Ok(nodes) = gpuyard_host::device_nodes::ensure(root, &resources.driver.root, &[]) {
        resources.nodes = nodes;
    }
    resources::check_cuda(&resources)?;
    let (libraries, pool) =
        (stage::borrow_libraries(root, &resources.driver)?, WorkerPool::default());
    let (_worker, mut nvml) =
        (Worker::start(libraries.path(), &pool)?, pool.connect(worker::DEADLINE));
    let inventory = nvml.cards()?;
    let answers_to = |gpu: &Gpu, name: &String| {
        *name == gpu.index.to_string() || name.eq_ignore_ascii_case(&gpu.uuid)
    };
    for name in names {
        ensure!(
            inventory.gpus.iter().any(|gpu| answers_to(gpu, name)),
            "there is no GPU {name}; `gpuyard gpus` lists them"
        );
    }
    let seen = format!("driver {} has {} GPU(s)", inventory.driver_version, inventory.gpus.len());
    report(None, "inventory", Outcome::Passed(seen));
    for error in &inventory.unreadable {
        report(
            None,
            "inventory",
            Outcome::Failed(cause::GPU_HARDWARE_INIT_FAILURE.found(error).to_string()),
        );
    }
    for gpu in inventory
        .gpus
        .iter()
        .filter(|gpu| names.is_empty() || names.iter().any(|name| answers_to(gpu, name)))
    {
        test_card(&Bench { libraries: libraries.path(), gpu }, &mut nvml, |check, outcome| {
            report(Some(gpu), check, outcome)
        });
    }
    Ok(())
}

fn test_card(
    bench: &Bench<'_>,
    nvml: &mut WorkerConnection,
    mut report: impl FnMut(&str, Outcome),
) {
    // The test's memory and time would come out of someone's share.
    let is_busy = nvml
        .processes(&bench.gpu.uuid)
        .is_ok_and(|list| list.iter().map(|process| process.bytes).sum::<u64>() > 64 << 20);
    let kernel = match bench.gpu.mig_enabled {
        Some(true) => Outcome::Skipped("the card is in MIG mode"),
        _ if is_busy => Outcome::Skipped("the card is in use"),
        _ => bench.kernel().into(),
    };
    let has_passed = matches!(kernel, Outcome::Passed(_));
    report("kernel", kernel);
    if has_passed {
        report("memory-cap", bench.memory_cap().into());
        report("compute-cap", bench.compute_cap(nvml).into());
    }
}
