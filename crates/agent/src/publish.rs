//! The agent's conversation with the API server: the policy in; labels, conditions and the
//! `GpuNode` out. It writes only when what stands there is wrong.

mod resources;
mod views;

use std::{convert::Infallible, pin::pin, time::Duration};

use futures::StreamExt;
use gpuyard_api::{
    gpu_node::GpuNode,
    gpu_policy::{self, GpuPolicy},
};
use gpuyard_core::{
    labels::{self, Labels},
    policy::NodePolicy,
};
use gpuyard_host::kernel;
use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use self::resources::WholeCards;
use crate::{
    Config,
    state::{Shared, State},
    watch,
};

const RETRY: Duration = Duration::from_secs(2);
/// Bounds the damage if something else keeps undoing our writes.
const BETWEEN_WRITES: Duration = Duration::from_millis(50);

struct Publisher {
    client: Client,
    machine: Option<String>,
    pod_uid: String,
    node: Option<Node>,
    gpu_node: Option<GpuNode>,
    /// What we last applied. Only an apply takes away the labels that have gone from it.
    labels: Option<Labels>,
    /// The whole cards that we last saw fit to tell the scheduler of.
    whole_cards: Option<WholeCards>,
}

pub(crate) async fn run(client: Client, config: &Config, shared: &Shared) -> Infallible {
    let mut changes = shared.subscribe();
    let mut policies = pin!(watch::object::<GpuPolicy>(&client, gpu_policy::NAME));
    let mut nodes = pin!(watch::object::<Node>(&client, &config.node_name));
    let mut gpu_nodes = pin!(watch::object::<GpuNode>(&client, &config.node_name));
    let machine = kernel::product_name(&config.root);
    let mut publisher = Publisher {
        client,
        machine,
        pod_uid: config.pod_uid.clone(),
        node: None,
        gpu_node: None,
        labels: None,
        whole_cards: None,
    };
    let (mut has_policy, mut failed) = (false, false);
    loop {
        tokio::select! {
            Some(policy) = policies.next() => shared.update(|state| {
                let spec = policy.map(|policy| policy.spec).unwrap_or_default();
                state.ledger.policy = NodePolicy { extra_devices: spec.extra_devices, sharing: spec.sharing, health: spec.health };
                has_policy = true;
            }),
            Some(node) = nodes.next() => publisher.node = node,
            Some(gpu_node) = gpu_nodes.next() => {
                if let Some(GpuNode { spec, .. }) = gpu_node.clone() {
                    shared.update(|state| (state.ledger.health.isolated, state.orders) = (spec.isolated, spec.orders));
                }
                publisher.gpu_node = gpu_node;
            }
            _ = changes.changed() => {}
            () = sleep(RETRY), if failed => {}
        }
        if let Some(node) = publisher.node.as_ref().filter(|_| has_policy) {
            shared.update(|state| {
                state.is_selected =
                    Some(labels::holds(node.labels(), &state.ledger.policy.sharing.node_selector))
            });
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

impl Publisher {
    /// Tells whether it wrote anything.
    async fn reconcile(&mut self, state: &State) -> kube::Result<bool> {
        let Some(node) = self.node.clone() else { return Ok(false) };
        let name = node.name_any();
        let (nodes, gpu_nodes) =
            (Api::<Node>::all(self.client.clone()), Api::<GpuNode>::all(self.client.clone()));
        let params = PatchParams::apply("gpuyard-agent").force();
        let (now, mut wrote) = (Timestamp::now(), false);

        // First, since until the Node shows a withdrawn card, pods are bound to it and fail.
        let whole_cards = WholeCards::of(state);
        if let Some(status) = resources::patch(state, &node, whole_cards, self.whole_cards) {
            let patch = Patch::Merge(json!({ "status": status }));
            (self.node, wrote) =
                (Some(nodes.patch_status(&name, &PatchParams::default(), &patch).await?), true);
        }
        self.whole_cards = whole_cards;

        let labels = labels::node_labels(
            &state.cards,
            state.ledger.inventory.as_ref(),
            self.machine.as_deref(),
        );
        let labels = labels::stamped(labels, node.labels(), now.as_second());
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

        // Owned by the Node, so that it goes when the Node goes.
        let owners = Vec::from_iter(node.owner_ref(&()));
        if self.gpu_node.as_ref().is_none_or(|gpu_node| {
            !gpu_node.owner_references().iter().any(|owner| owners.contains(owner))
        }) {
            let patch = apply::<GpuNode>(
                json!({ "metadata": { "name": name, "ownerReferences": owners }, "spec": {} }),
            );
            (self.gpu_node, wrote) = (Some(gpu_nodes.patch(&name, &params, &patch).await?), true);
        }
        let status = views::status(state, &self.pod_uid);
        if self.gpu_node.as_ref().and_then(|gpu_node| gpu_node.status.as_ref()) != Some(&status) {
            let patch = apply::<GpuNode>(json!({ "status": status }));
            (self.gpu_node, wrote) =
                (Some(gpu_nodes.patch_status(&name, &params, &patch).await?), true);
        }
        Ok(wrote)
    }
}

fn apply<K: Resource<DynamicType = ()>>(mut fields: Value) -> Patch<Value> {
    fields["apiVersion"] = K::api_version(&()).into();
    fields["kind"] = K::kind(&()).into();
    Patch::Apply(fields)
}
