//! The agent's conversation with the API server: the policy in; labels, conditions and the
//! `GpuNode` out. It writes only when what stands there is wrong.

mod resources;
mod views;

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
use gpuyard_api::{
    AGENT_MANAGER,
    gpu_node::{GpuNode, GpuNodeSpec},
    gpu_policy::{self, GpuPolicy},
};
use gpuyard_core::{model::policy::Labels, node::labels};
use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use self::resources::Counts;
use crate::{
    Config,
    state::{Briefing, Shared, State},
    watch,
};

const RETRY: Duration = Duration::from_secs(2);
/// Bounds the damage if something else keeps undoing our writes.
const BETWEEN_WRITES: Duration = Duration::from_millis(50);
/// For a write to reach the scheduler, and what it has bound by then to reach the kubelet.
const LAST_BINDINGS: Duration = Duration::from_millis(500);

struct Publisher {
    client: Client,
    pod_uid: String,
    node: Option<Node>,
    gpu_node: Option<GpuNode>,
    /// What we last applied. Only an apply takes away the labels that have gone from it.
    labels: Option<Labels>,
    /// The devices that we last saw fit to tell the scheduler of.
    counts: Counts,
}

pub(crate) async fn run(client: Client, config: &Config, shared: &Shared) -> Infallible {
    let mut changes = shared.subscribe();
    let mut policies = pin!(watch::object::<GpuPolicy>(&client, gpu_policy::NAME));
    let mut nodes = pin!(watch::object::<Node>(&client, &config.node_name));
    let mut gpu_nodes = pin!(watch::object::<GpuNode>(&client, &config.node_name));
    let mut publisher = Publisher {
        client,
        pod_uid: config.pod_uid.clone(),
        node: None,
        gpu_node: None,
        labels: None,
        counts: Counts::new(),
    };
    let (mut policy, mut has_gpu_node, mut failed) = (None, false, false);
    loop {
        tokio::select! {
            Some(new) = policies.next() => {
                shared.update(|state| match new.as_ref().map(GpuPolicy::is_leaving) {
                    Some(true) => state.is_leaving = true,
                    Some(false) => state.is_recalled = state.is_leaving,
                    None => {}
                });
                policy = Some(new.map(|new| (new.spec, new.metadata.generation)).unwrap_or_default());
            }
            Some(node) = nodes.next() => publisher.node = node,
            Some(gpu_node) = gpu_nodes.next() => {
                if let Some(gpu_node) = gpu_node.clone() {
                    shared.update(|state| obey(state, gpu_node));
                }
                (publisher.gpu_node, has_gpu_node) = (gpu_node, true);
            }
            _ = changes.changed() => {}
            () = sleep(RETRY), if failed => {}
        }
        let (Some((policy, generation)), Some(node), true) =
            (policy.clone(), &publisher.node, has_gpu_node)
        else {
            continue;
        };
        let briefing = Briefing { policy, generation, labels: node.labels().clone() };
        if shared.read(|state| state.briefing.as_deref() != Some(&briefing)) {
            shared.update(|state| state.briefing = Some(Arc::new(briefing)));
        }
        let outcome = publisher.reconcile(&shared.read(State::clone)).await;
        failed = outcome.is_err();
        match outcome {
            Ok(false) => continue,
            Ok(true) => {}
            Err(error) => tracing::warn!("cannot publish this node's GPUs: {error}"),
        }
        sleep(BETWEEN_WRITES).await;
    }
}

/// Once the agent has gone, the kubelet fails each new GPU pod, yet takes up to 10 s to tell the scheduler.
pub(crate) async fn withdraw(shared: &Shared) {
    shared.update(|state| state.is_stopping = true);
    sleep(LAST_BINDINGS).await;
}

fn obey(state: &mut State, GpuNode { spec, status, .. }: GpuNode) {
    let GpuNodeSpec { isolated, orders, driver } = spec;
    (state.ledger.health.isolated, state.orders, state.ledger.driver_order) =
        (isolated, orders, driver);
    // For a lost ledger. Unlike the pods' folders, this also has the shares that are yet to start.
    if state.briefing.is_none() {
        state.ledger.recover_shares(status.into_iter().flat_map(|status| status.grants));
    }
}

impl Publisher {
    /// Tells whether it wrote anything.
    async fn reconcile(&mut self, state: &State) -> kube::Result<bool> {
        let Some(node) = self.node.clone() else { return Ok(false) };
        // The uninstall tidies the Node, and deletes the GpuNode.
        let mut wrote = !state.is_leaving && self.describe(state, &node).await?;
        let (name, gpu_nodes) = (node.name_any(), Api::<GpuNode>::all(self.client.clone()));
        let params = PatchParams::apply(AGENT_MANAGER).force();

        // Owned by the Node, so that it goes when the Node goes.
        let owners = Vec::from_iter(node.owner_ref(&()));
        let is_owned = |gpu_node: &GpuNode| {
            gpu_node.owner_references().iter().any(|owner| owners.contains(owner))
        };
        if !state.is_leaving && !self.gpu_node.as_ref().is_some_and(is_owned) {
            let patch = apply::<GpuNode>(
                json!({ "metadata": { "name": name, "ownerReferences": owners }, "spec": {} }),
            );
            (self.gpu_node, wrote) = (Some(gpu_nodes.patch(&name, &params, &patch).await?), true);
        }

        let status = views::status(state, &self.pod_uid);
        if self.gpu_node.as_ref().is_some_and(|gpu_node| gpu_node.status.as_ref() != Some(&status))
        {
            let patch = apply::<GpuNode>(json!({ "status": status }));
            (self.gpu_node, wrote) =
                (Some(gpu_nodes.patch_status(&name, &params, &patch).await?), true);
        }
        Ok(wrote)
    }

    async fn describe(&mut self, state: &State, node: &Node) -> kube::Result<bool> {
        let (name, nodes) = (node.name_any(), Api::<Node>::all(self.client.clone()));
        let params = PatchParams::apply(AGENT_MANAGER).force();
        let (now, mut wrote) = (Timestamp::now(), false);

        // First, since until the Node shows a withdrawn card, pods are bound to it and fail.
        let counts = resources::counts(state);
        if let Some(status) = resources::patch(state, node, &counts, &self.counts) {
            let patch = Patch::Merge(json!({ "status": status }));
            (self.node, wrote) =
                (Some(nodes.patch_status(&name, &PatchParams::default(), &patch).await?), true);
        }
        self.counts = counts;

        // Beside another plugin runs another labeller.
        let labels = if state.stands_back() {
            Labels::new()
        } else {
            state.labels(&state.ledger.policy.offering)
        };
        // The watch lags behind our writes. With its time stamp, each write would call for the next.
        let before = self.labels.as_ref().unwrap_or(node.labels());
        let labels = labels::stamped(labels, before, now.as_second());
        if self.labels.as_ref() != Some(&labels) || !labels::holds(node.labels(), &labels) {
            let patch = apply::<Node>(json!({ "metadata": { "name": name, "labels": labels } }));
            self.node = Some(nodes.patch(&name, &params, &patch).await?);
            (self.labels, wrote) = (Some(labels), true);
        }

        let current = node.status.as_ref().and_then(|status| status.conditions.as_deref());
        if let Some(conditions) = views::changed_conditions(state, current.unwrap_or_default(), now)
        {
            let patch = apply::<Node>(json!({ "status": { "conditions": conditions } }));
            (self.node, wrote) = (Some(nodes.patch_status(&name, &params, &patch).await?), true);
        }
        Ok(wrote)
    }
}

fn apply<K: Resource<DynamicType = ()>>(mut fields: Value) -> Patch<Value> {
    fields["apiVersion"] = K::api_version(&()).into();
    fields["kind"] = K::kind(&()).into();
    Patch::Apply(fields)
}
