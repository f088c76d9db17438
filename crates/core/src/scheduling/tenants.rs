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
        placement::{Host, Hosts, Placement, Taint},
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
    /// Whether it offers its cards through DRA. Absent while it has read no policy.
    pub is_dra: Option<bool>,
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

    /// The GPU nodes that a pod may use. Taints are left out, since they come and go.
    fn usable<'a>(
        &'a self,
        placement: &'a Placement,
    ) -> impl Iterator<Item = (&'a Host, Option<&'a Report>)> + Clone {
        let hosts = self.hosts.iter();
        hosts
            .filter(|(name, host)| placement.rules_out(name, &host.labels).is_none())
            .map(|(name, host)| (&**host, self.reports.get(name)))
    }

    /// Whether the pod may use some GPU nodes, and none of them has a report.
    pub fn lacks_reports(&self, placement: &Placement) -> bool {
        let mut usable = self.usable(placement).peekable();
        usable.peek().is_some() && usable.all(|(_, report)| report.is_none())
    }

    /// Nothing unless all GPU nodes that the pod may use have DRA. The policy speaks for a node that has not said
    /// so itself, and for a pool that has no node just now.
    pub fn dra_nodes(&self, placement: &Placement, policy: &Policy) -> Option<DraNodes> {
        let (mut found, mut usable) = (DraNodes::default(), self.usable(placement).peekable());
        if usable.peek().is_none() {
            return policy.surely_uses_dra_for(&placement.node_selector).then_some(found);
        }
        for (host, report) in usable {
            match report.and_then(|report| report.is_dra) {
                Some(true) => {
                    found.have_cards |= report.is_some_and(|report| !report.cards.is_empty());
                    let shared = host.cards.iter().filter(|card| card.takes_shares);
                    found.shared_sizes.extend(shared.map(|card| card.memory));
                }
                None if policy.uses_dra_for(&host.labels) => {}
                _ => return None,
            }
        }
        Some(found)
    }

    /// Whether a pod that asks for MIG instances under that name is to have them made, and not wait for ones that exist.
    pub fn makes(&self, resource: &str, placement: &Placement, policy: &Policy) -> bool {
        let usable = self.usable(placement);
        if usable.clone().filter_map(|(_, report)| report).any(|it| it.instances.contains(resource))
        {
            return false;
        }
        // A pool may have no node just now, or none that has made its layout yet.
        let labels = usable.map(|(host, _)| &host.labels);
        let absent = labels.clone().next().is_none().then_some(&placement.node_selector);
        let all = Vec::from_iter(labels.chain(absent).map(|it| policy.mig_strategy_for(it)));
        all.contains(&MigStrategy::OnDemand)
            || !all.contains(&MigStrategy::Mixed)
            || self.dra_nodes(placement, policy).is_some()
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

    #[test]
    fn the_policy_speaks_for_a_dra_node_that_has_not() {
        let labels = Labels::from([(GPU_NODE_LABEL.into(), "true".into())]);
        let mut policy = Policy::default();
        policy.pools.push(crate::model::policy::Pool {
            node_selector: labels.clone(),
            dra: Some(true),
            ..Default::default()
        });
        let placement = Placement { node_selector: labels.clone(), ..Placement::default() };
        let seen = |tenants: &Tenants| {
            let have_cards = tenants.dra_nodes(&placement, &policy).map(|nodes| nodes.have_cards);
            (have_cards, tenants.lacks_reports(&placement))
        };
        let mut tenants = Tenants::default();
        assert_eq!(seen(&tenants), (Some(false), false), "the pool has no node");
        assert_eq!(tenants.dra_nodes(&Placement::default(), &policy), None);
        tenants.set_node("a", Some((&labels, &[])));
        assert_eq!(seen(&tenants), (Some(false), true), "the node has no report");

        for (is_dra, have_cards) in
            [(None, Some(false)), (Some(false), None), (Some(true), Some(true))]
        {
            let report = Report {
                uid: String::new(),
                cards: vec![Card { is_shared: false, reserved_by: None }],
                warned_at: BTreeMap::new(),
                is_dra,
                instances: BTreeSet::new(),
            };
            tenants.set_gpu_node("a", Some((report, Vec::new())));
            assert_eq!(seen(&tenants), (have_cards, false), "{is_dra:?}");
        }
    }

    #[test]
    fn a_pod_that_may_be_for_an_empty_pool_without_dra_gets_no_claim() {
        let mut policy = Policy::default();
        policy.nodes.offering.dra = true;
        let gets_claim =
            |policy: &Policy| Tenants::default().dra_nodes(&Placement::default(), policy).is_some();
        assert!(gets_claim(&policy));
        policy.pools.push(crate::model::policy::Pool {
            node_selector: Labels::from([("pool".into(), "old".into())]),
            dra: Some(false),
            ..Default::default()
        });
        assert!(!gets_claim(&policy));
    }
}
