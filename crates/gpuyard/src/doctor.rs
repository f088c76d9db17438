//! `gpuyard doctor`

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use gpuyard_client::{Target, control_plane, overview, scope::Scope};
use gpuyard_core::{
    diagnosis::doctor::{AS_ROOT, Diagnosis},
    model::cause::{Finding, Severity},
};
use gpuyard_host::doctor::Subject;
use serde_json::json;

use crate::{
    options::{self, Machine, Output, STATE_DIR},
    table,
};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    machine: Machine,
    /// Where the agent keeps its ledger
    #[arg(long, value_name = "DIR", default_value = STATE_DIR, value_parser = options::absolute)]
    state_dir: PathBuf,
    /// Show the remedies that are safe, ask, and apply them
    #[arg(long)]
    fix: bool,
    /// Do not ask
    #[arg(long, short, requires = "fix")]
    yes: bool,
    /// Pack the evidence for a support ticket, without secrets, as a .tar.gz
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// How to print the findings
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
    #[command(flatten)]
    target: Target,
}

/// As kubectl's plugin, it looks at the cluster and not at this machine.
pub(crate) fn run(
    Args { machine, state_dir, fix, yes, bundle, output, target }: Args,
    is_plugin: bool,
) -> Result<ExitCode> {
    if is_plugin {
        ensure!(
            !fix && bundle.is_none(),
            "--fix and --bundle work on one machine; run `gpuyard doctor` on the node"
        );
        return cluster(&target, output);
    }
    ensure!(
        machine.root.exists("/sys/bus/pci"),
        "there is no /sys/bus/pci to look at; --root must be a running machine's root"
    );
    let subject = Subject {
        root: &machine.root,
        driver_root: machine.driver_root.as_deref(),
        state_dir: &state_dir,
    };
    let mut diagnosis = subject.examine();
    if let Some(path) = bundle {
        gpuyard_host::output::write(&path, &subject.bundle(&diagnosis)?, 0o600)?;
        eprintln!("The evidence is in {}.", path.display());
    }
    if fix && diagnosis.has_problem() && treat(subject, &diagnosis, yes)? {
        diagnosis = subject.examine();
    }
    let text = match output {
        Output::Json => format!("{:#}\n", json!(diagnosis)),
        Output::Table => {
            let word = |value| json!(value).as_str().unwrap_or_default().replace('-', " ");
            let rows = diagnosis.chain.iter().map(|step| {
                vec![word(json!(step.link)), word(json!(step.result)), step.detail.clone()]
            });
            table::align(&Vec::from_iter(rows), 3)
                + &String::from_iter(diagnosis.findings.iter().map(|finding| describe("", finding)))
        }
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(if diagnosis.has_problem() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn describe(place: &str, Finding { cause, severity, evidence, fix, .. }: &Finding) -> String {
    let (evidence, fix) =
        (table::plain(evidence), table::plain(fix).replace(AS_ROOT, "\n  Run:  "));
    format!("\n{severity:?}: {place}{evidence} [{cause}]\n  Fix:  {fix}\n")
}

/// Tells whether it changed anything.
fn treat(subject: Subject, diagnosis: &Diagnosis, yes: bool) -> Result<bool> {
    let plan = subject.plan(diagnosis);
    if plan.is_empty() {
        eprintln!("None of this is safe to fix without you.\n");
        return Ok(false);
    }
    eprintln!(
        "The plan:{}",
        String::from_iter(plan.iter().map(|remedy| format!("\n  - {remedy}")))
    );
    if !yes {
        eprint!("Go ahead? [y/N] ");
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        if !["y", "yes"].contains(&&*answer.trim().to_lowercase()) {
            eprintln!("Nothing was changed.\n");
            return Ok(false);
        }
    }
    plan.iter()
        .try_for_each(|remedy| subject.apply(remedy).with_context(|| format!("cannot {remedy}")))?;
    eprintln!("Done. It now stands so:\n");
    Ok(true)
}

fn cluster(target: &Target, output: Output) -> Result<ExitCode> {
    let (nodes, own) =
        (overview::load(target, &Scope::default())?.nodes, control_plane::load(target)?);
    let mut findings = Vec::from_iter(own.iter().map(|finding| ("", finding)));
    findings.extend(
        nodes.iter().flat_map(|node| node.findings.iter().map(|finding| (&*node.name, finding))),
    );
    findings.sort_by_key(|(_, finding)| finding.severity);
    let text = match output {
        Output::Json => {
            let tagged = findings.iter().map(|(node, finding)| {
                let mut fields = json!(finding);
                fields["node"] = json!(node);
                fields
            });
            format!("{:#}\n", json!({ "findings": Vec::from_iter(tagged) }))
        }
        Output::Table => {
            let described = findings.iter().map(|(node, finding)| {
                let place = if node.is_empty() { "the controller" } else { node };
                describe(&format!("{place}: "), finding)
            });
            format!(
                "{} finding(s) on {} GPU node(s).\n{}",
                findings.len(),
                nodes.len(),
                String::from_iter(described)
            )
        }
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(if findings.iter().all(|(_, finding)| finding.severity == Severity::Info) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
