//! The extender's memory and its answers. All of it is rebuilt from the API server's objects, but for
//! reservations, which last seconds.

mod node;
mod nodes;
mod planning;
#[cfg(test)]
mod tests;

use std::{
    cell::LazyCell,
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use self::{node::Node, nodes::Nodes};
use super::{
    fit::Fit,
    footprint::Hold,
    packer::{EFFORT, KeyedCapacity, Packer, Score},
};
use crate::{
    model::{id::PodUid, policy::Strategy},
    request::{BindingPlan, traits::Traits},
};

pub use self::node::Gpus;
pub use super::pod::Pod;

/// The scheduler tells an extender nothing of a pod that it gives up on.
const RESERVED_FOR: Duration = Duration::from_secs(15);
const MAX_PASSED: usize = 512;

#[derive(Debug, Default)]
pub struct Scheduler {
    nodes: Nodes,
    /// The node of each bound or reserved pod, by UID.
    node_of: HashMap<PodUid, String>,
    unbound: HashMap<PodUid, Pod>,
    reserved_until: HashMap<PodUid, Instant>,
    packer: Packer,
    /// What has happened since the last wake-up: nodes that have gained room, and pods that have been turned away.
    gained: BTreeSet<String>,
    turned_away: BTreeSet<PodUid>,
    holds: Vec<Hold>,
    /// For a waiting pod with other needs: nodes on which kube-scheduler has found those met.
    passed: HashMap<PodUid, Vec<Arc<str>>>,
    traits: BTreeSet<Arc<Traits>>,
    /// Counts the changes to nodes and waiting pods.
    version: u64,
}

#[derive(Debug, Default, PartialEq)]
pub struct Filtered<'a> {
    pub fitting: Vec<&'a str>,
    /// Why not, by node. Nodes share a text, since the scheduler counts them by it.
    pub refused: Vec<(&'a str, Arc<str>)>,
    /// Set where no node fits.
    pub refusal: Option<Refusal>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal {
    NoRoomOnOneCard,
    TooFewIdleCards,
    NoSharingNode,
    RoomGone,
}

#[derive(Debug, Default, PartialEq)]
pub struct Claim {
    pub plan: BindingPlan,
    /// Set if it takes an idle card: the whole cards that the node then has left to offer.
    pub whole_cards_left: Option<u32>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ClaimError {
    #[error("the pod is not known yet")]
    UnknownPod,
    #[error("the room on {0} has gone since the pod was filtered")]
    RoomGone(String),
}

impl Scheduler {
    pub fn set_strategy(&mut self, strategy: Strategy) {
        self.packer.set_strategy(strategy);
    }

    fn change(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
        self.version += 1;
        let node = self.nodes.get_or_add(name);
        if node.change(change) {
            self.gained.insert(name.into());
        }
        if node.is_unknown() {
            self.nodes.remove(name);
        }
    }

    /// A Node's allocatable CPU and RAM, or nothing once it is gone.
    pub fn set_allocatable(&mut self, name: &str, allocatable: Option<(u64, u64)>) {
        if self.nodes.get(name).and_then(|node| node.allocatable) != allocatable {
            self.change(name, |node| node.allocatable = allocatable);
        }
    }

    pub fn set_gpus(&mut self, name: &str, gpus: Option<Gpus>) {
        self.change(name, |node| node.gpus = gpus);
    }

    /// A pod that has not ended, as the API server has it now.
    pub fn set_pod(&mut self, mut pod: Pod, node: Option<&str>) {
        self.share_traits(&mut pod);
        let uid = pod.request.uid.clone();
        let before = self.unbound.remove(&uid);
        if before.is_none()
            && (self.reserved_until.contains_key(&uid) || !self.node_of.contains_key(&uid))
        {
            self.packer.learn(&pod.request.resources);
        }
        match node {
            Some(node) => {
                self.reserved_until.remove(&uid);
                self.passed.remove(&uid);
                self.place(Pod { is_bound: true, ..pod }, node);
            }
            None => {
                // Room may have come between the refusal and this word of it.
                if pod.is_waiting && before.is_none_or(|before| !before.is_waiting) {
                    self.turned_away.insert(uid.clone());
                    self.version += 1;
                }
                self.unbound.insert(uid, pod);
            }
        }
    }

    pub fn remove_pod(&mut self, uid: &PodUid) {
        self.unbound.remove(uid);
        self.passed.remove(uid);
        self.reserved_until.remove(uid);
        if let Some(pod) =
            self.node_of.get(uid).and_then(|node| self.nodes.get(node)?.pods.get(uid))
        {
            self.packer.learn_of_end(&pod.request.resources);
        }
        self.unplace(uid);
    }

    fn place(&mut self, pod: Pod, node: &str) {
        let uid = pod.request.uid.clone();
        if self.node_of.get(&uid).is_some_and(|placed_on| placed_on != node) {
            self.unplace(&uid);
        }
        // Most updates of a pod change nothing that counts here.
        if self
            .nodes
            .get(node)
            .and_then(|node| node.pods.get(&uid))
            .is_none_or(|known| **known != pod)
        {
            self.node_of.insert(uid.clone(), node.into());
            self.change(node, |node| _ = node.pods.insert(uid, pod.into()));
        }
    }

    fn unplace(&mut self, uid: &PodUid) {
        if let Some(placed_on) = self.node_of.remove(uid) {
            self.change(&placed_on, |node| _ = node.pods.remove(uid));
        }
    }

    fn release(&mut self, uid: &PodUid) -> Option<Pod> {
        self.reserved_until.remove(uid)?;
        let pod = self.nodes.get(self.node_of.get(uid)?)?.pods.get(uid).map(|pod| Pod::clone(pod));
        self.unplace(uid);
        pod
    }

    fn scores(&mut self, pod: &Pod, names: &[&str]) -> Vec<Option<Score>> {
        let request = &pod.request.resources;
        let capacities: Vec<_> = names
            .iter()
            .map(|name| {
                self.nodes.get(name).filter(|node| node.can_serve(request)).map(Node::keyed)
            })
            .collect();
        let mut scores = self
            .packer
            .scores_within(
                EFFORT,
                request,
                capacities.iter().flatten().copied(),
                KeyedCapacity::last_resort,
            )
            .into_iter();
        let score = |(keyed, name): (&Option<_>, &&str)| {
            keyed
                .and_then(|_| scores.next().flatten())
                .or_else(|| self.nodes.get(name)?.unserved_score(request))
        };
        capacities.iter().zip(names).map(score).collect()
    }

    fn reserve(&mut self, mut pod: Pod, name: &str, now: Instant) -> Option<()> {
        let request = &pod.request.resources;
        let node = self.nodes.get(name).filter(|node| node.can_serve(request))?;
        let fit = match node.unserved_score(request) {
            Some(_) => Fit::default(),
            None => {
                node.redeem(&pod).or_else(|| Some(self.packer.best(request, node.keyed())?.1))?
            }
        };
        let devices = &node.keyed().capacity().devices;
        let uuids = |cards: Vec<usize>| cards.iter().map(|&at| devices[at].card.clone()).collect();
        pod.request.plan =
            pod.request.containers.iter().cloned().zip(fit.parts.into_iter().map(uuids)).collect();
        self.reserved_until.insert(pod.request.uid.clone(), now + RESERVED_FOR);
        self.place(pod, name);
        Some(())
    }

    /// Reserves the room that is held for the pod, if that is free by now.
    fn redeem<'a>(&mut self, pod: &Pod, names: &[&'a str], now: Instant) -> Option<&'a str> {
        let own = self.holds.iter().filter(|hold| pod.answers_to(&hold.holder));
        let mut named =
            own.filter_map(|hold| names.iter().copied().find(|name| *name == hold.node));
        let name = named
            .find(|name| self.nodes.get(name).is_some_and(|node| node.redeem(pod).is_some()))?;
        self.reserve(pod.clone(), name, now).map(|()| name)
    }

    /// A node with a PreferNoSchedule taint is left to the scheduler to weigh.
    pub fn set_avoided(&mut self, name: &str, is_avoided: bool) {
        self.nodes.get_mut(name).into_iter().for_each(|node| node.is_avoided = is_avoided);
    }

    /// Reserves the best node for a pod that prefers none, which spares the scheduler all scoring.
    /// Where it gives nothing, [`Self::filter`] has the answer.
    pub fn choose<'a>(&mut self, pod: &Pod, names: &[&'a str], now: Instant) -> Option<&'a str> {
        self.release(&pod.request.uid);
        let request = Some(&pod.request.resources)
            .filter(|_| !self.node_of.contains_key(&pod.request.uid))?;
        if let Some(name) = self.redeem(pod, names, now) {
            return Some(name);
        }
        let nodes = names.iter().filter_map(|&name| {
            Some((name, self.nodes.get(name).filter(|node| node.can_serve(request))?))
        });
        let nodes = Vec::from_iter(nodes);
        let scores = self.packer.scores_within(
            EFFORT,
            request,
            nodes.iter().map(|(_, node)| node.keyed()),
            |_, _| None,
        );
        let scored = scores
            .into_iter()
            .zip(nodes)
            .filter_map(|(score, (name, node))| Some((score?, name, node.is_avoided)));
        let (_, name, _) = scored.min().filter(|&(.., is_avoided)| !is_avoided)?;
        self.reserve(pod.clone(), name, now).map(|()| name)
    }

    /// This also reserves the best node: binding is asynchronous, and the next pod may come first.
    pub fn filter<'a>(&mut self, pod: Pod, names: &[&'a str], now: Instant) -> Filtered<'a> {
        self.release(&pod.request.uid);
        if self.node_of.contains_key(&pod.request.uid) {
            return Filtered { fitting: names.to_vec(), ..Filtered::default() };
        }
        if let Some(name) = self.redeem(&pod, names, now) {
            return Filtered { fitting: vec![name], ..Filtered::default() };
        }
        if pod.traits.has_other_needs {
            // The call may come before the watch has the pod, or after it has lost it.
            if self.passed.len() > self.unbound.len() + MAX_PASSED {
                self.passed.retain(|uid, _| self.unbound.contains_key(uid));
            }
            let passed = names.iter().filter_map(|name| Some(self.nodes.get(name)?.name.clone()));
            self.passed.insert(pod.request.uid.clone(), passed.take(MAX_PASSED).collect());
        }
        let (request, scores) = (pod.request.resources.clone(), self.scores(&pod, names));
        let best =
            scores.iter().zip(names).filter_map(|(score, name)| Some(((*score)?, name))).min();
        if let Some((_, name)) = best {
            self.reserve(pod, name, now);
        }

        let serving = || {
            names
                .iter()
                .filter_map(|name| self.nodes.get(name))
                .filter(|node| node.can_serve(&request))
        };
        let no_room = LazyCell::<Arc<str>, _>::new(|| match request.parts.first() {
            Some(_) => {
                let largest = serving()
                    .map(|node| node.keyed().capacity().largest_free(&request.selector))
                    .max()
                    .unwrap_or_default();
                format!(
                    "InsufficientResourceOnSingleGPU: no card that the pod may use has the memory and compute; the largest room left is {largest} MiB"
                ).into()
            }
            None => "too few idle GPUs that the pod may use".into(),
        });
        let no_agent = Arc::from("the gpuyard agent is away, or shares no GPU there");
        let mut filtered = Filtered::default();
        for (&name, score) in names.iter().zip(scores) {
            if score.is_some() || !request.wants_gpus() {
                filtered.fitting.push(name);
            } else {
                let serves = self.nodes.get(name).is_some_and(|node| node.can_serve(&request));
                filtered
                    .refused
                    .push((name, Arc::clone(if serves { &no_room } else { &no_agent })));
            }
        }
        filtered.refusal = filtered.fitting.is_empty().then(|| match request.parts.first() {
            Some(_) if serving().next().is_none() => Refusal::NoSharingNode,
            Some(_) => Refusal::NoRoomOnOneCard,
            None => Refusal::TooFewIdleCards,
        });
        filtered
    }

    /// The free capacity, in cards, that the next pod can be expected to find of no use.
    pub fn stranded(&mut self) -> f64 {
        self.packer.waste_of(self.nodes.values().map(Node::keyed)) / 1000.0
    }

    /// Scores nodes from 0 to 10. Only the reserved node has 10, so it wins unless the pod itself prefers another.
    pub fn prioritize(&mut self, pod: &Pod, names: &[&str]) -> Vec<u8> {
        let scores = self.scores(pod, names);
        let mut ranked: Vec<_> = scores.iter().flatten().collect();
        ranked.sort_unstable();
        let placed_on = self.node_of.get(&pod.request.uid).map(String::as_str);
        let points = |(score, &name): (&Option<Score>, &&str)| match score {
            _ if placed_on == Some(name) => 10,
            Some(score) => {
                8 - (ranked.partition_point(|&other| other < score) * 8 / ranked.len()) as u8
            }
            None => 0,
        };
        scores.iter().zip(names).map(points).collect()
    }

    /// Holds the pod's cards on the node that the scheduler chose. It can be asked again, to see that
    /// they are still there.
    pub fn claim(&mut self, uid: &PodUid, name: &str, now: Instant) -> Result<Claim, ClaimError> {
        let gone = || ClaimError::RoomGone(name.into());
        if self.node_of.get(uid).is_none_or(|placed_on| placed_on != name) {
            let pod = self
                .release(uid)
                .or_else(|| self.unbound.get(uid).cloned())
                .ok_or(ClaimError::UnknownPod)?;
            self.reserve(pod, name, now).ok_or_else(gone)?;
        }
        self.reserved_until.entry(uid.clone()).and_modify(|until| *until = now + RESERVED_FOR);
        self.nodes.get(name).and_then(|node| node.claim(uid)).ok_or_else(|| {
            self.release(uid);
            gone()
        })
    }

    /// Whether another scheduler may be about to give an idle card to a pod.
    pub fn has_foreign_whole_pods(&self) -> bool {
        self.unbound.values().any(|pod| pod.is_foreign && pod.request.resources.whole > 0)
    }

    /// Whether the kubelet will admit the pod only while it has a healthy device, although it asks for none.
    pub fn needs_placeholder(&self, uid: &PodUid) -> bool {
        let pod = self.node_of.get(uid).and_then(|node| self.nodes.get(node)?.pods.get(uid));
        pod.is_some_and(|pod| pod.has_zero_limit && !pod.request.resources.parts.is_empty())
    }

    /// Gives up the cards, for a binding that failed.
    pub fn unclaim(&mut self, uid: &PodUid) {
        self.release(uid);
    }

    /// Whether the planner can see all that keeps the pod from a node. It cannot if a node seems to have room.
    pub fn is_planned(&self, pod: &Pod) -> bool {
        let has_room = |node: &Node| node.keyed().capacity().has_room_for(&pod.request.resources);
        !(pod.traits.has_other_needs
            || pod.is_foreign
            || pod.nominated.is_some()
            || self.nodes.values().any(has_room))
    }

    /// Whom to evict from a node instead of `proposed`, or nothing if no eviction makes room there.
    pub fn victims(
        &self,
        pod: &Pod,
        name: &str,
        proposed: &[PodUid],
        is_planned: bool,
    ) -> Option<Vec<PodUid>> {
        if !pod.request.resources.wants_gpus() {
            return Some(proposed.to_vec());
        }
        self.nodes
            .get(name)
            .filter(|node| {
                node.can_serve(&pod.request.resources)
                    && self.holds.iter().all(|hold| hold.holder != pod.request.uid)
            })?
            .victims(pod, proposed, is_planned)
    }

    /// The namespaces and names of waiting pods that now fit somewhere.
    pub fn pods_to_wake(&mut self, now: Instant) -> Vec<(String, String)> {
        let expired: Vec<_> = self
            .reserved_until
            .iter()
            .filter(|&(_, &until)| until <= now)
            .map(|(uid, _)| uid.clone())
            .collect();
        expired.iter().for_each(|uid| _ = self.release(uid));

        let (gained, turned_away) =
            (std::mem::take(&mut self.gained), std::mem::take(&mut self.turned_away));
        if gained.is_empty() && turned_away.is_empty() {
            return Vec::new();
        }
        let fits = |pod @ Pod { request: pod_request, .. }: &Pod| {
            let on = |node: &Node| {
                node.can_serve(&pod_request.resources)
                    && (node.keyed().capacity().has_room_for(&pod_request.resources)
                        || node.redeem(pod).is_some())
            };
            if turned_away.contains(&pod_request.uid) {
                self.nodes.values().any(on)
            } else {
                gained.iter().filter_map(|name| self.nodes.get(name)).any(on)
            }
        };
        let waiting = self.unbound.values().filter(|pod| {
            pod.is_waiting
                && pod.request.resources.wants_gpus()
                && !self.node_of.contains_key(&pod.request.uid)
        });
        waiting
            .filter(|pod| fits(pod))
            .map(|pod| (pod.request.namespace.clone(), pod.request.name.clone()))
            .collect()
    }
}
