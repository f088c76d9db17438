//! The controller's picture of the cluster, kept by four watches.

use std::{
    convert::Infallible,
    sync::{Mutex, MutexGuard},
};

use gpuyard_api::{
    REPAIR_TAINT,
    gpu_node::{self, GpuNode},
    gpu_policy::{self, GpuPolicy, GpuPolicySpec},
    pod::{LIVE, Pod},
};
use gpuyard_core::{
    metrics::placement::Placements,
    placement::{
        room::Card,
        scheduler::{self, Gpus, Scheduler},
    },
    share::quantity,
};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;

use crate::{
    repair::Ward,
    watch::{Change, follow},
};

pub(crate) struct Cluster {
    pub(crate) client: Client,
    pub(crate) serves_gpushare: bool,
    /// Absent until it has been looked for.
    pub(crate) policy: watch::Sender<Option<GpuPolicySpec>>,
    scheduler: Mutex<Scheduler>,
    ward: Mutex<Ward>,
    placements: Mutex<Placements>,
    /// Nodes, GpuNodes and pods.
    listed: watch::Sender<[bool; 3]>,
}

impl Cluster {
    pub(crate) fn new(client: Client, serves_gpushare: bool) -> Self {
        Self {
            client,
            serves_gpushare,
            policy: watch::Sender::new(None),
            scheduler: Mutex::default(),
            ward: Mutex::default(),
            placements: Mutex::default(),
            listed: watch::Sender::default(),
        }
    }

    pub(crate) fn scheduler(&self) -> MutexGuard<'_, Scheduler> {
        self.scheduler.lock().expect("a panic ends the process")
    }

    pub(crate) fn placements(&self) -> MutexGuard<'_, Placements> {
        self.placements.lock().expect("a panic ends the process")
    }

    pub(crate) fn is_complete(&self) -> bool {
        *self.listed.borrow() == [true; 3]
    }

    pub(crate) fn ward(&self) -> MutexGuard<'_, Ward> {
        self.ward.lock().expect("a panic ends the process")
    }

    fn set_node(&self, name: &str, node: Option<&Node>) {
        self.scheduler().set_capacity(name, node.map(capacity));
        let taints = node.and_then(|node| node.spec.as_ref()?.taints.as_ref());
        match taints.into_iter().flatten().any(|taint| taint.key == REPAIR_TAINT) {
            true => self.ward().tainted.insert(name.into()),
            false => self.ward().tainted.remove(name),
        };
    }

    fn set_gpu_node(&self, name: &str, node: Option<GpuNode>) {
        self.ward().set(name, node.as_ref());
        self.scheduler().set_gpus(name, node.map(gpus));
    }

    /// An answer from half a picture would sell a card twice.
    pub(crate) async fn complete(&self) {
        _ = self.listed.subscribe().wait_for(|listed| *listed == [true; 3]).await;
    }

    pub(crate) async fn follow(&self) -> Infallible {
        let listed = |kind: usize| self.listed.send_modify(|listed| listed[kind] = true);
        let nodes =
            follow(Api::all(self.client.clone()), "", Node::name_any, |change| match change {
                Change::Set(node) => self.set_node(&node.name_any(), Some(&node)),
                Change::Gone(name) => self.set_node(&name, None),
                Change::Listed => listed(0),
            });
        let gpu_nodes =
            follow(Api::all(self.client.clone()), "", GpuNode::name_any, |change| match change {
                Change::Set(node) => self.set_gpu_node(&node.name_any(), Some(node)),
                Change::Gone(name) => self.set_gpu_node(&name, None),
                Change::Listed => listed(1),
            });
        let pods = follow(
            Api::all(self.client.clone()),
            LIVE,
            |pod: &Pod| pod.uid().unwrap_or_default(),
            |change| match change {
                Change::Set(pod) => {
                    self.scheduler().set_pod(summary(&pod), pod.spec.node_name.as_deref())
                }
                Change::Gone(uid) => self.scheduler().remove_pod(&uid),
                Change::Listed => listed(2),
            },
        );
        let named = format!("metadata.name={}", gpu_policy::NAME);
        let policy = follow(Api::all(self.client.clone()), &named, GpuPolicy::name_any, |change| {
            let spec = match change {
                Change::Set(policy) => {
                    self.ward().has_turns =
                        policy.status.is_some_and(|status| !status.turns.is_empty());
                    policy.spec
                }
                Change::Gone(_) => GpuPolicySpec::default(),
                Change::Listed => self.policy.borrow().clone().unwrap_or_default(),
            };
            self.scheduler().set_strategy(spec.scheduling.strategy);
            self.policy.send_replace(Some(spec));
        });
        tokio::join!(nodes, gpu_nodes, pods, policy).0
    }
}

pub(crate) fn summary(pod: &Pod) -> scheduler::Pod {
    scheduler::Pod {
        tenant: pod.tenant(),
        priority: pod.spec.priority,
        is_bound: false,
        is_up: pod.condition("Ready") == Some(true) && pod.metadata.deletion_timestamp.is_none(),
        is_waiting: pod.condition("PodScheduled") == Some(false),
    }
}

fn capacity(node: &Node) -> (u64, u64) {
    let milli = |name| quantity::milli(&node.status.as_ref()?.allocatable.as_ref()?.get(name)?.0);
    (milli("cpu").unwrap_or(0), (milli("memory").unwrap_or(0) / 1000) >> 20)
}

fn gpus(node: GpuNode) -> Gpus {
    let status = node.status.unwrap_or_default();
    let card = |published: &gpu_node::Card| {
        Card::new(&published.uuid, &published.name, published.sellable_mib())
            .offered(published.offer.is_some(), published.foreign_mib.unwrap_or(0))
    };
    Gpus {
        cards: status.cards.iter().map(card).collect(),
        grants: status.grants,
        agent: status.sharing.map(|sharing| sharing.agent),
    }
}
