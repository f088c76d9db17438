//! `gpuyard status`

use std::io::{self, Write};

use anyhow::Result;
use gpuyard_client::{
    Target,
    overview::{self, Card, Node, Overview},
    scope::Scope,
};
use serde_json::json;

use crate::{options::Output, table};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How to print it
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn run(Args { output, scope, target }: Args) -> Result<()> {
    let overview = overview::load(&target, &scope)?;
    let text = match output {
        Output::Json => format!("{:#}\n", json!(overview)),
        Output::Table => {
            overview.gaps.iter().for_each(|gap| eprintln!("gpuyard: {gap}"));
            [cards(&overview), quotas(&overview)].join("\n").trim_end().to_owned() + "\n"
        }
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn cards(Overview { nodes, .. }: &Overview) -> String {
    if nodes.is_empty() {
        return "No node has an NVIDIA GPU.\n".into();
    }
    let rows = nodes.iter().flat_map(|node| node.cards.iter().map(move |card| row(node, card)));
    let findings = nodes.iter().flat_map(|node| {
        node.findings.iter().map(move |finding| {
            format!("\n{}: {}\n", node.name, table::plain(&finding.to_string()))
        })
    });
    table::render(["NODE", "GPU", "MODEL", "USE", "MEMORY (MiB)", "COMPUTE", "PODS"], rows)
        + &findings.collect::<String>()
}

pub(crate) fn quotas(overview: &Overview) -> String {
    let rows = overview
        .quotas
        .iter()
        .map(|it| [it.namespace.clone(), it.name.clone(), format!("{}/{}", it.used, it.hard)]);
    table::render(["NAMESPACE", "QUOTA", "GPUS"], rows)
}

fn row(node: &Node, card: &Card) -> [String; 7] {
    let pods: Vec<_> = card
        .pods
        .iter()
        .map(|pod| format!("{}/{} ({})", pod.namespace, pod.name, pod.memory_mib))
        .collect();
    let compute = card.compute.unwrap_or(0);
    let memory = format!("{}/{}", card.granted_mib, card.sellable_mib);
    [
        node.name.clone(),
        card.index.to_string(),
        card.name.clone(),
        card.state().into(),
        memory,
        format!("{compute}%"),
        pods.join(", "),
    ]
}
