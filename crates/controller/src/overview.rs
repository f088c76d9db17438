//! Every card in the cluster, and who holds it, as the nodes' ledgers have it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use gpuyard_api::{
    gpu_node::{self, GpuNode, Via},
    gpu_policy::{self, GpuPolicy},
};
use gpuyard_core::{
    health::Fault,
    metrics::Glance,
    model::{allocation::Grant, cause::Finding, device::Offer, policy::Unit},
    scheduling::capacity::holders,
};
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
    pub sharing: Option<Via>,
    pub cards: Vec<Card>,
    pub findings: Vec<Finding>,
}

#[derive(Debug, Serialize)]
pub struct Card {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub offer: Option<Offer>,
    pub fault: Option<Fault>,
    /// Without the driver's reserve.
    #[serde(rename = "sellableMiB")]
    pub sellable_mib: u64,
    #[serde(rename = "grantedMiB")]
    pub granted_mib: u64,
    #[serde(rename = "foreignMiB", skip_serializing_if = "Option::is_none")]
    pub foreign_mib: Option<u64>,
    pub pods: Vec<Pod>,
    /// Its replicas or MIG instances, counted by resource.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pieces: BTreeMap<String, u32>,
    #[serde(skip)]
    pub is_unshared: bool,
    /// Only a live view has this, and a pod's use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Glance>,
}

#[derive(Debug, Serialize)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
    pub compute: u32,
    #[serde(rename = "usedMiB", skip_serializing_if = "Option::is_none")]
    pub used_mib: Option<f64>,
    #[serde(rename = "computeUsed", skip_serializing_if = "Option::is_none")]
    pub compute_used: Option<f64>,
}

/// With the caller's kubeconfig.
pub fn load() -> Result<Overview> {
    crate::block_on(async { fetch(&crate::connect().await?).await })
}

/// In the order of their names, without their addresses.
pub(crate) async fn nodes(client: &Client) -> Result<Vec<Node>> {
    let gpu_nodes = Api::<GpuNode>::all(client.clone())
        .list(&Default::default())
        .await
        .context("cannot list GpuNodes; is gpuyard installed, and may you read them?")?;
    let node = |node: GpuNode| {
        let (name, status) = (node.name_any(), node.status.unwrap_or_default());
        let cards = status.cards.iter().map(|published| card(published, &status.grants)).collect();
        Node {
            name,
            address: None,
            sharing: status.sharing.map(|sharing| sharing.via),
            cards,
            findings: status.findings,
        }
    };
    Ok(gpu_nodes.into_iter().map(node).collect())
}

pub(crate) async fn fetch(client: &Client) -> Result<Overview> {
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
        unit: policy.map(|policy| policy.spec.sharing.gpushare_unit).unwrap_or_default(),
    })
}

fn card(published: &gpu_node::Card, grants: &[Grant]) -> Card {
    let sellable_mib = published.sellable_mib();
    let given = grants.iter().filter(|grant| grant.share.is_none() && grant.card == published.uuid);
    // A replica reserves nothing.
    let given = given.map(|grant| match (grant.kind, &grant.device) {
        (Offer::Whole, _) => (grant, sellable_mib, 100),
        (Offer::Mig, Some(device)) => {
            (grant, published.instances_mib.get(&device.id).copied().unwrap_or(0), 0)
        }
        _ => (grant, 0, 0),
    });
    // Init containers hand their devices on.
    let given = BTreeMap::from_iter(given.map(|hold| (hold.0.listing(), hold)));
    let holds = holders(grants, &published.uuid).into_iter().chain(given.into_values());
    let pods: Vec<_> = holds
        .map(|(grant, memory_mib, compute)| Pod {
            namespace: grant.namespace.clone(),
            name: grant.pod.clone(),
            memory_mib,
            compute,
            used_mib: None,
            compute_used: None,
        })
        .collect();
    let gpu_node::Card { index, uuid, name, offer, fault, foreign_mib, .. } = published.clone();
    Card {
        index,
        uuid,
        name,
        offer,
        fault,
        sellable_mib,
        granted_mib: pods.iter().map(|pod| pod.memory_mib).sum(),
        foreign_mib,
        pods,
        usage: None,
        pieces: published.pieces.clone(),
        is_unshared: published.unshared,
    }
}

impl Card {
    pub fn state(&self) -> &'static str {
        match self.offer {
            None if self.fault.is_some() => "faulty",
            None => "unavailable",
            Some(Offer::Shared) => "shared",
            Some(Offer::TimeSliced) => "time-sliced",
            Some(Offer::Mig) => "mig",
            Some(Offer::Whole) if self.pods.is_empty() => "idle",
            Some(Offer::Whole) => "whole",
        }
    }
}

impl Overview {
    /// In gpushare's unit, rounded down.
    pub fn units(&self, mib: u64) -> u64 {
        mib / self.unit.in_mib()
    }

    /// What is granted of the cards, and what they have.
    pub fn units_of<'a>(&self, cards: impl IntoIterator<Item = &'a Card>) -> (u64, u64) {
        cards.into_iter().fold((0, 0), |(used, total), card| {
            (used + self.units(card.granted_mib), total + self.units(card.sellable_mib))
        })
    }
}
