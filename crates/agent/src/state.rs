//! All that the agent knows, in one value that its tasks watch.

mod installation;
mod offers;

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use gpuyard_api::{gpu_node::Via, gpu_policy::GpuPolicySpec};
use gpuyard_core::{
    driver::resources::DriverResources,
    health::{Action, Fault, Order, Stage},
    model::{
        allocation::Grant,
        cause::{self, Cause, Finding},
        device::AdvertisedDevice,
        gpu::Gpu,
        pci::PciCard,
        policy::{Labels, Offering},
    },
    node::{checkpoint::Checkpoint, checks, labels},
    request::PodRequest,
    scheduling::allocate::settle,
};
use gpuyard_host::installer::Survey;
use tokio::sync::watch;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct State {
    pub(crate) ledger: Checkpoint,
    pub(crate) cards: Vec<PciCard>,
    /// Absent until the driver has been examined.
    pub(crate) supply: Option<Result<DriverResources, Finding>>,
    /// The node's pods that have not ended, once the API server has listed them.
    pub(crate) residents: Option<Vec<RunningPod>>,
    /// Whether the kubelet has told who holds whole cards.
    pub(crate) knows_whole_grants: bool,
    /// Devices that the kubelet has been given, and may not list yet, with their cards.
    pub(crate) just_allocated: BTreeMap<AdvertisedDevice, (String, Instant)>,
    /// By card, what the kubelet is told of it.
    listings: BTreeMap<String, Vec<AdvertisedDevice>>,
    /// Absent until the API server has told it all.
    pub(crate) briefing: Option<Arc<Briefing>>,
    pub(crate) pool: Option<String>,
    /// The machine's model.
    pub(crate) machine: Option<String>,
    pub(crate) survey: Survey,
    /// The recipe of a driver pod that has failed, and how.
    pub(crate) driver_failure: Option<(String, String)>,
    /// The UIDs of pods that are to be evicted for holding more than their shares.
    pub(crate) overruns: BTreeSet<String>,
    /// gpuyard is being uninstalled, and whether that has been called off since.
    pub(crate) is_leaving: bool,
    pub(crate) is_recalled: bool,
    pub(crate) farewell: Option<String>,
    /// This agent is about to end.
    pub(crate) is_stopping: bool,
    /// The grants and the faults that are on disk.
    pub(crate) saved_grants: Vec<Grant>,
    pub(crate) saved_faults: BTreeMap<String, Fault>,
    /// How shares reach containers. Absent until the runtime has been examined.
    pub(crate) via: Option<Result<Via, String>>,
    /// Whether the policy lets this node share. Absent until both have been seen.
    pub(crate) is_selected: Option<bool>,
    /// The resources whose device lists the kubelet is listening to.
    pub(crate) registered: BTreeSet<String>,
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
pub(crate) struct Briefing {
    pub(crate) policy: GpuPolicySpec,
    pub(crate) generation: Option<i64>,
    pub(crate) labels: Labels,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct RunningPod {
    pub(crate) tenant: PodRequest,
    /// Some of its containers are yet to be made.
    pub(crate) is_pending: bool,
    /// Of its containers, by the runtime's ids.
    pub(crate) names: BTreeMap<String, String>,
}

impl State {
    pub(crate) fn gpus(&self) -> &[Gpu] {
        self.ledger.inventory.as_ref().map_or(&[], |inventory| &inventory.gpus)
    }

    pub(crate) fn objection(&self, gpu: &Gpu) -> Option<Finding> {
        self.ledger.health.objection(&gpu.uuid, &gpu.label()).or_else(|| {
            let faulty = self.gpus().iter().filter(|other| self.awaits_reset(other));
            let mut faulty = faulty.filter(|other| self.reset_peers(other).contains(&gpu));
            let (own, other) = (gpu.label(), faulty.next()?.index);
            Some(
                cause::GPU_AWAITS_PEER_RESET
                    .found(format!("{own} is to be reset together with GPU {other}")),
            )
        })
    }

    pub(crate) fn reset_peers(&self, gpu: &Gpu) -> Vec<&Gpu> {
        self.ledger
            .inventory
            .as_ref()
            .map(|inventory| inventory.reset_peers(gpu))
            .unwrap_or_default()
    }

    /// Its peers are held back only then, since under `Isolate` they would be for ever.
    fn awaits_reset(&self, gpu: &Gpu) -> bool {
        let Some(fault) = self.ledger.health.faults.get(&gpu.uuid) else { return false };
        let is_ordered = |order: &Order| order.action == Action::Reset && fault.is_due(order);
        match fault.stage {
            Stage::Isolated if self.orders.get(&gpu.uuid).is_some_and(is_ordered) => true,
            Stage::Isolated => {
                !self.is_excluded(gpu)
                    && fault.action(self.ledger.policy.health.remediation) == Some(Action::Reset)
            }
            stage => stage == Stage::Resetting,
        }
    }

    /// Whether it is known which cards can be offered.
    pub(crate) fn is_examined(&self) -> bool {
        self.supply.as_ref().is_some_and(|supply| supply.is_err() || self.ledger.health.is_examined)
    }

    /// Whether the cards are left to another plugin, or to nobody.
    pub(crate) fn stands_back(&self) -> bool {
        self.is_leaving || self.ledger.rival.is_some()
    }

    pub(crate) fn labels(&self, offering: &Offering) -> Labels {
        labels::node_labels(
            &self.cards,
            self.ledger.inventory.as_ref(),
            self.machine.as_deref(),
            offering,
        )
    }

    /// How new shares are applied, or why none are taken. Absent while that is not known.
    pub(crate) fn sharing(&self) -> Option<Result<Via, Finding>> {
        Some(match (self.is_selected?, self.via.clone()?) {
            (false, _) => Err(cause::SHARING_NOT_SELECTED
                .found("this node lacks the labels of the GpuPolicy's sharing.nodeSelector")),
            (_, via) => via.map_err(|evidence| cause::SHARING_UNAVAILABLE.found(evidence)),
        })
    }

    pub(crate) fn tenants(&self) -> impl Iterator<Item = &PodRequest> {
        self.residents.iter().flatten().map(|resident| &resident.tenant)
    }

    /// Works out all that follows from the rest.
    fn settle(&mut self) {
        self.choose_policy();
        self.list();
        if self.settle_shares() {
            self.list();
        }
    }

    fn choose_policy(&mut self) {
        let Some(Briefing { policy, labels, .. }) = self.briefing.as_deref() else { return };
        // A pool's own settings change labels such as the product, which must not take the node out of it.
        let plain = LazyCell::new(|| {
            labels.clone().into_iter().chain(self.labels(&Offering::default())).collect()
        });
        let pool = policy.pools.iter().find(|pool| labels::holds(&plain, &pool.node_selector));
        let is_selected = labels::holds(labels, &policy.sharing.node_selector);
        self.pool = pool.map(|pool| pool.name.clone());
        (self.ledger.policy, self.is_selected) =
            (policy.for_pool(self.pool.as_deref()), Some(is_selected));
    }

    /// Ends the shares of pods that have gone, and grants those of new ones that fit. Tells of a change.
    fn settle_shares(&mut self) -> bool {
        if self.residents.is_none() {
            return false;
        }
        let takes_shares = self.knows_whole_grants && self.is_selected == Some(true);
        let cards =
            self.gpus().iter().filter(|_| takes_shares).flat_map(|gpu| self.card(gpu).rooms());
        let just_allocated = Vec::from_iter(
            self.just_allocated.iter().map(|(listing, (card, _))| (&**card, listing)),
        );
        let books = settle(
            cards.collect(),
            &self.ledger.grants,
            &just_allocated,
            &Vec::from_iter(self.tenants()),
        );
        let is_changed = !books.shares.iter().eq(self
            .ledger
            .grants
            .iter()
            .filter(|grant| grant.share.is_some()));
        self.ledger.record_shares(books.shares);
        is_changed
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
                checks::shortcomings(supply, inventory, &self.ledger.policy)
            }
            _ => Vec::new(),
        };
        findings.extend(self.installation_finding());
        findings.extend(self.ledger.rival.iter().map(|socket| {
            cause::ANOTHER_DEVICE_PLUGIN
                .found(format!("{socket} serves this node's GPUs to the kubelet"))
        }));
        findings.extend(self.reports.values().cloned());
        findings.extend(self.sharing().and_then(Result::err));
        findings
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Shared(watch::Sender<State>);

impl Shared {
    pub(crate) fn new(mut ledger: Checkpoint, machine: Option<String>) -> Self {
        ledger.migrate();
        Self(watch::Sender::new(State {
            saved_grants: ledger.grants.clone(),
            ledger,
            machine,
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
