//! The cards and the pods as rows of text.

use std::collections::HashMap;

use gpuyard_client::{
    live::Live,
    overview::{Card, Node},
};
use gpuyard_core::sharing::waste::Waste;

pub(super) const CARDS: [&str; 9] =
    ["NODE", "GPU", "MODEL", "USE", "BUSY", "USED (MiB)", "GRANTED (MiB)", "TEMP", "POWER"];
pub(super) const PODS: [&str; 9] =
    ["POD", "NODE", "GPU", "BUSY", "RESERVED", "USED (MiB)", "GRANTED (MiB)", "REFUSED", "WASTE"];

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Sort {
    Name,
    Busy,
    Memory,
    /// Memory that is granted and not used
    Unused,
}

pub(super) struct Row<const N: usize> {
    pub(super) cells: [String; N],
    pub(super) is_troubled: bool,
    /// The greatest comes first, and the unknown last.
    key: Option<f64>,
}

impl Sort {
    fn key(self, busy: Option<f64>, used: Option<f64>, granted: u64) -> Option<f64> {
        match self {
            Self::Name => None,
            Self::Busy => busy,
            Self::Memory => used,
            Self::Unused => Some(granted as f64 - used?),
        }
    }
}

fn figure(value: Option<f64>, unit: &str) -> String {
    value.map_or("-".into(), |value| format!("{value:.0}{unit}"))
}

fn all_cards(live: &Live) -> impl Iterator<Item = (&Node, &Card)> {
    live.overview.nodes.iter().flat_map(|node| node.cards.iter().map(move |card| (node, card)))
}

/// Stable, so that equal rows keep their places.
fn sorted<const N: usize>(mut rows: Vec<Row<N>>) -> impl Iterator<Item = Row<N>> {
    rows.sort_by(|a, b| b.key.unwrap_or(f64::MIN).total_cmp(&a.key.unwrap_or(f64::MIN)));
    rows.into_iter()
}

pub(super) fn summary(live: &Live) -> String {
    let count = |state| all_cards(live).filter(|(_, card)| card.state() == state).count();
    let (cards, nodes, waiting) =
        (all_cards(live).count(), live.overview.nodes.len(), live.waiting.len());
    let own = live.overview.quotas.iter().filter(|_| live.overview.namespace.is_some());
    let quotas = String::from_iter(
        own.map(|it| format!(" Quota {}: {} of {} GPU(s).", it.name, it.used, it.hard)),
    );
    format!(
        "{cards} GPU(s) on {nodes} node(s): {} idle, {} faulty. {waiting} pod(s) waiting.{quotas}",
        count("idle"),
        count("faulty")
    )
}

pub(super) fn cards(live: &Live, sort: Sort) -> impl Iterator<Item = Row<9>> {
    let row = |(node, card): (&Node, &Card)| {
        let usage = card.usage.as_ref().filter(|usage| !usage.is_stale);
        let [busy, used, celsius, watts] = usage
            .map(|seen| [seen.busy_percent, seen.used_mib, seen.celsius, seen.watts])
            .unwrap_or_default();
        let cells = [
            node.name.clone(),
            card.index.to_string(),
            crate::table::plain(&card.name),
            card.state().into(),
            figure(busy, "%"),
            figure(used, ""),
            format!("{}/{}", card.granted_mib, card.sellable_mib),
            figure(celsius, "°C"),
            figure(watts, " W"),
        ];
        Row {
            cells,
            is_troubled: card.offer.is_none(),
            key: sort.key(busy, used, card.granted_mib.0),
        }
    };
    sorted(all_cards(live).map(row).collect())
}

fn in_words(Waste { is_idle, enough }: &Waste) -> String {
    let parts = [
        is_idle.then(|| "idle".into()),
        enough.as_ref().map(|limits| format!("{limits} would do")),
    ];
    match Vec::from_iter(parts.into_iter().flatten()).join("; ") {
        words if words.is_empty() => "-".into(),
        words => words,
    }
}

pub(super) fn pods(live: &Live, sort: Sort) -> impl Iterator<Item = Row<9>> {
    let mut rows = Vec::new();
    let wastes = HashMap::<_, _>::from_iter(
        live.pods.iter().filter_map(|pod| Some(((&pod.namespace, &pod.name), pod.waste.as_ref()?))),
    );
    for (node, card) in all_cards(live) {
        rows.extend(card.pods.iter().map(|pod| {
            let cells = [
                format!("{}/{}", pod.namespace, pod.name),
                node.name.clone(),
                card.index.to_string(),
                figure(pod.compute_used, "%"),
                figure((pod.compute > 0).then_some(pod.compute.into()), "%"),
                figure(pod.used_mib, ""),
                pod.memory_mib.to_string(),
                figure(pod.refusals.map(|count| count as f64), ""),
                wastes
                    .get(&(&pod.namespace, &pod.name))
                    .map_or("-".into(), |waste| in_words(waste)),
            ];
            Row {
                cells,
                is_troubled: card.fault.is_some(),
                key: sort.key(pod.compute_used, pod.used_mib, pod.memory_mib.0),
            }
        }));
    }
    rows.sort_by(|a, b| a.cells[0].cmp(&b.cells[0]));
    sorted(rows)
}
