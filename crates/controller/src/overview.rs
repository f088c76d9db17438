//! Every card in the cluster, and who holds it, as the nodes' ledgers have it.

use anyhow::{Context, Result};
use gpuyard_api::{
    gpu_node::{self, GpuNode, Via},
    gpu_policy::{self, GpuPolicy},
};
use gpuyard_core::{
    cause::Finding,
    health::Fault,
    ledger::{Grant, Offer},
    placement::holders,
    policy::Unit,
};
use k8s_openapi::api::core::v1;
use kube::{Api, Client, ResourceExt};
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
    pub pods: Vec<Pod>,
}

#[derive(Debug, Serialize)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
    pub compute: u32,
}

/// With the caller's kubeconfig.
pub fn load() -> Result<Overview> {
    crate::block_on(async { fetch(&crate::connect().await?).await })
}

pub(crate) async fn fetch(client: &Client) -> Result<Overview> {
    let all = Default::default();
    let gpu_nodes = Api::<GpuNode>::all(client.clone())
        .list(&all)
        .await
        .context("cannot list GpuNodes; is gpuyard installed, and may you read them?")?;
    // The rest only adorns the answer, and the caller may not be allowed to read it.
    let policy = Api::<GpuPolicy>::all(client.clone()).get(gpu_policy::NAME).await;
    let nodes = Api::<v1::Node>::all(client.clone())
        .list(&all.labels("nvidia.com/gpu.present"))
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
    let node = |node: GpuNode| {
        let (name, status) = (node.name_any(), node.status.unwrap_or_default());
        let cards = status.cards.iter().map(|published| card(published, &status.grants)).collect();
        Node {
            address: address(&name),
            name,
            sharing: status.sharing.map(|sharing| sharing.via),
            cards,
            findings: status.findings,
        }
    };
    Ok(Overview {
        nodes: gpu_nodes.into_iter().map(node).collect(),
        unit: policy.map(|policy| policy.spec.sharing.gpushare_unit).unwrap_or_default(),
    })
}

fn card(published: &gpu_node::Card, grants: &[Grant]) -> Card {
    let sellable_mib = published.sellable_mib();
    let whole =
        grants.iter().find(|grant| grant.kind == Offer::Whole && grant.card == published.uuid);
    let holds = holders(grants, &published.uuid)
        .into_iter()
        .chain(whole.map(|grant| (grant, sellable_mib, 100)));
    let pods: Vec<_> = holds
        .map(|(grant, memory_mib, compute)| Pod {
            namespace: grant.namespace.clone(),
            name: grant.pod.clone(),
            memory_mib,
            compute,
        })
        .collect();
    let gpu_node::Card { index, uuid, name, offer, fault, .. } = published.clone();
    Card {
        index,
        uuid,
        name,
        offer,
        fault,
        sellable_mib,
        granted_mib: pods.iter().map(|pod| pod.memory_mib).sum(),
        pods,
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
