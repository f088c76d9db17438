//! What an admin asks of one card, written into its `GpuNode` with the caller's kubeconfig.

use anyhow::{Context, Result, bail, ensure};
use gpuyard_api::gpu_node::GpuNode;
use gpuyard_core::{
    health::{Action, Fault, RepairAction, Stage},
    node::status::{CardStatus, NodeSpec, NodeStatus},
};
use gpuyard_formats::{Convert, v1alpha1};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::Target;

pub enum Change {
    /// Isolates the card, with the reason.
    Isolate(String),
    Release,
    Reset,
}

/// `gpu` is an index, a UUID or its start. Returns what will happen.
pub fn ask(target: &Target, node: &str, gpu: &str, wanted: &Change) -> Result<String> {
    crate::block_on(async {
        let gpu_nodes = Api::<GpuNode>::all(target.connect().await?);
        let found = gpu_nodes.get_opt(node).await.context("cannot read GpuNodes")?;
        let found = found.with_context(|| {
            format!("there is no GPU node {node}; `kubectl get gpunodes` lists them")
        })?;
        let status: NodeStatus = found.status.unwrap_or_default().convert();
        let card = find(&status, gpu)?;
        let (spec, outcome) = change(&found.spec.convert(), &status, card, wanted)
            .with_context(|| format!("GPU {} of {node}", card.index))?;
        let patch = Patch::Merge(json!({ "spec": spec }));
        gpu_nodes
            .patch(node, &PatchParams::default(), &patch)
            .await
            .context("cannot change the GpuNode")?;
        Ok(format!("GPU {} ({}) of {node} {outcome}", card.index, card.uuid))
    })
}

fn find<'a>(status: &'a NodeStatus, gpu: &str) -> Result<&'a CardStatus> {
    let (cards, name) = (status.cards.iter(), gpu.to_lowercase());
    let answers = |card: &&CardStatus| {
        card.index.to_string() == name
            || (name.len() > 4 && card.uuid.to_lowercase().starts_with(&name))
    };
    let [card] = Vec::from_iter(cards.clone().filter(answers))[..] else {
        let known = Vec::from_iter(cards.map(|card| format!("{} ({})", card.index, card.uuid)));
        bail!("{gpu:?} names no single card of this node, which has {}", known.join(", "));
    };
    Ok(card)
}

fn change(
    spec: &NodeSpec,
    status: &NodeStatus,
    card: &CardStatus,
    wanted: &Change,
) -> Result<(Value, &'static str)> {
    let uuid = &*card.uuid;
    let order = |fault: &Fault, action| -> v1alpha1::Order { fault.order(action).convert() };
    Ok(match (wanted, &card.fault) {
        (Change::Isolate(reason), _) => (
            json!({ "isolated": { uuid: reason } }),
            "gets no new pods; those that it has keep running",
        ),
        (Change::Release, None) if !spec.isolated.contains_key(uuid) => {
            (json!({}), "is not isolated")
        }
        (Change::Release, fault) => {
            let order = fault.as_ref().map(|fault| order(fault, Action::Release));
            (json!({ "isolated": { uuid: null }, "orders": { uuid: order } }), "is released")
        }
        (Change::Reset, None) => bail!("it has no fault to cure"),
        (Change::Reset, Some(fault)) => {
            ensure!(fault.stage == Stage::Isolated, "its cure is under way already");
            ensure!(
                fault.repair != RepairAction::Reboot,
                "a reset will not cure it; drain and reboot the node"
            );
            if let Some(allocation) = status.allocations.iter().find(|allocation| {
                allocation.card == card.uuid || card.reset_with.contains(&allocation.card)
            }) {
                let held = if allocation.card == card.uuid {
                    "it"
                } else {
                    "a card that is reset with it"
                };
                bail!(
                    "the pod {}/{} still holds {held}; delete or evict that first",
                    allocation.owner.namespace,
                    allocation.owner.pod
                );
            }
            (
                json!({ "orders": { uuid: order(fault, Action::Reset) } }),
                "will be reset, and returns if it then passes a self-test",
            )
        }
    })
}
