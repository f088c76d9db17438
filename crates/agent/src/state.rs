//! The one value in which the agent's tasks meet.

use gpuyard_core::{model::cause::Cause, node::state::NodeState};
use tokio::sync::watch;

#[derive(Debug, Clone)]
pub(crate) struct Shared(watch::Sender<NodeState>);

impl Shared {
    pub(crate) fn new(mut state: NodeState) -> Self {
        state.replan();
        Self(watch::Sender::new(state))
    }

    pub(crate) fn read<T>(&self, look: impl FnOnce(&NodeState) -> T) -> T {
        look(&self.0.borrow())
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<NodeState> {
        self.0.subscribe()
    }

    /// Plans anew and wakes the watchers if `change` tells of news. Logs each finding as it comes and goes.
    pub(crate) fn update_if(&self, change: impl FnOnce(&mut NodeState) -> bool) {
        self.0.send_if_modified(|state| {
            if !change(state) {
                return false;
            }
            let old = std::mem::take(&mut state.plan.status.findings);
            state.replan();
            let new = &state.plan.status.findings;
            for finding in new.iter().filter(|finding| !old.contains(finding)) {
                tracing::warn!("{finding}");
            }
            for finding in old.iter().filter(|old| new.iter().all(|new| new.cause != old.cause)) {
                tracing::info!("resolved: {}", finding.cause);
            }
            true
        });
    }

    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut NodeState) -> T) -> T {
        let mut result = None;
        self.update_if(|state| result.replace(change(state)).is_none());
        result.expect("the change is always made")
    }

    /// Sets a field, for what is observed again and again, and is mostly the same.
    pub(crate) fn set<T: PartialEq>(&self, field: fn(&mut NodeState) -> &mut T, value: T) {
        self.update_if(|state| std::mem::replace(field(state), value) != *field(state));
    }

    /// Raises a cause, or with no evidence, withdraws it.
    pub(crate) fn report(&self, cause: &Cause, evidence: Option<String>) {
        self.update_if(|state| match evidence.map(|evidence| cause.found(evidence)) {
            Some(new) => state.observed.reports.insert(cause.id, new.clone()) != Some(new),
            None => state.observed.reports.remove(cause.id).is_some(),
        });
    }
}

/// Waits for a state that satisfies `wanted`.
pub(crate) async fn until(
    changes: &mut watch::Receiver<NodeState>,
    wanted: impl FnMut(&NodeState) -> bool,
) -> watch::Ref<'_, NodeState> {
    changes.wait_for(wanted).await.expect("every task holds the sender")
}
