//! What an admin asks of one card, written into its `GpuNode` with the caller's kubeconfig.

use anyhow::{Context, Result, bail, ensure};
use gpuyard_api::gpu_node::{Card, GpuNode};
use gpuyard_core::health::{Action, RepairAction, Stage};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

pub enum Change {
    /// With the reason.
    Isolate(String),
    Release,
    Reset,
}

/// `gpu` is an index, a UUID or its start. Returns what will happen.
pub fn ask(node: &str, gpu: &str, wanted: &Change) -> Result<String> {
    crate::block_on(async {
        let gpu_nodes = Api::<GpuNode>::all(crate::connect().await?);
        let found = gpu_nodes.get_opt(node).await.context("cannot read GpuNodes")?;
        let found = found.with_context(|| {
            format!("there is no GPU node {node}; `kubectl get gpunodes` lists them")
        })?;
        let card = find(&found, gpu)?;
        let (spec, outcome) = change(&found, card, wanted)
            .with_context(|| format!("GPU {} of {node}", card.index))?;
        let patch = Patch::Merge(json!({ "spec": spec }));
        gpu_nodes
            .patch(node, &PatchParams::default(), &patch)
            .await
            .context("cannot change the GpuNode")?;
        Ok(format!("GPU {} ({}) of {node} {outcome}", card.index, card.uuid))
    })
}

fn find<'a>(node: &'a GpuNode, gpu: &str) -> Result<&'a Card> {
    let (cards, name) = (node.status.iter().flat_map(|status| &status.cards), gpu.to_lowercase());
    let answers = |card: &&Card| {
        card.index.to_string() == name
            || (name.len() > 4 && card.uuid.to_lowercase().starts_with(&name))
    };
    let [card] = Vec::from_iter(cards.clone().filter(answers))[..] else {
        let known = Vec::from_iter(cards.map(|card| format!("{} ({})", card.index, card.uuid)));
        bail!("{gpu:?} names no single card of this node, which has {}", known.join(", "));
    };
    Ok(card)
}

fn change(node: &GpuNode, card: &Card, wanted: &Change) -> Result<(Value, &'static str)> {
    let uuid = &card.uuid;
    Ok(match (wanted, &card.fault) {
        (Change::Isolate(reason), _) => (
            json!({ "isolated": { uuid: reason } }),
            "gets no new pods; those that it has keep running",
        ),
        (Change::Release, None) if !node.spec.isolated.contains_key(uuid) => {
            (json!({}), "is not isolated")
        }
        (Change::Release, fault) => {
            let order = fault.as_ref().map(|fault| fault.order(Action::Release));
            (json!({ "isolated": { uuid: null }, "orders": { uuid: order } }), "is released")
        }
        (Change::Reset, None) => bail!("it has no fault to cure"),
        (Change::Reset, Some(fault)) => {
            ensure!(fault.stage == Stage::Isolated, "its cure is under way already");
            ensure!(
                fault.cure != RepairAction::Reboot,
                "a reset will not cure it; drain and reboot the node"
            );
            if let Some(grant) = node
                .status
                .iter()
                .flat_map(|status| &status.grants)
                .find(|grant| grant.card == *uuid || card.reset_with.contains(&grant.card))
            {
                let held = if grant.card == *uuid { "it" } else { "a card that is reset with it" };
                bail!(
                    "the pod {}/{} still holds {held}; delete or evict that first",
                    grant.namespace,
                    grant.pod
                );
            }
            (
                json!({ "orders": { uuid: fault.order(Action::Reset) } }),
                "will be reset, and returns if it then passes a self-test",
            )
        }
    })
}
