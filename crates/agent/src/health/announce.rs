//! Tells of each change in a card's health once, in events on the node and the card's pods.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
};

use gpuyard_api::notice::Notice;
use gpuyard_core::{health::RepairAction, model::id::Uuid, node::state::NodeState};

use crate::{Node, state};

#[derive(PartialEq)]
struct Told {
    /// What has been announced, by card: the cause, and for a fault, its repair and its failed tries.
    isolated: BTreeMap<Uuid, (String, Option<(RepairAction, u32)>)>,
    /// Cards and causes.
    warned: BTreeSet<(Uuid, String)>,
}

impl Told {
    fn of(state: &NodeState) -> Self {
        let isolated = state.gpus().iter().filter_map(|gpu| {
            let fault = state.checkpoint.health.faults.get(&gpu.uuid);
            Some((
                gpu.uuid.clone(),
                (
                    state.objection(gpu)?.cause,
                    fault.map(|fault| (fault.repair, fault.failed_tries)),
                ),
            ))
        });
        let warned = (state.observed.warnings.iter()).flat_map(|(card, warnings)| {
            warnings.findings.iter().map(|warning| (card.clone(), warning.cause.clone()))
        });
        Self { isolated: isolated.collect(), warned: warned.collect() }
    }
}

/// What the state holds at this call has been told by an earlier agent.
pub(crate) fn announce(node: &Node) -> impl Future<Output = Infallible> {
    let (mut told, mut changes) = (node.shared.read(Told::of), node.shared.subscribe());
    async move {
        loop {
            // The pods to tell are not known before that.
            let state = state::until(&mut changes, |state| {
                state.observed.pods.is_some() && Told::of(state) != told
            })
            .await;
            let before = std::mem::replace(&mut told, Told::of(&state));
            for gpu in state.gpus() {
                let warnings =
                    state.observed.warnings.get(&gpu.uuid).into_iter().flat_map(|it| &it.findings);
                for warning in warnings
                    .filter(|new| !before.warned.contains(&(gpu.uuid.clone(), new.cause.clone())))
                {
                    node.outbox.send(Notice::warning(None, "GpuWarning", warning));
                }
                if told.isolated.get(&gpu.uuid) == before.isolated.get(&gpu.uuid) {
                    continue;
                }
                let Some(finding) = state.objection(gpu) else {
                    node.outbox.send(Notice::news(
                        "GpuRestored",
                        format!("{} is not isolated any more", gpu.label()),
                    ));
                    continue;
                };
                node.outbox.send(Notice::warning(None, "GpuIsolated", &finding));
                let finding = finding.for_holder();
                for pod in state.holders(&gpu.uuid) {
                    node.outbox.send(Notice::warning(Some(&pod), "GpuIsolated", &finding));
                }
            }
        }
    }
}
