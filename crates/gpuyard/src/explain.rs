//! `gpuyard explain` and `gpuyard why`

use std::{
    fmt::Write as _,
    fs::File,
    io::{self, IsTerminal, Read, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use gpuyard_client::Target;
use gpuyard_core::diagnosis::explain::{Confidence, Explainer, Explanation, Suspect};
use gpuyard_core::model::cause;
use serde_json::json;

use crate::{options::Output, table};

const MAX_BYTES: u64 = 2 << 30;
const TOO_LARGE: &str = "it is larger than 2 GiB; give its end, as with `tail -c 1G`";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Errors, logs, or the output of dmesg, lspci, nvidia-smi or kubectl describe [default: standard input]
    file: Option<PathBuf>,
    /// How to print the causes
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
}

#[derive(clap::Args)]
pub(crate) struct Why {
    /// The pod, or a workload such as deploy/web
    pod: String,
    /// [default: the kubeconfig's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// How to print the causes
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn run(Args { file, output }: Args) -> Result<ExitCode> {
    let explanation = match file.filter(|path| path != "-") {
        Some(path) => File::open(&path)
            .map_err(Into::into)
            .and_then(|file| {
                ensure!(file.metadata()?.len() <= MAX_BYTES, TOO_LARGE);
                read(file)
            })
            .with_context(|| format!("cannot read {}", path.display()))?,
        None => {
            if io::stdin().is_terminal() {
                eprintln!("Paste the text, then press Ctrl-D.");
            }
            read(io::stdin().lock()).context("cannot read standard input")?
        }
    };
    print(&explanation, output, "No GPU problem that gpuyard knows shows in this text.")
}

pub(crate) fn why(Why { pod, namespace, output, target }: Why) -> Result<ExitCode> {
    let (standing, explanation) = gpuyard_client::why::ask(&target, namespace.as_deref(), &pod)?;
    if let Output::Table = output {
        writeln!(io::stdout(), "{}\n", table::plain(&standing))?;
    }
    print(&explanation, output, "Nothing about GPUs stands in its way.")
}

fn read(mut input: impl Read) -> Result<Explanation> {
    let (mut explainer, mut buffer, mut total) = (Explainer::default(), vec![0; 128 << 10], 0);
    while let count @ 1.. = input.read(&mut buffer)? {
        ensure!(
            total > 0 || !buffer.starts_with(b"\x1f\x8b"),
            "it is compressed; pipe it through zcat"
        );
        total += count as u64;
        ensure!(total <= MAX_BYTES, TOO_LARGE);
        explainer.feed(&buffer[..count]);
    }
    ensure!(total > 0, "it is empty; if a command prints its errors, pipe them with 2>&1");
    Ok(explainer.finish())
}

fn print(explanation: &Explanation, output: Output, if_none: &str) -> Result<ExitCode> {
    let Explanation { decided, causes, xids } = explanation;
    let mut text = match (causes.len(), decided) {
        (0, _) => format!("{if_none}\n"),
        (_, true) => String::new(),
        _ if causes[0].id == cause::GPU_ERROR_UNKNOWN.id => String::new(),
        _ => {
            "This does not settle it. Each check would; the likeliest cause comes first.\n\n".into()
        }
    };
    for Suspect { id, meaning, confidence, evidence, check, fix } in causes {
        let sureness = match confidence {
            _ if evidence.is_some() || *id == cause::GPU_ERROR_UNKNOWN.id => "",
            Confidence::Certain => " (certain)",
            Confidence::Likely => " (likely)",
            Confidence::Possible => " (possible)",
        };
        let (label, detail) =
            evidence.as_deref().map_or(("Check", *check), |evidence| ("Seen", evidence));
        writeln!(
            text,
            "{meaning} [{id}]{sureness}\n  {:6} {}\n  Fix:   {}\n",
            format!("{label}:"),
            table::plain(detail),
            table::plain(fix)
        )?;
    }
    let rows = xids.iter().map(|xid| {
        [xid.code.to_string(), xid.pci.clone(), xid.count.to_string(), xid.meaning.into()]
    });
    text += &table::render(["XID", "DEVICE", "COUNT", "MEANING"], rows);
    match output {
        Output::Table => writeln!(io::stdout(), "{}", text.trim_end())?,
        Output::Json => writeln!(io::stdout(), "{:#}", json!(explanation))?,
    }
    Ok(if causes.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
