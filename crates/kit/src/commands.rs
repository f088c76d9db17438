//! What gpuyard says of the cards, beside what `nvidia-smi` says.

use std::{path::Path, process::Command};

use anyhow::{Context, Result};
use gpuyard_core::{
    driver::files::Role,
    metrics::{CardUse, Snapshot},
    model::gpu::Gpu,
};
use serde_json::Value;

use crate::{
    machine::Machine,
    program::{self, Program},
    report::{Outcome, Recorder, Verdict, judge, skip},
};

/// A field of `gpuyard gpus`, and `nvidia-smi`'s name for it.
const FIELDS: [(&str, &str); 6] = [
    ("index", "index"),
    ("name", "name"),
    ("pci", "pci.bus_id"),
    ("computeCapability", "compute_cap"),
    ("memoryMiB", "memory.total"),
    ("reservedMiB", "memory.reserved"),
];
/// A metric, `nvidia-smi`'s name for it, and how far it may lie outside the readings before and after.
const METRICS: [(&str, &str, f64); 8] = [
    ("DCGM_FI_DEV_FB_USED", "memory.used", 2.0),
    ("DCGM_FI_DEV_FB_FREE", "memory.free", 2.0),
    ("DCGM_FI_DEV_FB_RESERVED", "memory.reserved", 1.0),
    ("DCGM_FI_DEV_GPU_UTIL", "utilization.gpu", 10.0),
    ("DCGM_FI_DEV_GPU_TEMP", "temperature.gpu", 2.0),
    ("DCGM_FI_DEV_POWER_USAGE", "power.draw", 20.0),
    ("DCGM_FI_DEV_SM_CLOCK", "clocks.sm", 100.0),
    ("DCGM_FI_DEV_MEM_CLOCK", "clocks.mem", 100.0),
];

fn json(command: &mut Command) -> Result<Value> {
    Ok(serde_json::from_str(&Program::start(command.args(["--output", "json"]))?.findings()?)?)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// The engine and the kubelet are only noted: a machine need not have either set up.
pub(crate) fn doctor(gpuyard: &Path, recorder: &Recorder) {
    let diagnosis = match json(Command::new(gpuyard).arg("doctor")) {
        Ok(diagnosis) => diagnosis,
        Err(error) => return recorder.record("doctor", Err(error)),
    };
    for step in items(&diagnosis["chain"]) {
        let (link, result) = (text(&step["link"]), text(&step["result"]));
        let verdict = match &*result {
            _ if ["engine", "kubelet"].contains(&&*link) => Verdict::Noted,
            "broken" => Verdict::Failed,
            "skipped" => Verdict::Skipped,
            _ => Verdict::Passed,
        };
        let seen = format!("{result}, {}", text(&step["detail"]));
        recorder.record(format!("doctor, {link}"), Outcome(verdict, seen));
    }
    for finding in items(&diagnosis["findings"]) {
        recorder
            .note(format!("doctor, {}", text(&finding["cause"])), Ok(text(&finding["evidence"])));
    }
}

pub(crate) fn selftest(machine: &Machine, gpu: &Gpu, recorder: &Recorder) {
    match json(Command::new(&machine.gpuyard).args(["selftest", "--gpu", &gpu.uuid])) {
        Err(error) => recorder.record("selftest", Err(error)),
        Ok(results) => items(&results["checks"]).for_each(|check| {
            let detail = text(&check["detail"]);
            let outcome = match &*text(&check["result"]) {
                "skipped" => skip(detail),
                result => judge(result == "passed", detail),
            };
            recorder.record(format!("selftest, {}", text(&check["check"])), outcome);
        }),
    }
}

pub(crate) fn compare(machine: &Machine, recorder: &Recorder) {
    let listed = match json(Command::new(&machine.gpuyard).arg("gpus")) {
        Ok(listed) => listed,
        Err(error) => return recorder.record("gpus", Err(error)),
    };
    let counts = || {
        let theirs = nvidia_smi(machine, &["-L"])?;
        let theirs = theirs.lines().filter(|line| line.starts_with("GPU ")).count();
        let ours = items(&listed["gpus"]).count();
        judge(ours == theirs, format!("{ours} card(s), and {theirs} in nvidia-smi"))
    };
    recorder.record("gpus", counts());
    for (gpu, listed) in machine.inventory.gpus.iter().zip(items(&listed["gpus"])) {
        recorder.record(format!("gpus, GPU {}", gpu.index), compare_fields(machine, listed));
        recorder.record(format!("metrics, GPU {}", gpu.index), compare_metrics(machine, gpu));
    }
}

fn nvidia_smi(machine: &Machine, arguments: &[&str]) -> Result<String> {
    let is_it = |role: &Role| matches!(role, Role::Program { name } if *name == "nvidia-smi");
    match machine.resources.driver.files.iter().find(|file| is_it(&file.role)) {
        Some(file) => program::run(
            Command::new(&file.path).args(arguments).env("LD_LIBRARY_PATH", machine.libraries()),
        ),
        None => skip("the driver has no nvidia-smi"),
    }
}

/// Nothing for a field that the card does not report.
fn query(machine: &Machine, card: &str, fields: &[&str]) -> Result<Vec<Option<String>>> {
    let fields = format!("--query-gpu={}", fields.join(","));
    let row = nvidia_smi(machine, &[&fields, "--format=csv,noheader,nounits", "-i", card])?;
    Ok(row.trim().split(", ").map(|cell| (!cell.starts_with('[')).then(|| cell.into())).collect())
}

fn verdict(compared: usize, differences: &[String]) -> Result<String> {
    let agreed = format!("{compared} values agree");
    judge(
        compared > 0 && differences.is_empty(),
        if differences.is_empty() { agreed } else { differences.join("\n") },
    )
}

fn compare_fields(machine: &Machine, gpu: &Value) -> Result<String> {
    let row = query(machine, &text(&gpu["uuid"]), &FIELDS.map(|field| field.1))?;
    let pairs = Vec::from_iter(
        FIELDS.iter().zip(row).filter_map(|((name, _), theirs)| Some((*name, theirs?))),
    );
    let differences = pairs.iter().filter_map(|(name, theirs)| {
        let ours = text(&gpu[name]);
        let agrees = match (gpu[name].as_u64(), theirs.parse::<u64>()) {
            // The two round differently.
            (Some(ours), Ok(theirs)) if name.ends_with("MiB") => ours.abs_diff(theirs) <= 1,
            // nvidia-smi pads the domain.
            _ if *name == "pci" => theirs.to_lowercase().ends_with(&ours),
            _ => ours == *theirs,
        };
        (!agrees).then(|| format!("{name} is {ours}, and {theirs} in nvidia-smi"))
    });
    verdict(pairs.len(), &Vec::from_iter(differences))
}

fn compare_metrics(machine: &Machine, gpu: &Gpu) -> Result<String> {
    let ask = || query(machine, &gpu.uuid, &METRICS.map(|metric| metric.1));
    let (before, page, after) = (ask()?, metrics_page(machine, gpu)?, ask()?);
    let (mut compared, mut differences) = (0, Vec::new());
    for ((name, _, slack), pair) in METRICS.iter().zip(before.into_iter().zip(after)) {
        let (Some(before), Some(after)) = pair else { continue };
        let (before, after): (f64, f64) = (before.parse()?, after.parse()?);
        let line = page.lines().find(|line| line.starts_with(&format!("{name}{{")));
        let ours = line.and_then(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        let range = before.min(after) - slack..=before.max(after) + slack;
        compared += 1;
        if !ours.is_some_and(|ours| range.contains(&ours)) {
            let ours = ours.map_or("missing".into(), |ours| ours.to_string());
            differences.push(format!("{name} is {ours}, and {before} to {after} in nvidia-smi"));
        }
    }
    verdict(compared, &differences)
}

/// What the agent would serve for that card.
fn metrics_page(machine: &Machine, gpu: &Gpu) -> Result<String> {
    let card = CardUse {
        gpu,
        is_faulty: false,
        is_offered: true,
        is_partitioned: false,
        readings: &machine.connect().meter(&gpu.uuid).context("cannot read the metrics")?,
        read_at: None,
        is_stale: false,
        xids: &Default::default(),
        last_xid: None,
        containers: Vec::new(),
        processes: Vec::new(),
    };
    let driver_version = machine.inventory.driver_version.to_string();
    Ok(Snapshot { node: "", driver_version, cards: vec![card] }.render(false))
}
