//! `gpuyard gpus`

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Result, ensure};
use gpuyard_core::{
    cause::{self, Finding},
    gpu::Gpu,
};
use serde_json::json;

use crate::{
    options::{Machine, Output},
    table,
};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    machine: Machine,
    /// How to print them
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
}

pub(crate) fn run(Args { machine, output }: Args) -> Result<ExitCode> {
    ensure!(
        machine.root.exists("/sys/bus/pci"),
        "there is no /sys/bus/pci to look at; --root must be a running machine's root"
    );
    let cards = gpuyard_host::cards(&machine.root);
    let inventory = gpuyard_host::observe(&machine.root, &cards, machine.driver_root.as_deref())
        .and_then(|supply| gpuyard_host::inventory(&machine.root, &supply.driver));
    let (gpus, findings): (_, Vec<Finding>) = match inventory {
        Ok(inventory) => (
            inventory.gpus,
            inventory.unreadable.iter().map(|error| cause::GPU_UNREADABLE.found(error)).collect(),
        ),
        Err(finding) if finding.cause == cause::NO_GPU.id => Default::default(),
        Err(finding) => (Vec::new(), vec![finding]),
    };

    let text = match output {
        Output::Json => format!("{:#}\n", json!({ "gpus": gpus, "findings": findings })),
        Output::Table if gpus.is_empty() && findings.is_empty() => {
            "This machine has no NVIDIA GPU.\n".into()
        }
        Output::Table => {
            table::render(["INDEX", "NAME", "MEMORY", "MINOR", "PCI", "UUID"], gpus.iter().map(row))
        }
    };
    io::stdout().write_all(text.as_bytes())?;
    for finding in &findings {
        eprintln!("gpuyard: {finding}");
    }
    Ok(if findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn row(gpu: &Gpu) -> [String; 6] {
    let memory = gpu.memory_mib.map_or("unknown".into(), |mib| format!("{mib} MiB"));
    [
        gpu.index.to_string(),
        gpu.name.clone(),
        memory,
        gpu.minor.to_string(),
        gpu.pci.clone(),
        gpu.uuid.clone(),
    ]
}
