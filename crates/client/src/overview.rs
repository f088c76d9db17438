//! Every card in the cluster, and who holds it, as the nodes' ledgers have it.

use std::{cmp::Reverse, collections::BTreeMap, ops::Not};

use anyhow::{Result, ensure};
use gpuyard_api::{
    gpu_policy::{self, GpuPolicy},
    gpu_view::Command,
};
use gpuyard_core::{
    metrics::Glance,
    model::{allocation::Allocation, cause::Finding, id::Uuid, policy::Unit, units::Mib},
    node::status::{CardStatus, NodeStatus},
    scheduling::capacity::{FreeCapacity, Holding},
};
use gpuyard_formats::{Convert, v1alpha1};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};

use crate::{
    Target,
    quotas::{self, QuotaUse, Quotas},
    scope::Scope,
    survey::{self, Survey},
    views,
};

/// A confined view passes through etcd, again and again.
const MAX_CONFINED_CARDS: usize = 400;

#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    pub nodes: Vec<Node>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub quotas: Vec<QuotaUse>,
    /// Set where the pods of only this one are shown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// What could not be fetched, and why.
    pub gaps: Vec<String>,
    /// gpushare's.
    #[serde(skip)]
    pub unit: Unit,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub address: Option<String>,
    pub sharing: Option<v1alpha1::Via>,
    pub cards: Vec<Card>,
    pub findings: Vec<Finding>,
}

#[derive(Debug, Serialize, Deserialize)]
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
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pieces: BTreeMap<String, u32>,
    /// Its node takes no new pods.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub cordoned: bool,
    /// The percent of its time that all its pods reserve. Absent while it has no pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute: Option<u32>,
    /// Only a live view has this, and a pod's use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Glance>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: Mib,
    pub compute: u32,
    /// The part of the card that it is billed for.
    pub gpus: f64,
    #[serde(rename = "usedMiB", skip_serializing_if = "Option::is_none")]
    pub used_mib: Option<f64>,
    #[serde(rename = "computeUsed", skip_serializing_if = "Option::is_none")]
    pub compute_used: Option<f64>,
    /// The allocations that the limiter has refused it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusals: Option<u64>,
}

pub fn load(target: &Target, scope: &Scope) -> Result<Overview> {
    crate::block_on(async {
        let client = target.connect().await?;
        let direct = fetch(&client, scope).await;
        views::or_ask(direct, &client, Command::Status, scope).await
    })
}

pub async fn fetch(client: &Client, scope: &Scope) -> Result<Overview> {
    let survey = survey(client, scope).await?;
    Overview::new(client, scope, &survey, quotas::list(client, scope).await).await
}

/// The cards as gpushare's tools show them: in its unit, and with no quotas.
pub async fn fetch_for_gpushare(client: &Client) -> Result<Overview> {
    let scope = Scope::default();
    let overview =
        Overview::new(client, &scope, &survey(client, &scope).await?, Quotas::new()).await?;
    // The caller may not be allowed to read it.
    let policy = Api::<GpuPolicy>::all(client.clone()).get(gpu_policy::NAME).await;
    let unit = policy.map(|policy| policy.spec.sharing.gpushare_unit.convert());
    Ok(Overview { unit: unit.unwrap_or_default(), ..overview })
}

/// Addresses and cordons come from the Nodes, if the caller may list them.
async fn survey(client: &Client, scope: &Scope) -> Result<Survey> {
    let mut survey = Survey::take(client, scope.confinement()).await?;
    _ = survey.list_nodes(client, &survey::gpu_nodes()).await;
    Ok(survey)
}

/// A card's own figures stay those of all its pods.
fn nodes(survey: &Survey, scope: &Scope) -> Result<Vec<Node>> {
    let node = |(name, status): (&String, &NodeStatus)| {
        let own = survey.nodes.get(name);
        let cordoned = own.is_some_and(|node| node.spec.unschedulable);
        let mut cards = Vec::from_iter(
            status.cards.iter().map(|it| card(it.clone(), &status.allocations, cordoned)),
        );
        cards.iter_mut().for_each(|card| card.pods.retain(|pod| scope.has(&pod.namespace)));
        Node {
            name: name.clone(),
            address: own
                .filter(|_| scope.confinement().is_none())
                .and_then(|node| Some(node.internal_address()?.into())),
            sharing: status.sharing.as_ref().map(|sharing| sharing.via.convert()),
            cards,
            findings: status.findings.clone(),
        }
    };
    let is_wanted =
        |(name, _): &(&String, _)| scope.node.as_ref().is_none_or(|wanted| wanted == *name);
    let nodes = Vec::from_iter(survey.statuses.iter().filter(is_wanted).map(node));
    if let Some(name) = &scope.node {
        ensure!(!nodes.is_empty(), "there is no GPU node {name}; `gpuyard status` lists them");
    }
    Ok(nodes)
}

/// Keeps every node with a pod, and then the emptiest. Tells what it has left out.
fn shorten(nodes: &mut Vec<Node>) -> Option<String> {
    let (count, mut cards) = (nodes.len(), 0);
    let free = |card: &Card| {
        card.offer.map_or(0, |_| card.sellable_mib.saturating_sub(card.granted_mib).0)
    };
    nodes.sort_by_key(|node| Reverse((node.has_pods(), node.cards.iter().map(free).sum::<u64>())));
    nodes.retain(|node| {
        cards += node.cards.len();
        node.has_pods() || cards <= MAX_CONFINED_CARDS
    });
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    (nodes.len() < count).then(|| {
        format!("The {} fullest nodes are left out. None has a pod of yours.", count - nodes.len())
    })
}

impl Node {
    pub(crate) fn has_pods(&self) -> bool {
        self.cards.iter().any(|card| !card.pods.is_empty())
    }
}

fn card(card: CardStatus, allocations: &[Allocation], cordoned: bool) -> Card {
    let devices = card.devices(allocations);
    let held = card.holdings(allocations).into_iter();
    let pods =
        Vec::from_iter(held.map(|(Holding { allocation, memory, compute, .. }, gpus)| Pod {
            namespace: allocation.owner.namespace.clone(),
            name: allocation.owner.pod.clone(),
            memory_mib: memory,
            compute,
            gpus,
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
    pub(crate) async fn new(
        client: &Client,
        scope: &Scope,
        survey: &Survey,
        quotas: Quotas,
    ) -> Result<Self> {
        let mut nodes = nodes(survey, scope)?;
        let gaps = Vec::from_iter(scope.confinement().and_then(|_| shorten(&mut nodes)));
        let hosts = survey.hosts();
        let quotas = quotas::uses(client, quotas, &hosts).await;
        Ok(Self { nodes, quotas, namespace: scope.namespace.clone(), gaps, unit: Unit::default() })
    }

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
