//! The steps of one node's repair. Each can be repeated.

use gpuyard_api::{REPAIR_TAINT, error_text, gpu_node::GpuNode, notice::Notice, pod::LIVE};
use gpuyard_core::{
    health::{Action, Order},
    maintenance::{
        plan::TroubledNode,
        repair::{MaintenanceSlot, Need},
    },
    model::id::PodName,
};
use gpuyard_formats::{Convert, v1alpha1};
use k8s_openapi::{
    api::core::v1::{Node, Pod, Taint, Toleration},
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use serde_json::{Map, Value, json};

use crate::warnings::COMPONENT;

/// A whole card's allocation has no UID and ends a little late, so a younger pod may only have its name.
const GRANT_LAG_SECONDS: i64 = 8;
/// Past its grace period. A process that hangs in the driver ends only with the reboot.
const STUCK_SECONDS: i64 = 120;

pub(crate) struct Target<'a> {
    pub(crate) client: &'a Client,
    pub(crate) name: &'a str,
}

impl Target<'_> {
    pub(super) async fn advance(
        &self,
        gpu_node: &TroubledNode,
        need: &Need,
        slot: &MaintenanceSlot,
    ) -> kube::Result<()> {
        // The scheduler must have heard of the taint before the pods that it would put back are gone.
        if self.set_taint(need.wants_taint()).await? {
            return Ok(());
        }
        match need {
            Need::Evict(cards) => {
                let grants = gpu_node.status.allocations.iter();
                let grants = grants.filter(|allocation| cards.contains(&allocation.card));
                let holds = |pod: &Pod| {
                    grants.clone().any(|allocation| match allocation.pod_uid() {
                        Some(uid) => pod.metadata.uid.as_deref() == Some(uid),
                        None => {
                            pod.namespace().as_ref() == Some(&allocation.owner.namespace)
                                && pod.name_any() == allocation.owner.pod
                                && created(pod) + GRANT_LAG_SECONDS < Timestamp::now().as_second()
                        }
                    })
                };
                self.evict(holds).await.map(drop)
            }
            Need::Reset(card, order) => self.order(gpu_node, card, order).await,
            Need::Reboot(card, order) if self.evict(|pod| is_drained(pod, slot)).await? => {
                self.order(gpu_node, card, order).await
            }
            Need::Reboot(..) | Need::Down | Need::Driver | Need::Outcome => Ok(()),
        }
    }

    /// Touches no other taint, and never the cordon. Tells whether it changed anything.
    pub(crate) async fn set_taint(&self, is_wanted: bool) -> kube::Result<bool> {
        let nodes = Api::<Node>::all(self.client.clone());
        let Some(Node { metadata, spec, .. }) = nodes.get_opt(self.name).await? else {
            return Ok(false);
        };
        let mut taints = spec.and_then(|spec| spec.taints).unwrap_or_default();
        if (taints.extract_if(.., |taint| taint.key == REPAIR_TAINT).count() > 0) == is_wanted {
            return Ok(false);
        }
        taints.extend(is_wanted.then(|| Taint {
            key: REPAIR_TAINT.into(),
            effect: "NoSchedule".into(),
            ..Taint::default()
        }));
        let patch = json!({ "metadata": { "resourceVersion": metadata.resource_version }, "spec": { "taints": taints } });
        nodes.patch(self.name, &PatchParams::default(), &Patch::Merge(patch)).await.map(|_| true)
    }

    /// Tells whether all are gone.
    pub(super) async fn evict(&self, must_go: impl Fn(&Pod) -> bool) -> kube::Result<bool> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={},{LIVE}", self.name));
        let mut pods = Api::<Pod>::all(self.client.clone()).list(&on_node).await?.items;
        let is_stuck = |pod: &Pod| {
            pod.metadata
                .deletion_timestamp
                .as_ref()
                .is_some_and(|due| due.0.as_second() + STUCK_SECONDS < Timestamp::now().as_second())
        };
        pods.retain(|pod| must_go(pod) && !is_stuck(pod));
        for pod in pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
            let pod = PodName {
                namespace: pod.namespace().unwrap_or_default(),
                name: pod.name_any(),
                uid: pod.uid().unwrap_or_default().into(),
            };
            match Notice::Evict(pod.clone()).post(self.client, COMPONENT, self.name).await {
                Ok(()) => {
                    tracing::info!("evicted {}/{} from {}", pod.namespace, pod.name, self.name)
                }
                // A disruption budget says no for now, or the pod has gone already.
                Err(kube::Error::Api(status)) if matches!(status.code, 429 | 404 | 409) => {}
                Err(error) => {
                    tracing::warn!(
                        "cannot evict {}/{}: {}",
                        pod.namespace,
                        pod.name,
                        error_text(&error)
                    )
                }
            }
        }
        Ok(pods.is_empty())
    }

    async fn order(&self, gpu_node: &TroubledNode, card: &str, order: &Order) -> kube::Result<()> {
        // An admin's release of this very fault is on its way.
        let stands = |given: &Order| {
            given == order || (given.action == Action::Release && given.fault == order.fault)
        };
        if !gpu_node.spec.orders.get(card).is_some_and(stands) {
            let stored: v1alpha1::Order = order.convert();
            self.patch_orders(gpu_node, json!({ card: stored })).await?;
            let message = if order.action == Action::Reboot {
                "rebooting the drained node".into()
            } else {
                format!("resetting {card}")
            };
            self.tell(Notice::news("GpuRepair", message)).await;
        }
        Ok(())
    }

    /// Withdraws the orders, so that an agent that was away does not act outside the node's slot.
    pub(super) async fn withdraw_orders(&self, gpu_node: &TroubledNode) -> kube::Result<()> {
        let ours = gpu_node.spec.orders.iter().filter(|(_, order)| order.action != Action::Release);
        let nulls = Map::from_iter(ours.map(|(card, _)| (card.to_string(), Value::Null)));
        if nulls.is_empty() { Ok(()) } else { self.patch_orders(gpu_node, nulls.into()).await }
    }

    async fn patch_orders(&self, gpu_node: &TroubledNode, orders: Value) -> kube::Result<()> {
        let patch = json!({ "metadata": { "resourceVersion": gpu_node.resource_version }, "spec": { "orders": orders } });
        Api::<GpuNode>::all(self.client.clone())
            .patch(self.name, &PatchParams::default(), &Patch::Merge(patch))
            .await
            .map(drop)
    }

    pub(crate) async fn tell(&self, notice: Notice) {
        if let Err(error) = notice.post(self.client, COMPONENT, self.name).await {
            tracing::warn!("the API server has not taken {notice:?}: {}", error_text(&error));
        }
    }
}

fn created(pod: &Pod) -> i64 {
    pod.creation_timestamp().map_or(0, |time| time.0.as_second())
}

/// Whether the pod is evicted, as by `kubectl drain`. One that has come in spite of the taint would only come again.
fn is_drained(pod: &Pod, slot: &MaintenanceSlot) -> bool {
    let is_ours = |toleration: &Toleration| {
        toleration.key.as_deref().is_none_or(|key| ["", REPAIR_TAINT].contains(&key))
            && toleration.effect.as_deref() != Some("NoExecute")
    };
    let tolerates = pod.spec.iter().flat_map(|spec| spec.tolerations.iter().flatten()).any(is_ours);
    let stays = pod
        .owner_references()
        .iter()
        .any(|owner| ["DaemonSet", "Node", "GpuNode"].contains(&&*owner.kind));
    !(stays || (tolerates && created(pod).unsigned_abs() >= slot.since))
}
