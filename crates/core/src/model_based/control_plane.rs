//! The API server, with watches that lag, and the controller with its kube-scheduler.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Instant,
};

use fastrand::Rng;

use super::{NODES, node_name};
use crate::{
    fixtures::pod_request,
    model::id::PodUid,
    node::status::NodeStatus,
    request::{PodRequest, Request, traits::Traits},
    scheduling::{
        room::plans::Plans,
        scheduler::{Pod, Scheduler},
    },
};

#[derive(Clone, Default)]
pub(super) struct ApiPod {
    pub(super) request: PodRequest,
    pub(super) node: Option<usize>,
    pub(super) is_foreign: bool,
    pub(super) priority: i32,
    /// The controller that makes it again.
    pub(super) owner: Option<PodUid>,
}

/// Each watch holds what its client has not heard yet.
#[derive(Clone, Default)]
pub(super) struct ApiServer {
    /// Each Node's allocatable `nvidia.com/gpu`.
    pub(super) counts: [u32; NODES],
    pub(super) plans: Plans,
    pods: BTreeMap<PodUid, ApiPod>,
    pub(super) statuses: BTreeMap<usize, NodeStatus>,
    pod_watch: VecDeque<(PodUid, Option<ApiPod>)>,
    status_watch: VecDeque<(usize, NodeStatus)>,
    pub(super) agent_watches: [VecDeque<Vec<PodRequest>>; NODES],
}

impl ApiPod {
    fn summary(&self) -> Pod {
        let (request, is_foreign) = (self.request.clone(), self.is_foreign);
        let traits = Traits {
            owner: self.owner.clone(),
            is_movable: self.owner.is_some() && !is_foreign,
            ..Traits::default()
        };
        Pod {
            request,
            is_foreign,
            priority: self.priority,
            traits: traits.into(),
            is_up: true,
            is_waiting: self.node.is_none(),
            ..Pod::default()
        }
    }
}

impl ApiServer {
    pub(super) fn gpu_pods(&self) -> impl Iterator<Item = &ApiPod> {
        self.pods.values().filter(|pod| pod.request.resources.wants_gpus())
    }

    pub(super) fn pods_on(&self, node: usize) -> impl Iterator<Item = &PodRequest> {
        self.gpu_pods().filter(move |pod| pod.node == Some(node)).map(|pod| &pod.request)
    }

    fn whole_cards_asked(&self, node: usize) -> u32 {
        self.pods_on(node).map(|pod| pod.resources.whole).sum()
    }

    /// What any kube-scheduler checks.
    pub(super) fn has_count_for(&self, request: &Request, node: usize) -> bool {
        request.whole <= self.counts[node].saturating_sub(self.whole_cards_asked(node))
    }

    pub(super) fn put(&mut self, pod: ApiPod) {
        let (uid, node) = (pod.request.uid.clone(), pod.node);
        self.pods.insert(uid.clone(), pod.clone());
        self.pod_watch.push_back((uid, Some(pod)));
        node.inspect(|&node| self.tell_agent(node));
    }

    pub(super) fn remove(&mut self, uid: &PodUid) {
        self.pod_watch.push_back((uid.clone(), None));
        self.pods.remove(uid).and_then(|pod| pod.node).inspect(|&node| self.tell_agent(node));
    }

    pub(super) fn publish(&mut self, node: usize, status: NodeStatus) {
        if self.statuses.insert(node, status.clone()).as_ref() != Some(&status) {
            self.status_watch.push_back((node, status));
        }
    }

    fn tell_agent(&mut self, node: usize) {
        let pods = self.pods_on(node).cloned().collect();
        self.agent_watches[node].push_back(pods);
    }

    /// The agent's watch has broken: its events are lost, and a fresh list follows.
    pub(super) fn list_for_agent(&mut self, node: usize) {
        self.agent_watches[node].clear();
        self.tell_agent(node);
    }
}

#[derive(Default)]
pub(super) struct Controller {
    pub(super) scheduler: Scheduler,
    known: BTreeMap<PodUid, ApiPod>,
    /// The pods that have a node, and whose bind call is yet to come.
    binding: VecDeque<(PodUid, usize)>,
}

impl Controller {
    pub(super) fn new(api: &mut ApiServer) -> Self {
        let mut controller = Self::default();
        controller.list(api);
        controller
    }

    /// The watches have broken: their events are lost, and fresh lists follow.
    pub(super) fn list(&mut self, api: &mut ApiServer) {
        let uids = self.known.keys().chain(api.pods.keys());
        api.pod_watch = uids.map(|uid| (uid.clone(), api.pods.get(uid).cloned())).collect();
        api.status_watch = api.statuses.clone().into_iter().collect();
        while self.hear_of_pod(api).or(self.hear_of_node(api)).is_some() {}
        self.scheduler.set_holds(api.plans.holds());
    }

    pub(super) fn hear_of_pod(&mut self, api: &mut ApiServer) -> Option<()> {
        match api.pod_watch.pop_front()? {
            (uid, Some(pod)) => {
                self.scheduler.set_pod(pod.summary(), pod.node.map(node_name).as_deref());
                self.known.insert(uid, pod);
            }
            (uid, None) => {
                self.scheduler.remove_pod(&uid);
                self.known.remove(&uid);
            }
        }
        Some(())
    }

    pub(super) fn hear_of_node(&mut self, api: &mut ApiServer) -> Option<()> {
        let (node, status) = api.status_watch.pop_front()?;
        self.scheduler.set_gpus(&node_name(node), Some(status.into()));
        Some(())
    }

    /// One scheduling cycle. A pod that has preferences may end up on any node that passes the filter.
    pub(super) fn schedule(&mut self, random: &mut Rng, now: Instant) -> Option<()> {
        let is_binding = |pod: &ApiPod| self.binding.iter().any(|(uid, _)| *uid == pod.request.uid);
        let queue = self.known.values().filter(|pod| pod.node.is_none() && !pod.is_foreign);
        let pod = random.choice(Vec::from_iter(queue.filter(|pod| !is_binding(pod))))?.summary();
        let (uid, names) = (pod.request.uid.clone(), Vec::from_iter((0..NODES).map(node_name)));
        let names = Vec::from_iter(names.iter().map(String::as_str));
        let chosen = random.bool().then(|| self.scheduler.choose(&pod, &names, now)).flatten();
        let chosen =
            chosen.or_else(|| random.choice(self.scheduler.filter(pod, &names, now).fitting))?;
        self.binding.push_back((uid, names.iter().position(|&name| name == chosen)?));
        Some(())
    }

    pub(super) fn bind(&mut self, api: &mut ApiServer, now: Instant) -> Option<()> {
        let (uid, node) = self.binding.pop_front()?;
        let claim = self.scheduler.claim(&uid, &node_name(node), now).ok();
        let pod = api
            .pods
            .get(&uid)
            .filter(|pod| pod.node.is_none() && api.has_count_for(&pod.request.resources, node))
            .cloned();
        let Some((claim, mut pod)) = claim.zip(pod) else {
            self.scheduler.unclaim(&uid);
            return None;
        };
        (pod.request.plan, pod.node) = (claim.plan.into_iter().collect(), Some(node));
        api.put(pod.clone());
        // kube-scheduler assumes that the pod is bound, and does not try it again.
        self.known.insert(uid, pod);
        Some(())
    }

    pub(super) fn is_binding(&self) -> bool {
        !self.binding.is_empty()
    }

    /// kube-scheduler gives a pod up between the filter and the bind call, and tells nobody.
    pub(super) fn lose_binding(&mut self) -> Option<()> {
        self.binding.pop_front().map(drop)
    }

    pub(super) fn would_place(&mut self, request: &Request, node: usize, now: Instant) -> bool {
        let pod = Pod { request: pod_request("probe", request.clone()), ..Pod::default() };
        let fits = !self.scheduler.filter(pod, &[&node_name(node)], now).fitting.is_empty();
        self.scheduler.remove_pod(&"probe".into());
        fits
    }
}
