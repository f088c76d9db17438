//! Which MIG mode and instances each card is to have, and the next step towards them.
//!
//! Each step follows from what the driver has just told, so none needs to know how far an earlier one got.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use anyhow::{Result, ensure};

use super::NodeState;
use crate::{
    model::{
        allocation::Allocation,
        cause::{self, Finding},
        gpu::{DeviceRef, Gpu},
        id::Uuid,
        mig::Partition,
        policy::MigStrategy,
    },
    node::{
        layout::{self, Layout},
        status::OnDemand,
    },
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum MigStep {
    SetMode(bool),
    /// Ampere changes its mode only then.
    Reset,
    /// Makes the GPU instance and its compute instance, or whichever is missing.
    Create(Partition),
    Destroy(Partition),
}

#[derive(Debug, Clone, Default)]
pub struct Reshaping {
    /// Whether the inventory is the driver's own, and not the ledger's.
    pub has_asked_driver: bool,
    /// The card on which a step is under way, of which the inventory is out of date.
    pub busy: Option<Uuid>,
    /// Why each card's last step has failed.
    pub failures: BTreeMap<Uuid, String>,
}

impl fmt::Display for MigStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SetMode(is_on) => write!(f, "turning MIG {}", if *is_on { "on" } else { "off" }),
            Self::Reset => write!(f, "resetting it for its new MIG mode"),
            Self::Create(partition) => write!(f, "making {partition}"),
            Self::Destroy(partition) => write!(f, "destroying {partition}"),
        }
    }
}

impl NodeState {
    fn layout(&self, gpu: &Gpu) -> Result<Option<Layout>> {
        let on_bus = self.observed.machine.cards.iter().find(|card| card.address == gpu.pci);
        let offering = &self.checkpoint.policy.offering;
        if self.is_excluded(gpu) || offering.is_named_unshared(gpu) {
            return Ok(None);
        }
        let layout = layout::of_card(&offering.mig, gpu, on_bus.map(|card| card.product))?;
        let is_offered = offering.dra || offering.mig_strategy != MigStrategy::None;
        ensure!(
            is_offered || layout.as_ref().is_none_or(|it| !it.is_enabled),
            "migStrategy is none, so no pod could have its instances"
        );
        Ok(layout)
    }

    fn unmet_layout(&self, gpu: &Gpu) -> Option<Layout> {
        self.layout(gpu).ok().flatten().filter(|layout| !layout.is_met_by(gpu))
    }

    /// Whether the card is withdrawn until it has its declared layout.
    pub(super) fn awaits_layout(&self, gpu: &Gpu) -> bool {
        !self.checkpoint.policy.offering.mig.dry_run && self.unmet_layout(gpu).is_some()
    }

    fn is_made(&self, gpu: &Gpu, partition: &Partition) -> bool {
        self.checkpoint.made.get(&gpu.uuid).is_some_and(|made| made.contains(partition))
    }

    /// Nothing for a card that has a layout, or only instances that somebody else has made. Those are offered as they are.
    pub fn on_demand(&self, gpu: &Gpu) -> Option<OnDemand> {
        let offering = &self.checkpoint.policy.offering;
        let is_able = offering.mig_strategy == MigStrategy::OnDemand
            && !gpu.mig.profiles.is_empty()
            && offering.may_divide(gpu)
            && (!offering.dra || self.can_publish_partitions())
            && (offering.mig.dry_run || !matches!(self.layout(gpu), Ok(Some(_))));
        is_able.then_some(())?;
        let all = gpu.mig.gpu_instances.iter().map(|it| it.partition);
        let foreign = Vec::from_iter(all.filter(|it| !self.is_made(gpu, it)));
        let is_static = !(foreign.is_empty() || self.checkpoint.made.contains_key(&gpu.uuid));
        let may_be_whole =
            !gpu.is_in_mig_mode() || (offering.mig.leave_for_whole_cards && foreign.is_empty());
        (!is_static).then(|| OnDemand { profiles: gpu.mig.profiles.clone(), foreign, may_be_whole })
    }

    /// An instance is the agent's own from its allocation until it is gone. Once a pod has got one of the card's
    /// instances as one that exists, the idle ones are like any that exists.
    pub(super) fn note_made_instances(&mut self) {
        let Reshaping { has_asked_driver, busy, .. } = &self.observed.reshaping;
        let mut made = self.checkpoint.made.clone();
        made.retain(|card, own| {
            let is_static = |it: &Allocation| it.device != it.card && it.partition().is_none();
            let gpu = self.gpus().iter().find(|gpu| gpu.uuid == *card);
            let gpu = gpu.filter(|gpu| !self.users_of(gpu).any(is_static));
            let exists = |it: &Partition| {
                gpu.is_some_and(|Gpu { mig, .. }| {
                    // With no profiles, the driver has not told.
                    mig.profiles.is_empty()
                        || mig.gpu_instances.iter().any(|other| other.partition == *it)
                })
            };
            let is_known = *has_asked_driver
                && self.desired.settings.is_some()
                && busy.as_ref() != Some(card)
                && (!self.is_dra() || self.observed.dra_shares.is_some());
            own.retain(|it| !is_known || exists(it));
            !own.is_empty()
        });
        for allocation in &self.checkpoint.allocations {
            if let Some(partition) = allocation.partition() {
                made.entry(allocation.card.clone()).or_default().insert(partition);
            }
        }
        self.checkpoint.made = made;
    }

    /// A claim that no pod uses any more is left out, since its slices may have been allocated anew.
    fn users_of(&self, gpu: &Gpu) -> impl Iterator<Item = &Allocation> + Clone {
        let all = self.checkpoint.allocations.iter().chain(self.observed.kubelet.handed_out.keys());
        all.filter(|it| it.card == gpu.uuid && it.pod_uid().is_none_or(|uid| !uid.is_empty()))
    }

    pub(super) fn next_mig_steps(&self) -> Vec<(Uuid, MigStep)> {
        let is_known = self.observed.reshaping.has_asked_driver
            && self.observed.kubelet.has_listed
            && self.observed.pods.is_some()
            && self.checkpoint.health.is_examined;
        let is_allowed =
            self.resources().is_some() && !self.stands_back() && !self.is_changing_driver();
        let sound = self
            .gpus()
            .iter()
            .filter(|gpu| is_known && is_allowed && self.objection(gpu).is_none());
        sound.filter_map(|gpu| Some((gpu.uuid.clone(), self.next_mig_step(gpu)?))).collect()
    }

    fn next_mig_step(&self, gpu: &Gpu) -> Option<MigStep> {
        let mut users = self.users_of(gpu);
        let wanted = BTreeSet::from_iter(users.clone().filter_map(Allocation::partition));
        if self.awaits_layout(gpu) && users.clone().next().is_none() {
            let Layout { is_enabled, partitions } = self.unmet_layout(gpu)?;
            return step_towards(gpu, is_enabled, &BTreeSet::from_iter(partitions), |_| true);
        }
        // An instance that the ledger does not know of would be left behind by a crash.
        let saved = self.observed.saved.made.get(&gpu.uuid);
        let is_recorded = saved.is_some_and(|saved| saved.is_superset(&wanted));
        if !wanted.is_empty() {
            let taken = Partition::union(wanted.iter().copied());
            let must_go = |it: &Partition| it.mask() & taken != 0 && self.is_made(gpu, it);
            return step_towards(gpu, true, &wanted, must_go)
                .filter(|_| is_recorded && self.is_tried(gpu));
        }
        self.on_demand(gpu)?;
        if users.any(|it| it.device == it.card) {
            return step_towards(gpu, false, &wanted, |it| self.is_made(gpu, it));
        }
        let mut all = gpu.mig.gpu_instances.iter().map(|it| it.partition);
        all.find(|it| self.is_made(gpu, it) && gpu.instance_at(it).is_none()).map(MigStep::Destroy)
    }

    /// What a container gets for the allocation, or why its card does not have that shape yet.
    pub fn shaped_device(&self, allocation: &Allocation) -> Result<DeviceRef<'_>, String> {
        let gpu = self.gpus().iter().find(|gpu| gpu.uuid == allocation.card);
        let gpu = gpu.ok_or("the pod's card is not on this node any more")?;
        let (mig, reshaping) = (allocation.instance_on(gpu), &self.observed.reshaping);
        let is_settled = reshaping.has_asked_driver && reshaping.busy.as_ref() != Some(&gpu.uuid);
        let lack = match allocation.partition() {
            Some(partition) if mig.is_none() || !is_settled => {
                format!("its MIG instance, {partition}, is still being made")
            }
            None if mig.is_none() && self.is_leaving_mig_mode(gpu) => {
                format!("{} is still leaving MIG mode", gpu.label())
            }
            _ => return Ok(DeviceRef { gpu, mig }),
        };
        Err(reshaping.failures.get(&gpu.uuid).map_or(lack.clone(), |why| format!("{lack}: {why}")))
    }

    /// Whether a pod that has the card whole, or a share of it, must wait.
    pub fn is_leaving_mig_mode(&self, gpu: &Gpu) -> bool {
        let is_busy = self.observed.reshaping.busy.as_ref() == Some(&gpu.uuid);
        (gpu.is_in_mig_mode() || is_busy)
            && self.on_demand(gpu).is_some()
            && self.users_of(gpu).any(|it| it.device == it.card && it.partition().is_none())
    }

    pub(super) fn mig_findings(&self) -> impl Iterator<Item = Finding> {
        let name = &self.checkpoint.policy.offering.mig.layout;
        self.gpus().iter().filter_map(move |gpu| {
            let finding = match (self.observed.reshaping.failures.get(&gpu.uuid), self.layout(gpu)) {
                (Some(why), _) => cause::MIG_CHANGE_FAILED.found(format!("{}: {why}", gpu.label())),
                (None, Err(why)) => cause::MIG_LAYOUT_INVALID.found(format!("{} cannot have the layout {name}: {why}", gpu.label())),
                (None, Ok(layout)) => {
                    let shape = layout.filter(|layout| !layout.is_met_by(gpu))?.describe();
                    let (label, pods) = (gpu.label(), self.holders(&gpu.uuid).len());
                    cause::MIG_CHANGE_PENDING.found(format!("the layout {name} gives {label} {shape}, for which {pods} pod(s) must leave it"))
                }
            };
            Some(finding.about(&gpu.uuid))
        })
    }

    /// The value of [`layout::STATE_LABEL`]. Nothing for a node that has no layout.
    pub fn layout_state(&self) -> Option<&'static str> {
        let has_layout = !self.checkpoint.policy.offering.mig.layout.is_empty();
        (has_layout && self.gpus().iter().any(|gpu| !gpu.mig.profiles.is_empty())).then_some(())?;
        let causes = Vec::from_iter(self.mig_findings().map(|finding| finding.cause));
        Some(match causes.iter().all(|it| it == cause::MIG_CHANGE_PENDING.id) {
            _ if causes.is_empty() && self.observed.reshaping.has_asked_driver => "success",
            true => "pending",
            false => "failed",
        })
    }
}

/// `must_go` picks among the instances that are not `wanted`.
fn step_towards(
    gpu: &Gpu,
    is_enabled: bool,
    wanted: &BTreeSet<Partition>,
    must_go: impl Fn(&Partition) -> bool,
) -> Option<MigStep> {
    let mut all = gpu.mig.gpu_instances.iter().map(|it| it.partition);
    if let Some(doomed) = all.find(|it| !wanted.contains(it) && must_go(it)) {
        return Some(MigStep::Destroy(doomed));
    }
    match (gpu.is_in_mig_mode() == is_enabled, gpu.mig.is_switch_pending) {
        (true, false) => {
            wanted.iter().find(|it| gpu.instance_at(it).is_none()).copied().map(MigStep::Create)
        }
        // A reset would destroy the instances that must stay.
        (false, true) => gpu.mig.gpu_instances.is_empty().then_some(MigStep::Reset),
        (true, true) | (false, false) => Some(MigStep::SetMode(is_enabled)),
    }
}
