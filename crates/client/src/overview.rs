//! Every card in the cluster, and who holds it, as the nodes' ledgers have it.

use std::{collections::BTreeMap, ops::Not};

use anyhow::{Context, Result, ensure};
use gpuyard_api::{
    gpu_node::GpuNode,
    gpu_policy::{self, GpuPolicy},
};
use gpuyard_core::{
    metrics::Glance,
    model::{
        allocation::Allocation,
        cause::{self, Finding},
        id::Uuid,
        policy::Unit,
        units::Mib,
    },
    node::status::{CardStatus, NodeStatus},
    scheduling::capacity::{FreeCapacity, Holding, holdings},
};
use gpuyard_formats::{Convert, v1alpha1};
use k8s_openapi::api::core::v1;
use kube::{Api, Client, ResourceExt, api::ListParams, core::DeserializeGuard};
use serde::Serialize;

use crate::Target;

/// The part of the cluster to show.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct Scope {
    /// Show only this node
    node: Option<String>,
    /// Show only this namespace's pods [default: all]
    #[arg(short, long)]
    namespace: Option<String>,
}

impl Scope {
    pub(crate) fn has(&self, namespace: &str) -> bool {
        self.namespace.as_ref().is_none_or(|own| own == namespace)
    }

    /// A card's own figures stay those of all its pods.
    fn narrow(&self, nodes: &mut Vec<Node>) -> Result<()> {
        if let Some(name) = &self.node {
            nodes.retain(|node| node.name == *name);
            ensure!(
                !nodes.is_empty(),
                "there is no GPU node {name}; `kubectl get gpunodes` lists them"
            );
        }
        let cards = nodes.iter_mut().flat_map(|node| &mut node.cards);
        cards.for_each(|card| card.pods.retain(|pod| self.has(&pod.namespace)));
        Ok(())
    }
}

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
    /// Its node takes no new pods.
    #[serde(skip_serializing_if = "Not::not")]
    pub cordoned: bool,
    /// The percent of its time that all its pods reserve. Absent while it has no pod.
    #[serde(skip)]
    pub compute: Option<u32>,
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
    /// The allocations that the limiter has refused it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusals: Option<u64>,
}

pub fn load(target: &Target, scope: &Scope) -> Result<Overview> {
    crate::block_on(async { fetch(&target.connect().await?, scope).await })
}

pub async fn fetch(client: &Client, scope: &Scope) -> Result<Overview> {
    let nodes =
        nodes(client, scope, ListParams::default().labels("nvidia.com/gpu.present")).await?;
    // The caller may not be allowed to read it.
    let policy = Api::<GpuPolicy>::all(client.clone()).get(gpu_policy::NAME).await;
    let unit = policy.map(|policy| policy.spec.sharing.gpushare_unit.convert());
    Ok(Overview { nodes, unit: unit.unwrap_or_default() })
}

/// Each GPU node's status, by its name.
pub(crate) async fn statuses(client: &Client) -> Result<BTreeMap<String, NodeStatus>> {
    let gpu_nodes = Api::<DeserializeGuard<GpuNode>>::all(client.clone())
        .list(&Default::default())
        .await
        .context("cannot list GpuNodes; is gpuyard installed, and may you read them?")?;
    let status = |node: DeserializeGuard<GpuNode>| {
        let name = node.name_any();
        let mut status = match node.0 {
            Ok(node) => node.status.unwrap_or_default().convert(),
            Err(invalid) => {
                let evidence = format!("the GpuNode cannot be read: {}", invalid.error);
                NodeStatus {
                    findings: vec![cause::OBJECT_UNREADABLE.found(evidence)],
                    ..NodeStatus::default()
                }
            }
        };
        // An agent of 0.2.0 names a finding's card only in its evidence.
        for finding in status.findings.iter_mut().filter(|finding| finding.card.is_none()) {
            let mut cards = status.cards.iter().map(|card| &card.uuid);
            finding.card =
                cards.find(|card| finding.evidence.contains(&format!("({card})"))).cloned();
        }
        (name, status)
    };
    Ok(gpu_nodes.into_iter().map(status).collect())
}

/// Leaves out a Node that cannot be read.
pub(crate) async fn readable_nodes(
    client: &Client,
    selection: &ListParams,
) -> kube::Result<Vec<v1::Node>> {
    let nodes = Api::<DeserializeGuard<v1::Node>>::all(client.clone()).list(selection).await?;
    Ok(nodes.into_iter().filter_map(|node| node.0.ok()).collect())
}

/// Addresses and cordons come from the Nodes that `known` selects, if the caller may list them.
pub(crate) async fn nodes(client: &Client, scope: &Scope, known: ListParams) -> Result<Vec<Node>> {
    let known = readable_nodes(client, &known).await.into_iter().flatten();
    let known = BTreeMap::from_iter(known.map(|node| (node.name_any(), node)));
    let node = |(name, status): (String, NodeStatus)| {
        let own = known.get(&name);
        let cordoned = own.and_then(|node| node.spec.as_ref()?.unschedulable).unwrap_or(false);
        let mut addresses =
            own.and_then(|node| node.status.as_ref()?.addresses.as_ref()).into_iter().flatten();
        Node {
            name,
            address: addresses.find(|it| it.type_ == "InternalIP").map(|it| it.address.clone()),
            sharing: status.sharing.map(|sharing| sharing.via.convert()),
            cards: status
                .cards
                .into_iter()
                .map(|it| card(it, &status.allocations, cordoned))
                .collect(),
            findings: status.findings,
        }
    };
    let mut nodes = statuses(client).await?.into_iter().map(node).collect();
    scope.narrow(&mut nodes)?;
    Ok(nodes)
}

fn card(card: CardStatus, allocations: &[Allocation], cordoned: bool) -> Card {
    let devices = card.devices(allocations);
    let held = devices.iter().flat_map(|device| holdings(device, allocations));
    let pods = Vec::from_iter(held.map(|Holding { allocation, memory, compute, .. }| Pod {
        namespace: allocation.owner.namespace.clone(),
        name: allocation.owner.pod.clone(),
        memory_mib: memory,
        compute,
        used_mib: None,
        compute_used: None,
        refusals: None,
    }));
    Card {
        sellable_mib: card.sellable(),
        granted_mib: FreeCapacity::new(&devices, allocations).allocated(),
        compute: pods.iter().map(|pod| pod.compute).reduce(u32::saturating_add),
        pods,
        index: card.index,
        uuid: card.uuid,
        name: card.name,
        offer: card.offer.convert(),
        fault: card.fault.convert(),
        foreign_mib: card.foreign,
        usage: None,
        pieces: card.advertised,
        cordoned,
    }
}

impl Card {
    pub fn state(&self) -> &'static str {
        match self.offer {
            None if self.fault.is_some() => "faulty",
            None => "unavailable",
            Some(_) if self.cordoned && self.compute.is_none() => "cordoned",
            Some(v1alpha1::Offer::Shared) => "shared",
            Some(v1alpha1::Offer::TimeSliced) => "time-sliced",
            Some(v1alpha1::Offer::Mig) => "mig",
            Some(v1alpha1::Offer::Whole) if self.compute.is_none() => "idle",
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
