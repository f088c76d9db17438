//! Every card in the cluster, and who holds it, as the nodes' ledgers have it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use gpuyard_api::{
    gpu_node::GpuNode,
    gpu_policy::{self, GpuPolicy},
};
use gpuyard_core::{
    metrics::Glance,
    model::{
        allocation::Allocation, cause::Finding, device::Device, id::Uuid, policy::Unit, units::Mib,
    },
    node::status::{CardStatus, NodeStatus},
    scheduling::capacity::{FreeCapacity, Holding, holdings},
};
use gpuyard_formats::{Convert, v1alpha1};
use k8s_openapi::api::core::v1;
use kube::{Api, Client, ResourceExt, api::ListParams};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Overview {
    pub nodes: Vec<Node>,
    /// gpushare's.
    #[serde(skip)]
    pub unit: Unit,
}

#[derive(Debug, Serialize)]
pub struct Node {
    pub name: String,
    pub address: Option<String>,
    pub sharing: Option<v1alpha1::Via>,
    pub cards: Vec<Card>,
    pub findings: Vec<Finding>,
    #[serde(skip)]
    pub allocations: Vec<Allocation>,
}

#[derive(Debug, Serialize)]
pub struct Card {
    pub index: u32,
    pub uuid: Uuid,
    pub name: String,
    pub offer: Option<v1alpha1::Offer>,
    pub fault: Option<v1alpha1::Fault>,
    /// The card's memory, without the driver's reserve.
    #[serde(rename = "sellableMiB")]
    pub sellable_mib: Mib,
    #[serde(rename = "grantedMiB")]
    pub granted_mib: Mib,
    #[serde(rename = "foreignMiB", skip_serializing_if = "Option::is_none")]
    pub foreign_mib: Option<Mib>,
    pub pods: Vec<Pod>,
    /// Its replicas or MIG instances, counted by resource.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pieces: BTreeMap<String, u32>,
    #[serde(skip)]
    pub devices: Vec<Device>,
    /// Only a live view has this, and a pod's use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Glance>,
}

#[derive(Debug, Serialize)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: Mib,
    pub compute: u32,
    #[serde(rename = "usedMiB", skip_serializing_if = "Option::is_none")]
    pub used_mib: Option<f64>,
    #[serde(rename = "computeUsed", skip_serializing_if = "Option::is_none")]
    pub compute_used: Option<f64>,
}

/// Asks the cluster, with the caller's kubeconfig.
pub fn load() -> Result<Overview> {
    crate::block_on(async { fetch(&crate::connect().await?).await })
}

/// The nodes, in the order of their names, without their addresses.
pub(crate) async fn nodes(client: &Client) -> Result<Vec<Node>> {
    let gpu_nodes = Api::<GpuNode>::all(client.clone())
        .list(&Default::default())
        .await
        .context("cannot list GpuNodes; is gpuyard installed, and may you read them?")?;
    let node = |node: GpuNode| {
        let (name, mut status): (_, NodeStatus) =
            (node.name_any(), node.status.unwrap_or_default().convert());
        // An agent of 0.2.0 names a finding's card only in its evidence.
        for finding in status.findings.iter_mut().filter(|finding| finding.card.is_none()) {
            let mut cards = status.cards.iter().map(|card| &card.uuid);
            finding.card =
                cards.find(|card| finding.evidence.contains(&format!("({card})"))).cloned();
        }
        let cards = status
            .cards
            .into_iter()
            .map(|published| card(published, &status.allocations))
            .collect();
        Node {
            name,
            address: None,
            sharing: status.sharing.map(|sharing| sharing.via.convert()),
            cards,
            findings: status.findings,
            allocations: status.allocations,
        }
    };
    Ok(gpu_nodes.into_iter().map(node).collect())
}

pub async fn fetch(client: &Client) -> Result<Overview> {
    let mut gpu_nodes = nodes(client).await?;
    // The rest only adorns the answer, and the caller may not be allowed to read it.
    let policy = Api::<GpuPolicy>::all(client.clone()).get(gpu_policy::NAME).await;
    let nodes = Api::<v1::Node>::all(client.clone())
        .list(&ListParams::default().labels("nvidia.com/gpu.present"))
        .await
        .map(|list| list.items)
        .unwrap_or_default();
    let address = |name: &str| {
        let addresses = nodes
            .iter()
            .find(|node| node.metadata.name.as_deref() == Some(name))?
            .status
            .as_ref()?
            .addresses
            .as_ref()?;
        addresses
            .iter()
            .find(|address| address.type_ == "InternalIP")
            .map(|address| address.address.clone())
    };
    gpu_nodes.iter_mut().for_each(|node| node.address = address(&node.name));
    Ok(Overview {
        nodes: gpu_nodes,
        unit: policy.map(|policy| policy.spec.sharing.gpushare_unit.convert()).unwrap_or_default(),
    })
}

fn card(card: CardStatus, allocations: &[Allocation]) -> Card {
    let devices = card.devices(allocations);
    let held = devices.iter().flat_map(|device| holdings(device, allocations));
    let pods = held.map(|Holding { allocation, memory, compute }| Pod {
        namespace: allocation.owner.namespace.clone(),
        name: allocation.owner.pod.clone(),
        memory_mib: memory,
        compute,
        used_mib: None,
        compute_used: None,
    });
    Card {
        sellable_mib: card.sellable(),
        granted_mib: FreeCapacity::new(&devices, allocations).allocated(),
        pods: pods.collect(),
        index: card.index,
        uuid: card.uuid,
        name: card.name,
        offer: card.offer.convert(),
        fault: card.fault.convert(),
        foreign_mib: card.foreign,
        usage: None,
        pieces: card.advertised,
        devices,
    }
}

impl Card {
    pub fn state(&self) -> &'static str {
        match self.offer {
            None if self.fault.is_some() => "faulty",
            None => "unavailable",
            Some(v1alpha1::Offer::Shared) => "shared",
            Some(v1alpha1::Offer::TimeSliced) => "time-sliced",
            Some(v1alpha1::Offer::Mig) => "mig",
            Some(v1alpha1::Offer::Whole) if self.pods.is_empty() => "idle",
            Some(v1alpha1::Offer::Whole) => "whole",
        }
    }
}

impl Overview {
    /// The memory in gpushare's unit, rounded down.
    pub fn units(&self, mib: Mib) -> u64 {
        mib.0 / self.unit.in_mib()
    }

    /// What is granted of the cards, and what they have.
    pub fn units_of<'a>(&self, cards: impl IntoIterator<Item = &'a Card>) -> (u64, u64) {
        cards.into_iter().fold((0, 0), |(used, total), card| {
            (used + self.units(card.granted_mib), total + self.units(card.sellable_mib))
        })
    }
}
