//! The controller's picture of the cluster, kept by four watches.

use std::{
    convert::Infallible,
    sync::{Mutex, MutexGuard},
};

use gpuyard_api::{
    gpu_node::{Card, GpuNode},
    gpu_policy::{self, GpuPolicy, GpuPolicySpec},
    pod::{LIVE, Pod},
};
use gpuyard_core::{
    metrics::placement::Placements,
    request::{admission::SCHEDULER, quantity},
    scheduling::scheduler::{self, Gpus, Scheduler},
};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};
use tokio::sync::{Notify, watch};

use crate::{
    operator::Ward,
    watch::{Change, follow},
};

pub(crate) struct Cluster {
    pub(crate) client: Client,
    pub(crate) serves_gpushare: bool,
    /// Absent until it has been looked for.
    pub(crate) policy: watch::Sender<Option<GpuPolicySpec>>,
    scheduler: Mutex<Scheduler>,
    ward: Mutex<Ward>,
    pub(crate) ward_changed: Notify,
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
            ward_changed: Notify::new(),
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
        let mut taints =
            node.and_then(|node| node.spec.as_ref()?.taints.as_ref()).into_iter().flatten();
        self.scheduler().set_shunned(name, taints.any(|taint| taint.effect == "PreferNoSchedule"));
        if self.ward().set_node(name, node) {
            self.ward_changed.notify_one();
        }
    }

    fn set_gpu_node(&self, name: &str, node: Option<GpuNode>) {
        if self.ward().set_gpu_node(name, node.as_ref()) {
            self.ward_changed.notify_one();
        }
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
            match change {
                Change::Set(policy) => self.ward().policy = Some(policy),
                Change::Gone(_) => self.ward().policy = None,
                Change::Listed => {}
            }
            self.ward_changed.notify_one();
            let spec =
                self.ward().policy.as_ref().map(|policy| policy.spec.clone()).unwrap_or_default();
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
        is_foreign: pod.spec.scheduler_name != SCHEDULER,
    }
}

fn capacity(node: &Node) -> (u64, u64) {
    let milli = |name| quantity::milli(&node.status.as_ref()?.allocatable.as_ref()?.get(name)?.0);
    (milli("cpu").unwrap_or(0), (milli("memory").unwrap_or(0) / 1000) >> 20)
}

fn gpus(node: GpuNode) -> Gpus {
    let status = node.status.unwrap_or_default();
    Gpus {
        cards: status.cards.iter().flat_map(Card::rooms).collect(),
        grants: status.grants,
        agent: status.sharing.map(|sharing| sharing.agent),
    }
}
