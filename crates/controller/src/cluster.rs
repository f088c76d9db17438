//! The controller's picture of the cluster, kept by four watches.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use gpuyard_api::{
    DRIVER_LABEL, REPAIR_TAINT,
    gpu_node::GpuNode,
    gpu_policy::{self, GpuPolicy},
    node::Node,
    pod::{LIVE, Pod},
};
use gpuyard_core::{
    maintenance::plan::{ClusterState, NodeSummary},
    metrics::placement::Placements,
    model::{policy::Policy, units::Mib},
    node::status::{CardStatus, NodeStatus},
    scheduling::{
        scheduler::{Gpus, Scheduler},
        tenants::Tenants,
    },
};
use gpuyard_formats::Convert;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client, ResourceExt, core::DeserializeGuard};
use tokio::sync::{Notify, watch};

use crate::{
    constraints::Constraints,
    warnings::Unreadable,
    watch::{Change, follow},
};

pub(crate) struct Cluster {
    pub(crate) client: Client,
    pub(crate) serves_gpushare: bool,
    /// The pod is not ready before the webhook can answer.
    pub(crate) awaits_webhook: AtomicBool,
    /// Absent until it has been looked for, and then empty where there is none that can be read.
    pub(crate) policy: watch::Sender<Option<Option<GpuPolicy>>>,
    /// The last policy that could be read.
    settings: Mutex<Option<Policy>>,
    /// Whether there is a policy that cannot be read.
    has_unreadable_policy: AtomicBool,
    pub(crate) constraints: Constraints,
    /// The sizes of each node's smallest and largest cards.
    card_sizes: Mutex<HashMap<String, (Mib, Mib)>>,
    scheduler: Mutex<Scheduler>,
    tenants: Mutex<Tenants>,
    nodes: Mutex<ClusterState>,
    pub(crate) changed: Notify,
    placements: Mutex<Placements>,
    /// Nodes, GpuNodes and pods.
    listed: watch::Sender<[bool; 3]>,
}

impl Cluster {
    pub(crate) fn new(client: Client, serves_gpushare: bool, serves_shares: bool) -> Self {
        Self {
            client,
            serves_gpushare,
            awaits_webhook: serves_shares.into(),
            policy: watch::Sender::new(None),
            settings: Mutex::default(),
            has_unreadable_policy: false.into(),
            constraints: Constraints::default(),
            card_sizes: Mutex::default(),
            scheduler: Mutex::default(),
            tenants: Mutex::default(),
            nodes: Mutex::default(),
            changed: Notify::new(),
            placements: Mutex::default(),
            listed: watch::Sender::default(),
        }
    }

    pub(crate) fn scheduler(&self) -> MutexGuard<'_, Scheduler> {
        self.scheduler.lock().expect("a panic ends the process")
    }

    pub(crate) fn tenants(&self) -> MutexGuard<'_, Tenants> {
        self.tenants.lock().expect("a panic ends the process")
    }

    /// The policy, unless it has gone or gpuyard is being uninstalled.
    pub(crate) fn active_policy(&self) -> Option<GpuPolicy> {
        self.policy.borrow().clone().flatten().filter(|policy| !gpu_policy::is_leaving(policy))
    }

    pub(crate) fn placements(&self) -> MutexGuard<'_, Placements> {
        self.placements.lock().expect("a panic ends the process")
    }

    /// The sizes of the smallest and the largest card.
    pub(crate) fn card_sizes(&self) -> Option<(Mib, Mib)> {
        let nodes = self.card_sizes.lock().expect("a panic ends the process");
        nodes.values().copied().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
    }

    pub(crate) fn settings(&self) -> Policy {
        self.settings.lock().expect("a panic ends the process").clone().unwrap_or_default()
    }

    /// Whether the defaults stand in for a policy that may say otherwise.
    pub(crate) fn is_policy_unknown(&self) -> bool {
        self.has_unreadable_policy.load(Relaxed)
            && self.settings.lock().expect("a panic ends the process").is_none()
    }

    pub(crate) fn is_complete(&self) -> bool {
        *self.listed.borrow() == [true; 3]
    }

    pub(crate) fn nodes(&self) -> MutexGuard<'_, ClusterState> {
        self.nodes.lock().expect("a panic ends the process")
    }

    fn set_node(&self, name: &str, node: Option<&Node>) {
        self.scheduler().set_allocatable(name, node.map(Node::capacity));
        self.tenants().set_node(name, node.map(|node| (node.labels(), &*node.spec.taints)));
        let mut taints = node.into_iter().flat_map(|node| &node.spec.taints);
        self.scheduler().set_avoided(name, taints.any(|taint| taint.effect == "PreferNoSchedule"));
        if self.nodes().set_node(name, node.map(node_summary)) {
            self.changed.notify_one();
        }
    }

    fn set_gpu_node(&self, name: &str, node: Option<GpuNode>) {
        let uid = node.as_ref().and_then(ResourceExt::uid);
        let (is_news, status) = record_gpu_node(&mut self.nodes(), name, node);
        let report =
            uid.zip(status.as_ref()).map(|(uid, it)| (it.report(uid), it.shareable_cards()));
        self.tenants().set_gpu_node(name, report);
        if is_news {
            self.changed.notify_one();
        }
        let sizes = status.iter().flat_map(|status| &status.cards).map(CardStatus::sellable);
        let mut nodes = self.card_sizes.lock().expect("a panic ends the process");
        match sizes.clone().min().zip(sizes.max()) {
            Some(sizes) => nodes.insert(name.into(), sizes),
            None => nodes.remove(name),
        };
        self.scheduler().set_gpus(name, status.map(Gpus::from));
    }

    fn set_pod(&self, pod: &Pod) {
        if let Some(pod) = pod.gpu_pod() {
            self.tenants().set_pod(pod);
        }
        // A gated pod waits for its gates, and not for a card.
        if !pod.spec.is_gated() {
            self.scheduler().set_pod(pod.summary(), pod.spec.node_name.as_deref());
        }
    }

    fn remove_pod(&self, key: &str) {
        let (namespace, uid) = key.split_once('/').unwrap_or_default();
        self.tenants().remove_pod(namespace, uid.into(), Timestamp::now().as_second());
        self.scheduler().remove_pod(&uid.into());
    }

    fn set_policy(&self, policy: Option<GpuPolicy>) {
        if let Some(policy) = &policy {
            let settings: Policy = policy.spec.clone().convert();
            self.scheduler().set_strategy(settings.scheduling.strategy);
            *self.settings.lock().expect("a panic ends the process") = Some(settings);
        }
        self.policy.send_replace(Some(policy));
        self.changed.notify_one();
    }

    /// An answer from half a picture would sell a card twice.
    pub(crate) async fn complete(&self) {
        _ = self.listed.subscribe().wait_for(|listed| *listed == [true; 3]).await;
    }

    /// Waits for the Nodes and the GpuNodes, and not for the pods, which take longest.
    pub(crate) async fn nodes_listed(&self) {
        _ = self.listed.subscribe().wait_for(|listed| listed[0] && listed[1]).await;
    }

    pub(crate) async fn follow(&self, unreadable: &Unreadable) -> Infallible {
        let listed = |kind: usize| self.listed.send_modify(|listed| listed[kind] = true);
        let nodes =
            follow(Api::all(self.client.clone()), "", Node::name_any, |change| match change {
                Change::Set(node) => self.set_node(&node.name_any(), Some(&node)),
                Change::Gone(name) => self.set_node(&name, None),
                Change::Listed => listed(0),
            });
        let gpu_nodes = follow(
            Api::all(self.client.clone()),
            "",
            DeserializeGuard::<GpuNode>::name_any,
            |change| match change {
                Change::Set(node) => match (node.name_any(), unreadable.check(node)) {
                    (name, node @ Some(_)) => self.set_gpu_node(&name, node),
                    // It attracts no share, but keeps its place in a repair.
                    (name, None) => self.scheduler().set_gpus(&name, None),
                },
                Change::Gone(name) => self.set_gpu_node(&name, None),
                Change::Listed => listed(1),
            },
        );
        let pods = follow(
            Api::all(self.client.clone()),
            LIVE,
            |pod: &Pod| {
                format!("{}/{}", pod.namespace().unwrap_or_default(), pod.uid().unwrap_or_default())
            },
            |change| match change {
                Change::Set(pod) => self.set_pod(&pod),
                Change::Gone(key) => self.remove_pod(&key),
                Change::Listed => listed(2),
            },
        );
        let named = format!("metadata.name={}", gpu_policy::NAME);
        let policy = follow(
            Api::all(self.client.clone()),
            &named,
            DeserializeGuard::name_any,
            |change| match change {
                Change::Set(policy) => {
                    self.has_unreadable_policy.store(policy.0.is_err(), Relaxed);
                    self.set_policy(unreadable.check(policy));
                }
                Change::Gone(_) => {
                    tracing::warn!(
                        "the GpuPolicy has been deleted; its settings hold on, and repairs and driver changes rest"
                    );
                    self.has_unreadable_policy.store(false, Relaxed);
                    self.set_policy(None);
                }
                Change::Listed => {
                    self.policy.send_modify(|known| _ = known.get_or_insert_default())
                }
            },
        );
        tokio::join!(nodes, gpu_nodes, pods, policy).0
    }
}

pub(crate) fn node_summary(node: &Node) -> NodeSummary {
    let (mut taints, mut conditions) = (node.spec.taints.iter(), node.status.conditions.iter());
    NodeSummary {
        is_tainted: taints.any(|taint| taint.key == REPAIR_TAINT),
        is_up: conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        assigned: node.labels().get(DRIVER_LABEL).cloned(),
    }
}

/// Tells whether that was news, and gives the node's status.
pub(crate) fn record_gpu_node(
    nodes: &mut ClusterState,
    name: &str,
    node: Option<GpuNode>,
) -> (bool, Option<NodeStatus>) {
    let Some(GpuNode { metadata, spec, status: Some(status) }) = node else {
        return (nodes.set_gpu_node(name, None), None);
    };
    let (spec, status) = (spec.convert(), status.convert());
    (nodes.set_gpu_node(name, Some((&spec, &status, metadata.resource_version))), Some(status))
}
