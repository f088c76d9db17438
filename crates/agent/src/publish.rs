//! The agent's conversation with the API server: the policy in; labels, conditions and the
//! `GpuNode` out. It writes only when what stands there is wrong.

mod admitting;
mod conditions;
mod objects;
mod resources;

use std::{
    convert::Infallible,
    pin::pin,
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt};
use gpuyard_api::{
    AGENT_MANAGER, GPU_RESOURCE, error_text,
    gpu_node::{GpuNode, GpuNodeSpec},
    gpu_policy,
    node::Node,
    notice::Notice,
};
use gpuyard_core::{
    model::policy::Labels,
    node::{
        labels, layout,
        state::{NodeState, Settings},
    },
};
use gpuyard_formats::{Convert, v1alpha1::GpuNodeStatus};
use k8s_openapi::{api::core::v1::NodeCondition, jiff::Timestamp};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams, PostParams},
    core::DeserializeGuard,
};
use serde_json::{Value, json};
use tokio::time::{sleep, sleep_until};

use self::{admitting::Admitting, objects::Objects, resources::Counts};
use crate::{Config, state::Shared, watch};

const RETRY: Duration = Duration::from_secs(2);
/// Bounds the damage if something else keeps undoing our writes.
const BETWEEN_WRITES: Duration = Duration::from_millis(50);
/// The time for a write to reach the scheduler, and what it has bound by then to reach the kubelet.
const LAST_BINDINGS: Duration = Duration::from_millis(500);

struct Publisher {
    client: Client,
    node: Option<Node>,
    gpu_node: Option<DeserializeGuard<GpuNode>>,
    /// What we last wrote, for a `GpuNode` that cannot be read back.
    status: Option<GpuNodeStatus>,
    /// What we last applied. Only an apply takes away the labels that have gone from it.
    labels: Option<Labels>,
    /// The devices that we last saw fit to tell the scheduler of.
    counts: Counts,
}

/// What is to be written to the Node.
struct NodeChanges {
    resources: Option<Value>,
    counts: Counts,
    labels: Option<Labels>,
    conditions: Option<[NodeCondition; 2]>,
}

/// `reader` watches the Node.
pub(crate) async fn run(
    client: Client,
    reader: &Client,
    config: &Config,
    shared: &Shared,
) -> Infallible {
    let mut changes = shared.subscribe();
    let mut policies = pin!(watch::object(&client, gpu_policy::NAME));
    let mut nodes = pin!(watch::object::<Node>(reader, &config.node_name));
    let mut gpu_nodes = pin!(watch::object(&client, &config.node_name));
    let mut publisher = Publisher {
        client,
        node: None,
        gpu_node: None,
        status: None,
        labels: None,
        counts: Counts::new(),
    };
    let (mut objects, mut failed) = (Objects::new(shared), false);
    let mut admitting = Admitting::default();
    loop {
        let due = shared.read(|state| state.observed.count.next_change());
        let due = due.into_iter().chain(admitting.next_expiry()).min();
        tokio::select! {
            Some(policy) = policies.next() => objects.hear_policy(shared, policy),
            Some(node) = nodes.next() => publisher.node = node,
            Some(gpu_node) = gpu_nodes.next() => {
                objects.hear_gpu_node(shared, gpu_node.as_ref(), &mut admitting);
                publisher.gpu_node = gpu_node;
            }
            _ = changes.changed() => {}
            () = sleep(RETRY), if failed => {}
            () = sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {}
        }
        // A share may be granted on the strength of the count, so no news of it may lie unread.
        while let Some(Some(node)) = nodes.next().now_or_never() {
            publisher.observe_count(shared);
            publisher.node = node;
        }
        publisher.observe_count(shared);
        admitting.expire(shared);
        let (Some((policy, generation)), Some(node)) = (objects.policy(), &publisher.node) else {
            continue;
        };
        shared.set(|state| &mut state.observed.node_uid, node.uid().unwrap_or_default());
        let settings = Settings { policy, generation, labels: node.labels().clone() };
        shared.set(|state| &mut state.desired.settings, Some(settings));
        let outcome = publisher.reconcile(shared).await;
        failed = outcome.is_err();
        match outcome {
            Ok(false) => continue,
            Ok(true) => {}
            Err(error) => tracing::warn!("cannot publish this node's GPUs: {}", error_text(&error)),
        }
        sleep(BETWEEN_WRITES).await;
    }
}

/// Once the agent has gone, the kubelet fails each new GPU pod, yet takes up to 10 s to tell the scheduler.
pub(crate) async fn withdraw(shared: &Shared) {
    shared.update(|state| state.desired.is_stopping = true);
    sleep(LAST_BINDINGS).await;
}

impl Publisher {
    fn observe_count(&self, shared: &Shared) {
        let count = self.node.as_ref().and_then(|node| resources::allocatable(node, GPU_RESOURCE));
        let count = count.unwrap_or(0).try_into().unwrap_or(u32::MAX);
        shared.update_if(|state| state.observe_count(count, Instant::now()));
    }

    /// Tells whether it wrote anything.
    async fn reconcile(&mut self, shared: &Shared) -> kube::Result<bool> {
        let Some(node) = self.node.clone() else { return Ok(false) };
        // One reading serves all writes, so that the Node and the GpuNode agree.
        let mut reading = None;
        shared.update_if(|state| {
            let changes = self.changes(state, &node);
            // A higher count holds from before its write, or a share could take the card meanwhile.
            let raised = changes.resources.as_ref().and_then(resources::count_in);
            let raised = raised
                .filter(|&count| Some(count.into()) > resources::allocatable(&node, GPU_RESOURCE));
            // The webhook gives a share a whole card, for life, where the status says that no card takes shares.
            let status = (!state.awaits_dra_features()).then(|| state.plan.status.clone());
            reading = Some((state.desired.is_leaving, changes, status));
            raised.is_some_and(|count| state.observe_count(count, Instant::now()))
        });
        let Some((is_leaving, changes, status)) = reading else { return Ok(false) };
        // The uninstall tidies the Node, and deletes the GpuNode.
        let mut wrote = !is_leaving && self.describe(changes, &node).await?;
        self.observe_count(shared);
        let (name, gpu_nodes) =
            (node.name_any(), Api::<DeserializeGuard<GpuNode>>::all(self.client.clone()));
        let params = PatchParams::apply(AGENT_MANAGER).force();

        // Owned by the Node, so that it goes when the Node goes.
        let owners = Vec::from_iter(node.owner_ref(&()));
        match &self.gpu_node {
            _ if is_leaving => {}
            None => {
                self.gpu_node =
                    Some(DeserializeGuard(Ok(self.create_gpu_node(shared, &node).await?)));
                wrote = true;
            }
            Some(found) if found.owner_references().iter().any(|it| owners.contains(it)) => {}
            Some(_) => {
                let patch = apply::<GpuNode>(
                    json!({ "metadata": { "name": name, "ownerReferences": owners }, "spec": {} }),
                );
                (self.gpu_node, wrote) =
                    (Some(gpu_nodes.patch(&name, &params, &patch).await?), true);
            }
        }

        let Some(status) = status else { return Ok(wrote) };
        let status = Some(status.convert());
        let stands = |found: &DeserializeGuard<GpuNode>| {
            *found.0.as_ref().map_or(&self.status, |found| &found.status) == status
        };
        if !self.gpu_node.as_ref().is_none_or(stands) {
            let patch = apply::<GpuNode>(json!({ "status": status }));
            self.gpu_node = Some(gpu_nodes.patch_status(&name, &params, &patch).await?);
            (self.status, wrote) = (status, true);
        }
        Ok(wrote)
    }

    /// The spec is the one that the agent last knew, so that a deletion offers no isolated card.
    async fn create_gpu_node(&self, shared: &Shared, node: &Node) -> kube::Result<GpuNode> {
        let spec = shared.read(|state| GpuNodeSpec {
            isolated: state.checkpoint.health.isolated.clone().convert(),
            driver: state.checkpoint.driver_order.clone(),
            ..GpuNodeSpec::default()
        });
        let mut gpu_node = GpuNode::new(&node.name_any(), spec);
        gpu_node.owner_references_mut().extend(node.owner_ref(&()));
        let created =
            Api::all(self.client.clone()).create(&PostParams::default(), &gpu_node).await?;
        if let count @ 1.. = gpu_node.spec.isolated.len() {
            let message = format!(
                "the GpuNode was deleted; it has been made again, and its {count} isolated card(s) stay so"
            );
            tracing::warn!("{message}");
            _ = Notice::warning(None, "GpuNodeRestored", message)
                .post(&self.client, AGENT_MANAGER, &node.name_any())
                .await;
        }
        Ok(created)
    }

    fn changes(&self, state: &NodeState, node: &Node) -> NodeChanges {
        let (now, counts) = (Timestamp::now(), resources::counts(state));
        // Beside another plugin runs another labeller.
        let labels = if state.stands_back() {
            Labels::new()
        } else {
            let mut labels = state.labels(&state.checkpoint.policy.offering);
            labels.extend(state.layout_state().map(|it| (layout::STATE_LABEL.into(), it.into())));
            labels
        };
        // The watch lags behind our writes. With its time stamp, each write would call for the next.
        let before = self.labels.as_ref().unwrap_or(node.labels());
        let labels = labels::stamped(labels, before, now.as_second());
        let are_set =
            self.labels.as_ref() == Some(&labels) && labels::holds(node.labels(), &labels);

        NodeChanges {
            resources: resources::patch(state, node, &counts, &self.counts),
            counts,
            labels: (!are_set).then_some(labels),
            conditions: conditions::changed(state, &node.status.conditions, now),
        }
    }

    async fn describe(&mut self, changes: NodeChanges, node: &Node) -> kube::Result<bool> {
        let (name, nodes) = (node.name_any(), Api::<Node>::all(self.client.clone()));
        let params = PatchParams::apply(AGENT_MANAGER).force();
        let NodeChanges { resources, counts, labels, conditions } = changes;
        let writes = resources.is_some() || labels.is_some() || conditions.is_some();

        // The resources go first, since until the Node shows a withdrawn card, pods are bound to it and fail.
        if let Some(status) = resources {
            let patch = Patch::Merge(json!({ "status": status }));
            self.node = Some(nodes.patch_status(&name, &PatchParams::default(), &patch).await?);
        }
        self.counts = counts;
        if let Some(labels) = labels {
            let patch = apply::<Node>(json!({ "metadata": { "name": name, "labels": labels } }));
            self.node = Some(nodes.patch(&name, &params, &patch).await?);
            self.labels = Some(labels);
        }
        if let Some(conditions) = conditions {
            let patch = apply::<Node>(json!({ "status": { "conditions": conditions } }));
            self.node = Some(nodes.patch_status(&name, &params, &patch).await?);
        }
        Ok(writes)
    }
}

fn apply<K: Resource<DynamicType = ()>>(mut fields: Value) -> Patch<Value> {
    fields["apiVersion"] = K::api_version(&()).into();
    fields["kind"] = K::kind(&()).into();
    Patch::Apply(fields)
}
