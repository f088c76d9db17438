//! All that the agent knows, in one value that its tasks watch.

use std::{collections::BTreeMap, time::Instant};

use gpuyard_api::gpu_node::Via;
use gpuyard_core::{
    cause::{self, Cause, Finding},
    diagnose,
    edits::Supply,
    gpu::Gpu,
    health::{Fault, Order},
    ledger::{Grant, Ledger, Offer},
    pci::PciCard,
    placement::{
        books::{Tenant, settle},
        room::Card,
    },
};
use tokio::sync::watch;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct State {
    pub(crate) ledger: Ledger,
    pub(crate) cards: Vec<PciCard>,
    /// Absent until the driver has been examined.
    pub(crate) supply: Option<Result<Supply, Finding>>,
    /// The node's pods that have not ended, once the API server has listed them.
    pub(crate) residents: Option<Vec<Resident>>,
    /// Whether the kubelet has told who holds whole cards.
    pub(crate) knows_whole_grants: bool,
    /// Cards that the kubelet has been given, and may not list yet.
    pub(crate) just_allocated: BTreeMap<String, Instant>,
    /// The grants and the faults that are on disk.
    pub(crate) saved_grants: Vec<Grant>,
    pub(crate) saved_faults: BTreeMap<String, Fault>,
    /// How shares reach containers. Absent until the runtime has been examined.
    pub(crate) via: Option<Result<Via, String>>,
    /// Whether the policy lets this node share. Absent until both have been seen.
    pub(crate) is_selected: Option<bool>,
    /// Whether the kubelet is listening to the device list.
    pub(crate) is_registered: bool,
    /// By card, of those that have any.
    pub(crate) warnings: BTreeMap<String, Vec<Finding>>,
    /// By card, the MiB that processes outside all grants hold.
    pub(crate) foreign: BTreeMap<String, u64>,
    /// By card, from the `GpuNode`.
    pub(crate) orders: BTreeMap<String, Order>,
    /// Troubles beside the driver's, by cause.
    reports: BTreeMap<&'static str, Finding>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Resident {
    pub(crate) tenant: Tenant,
    /// Some of its containers are yet to be made.
    pub(crate) is_pending: bool,
    /// Of its containers, by the runtime's ids.
    pub(crate) names: BTreeMap<String, String>,
}

impl State {
    pub(crate) fn gpus(&self) -> &[Gpu] {
        self.ledger.inventory.as_ref().map_or(&[], |inventory| &inventory.gpus)
    }

    pub(crate) fn offer(&self, gpu: &Gpu) -> Option<Offer> {
        let offer = diagnose::offer(self.supply.as_ref()?.as_ref().ok()?, gpu).ok()?;
        (self.ledger.health.is_examined && self.objection(gpu).is_none()).then_some(())?;
        Some(if self.ledger.is_shared(&gpu.uuid) { Offer::Shared } else { offer })
    }

    pub(crate) fn objection(&self, gpu: &Gpu) -> Option<Finding> {
        self.ledger.health.objection(&gpu.uuid, &gpu.label())
    }

    /// Whether it is known which cards can be offered.
    pub(crate) fn is_examined(&self) -> bool {
        self.supply.as_ref().is_some_and(|supply| supply.is_err() || self.ledger.health.is_examined)
    }

    /// The cards that the kubelet is told of. One with shares is left out until it is empty.
    pub(crate) fn unshared(&self) -> impl Iterator<Item = &Gpu> {
        self.gpus().iter().filter(|gpu| !self.ledger.is_shared(&gpu.uuid))
    }

    /// How new shares are applied, or why none are taken. Absent while that is not known.
    pub(crate) fn sharing(&self) -> Option<Result<Via, Finding>> {
        Some(match (self.is_selected?, self.via.clone()?) {
            (false, _) => Err(cause::SHARING_NOT_SELECTED
                .found("this node lacks the labels of the GpuPolicy's sharing.nodeSelector")),
            (_, via) => via.map_err(|evidence| cause::SHARING_UNAVAILABLE.found(evidence)),
        })
    }

    pub(crate) fn tenants(&self) -> impl Iterator<Item = &Tenant> {
        self.residents.iter().flatten().map(|resident| &resident.tenant)
    }

    /// Ends the shares of pods that have gone, and grants those of new ones that fit.
    fn settle(&mut self) {
        if self.residents.is_none() {
            return;
        }
        let takes_shares = self.knows_whole_grants && self.is_selected == Some(true);
        let card = |gpu: &Gpu| {
            let foreign = self.foreign.get(&gpu.uuid).copied().unwrap_or(0);
            Card::new(&gpu.uuid, &gpu.name, gpu.sellable_mib())
                .offered(takes_shares && self.offer(gpu).is_some(), foreign)
        };
        let just_allocated: Vec<_> = self.just_allocated.keys().map(String::as_str).collect();
        let books = settle(
            self.gpus().iter().map(card).collect(),
            &self.ledger.grants,
            &just_allocated,
            &Vec::from_iter(self.tenants()),
        );
        self.ledger.record_shares(books.shares);
    }

    pub(crate) fn numa_node(&self, gpu: &Gpu) -> Option<u32> {
        self.cards.iter().find(|card| card.address == gpu.pci)?.numa_node
    }

    /// A broken driver first, unless it is only the cards' faults that break it.
    pub(crate) fn findings(&self) -> Vec<Finding> {
        let mut findings = self.node_findings();
        let at = usize::from(
            matches!(&self.supply, Some(Err(broken)) if broken.cause != cause::GPU_HARDWARE_INIT_FAILURE.id),
        );
        findings.splice(at..at, self.card_findings());
        findings
    }

    pub(crate) fn card_findings(&self) -> impl Iterator<Item = Finding> {
        let objections = self.gpus().iter().filter_map(|gpu| self.objection(gpu));
        let warnings = self.gpus().iter().filter_map(|gpu| self.warnings.get(&gpu.uuid));
        objections.chain(warnings.flatten().cloned())
    }

    pub(crate) fn node_findings(&self) -> Vec<Finding> {
        let mut findings = match (&self.supply, &self.ledger.inventory) {
            (Some(Err(finding)), _) => vec![finding.clone()],
            (Some(Ok(supply)), Some(inventory)) => {
                diagnose::shortcomings(supply, inventory, &self.ledger.policy)
            }
            _ => Vec::new(),
        };
        findings.extend(self.reports.values().cloned());
        findings.extend(self.sharing().and_then(Result::err));
        findings
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Shared(watch::Sender<State>);

impl Shared {
    pub(crate) fn new(ledger: Ledger) -> Self {
        Self(watch::Sender::new(State {
            saved_grants: ledger.grants.clone(),
            ledger,
            ..State::default()
        }))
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
            state.settle();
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
