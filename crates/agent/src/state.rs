//! All that the agent knows, in one value that its tasks watch.

use std::collections::BTreeMap;

use gpuyard_core::{
    cause::{Cause, Finding},
    diagnose,
    edits::Supply,
    gpu::Gpu,
    ledger::{Ledger, Offer},
    pci::PciCard,
};
use tokio::sync::watch;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct State {
    pub(crate) ledger: Ledger,
    pub(crate) cards: Vec<PciCard>,
    /// Absent until the driver has been examined.
    pub(crate) supply: Option<Result<Supply, Finding>>,
    /// Troubles beside the driver's, by cause.
    reports: BTreeMap<&'static str, Finding>,
}

impl State {
    pub(crate) fn gpus(&self) -> &[Gpu] {
        self.ledger.inventory.as_ref().map_or(&[], |inventory| &inventory.gpus)
    }

    pub(crate) fn offer(&self, gpu: &Gpu) -> Option<Offer> {
        diagnose::offer(self.supply.as_ref()?.as_ref().ok()?, gpu).ok()
    }

    pub(crate) fn numa_node(&self, gpu: &Gpu) -> Option<u32> {
        self.cards.iter().find(|card| card.address == gpu.pci)?.numa_node
    }

    pub(crate) fn findings(&self) -> Vec<Finding> {
        let mut findings = match (&self.supply, &self.ledger.inventory) {
            (Some(Err(finding)), _) => vec![finding.clone()],
            (Some(Ok(supply)), Some(inventory)) => {
                diagnose::shortcomings(supply, inventory, &self.ledger.policy)
            }
            _ => Vec::new(),
        };
        findings.extend(self.reports.values().cloned());
        findings
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Shared(watch::Sender<State>);

impl Shared {
    pub(crate) fn new(ledger: Ledger) -> Self {
        Self(watch::Sender::new(State { ledger, ..State::default() }))
    }

    pub(crate) fn read<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.0.borrow())
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<State> {
        self.0.subscribe()
    }

    /// Wakes the watchers only if something changed, and logs each finding as it comes and goes.
    pub(crate) fn update(&self, change: impl FnOnce(&mut State)) {
        self.0.send_if_modified(|state| {
            let before = state.clone();
            change(state);
            if *state == before {
                return false;
            }
            let (old, new) = (before.findings(), state.findings());
            for finding in new.iter().filter(|finding| !old.contains(finding)) {
                tracing::warn!("{finding}");
            }
            for finding in old.iter().filter(|old| new.iter().all(|new| new.cause != old.cause)) {
                tracing::info!("resolved: {}", finding.cause);
            }
            true
        });
    }

    /// Raises a cause, or with no evidence, withdraws it.
    pub(crate) fn report(&self, cause: &Cause, evidence: Option<String>) {
        self.update(|state| match evidence {
            Some(evidence) => _ = state.reports.insert(cause.id, cause.found(evidence)),
            None => _ = state.reports.remove(cause.id),
        });
    }
}

/// Waits for a state that satisfies `wanted`.
pub(crate) async fn until(
    changes: &mut watch::Receiver<State>,
    wanted: impl FnMut(&State) -> bool,
) -> watch::Ref<'_, State> {
    changes.wait_for(wanted).await.expect("every task holds the sender")
}
