//! The GPU pods and GPU nodes of a cluster, as quotas, autoscalers and the eviction of idle pods need them.

use std::collections::{BTreeMap, VecDeque};

use super::autoscaling::Card;
use crate::{
    model::{device::Device, id::PodUid, policy::Labels},
    request::{
        gpu_pod::GpuPod,
        placement::{Hosts, Taint},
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
}

impl Tenants {
    pub fn set_node(&mut self, name: &str, node: Option<(&Labels, &[Taint])>) {
        match node.filter(|(labels, _)| {
            labels.contains_key(GPU_NODE_LABEL) || self.reports.contains_key(name)
        }) {
            Some((labels, taints)) => {
                let host = self.hosts.entry(name.into()).or_default();
                (host.labels, host.taints) = (labels.clone(), taints.into());
            }
            None => _ = self.hosts.remove(name),
        }
    }

    /// Takes a node's report, with the cards that shares can land on.
    pub fn set_gpu_node(&mut self, name: &str, gpu_node: Option<(Report, Vec<Device>)>) {
        let Some((report, cards)) = gpu_node else {
            self.reports.remove(name);
            self.hosts.entry(name.into()).and_modify(|host| host.cards.clear());
            return;
        };
        self.hosts.entry(name.into()).or_default().cards = cards;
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
        self.pods.values().flat_map(BTreeMap::values)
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

    /// When the pod was warned of being idle. Only its own node's word counts.
    pub fn warned_at(&self, pod: &GpuPod) -> Option<u64> {
        self.reports.get(pod.node.as_ref()?)?.warned_at.get(&pod.request.uid).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{gpu_pod, shares};

    #[test]
    fn a_claim_ends_with_its_pod_or_its_time() {
        let (mut tenants, pod) = (Tenants::default(), gpu_pod("a", shares(&[1])));
        let claim = tenants.usage("default", &[], 100).admit(&pod, &[]).unwrap();
        tenants.set_pod(pod);
        assert!(tenants.stands(&claim, 115) && !tenants.stands(&claim, 116));
        tenants.remove_pod("default", claim.uid.clone(), 101);
        assert!(!tenants.stands(&claim, 101));
    }
}
