//! All that a node's agent knows: what it has observed, what is desired of it, and its checkpoint.

mod claims;
mod count;
mod dra;
mod installation;
mod kubelet;
mod mig;
mod owners;
mod plan;
mod repair;
mod reservations;
mod shares;

use std::collections::{BTreeMap, BTreeSet};

use super::{
    advertise,
    checkpoint::Checkpoint,
    labels,
    slice::{Counters, Shares},
    sockets::KubeletFolders,
    status::{CardStatus, NodeSpec, Via},
};
use crate::{
    driver::{installer::Survey, resources::DriverResources},
    health::{Fault, Order},
    model::{
        allocation::Allocation,
        cause::{self, Finding},
        device::AdvertisedDevice,
        gpu::Gpu,
        id::{PodUid, Uuid},
        mig::Partition,
        pci::PciCard,
        policy::{Labels, Offering, Policy},
        units::Mib,
    },
    request::{PodRequest, claim::ClaimUse},
};

pub use self::{
    claims::{ClaimName, ClaimSetup},
    count::WholeCount,
    kubelet::{AllocateError, RECORDED_WITHIN},
    mig::{MigStep, Reshaping},
    owners::ProcessOwner,
    plan::{Advertised, Plan},
    repair::RepairStep,
    reservations::Reservations,
    shares::ShareSetup,
};

/// After any change, [`Self::replan`] works out what follows.
#[derive(Debug, Clone, Default)]
pub struct NodeState {
    pub observed: Observed,
    pub desired: DesiredState,
    pub checkpoint: Checkpoint,
    pub plan: Plan,
}

/// What the agent has seen since it started.
#[derive(Debug, Clone, Default)]
pub struct Observed {
    /// The agent's own pod.
    pub agent: PodUid,
    /// Empty until the API server has told it.
    pub node_uid: String,
    pub machine: Machine,
    /// Absent until the driver has been examined.
    pub driver: Option<Result<DriverResources, Finding>>,
    /// How shares reach containers. Absent until the runtime has been examined.
    pub runtime: Option<Result<Via, Finding>>,
    pub kubelet: Kubelet,
    /// Absent until the API server has been asked, which only a node with DRA does.
    pub dra_shares: Option<Shares>,
    pub dra_counters: Counters,
    pub reshaping: Reshaping,
    /// The Node's allocatable `nvidia.com/gpu`.
    pub count: WholeCount,
    /// The node's pods that have not ended, once the API server has listed them.
    pub pods: Option<Vec<RunningPod>>,
    /// The recipe of a driver pod that has failed, and how.
    pub driver_failure: Option<(String, Finding)>,
    /// Only the cards that have warnings.
    pub warnings: BTreeMap<Uuid, CardWarnings>,
    /// The pods that are to be evicted for holding more than their shares.
    pub overruns: BTreeSet<PodUid>,
    /// When each idle pod was warned, in seconds since 1970.
    pub idle_pods: BTreeMap<PodUid, u64>,
    pub saved: Saved,
    /// The agent found no ledger, and no copy of it.
    pub has_lost_ledger: bool,
    /// Troubles beside the driver's, by cause.
    pub reports: BTreeMap<&'static str, Finding>,
    /// Set once the agent has undone its work: empty, or what went wrong.
    pub uninstall_report: Option<String>,
}

#[derive(Debug, Clone, Default)]
pub struct Machine {
    pub model: Option<String>,
    pub cards: Vec<PciCard>,
    pub survey: Survey,
}

#[derive(Debug, Clone, Default)]
pub struct Kubelet {
    /// Whether the kubelet has told who holds its devices.
    pub has_listed: bool,
    /// The last list lacks init containers, since the pods were not known.
    is_list_partial: bool,
    /// Why the kubelet cannot be asked, once that is more than a restart.
    pub trouble: Option<String>,
    pub folders: KubeletFolders,
    /// The devices that the kubelet has taken, and whose pods may not be known yet.
    handed_out: BTreeMap<Allocation, kubelet::HandOut>,
    /// The resources whose device lists the kubelet is listening to.
    pub registered: BTreeSet<String>,
    pub reservations: Reservations,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct RunningPod {
    pub request: PodRequest,
    /// Some of its containers are yet to be made.
    pub is_pending: bool,
    /// The kubelet has accepted it.
    pub is_admitted: bool,
    /// Another scheduler than gpuyard's has placed it.
    pub is_foreign: bool,
    /// Its owner wants it evicted from a faulty card.
    pub evicts_on_fault: bool,
    pub is_reservation: bool,
    pub is_terminating: bool,
    /// When the kubelet accepted it, in seconds since 1970.
    pub started: Option<u64>,
    pub labels: Labels,
    /// Its containers' names, by the runtime's ids.
    pub names: BTreeMap<String, String>,
    pub claims: Vec<ClaimUse>,
}

#[derive(Debug, Clone, Default)]
pub struct CardWarnings {
    pub findings: Vec<Finding>,
    /// What processes outside all allocations hold.
    pub foreign: Option<Mib>,
}

/// What the ledger on disk has.
#[derive(Debug, Clone, Default)]
pub struct Saved {
    pub allocations: Vec<Allocation>,
    pub faults: BTreeMap<Uuid, Fault>,
    pub made: BTreeMap<Uuid, BTreeSet<Partition>>,
}

/// What the admin, the controller and the agent's own process want.
#[derive(Debug, Clone, Default)]
pub struct DesiredState {
    /// Absent until the API server has told it all.
    pub settings: Option<Settings>,
    pub orders: BTreeMap<Uuid, Order>,
    /// The generation of the `GpuNode`'s spec.
    pub generation: Option<i64>,
    /// The pods that need the placeholder until the kubelet has admitted them.
    pub admitting: BTreeSet<PodUid>,
    /// gpuyard is being uninstalled.
    pub is_leaving: bool,
    /// The uninstall has been called off since.
    pub is_recalled: bool,
    /// This agent is about to end.
    pub is_stopping: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Settings {
    pub policy: Policy,
    pub generation: Option<i64>,
    /// The Node's labels, by which pools and the sharing selector choose it.
    pub labels: Labels,
}

impl Saved {
    pub fn of(checkpoint: &Checkpoint) -> Self {
        Self {
            allocations: checkpoint.allocations.clone(),
            faults: checkpoint.health.faults.clone(),
            made: checkpoint.made.clone(),
        }
    }
}

impl NodeState {
    pub fn new(checkpoint: Checkpoint) -> Self {
        let saved = Saved { faults: BTreeMap::new(), ..Saved::of(&checkpoint) };
        Self { observed: Observed { saved, ..Observed::default() }, checkpoint, ..Self::default() }
    }

    /// `published` is what the `GpuNode` had of the allocations.
    pub fn obey(
        &mut self,
        NodeSpec { isolated, orders, driver, .. }: NodeSpec,
        published: Vec<Allocation>,
    ) {
        (self.checkpoint.health.isolated, self.checkpoint.driver_order) = (isolated, driver);
        self.desired.orders = orders;
        // The ledger may have been lost. Unlike the pods' folders, this also has the shares that are yet to start.
        if self.desired.settings.is_none() {
            self.checkpoint.recover_shares(published);
        }
    }

    /// Takes back from the `GpuNode` the faults that a lost ledger had.
    pub fn recover_faults(&mut self, published: Vec<CardStatus>) {
        if std::mem::take(&mut self.observed.has_lost_ledger) {
            self.checkpoint.recover_faults(
                published.into_iter().filter_map(|card| Some((card.uuid, card.fault?))),
            );
        }
    }

    pub fn gpus(&self) -> &[Gpu] {
        self.checkpoint.inventory.as_ref().map_or(&[], |inventory| &inventory.gpus)
    }

    pub fn pods(&self) -> impl Iterator<Item = &PodRequest> {
        self.observed.pods.iter().flatten().map(|pod| &pod.request)
    }

    /// Nothing unless the driver works.
    pub fn resources(&self) -> Option<&DriverResources> {
        self.observed.driver.as_ref()?.as_ref().ok()
    }

    /// Whether it is known which cards can be offered.
    pub fn is_examined(&self) -> bool {
        self.observed
            .driver
            .as_ref()
            .is_some_and(|driver| driver.is_err() || self.checkpoint.health.is_examined)
    }

    /// Whether the cards are left to another plugin, or to nobody.
    pub fn stands_back(&self) -> bool {
        self.desired.is_leaving || self.checkpoint.other_plugin.is_some()
    }

    /// Whether the policy has a use for the card.
    fn is_wanted(&self, gpu: &Gpu) -> bool {
        !self.stands_back() && self.planned(gpu).is_ok()
    }

    /// What the policy wants listed of the card. Of one that makes instances on demand, that is the whole at most.
    fn planned(&self, gpu: &Gpu) -> Result<Vec<AdvertisedDevice>, Finding> {
        match self.on_demand(gpu) {
            Some(card) => {
                Ok(Vec::from_iter(card.may_be_whole.then(|| AdvertisedDevice::whole(&gpu.uuid))))
            }
            None => advertise::planned(gpu, self.gpus(), &self.checkpoint.policy.offering),
        }
    }

    pub fn takes_shares(&self, gpu: &Gpu) -> bool {
        self.on_demand(gpu).map_or_else(
            || self.checkpoint.policy.offering.takes_shares(gpu),
            |card| card.may_be_whole,
        )
    }

    fn is_excluded(&self, gpu: &Gpu) -> bool {
        self.stands_back() || self.checkpoint.policy.offering.excludes(gpu)
    }

    pub fn labels(&self, offering: &Offering) -> Labels {
        let Machine { cards, model, .. } = &self.observed.machine;
        labels::node_labels(cards, self.checkpoint.inventory.as_ref(), model.as_deref(), offering)
    }

    /// Whether the policy lets this node share. Absent while that is not known.
    pub fn is_selected(&self) -> Option<bool> {
        let Settings { policy, labels, .. } = self.desired.settings.as_ref()?;
        Some(labels::holds(labels, &policy.nodes.sharing.node_selector))
    }

    /// How new shares are applied, or why none are taken. Absent while that is not known.
    pub fn sharing(&self) -> Option<Result<Via, Finding>> {
        Some(match (self.is_selected()?, self.observed.runtime.clone()?) {
            (false, _) => Err(cause::SHARING_NOT_SELECTED
                .found("this node lacks the labels of the GpuPolicy's sharing.nodeSelector")),
            (true, via) => via,
        })
    }

    /// Why no share can be granted for now, even on a node that is set up for them.
    pub fn share_obstacle(&self) -> Option<Finding> {
        let Observed { kubelet, reports, .. } = &self.observed;
        let unlisted = (!kubelet.has_listed).then(|| {
            cause::SHARE_NOT_GRANTED.found("the kubelet has not told who holds the node's cards")
        });
        reports.get(cause::LEDGER_NOT_SAVED.id).cloned().or(unlisted)
    }
}
