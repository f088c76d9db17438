//! What the agent takes from the `GpuPolicy` and its `GpuNode`. While one of them has gone or cannot
//! be read, what it last said stands: the defaults would offer cards that the admin keeps out.

use gpuyard_api::{
    gpu_node::GpuNode,
    gpu_policy::{self, GpuPolicy},
};
use gpuyard_core::{
    model::{
        cause,
        policy::{CardName, Policy},
    },
    node::status::NodeStatus,
};
use gpuyard_formats::Convert;
use kube::core::DeserializeGuard;

use super::admitting::Admitting;
use crate::state::Shared;

#[derive(Default)]
pub(super) struct Objects {
    /// The policy, with its generation while it stands in the API server.
    policy: Option<(Policy, Option<i64>)>,
    has_heard_of_gpu_node: bool,
    /// Whether the node has no ledger from before, and has read no policy since.
    has_no_record: bool,
    policy_error: Option<String>,
    gpu_node_error: Option<String>,
}

impl Objects {
    pub(super) fn new(shared: &Shared) -> Self {
        Self {
            has_no_record: shared.read(|state| state.observed.has_lost_ledger),
            ..Self::default()
        }
    }

    /// Nothing until the API server has told of both objects.
    pub(super) fn policy(&self) -> Option<(Policy, Option<i64>)> {
        self.policy.clone().filter(|_| self.has_heard_of_gpu_node)
    }

    pub(super) fn hear_policy(
        &mut self,
        shared: &Shared,
        new: Option<DeserializeGuard<GpuPolicy>>,
    ) {
        shared.update(|state| match new.as_ref().map(gpu_policy::is_leaving) {
            Some(true) => state.desired.is_leaving = true,
            Some(false) => state.desired.is_recalled = state.desired.is_leaving,
            None => {}
        });
        let recorded = || Policy {
            nodes: shared.read(|state| state.checkpoint.policy.clone()),
            ..Policy::default()
        };
        let mut last = self.policy.take().map_or_else(recorded, |(policy, _)| policy);
        // A cluster need not have a policy.
        let is_missed = new.is_none() && last != Policy::default();
        let evidence = "there is no GpuPolicy, so this node keeps the settings of the last one";
        shared.report(&cause::POLICY_MISSING, is_missed.then(|| evidence.into()));

        self.policy_error = error("GpuPolicy", new.as_ref());
        if self.policy_error.is_some() && self.has_no_record {
            // Nothing tells which cards the admin keeps out.
            last.nodes.offering.excluded_cards = vec![CardName::Text("all".into())];
        }
        self.has_no_record &= self.policy_error.is_some();
        let readable = new.and_then(|new| new.0.ok());
        self.policy = Some(
            readable.map_or((last, None), |new| (new.spec.convert(), new.metadata.generation)),
        );
        self.report(shared);
    }

    pub(super) fn hear_gpu_node(
        &mut self,
        shared: &Shared,
        new: Option<&DeserializeGuard<GpuNode>>,
        admitting: &mut Admitting,
    ) {
        if let Some(GpuNode { metadata, spec, status }) = new.and_then(|new| new.0.clone().ok()) {
            let (spec, status): (_, NodeStatus) =
                (spec.convert(), status.unwrap_or_default().convert());
            shared.update(|state| {
                admitting.hear(state, &spec);
                state.desired.generation = metadata.generation;
                state.obey(spec, status.allocations);
                state.recover_faults(status.cards);
            });
        }
        (self.has_heard_of_gpu_node, self.gpu_node_error) = (true, error("GpuNode", new));
        self.report(shared);
    }

    fn report(&self, shared: &Shared) {
        let evidence = self.policy_error.clone().or(self.gpu_node_error.clone());
        shared.report(&cause::OBJECT_UNREADABLE, evidence);
    }
}

fn error<K>(kind: &str, object: Option<&DeserializeGuard<K>>) -> Option<String> {
    Some(format!("the {kind} cannot be read: {}", object?.0.as_ref().err()?.error))
}
