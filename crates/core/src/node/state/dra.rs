//! Which cards are offered through DRA. Each goes from one way to the other only when it is idle.

use serde_json::Value;

use super::NodeState;
use crate::{
    model::{
        allocation::Allocation,
        cause::{self, Finding},
        gpu::Gpu,
        policy::MigStrategy,
    },
    node::slice::{self, Counters, MAX_DEVICES, Shares, SliceDevice},
};

impl NodeState {
    pub fn is_dra(&self) -> bool {
        self.checkpoint.policy.offering.dra && !self.stands_back()
    }

    /// Whether the cluster has yet to say if it can share cards through DRA, or why it has no DRA.
    pub fn awaits_dra_features(&self) -> bool {
        self.is_dra()
            && self.observed.dra_shares.is_none()
            && !self.observed.reports.contains_key(cause::DRA_UNAVAILABLE.id)
    }

    /// Whether the kubelet may have claims to prepare or to unprepare.
    pub fn serves_claims(&self) -> bool {
        self.checkpoint.has_slice || self.checkpoint.allocations.iter().any(|it| it.is_by_claim())
    }

    /// Whether the device plugin must keep off the card.
    pub(super) fn is_left_to_dra(&self, gpu: &Gpu) -> bool {
        let mut held = self.checkpoint.allocations.iter().filter(|it| it.card == gpu.uuid);
        self.checkpoint.has_slice || held.any(|it| it.is_by_claim())
    }

    /// Whether pods hold the card that have it from the device plugin, or from gpuyard's scheduler.
    pub(super) fn is_held_without_claim(&self, gpu: &Gpu) -> bool {
        let mut held =
            self.checkpoint.allocations.iter().chain(self.observed.kubelet.handed_out.keys());
        held.any(|it| it.card == gpu.uuid && !it.is_by_claim())
    }

    /// Whether a claim holds the card in a way that is offered no more, which the scheduler would not count.
    pub(super) fn is_held_otherwise(&self, gpu: &Gpu, devices: &[SliceDevice]) -> bool {
        let is_retired = |it: &Allocation| {
            let is_its = |device: &SliceDevice| {
                it.claimed().is_some_and(|claimed| claimed.device == device.name)
                    && (device.takes_shares || !it.is_share())
            };
            it.card == gpu.uuid && it.is_by_claim() && !devices.iter().any(is_its)
        };
        self.is_held_without_claim(gpu) || self.checkpoint.allocations.iter().any(is_retired)
    }

    /// All that claims could have, sound and free or not.
    pub fn slice_devices(&self) -> Vec<SliceDevice<'_>> {
        let offering = &self.checkpoint.policy.offering;
        let planned = self.gpus().iter().filter(|gpu| self.on_demand(gpu).is_none());
        let planned = planned.flat_map(|gpu| {
            self.planned(gpu).into_iter().flatten().map(move |device| (gpu, device))
        });
        let planned = Vec::from_iter(planned);
        let can_share = match self.observed.dra_shares {
            Some(Shares::On) => true,
            Some(Shares::FirstDeviceOnly) => planned.len() == 1,
            Some(Shares::Off) | None => false,
        };
        let shares = can_share && self.is_selected() == Some(true);
        planned
            .iter()
            .map(|(gpu, it)| SliceDevice::new(gpu, it, shares && offering.takes_shares(gpu)))
            .chain(
                self.gpus()
                    .iter()
                    .filter_map(|gpu| Some(SliceDevice::on_demand(gpu, &self.on_demand(gpu)?)))
                    .flatten(),
            )
            .collect()
    }

    /// With shares on, the scheduler of 1.34 can crash on a request whose devices come from several slices.
    pub(super) fn can_publish_partitions(&self) -> bool {
        self.observed.dra_counters != Counters::Off
            && (self.observed.dra_shares != Some(Shares::FirstDeviceOnly) || self.gpus().len() == 1)
    }

    /// What each of the node's ResourceSlices has. Nothing while that is not known, as after a restart.
    pub fn slices(&self) -> Option<Vec<Value>> {
        self.desired.settings.as_ref()?;
        let Some(inventory) = self.checkpoint.inventory.as_ref().filter(|_| self.is_dra()) else {
            return Some(Vec::new());
        };
        let shares = self.observed.dra_shares?;
        let kubelet = &self.observed.kubelet;
        (self.is_examined() && kubelet.has_listed && !kubelet.is_list_partial).then_some(())?;
        let all = self.slice_devices();
        let is_offered = |gpu: &&Gpu| {
            self.observed.count.believed() == 0
                && self.may_offer(gpu)
                && !self.is_held_otherwise(gpu, &all)
        };
        let offered = Vec::from_iter(self.gpus().iter().filter(is_offered).map(|gpu| &gpu.uuid));
        Some(slice::describe(
            all.into_iter().filter(|it| offered.contains(&&it.device.gpu.uuid)).collect(),
            inventory,
            &self.observed.machine.cards,
            shares,
            self.observed.dra_counters,
        ))
    }

    /// The name of each device that claims have or could have, and whether it is sound.
    pub fn device_health(&self) -> Vec<(String, bool)> {
        let is_sound = |gpu: &Gpu| self.resources().is_some() && self.objection(gpu).is_none();
        self.slice_devices().into_iter().map(|it| (it.name, is_sound(it.device.gpu))).collect()
    }

    /// Whether a pod may be about to use a claim that was allocated while the slice stood.
    pub fn awaits_a_claim(&self) -> bool {
        let is_served =
            |uid| self.checkpoint.allocations.iter().any(|it| it.pod_uid() == Some(uid));
        let mut pods = self.observed.pods.iter().flatten();
        self.observed.pods.is_none()
            || pods
                .any(|pod| pod.is_pending && !pod.claims.is_empty() && !is_served(&pod.request.uid))
    }

    pub(super) fn dra_findings(&self) -> Vec<Finding> {
        let devices = self.slice_devices();
        let could_share =
            self.gpus().iter().any(|gpu| self.checkpoint.policy.offering.takes_shares(gpu));
        let lack = match self.observed.dra_shares.filter(|_| could_share) {
            Some(Shares::Off) => Some("the cluster's feature gate DRAConsumableCapacity is off"),
            Some(Shares::FirstDeviceOnly) if devices.len() > 1 => Some(
                "the scheduler of Kubernetes 1.34 cannot share the cards of a node that has several",
            ),
            _ => None,
        };
        let count = devices.iter().filter(|it| !it.is_partitionable).count();
        let wants_partitions = self.checkpoint.policy.offering.mig_strategy
            == MigStrategy::OnDemand
            && self.gpus().iter().any(|gpu| !gpu.mig.profiles.is_empty());
        let unpartitioned = (wants_partitions && self.observed.dra_shares.is_some() && !self.can_publish_partitions()).then(|| {
cause::DRA_SHARES_UNAVAILABLE.found("no MIG instance is made on demand: that needs the feature gate DRAPartitionableDevices, and on 1.34 with several cards, DRAConsumableCapacity off")
});
        let surplus = (count > MAX_DEVICES).then(|| {
            cause::DRA_UNAVAILABLE
                .found(format!("only {MAX_DEVICES} of this node's {count} devices fit in its ResourceSlice; lower the replicas"))
        });
        lack.map(|lack| cause::DRA_SHARES_UNAVAILABLE.found(lack))
            .into_iter()
            .chain(surplus)
            .chain(unpartitioned)
            .collect()
    }
}
