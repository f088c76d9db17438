//! Each pod once, over all its cards.

use std::collections::BTreeMap;

use gpuyard_core::{
    metrics::{Glance, accounts::Record},
    model::units::Mib,
    sharing::waste::{Held, Waste},
};
use serde::{Deserialize, Serialize};

use super::agents::Glances;
use crate::overview::Node;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Holder {
    pub namespace: String,
    pub name: String,
    pub node: String,
    /// By their indices.
    pub cards: Vec<u32>,
    pub gpus: f64,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: Mib,
    #[serde(rename = "usedMiB")]
    pub used_mib: Option<f64>,
    pub compute_used: Option<f64>,
    /// Only a pod that runs has a record, and can have waste.
    pub record: Option<Record>,
    pub waste: Option<Waste>,
}

/// Hands the readings to the cards and their pods. What they say of any other pod is dropped.
pub(super) fn gather(nodes: &mut [Node], mut glances: Glances, is_confined: bool) -> Vec<Holder> {
    let mut holders = BTreeMap::<String, Holder>::new();
    for node in nodes {
        for card in node.cards.iter_mut().filter(|card| !is_confined || !card.pods.is_empty()) {
            card.usage = glances.remove(&*card.uuid);
            let take = |Glance { pods, refusals, records, .. }: &mut Glance| {
                (std::mem::take(pods), std::mem::take(refusals), std::mem::take(records))
            };
            let (used, refusals, mut records) = card.usage.as_mut().map(take).unwrap_or_default();
            for pod in &mut card.pods {
                let name = format!("{}/{}", pod.namespace, pod.name);
                [pod.used_mib, pod.compute_used] = used.get(&name).copied().unwrap_or_default();
                pod.refusals = refusals.get(&name).copied();

                let record = records.remove(&name);
                let holder = holders.entry(name).or_insert_with(|| Holder {
                    namespace: pod.namespace.clone(),
                    name: pod.name.clone(),
                    node: node.name.clone(),
                    used_mib: Some(0.0),
                    compute_used: Some(0.0),
                    ..Holder::default()
                });
                holder.gpus += pod.gpus;
                holder.memory_mib.0 += pod.memory_mib.0;
                holder.record = holder.record.take().or(record);
                // A reading is of all that the pod has on the card.
                if !holder.cards.contains(&card.index) {
                    holder.cards.push(card.index);
                    holder.used_mib = holder.used_mib.zip(pod.used_mib).map(|(a, b)| a + b);
                    holder.compute_used =
                        holder.compute_used.zip(pod.compute_used).map(|(a, b)| a + b);
                }
            }
        }
    }
    holders.into_values().map(|holder| Holder { waste: holder.judge(), ..holder }).collect()
}

impl Holder {
    fn judge(&self) -> Option<Waste> {
        let (record, cards) = (self.record.as_ref()?, self.cards.len());
        let used = record.used_gpus()?;
        let held = Held {
            cards: cards as u64,
            used_ratio: self.compute_used.map(|_| used / self.gpus),
            granted_mib: self.memory_mib.0 as f64 / cards as f64,
            peak_mib: record.peak_mib,
        };
        held.waste()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_pod_counts_once_and_wastes_nothing_before_it_starts() {
        let card = |index: u32| {
            let pods = ["wide", "new"].map(|name| json!({ "namespace": "a", "name": name, "memoryMiB": 4096, "compute": 0, "gpus": 0.25 }));
            json!({ "index": index, "uuid": format!("GPU-{index}"), "name": "T4", "sellableMiB": 16384, "grantedMiB": 8192, "pods": pods })
        };
        let mut nodes: Vec<Node> =
            from_value(json!([{ "name": "n", "cards": [card(0), card(1)], "findings": [] }]))
                .unwrap();
        let record =
            json!({ "peakMiB": 3000, "history": [[20, 0, 6000], [10, 0, 6000], [0, 0, 6000]] });
        let glance = json!({ "pods": { "a/wide": [3000, 0], "a/new": [0, 0], "b/secret": [1, 1] }, "records": { "a/wide": record, "b/secret": record } });
        let holders = gather(
            &mut nodes,
            from_value(json!({ "GPU-0": glance, "GPU-1": glance })).unwrap(),
            true,
        );

        let [new, wide] = &holders[..] else { panic!("{holders:?}") };
        assert_eq!((wide.gpus, wide.used_mib, &new.waste), (0.5, Some(6000.0), &None));
        let enough = Some("gpuyard.io/gpu-memory: 7680, gpuyard.io/gpu-cards: 2".into());
        assert_eq!(wide.waste, Some(Waste { is_idle: true, enough }));
        assert!(!json!(nodes).to_string().contains("secret"));
    }
}
