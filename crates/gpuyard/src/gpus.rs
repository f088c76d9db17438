//! `gpuyard gpus`

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Result, ensure};
use gpuyard_core::{
    model::{
        cause::{self, Finding},
        device::Device,
        gpu::Gpu,
        units::Mib,
    },
    node::checkpoint::Checkpoint,
    scheduling::capacity::FreeCapacity,
};
use gpuyard_formats::{Convert, ledger};
use gpuyard_host::ledger::LedgerFile;
use serde_json::json;

use crate::{
    options::{Machine, Output, STATE_DIR, absolute},
    table,
};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    machine: Machine,
    /// Where the agent keeps its ledger
    #[arg(long, value_name = "DIR", default_value = STATE_DIR, value_parser = absolute)]
    state_dir: PathBuf,
    /// How to print them
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
}

pub(crate) fn run(Args { machine, state_dir, output }: Args) -> Result<ExitCode> {
    ensure!(
        machine.root.exists("/sys/bus/pci"),
        "there is no /sys/bus/pci to look at; --root must be a running machine's root"
    );
    let cards = gpuyard_host::cards(&machine.root);
    let inventory = gpuyard_host::observe(&machine.root, &cards, machine.driver_root.as_deref())
        .and_then(|resources| gpuyard_host::inventory(&machine.root, &resources.driver));
    let (gpus, findings): (_, Vec<Finding>) = match inventory {
        Ok(inventory) => (
            inventory.gpus,
            inventory
                .unreadable
                .iter()
                .map(|error| cause::GPU_HARDWARE_INIT_FAILURE.found(error))
                .collect(),
        ),
        Err(finding) if finding.cause == cause::NO_GPU.id => Default::default(),
        Err(finding) => (Vec::new(), vec![finding]),
    };

    let ledger = LedgerFile::new(&machine.root, &state_dir).peek().unwrap_or_default();
    let described = |gpu: &Gpu| {
        let (granted, free) = use_of(gpu, &ledger);
        let released: ledger::Gpu = gpu.clone().convert();
        let mut fields = json!(released);
        (fields["grantedMiB"], fields["freeMiB"]) = (json!(granted), json!(free));
        fields
    };
    let text = match output {
        Output::Json => format!(
            "{:#}\n",
            json!({ "gpus": Vec::from_iter(gpus.iter().map(described)), "findings": findings })
        ),
        Output::Table if gpus.is_empty() && findings.is_empty() => {
            "This machine has no NVIDIA GPU.\n".into()
        }
        Output::Table => table::render(
            ["INDEX", "NAME", "MEMORY", "RESERVED", "GRANTED", "FREE", "MINOR", "PCI", "UUID"],
            gpus.iter().map(|gpu| row(gpu, &ledger)),
        ),
    };
    io::stdout().write_all(text.as_bytes())?;
    for finding in &findings {
        eprintln!("gpuyard: {finding}");
    }
    Ok(if findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The MiB that are granted, and those that are left.
fn use_of(gpu: &Gpu, ledger: &Checkpoint) -> (Mib, Option<Mib>) {
    let devices = Vec::from_iter(gpu.devices().map(Device::from));
    let granted = FreeCapacity::new(&devices, &ledger.allocations).allocated();
    (granted, gpu.memory.map(|_| gpu.sellable().saturating_sub(granted)))
}

fn row(gpu: &Gpu, ledger: &Checkpoint) -> [String; 9] {
    let (granted, free) = use_of(gpu, ledger);
    let [memory, reserved, granted, free] = [gpu.memory, gpu.reserved, Some(granted), free]
        .map(|mib| mib.map_or("unknown".into(), |mib| format!("{mib} MiB")));
    [
        gpu.index.to_string(),
        gpu.name.clone(),
        memory,
        reserved,
        granted,
        free,
        gpu.minor.to_string(),
        gpu.pci.clone(),
        gpu.uuid.to_string(),
    ]
}
