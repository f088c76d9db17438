//! `kubectl inspect gpushare`, with gpushare's tables.

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use anyhow::Result;
use gpuyard_client::{
    Target,
    overview::{self, Card, Node, Overview},
};
use gpuyard_core::model::units::Mib;

use crate::table;

pub(crate) const NAME: &str = "kubectl-inspect-gpushare";

/// Show GPU memory as gpushare does
#[derive(clap::Parser)]
#[command(name = NAME, version)]
pub(crate) struct Args {
    /// List each node's pods
    #[arg(short)]
    details: bool,
    /// Show only this node
    node: Option<String>,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn run(Args { details, node, target }: Args) -> Result<()> {
    let mut overview = gpuyard_client::block_on(async {
        overview::fetch_for_gpushare(&target.connect().await?).await
    })?;
    overview.nodes.retain(|other| {
        !other.cards.is_empty() && node.as_ref().is_none_or(|name| *name == other.name)
    });
    let (used, total) = overview.units_of(overview.nodes.iter().flat_map(|node| &node.cards));
    let sum = format!("{used}/{total} ({}%)", percent(used, total));
    let text = match details {
        true => format!(
            "{}\n\nAllocated/Total GPU Memory In Cluster:  {sum}\n",
            String::from_iter(overview.nodes.iter().map(|node| pods(&overview, node)))
        ),
        false => format!("{}Allocated/Total GPU Memory In Cluster:\n{sum}\n", summary(&overview)),
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn percent(used: u64, total: u64) -> u64 {
    (used * 100).checked_div(total).unwrap_or(0)
}

fn address(node: &Node) -> String {
    node.address.clone().unwrap_or("unknown".into())
}

fn ruled(rows: &[Vec<String>]) -> String {
    let text = table::align(rows, 2);
    format!("{text}{}\n", "-".repeat(text.lines().map(str::len).max().unwrap_or(0)))
}

fn summary(overview: &Overview) -> String {
    let columns = overview.nodes.iter().map(|node| node.cards.len()).max().unwrap_or(0);
    let cards = (0..columns).map(|index| format!("GPU{index}(Allocated/Total)"));
    let header = ["NAME".into(), "IPADDRESS".into()]
        .into_iter()
        .chain(cards)
        .chain([format!("GPU Memory({:?})", overview.unit)]);
    let cell = |(used, total)| format!("{used}/{total}");
    let row = |node: &Node| {
        let cards = (0..columns).map(|index| cell(overview.units_of(node.cards.get(index))));
        [node.name.clone(), address(node)]
            .into_iter()
            .chain(cards)
            .chain([cell(overview.units_of(&node.cards))])
            .collect()
    };
    ruled(&Vec::from_iter([header.collect()].into_iter().chain(overview.nodes.iter().map(row))))
}

fn pods(overview: &Overview, node: &Node) -> String {
    let header = ["NAME".into(), "NAMESPACE".into()]
        .into_iter()
        .chain(node.cards.iter().map(|card| format!("GPU{}(Allocated)", card.index)));
    let pods: BTreeSet<_> = node
        .cards
        .iter()
        .flat_map(|card| &card.pods)
        .map(|pod| (&pod.namespace, &pod.name))
        .collect();
    let row = |(namespace, name): (&String, &String)| {
        let held = |card: &Card| {
            card.pods
                .iter()
                .find(|pod| pod.namespace == *namespace && pod.name == *name)
                .map_or(Mib::ZERO, |pod| pod.memory_mib)
        };
        [name.clone(), namespace.clone()]
            .into_iter()
            .chain(node.cards.iter().map(|card| overview.units(held(card)).to_string()))
            .collect()
    };
    let (used, total) = overview.units_of(&node.cards);
    let sums = [
        vec!["Allocated :".into(), format!("{used} ({}%)", percent(used, total))],
        vec!["Total :".into(), total.to_string()],
    ];
    let rows =
        Vec::from_iter([header.collect()].into_iter().chain(pods.into_iter().map(row)).chain(sums));
    format!("\nNAME:       {}\nIPADDRESS:  {}\n\n{}", node.name, address(node), ruled(&rows))
}
