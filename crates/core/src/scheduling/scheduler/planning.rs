//! What the planner reads of the extender's memory, and the holds that it leaves there.

use std::{collections::BTreeSet, sync::Arc};

use super::{Pod, Scheduler};
use crate::{
    model::id::PodUid,
    request::placement::Hosts,
    scheduling::{
        footprint::Hold,
        room::{
            picture::{Picture, Waiter},
            plans::Pods,
        },
    },
};

impl Scheduler {
    pub(super) fn share_traits(&mut self, pod: &mut Pod) {
        if let Some(known) = self.traits.get(&pod.traits) {
            pod.traits = known.clone();
        } else if self.traits.insert(pod.traits.clone()) && self.traits.len().is_multiple_of(1024) {
            self.traits.retain(|traits| Arc::strong_count(traits) > 1);
        }
    }

    pub fn set_holds(&mut self, holds: Vec<Hold>) {
        if holds != self.holds {
            for name in
                BTreeSet::from_iter(holds.iter().chain(&self.holds).map(|hold| hold.node.clone()))
            {
                self.change(&name, |node| {
                    node.holds = holds.iter().filter(|hold| hold.node == name).cloned().collect()
                });
            }
            self.holds = holds;
        }
    }

    /// It changes whenever a new plan might come out otherwise.
    pub fn version(&self) -> u64 {
        self.version
    }

    fn waiting(&self) -> impl Iterator<Item = &Pod> {
        self.unbound.values().filter(|pod| {
            pod.is_waiting
                && pod.ends_at.is_none()
                && pod.request.resources.wants_gpus()
                && !self.node_of.contains_key(&pod.request.uid)
        })
    }

    /// Whether any GPU pod waits, and whether one of those outranks a pod that has a node.
    pub fn demand(&self) -> (bool, bool) {
        let highest = self.waiting().map(|pod| pod.priority).max();
        let mut placed = self.nodes.values().flat_map(|node| node.pods.values());
        (highest.is_some(), highest.is_some_and(|highest| placed.any(|pod| pod.priority < highest)))
    }

    /// Does a little of the work of [`Self::picture`], so that the filter never waits long. Tells whether there is more.
    pub fn prepare_picture(&self) -> bool {
        const NODES: usize = 32;
        self.nodes
            .values()
            .filter(|node| !node.has_site())
            .take(NODES)
            .map(|node| _ = node.site())
            .count()
            == NODES
    }

    /// A copy to plan on, which shares all that is large.
    pub fn picture(&self, hosts: Hosts, now: i64) -> Picture {
        let waiter = |pod: &Pod| Waiter {
            pod: pod.clone(),
            passed: self.passed.get(&pod.request.uid).cloned().unwrap_or_default(),
            volumes: Vec::new(),
        };
        let sites = self.nodes.values().filter_map(|node| node.site().cloned()).collect();
        Picture::new(sites, self.packer.fork(), hosts, self.waiting().map(waiter).collect(), now)
    }
}

impl Pods for Scheduler {
    fn waits(&self, uid: &PodUid) -> bool {
        self.unbound.get(uid).is_some_and(|pod| pod.ends_at.is_none())
    }

    fn bound(&self, node: &str, holder: &PodUid) -> usize {
        self.nodes
            .get(node)
            .map_or(0, |node| node.pods_of(holder).filter(|pod| pod.is_bound).count())
    }
}
