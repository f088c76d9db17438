//! `gpuyard status`

use std::io::{self, Write};

use anyhow::Result;
use gpuyard_client::{
    Target,
    overview::{self, Card, Node, Scope},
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
        Output::Table if overview.nodes.is_empty() => "No node has an NVIDIA GPU.\n".into(),
        Output::Table => {
            let rows = overview
                .nodes
                .iter()
                .flat_map(|node| node.cards.iter().map(move |card| row(node, card)));
            let findings = overview.nodes.iter().flat_map(|node| {
                node.findings.iter().map(move |finding| {
                    format!("\n{}: {}\n", node.name, table::plain(&finding.to_string()))
                })
            });
            table::render(["NODE", "GPU", "MODEL", "USE", "MEMORY (MiB)", "COMPUTE", "PODS"], rows)
                + &findings.collect::<String>()
        }
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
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
