//! The GPU pods and GPU nodes of a cluster, as quotas, autoscalers and the eviction of idle pods need them.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use super::autoscaling::Card;
use crate::{
    model::{
        device::Device,
        id::PodUid,
        policy::{Labels, MigStrategy, Policy},
    },
    request::{
        admission::DraNodes,
        gpu_pod::GpuPod,
        placement::{Hosts, Placement, Taint},
        quota::{CLAIM_SECONDS, Claim, Usage},
    },
};

/// The label of every node with a GPU.
pub const GPU_NODE_LABEL: &str = "nvidia.com/gpu.present";

/// Times are in seconds since 1970.
#[derive(Debug, Default)]
pub struct Tenants {
    pub hosts: Hosts,
    pub reports: BTreeMap<String, Report>,
    /// By namespace.
    pods: BTreeMap<String, BTreeMap<PodUid, GpuPod>>,
    /// The pods that have ended so lately that their claims may stand.
    ended: VecDeque<(PodUid, i64)>,
}

/// What a node's agent has said.
#[derive(Debug)]
pub struct Report {
    /// That of its `GpuNode`.
    pub uid: String,
    pub cards: Vec<Card>,
    pub warned_at: BTreeMap<PodUid, u64>,
    /// Whether it offers its cards through DRA.
    pub is_dra: bool,
    /// The resources of the MIG instances that its device plugin offers.
    pub instances: BTreeSet<String>,
}

impl Tenants {
    pub fn set_node(&mut self, name: &str, node: Option<(&Labels, &[Taint])>) {
        match node.filter(|(labels, _)| {
            labels.contains_key(GPU_NODE_LABEL) || self.reports.contains_key(name)
        }) {
            Some((labels, taints)) => {
                let host = Arc::make_mut(self.hosts.entry(name.into()).or_default());
                (host.labels, host.taints) = (labels.clone(), taints.into());
            }
            None => _ = self.hosts.remove(name),
        }
    }

    /// Takes a node's report, with the cards that shares can land on.
    pub fn set_gpu_node(&mut self, name: &str, gpu_node: Option<(Report, Vec<Device>)>) {
        let Some((report, cards)) = gpu_node else {
            self.reports.remove(name);
            self.hosts.entry(name.into()).and_modify(|host| Arc::make_mut(host).cards.clear());
            return;
        };
        Arc::make_mut(self.hosts.entry(name.into()).or_default()).cards = cards;
        self.reports.insert(name.into(), report);
    }

    pub fn set_pod(&mut self, mut pod: GpuPod) {
        if pod.node.is_some() {
            // They are most of its size, and matter no more.
            pod.placement.tolerations = Vec::new();
        }
        self.pods
            .entry(pod.request.namespace.clone())
            .or_default()
            .insert(pod.request.uid.clone(), pod);
    }

    pub fn remove_pod(&mut self, namespace: &str, uid: PodUid, now: i64) {
        let Some(own) = self.pods.get_mut(namespace) else { return };
        self.ended.drain(..self.ended.partition_point(|(_, at)| at + CLAIM_SECONDS < now));
        self.ended.extend(own.remove(&uid).map(|_| (uid, now)));
        if own.is_empty() {
            self.pods.remove(namespace);
        }
    }

    pub fn pods(&self) -> impl Iterator<Item = &GpuPod> + Clone {
        self.pods.values().flat_map(BTreeMap::values).filter(|pod| !pod.is_claim)
    }

    /// Nothing unless the pod may use some nodes with DRA, and no others with GPUs. Taints are left out, since they come and go.
    pub fn dra_nodes(&self, placement: &Placement) -> Option<DraNodes> {
        let mut found = None::<DraNodes>;
        for (name, report) in &self.reports {
            let host = self
                .hosts
                .get(name)
                .filter(|host| placement.rules_out(name, &host.labels).is_none());
            let Some(host) = host else { continue };
            report.is_dra.then_some(())?;
            let found = found.get_or_insert_default();
            found.have_cards |= !report.cards.is_empty();
            found
                .shared_sizes
                .extend(host.cards.iter().filter(|card| card.takes_shares).map(|card| card.memory));
        }
        found
    }

    /// Whether a pod that asks for MIG instances under that name is to have them made, and not wait for ones that exist.
    pub fn makes(&self, resource: &str, placement: &Placement, policy: &Policy) -> bool {
        let hosts = self.hosts.iter();
        let usable = hosts.filter(|(name, host)| placement.rules_out(name, &host.labels).is_none());
        let is_offered =
            |name| self.reports.get(name).is_some_and(|it| it.instances.contains(resource));
        if usable.clone().any(|(name, _)| is_offered(name)) {
            return false;
        }
        // A pool may have no node just now, or none that has made its layout yet.
        let labels = usable.map(|(_, host)| &host.labels);
        let absent = labels.clone().next().is_none().then_some(&placement.node_selector);
        let all = Vec::from_iter(labels.chain(absent).map(|it| policy.mig_strategy_for(it)));
        all.contains(&MigStrategy::OnDemand)
            || !all.contains(&MigStrategy::Mixed)
            || self.dra_nodes(placement).is_some()
    }

    pub fn stands(&self, claim: &Claim, now: i64) -> bool {
        now <= claim.until && self.ended.iter().all(|(uid, _)| *uid != claim.uid)
    }

    pub fn usage<'a>(&'a self, namespace: &str, claims: &'a [Claim], now: i64) -> Usage<'a> {
        Usage {
            pods: self.pods.get(namespace).into_iter().flat_map(BTreeMap::values).collect(),
            claims: claims.iter().filter(|claim| claim.namespace == namespace).collect(),
            hosts: &self.hosts,
            now,
        }
    }

    /// The pods that were warned of being idle, and have had their grace. Only a pod's own node's word counts.
    pub fn overdue(&self, grace_seconds: u32, now: u64) -> BTreeSet<PodUid> {
        let warned_at = |pod: &GpuPod| {
            self.reports.get(pod.node.as_ref()?)?.warned_at.get(&pod.request.uid).copied()
        };
        let is_overdue = |pod: &&GpuPod| {
            warned_at(pod).is_some_and(|at| at.saturating_add(grace_seconds.into()) <= now)
        };
        self.pods().filter(is_overdue).map(|pod| pod.request.uid.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_for_a_static_pool_waits_for_its_instances() {
        let labels = Labels::from([("pool".into(), "fixed".into())]);
        let mut policy = Policy::default();
        policy.nodes.offering.mig_strategy = MigStrategy::OnDemand;
        policy.pools.push(crate::model::policy::Pool {
            node_selector: labels.clone(),
            mig_strategy: Some(MigStrategy::Mixed),
            ..Default::default()
        });
        let makes = |node_selector| {
            let placement = Placement { node_selector, ..Placement::default() };
            Tenants::default().makes("nvidia.com/mig-1g.10gb", &placement, &policy)
        };
        assert_eq!([makes(labels), makes(Labels::new())], [false, true]);
    }
}
