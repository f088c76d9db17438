//! The allocations of which DRA is the source, and what their containers are given.

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, anyhow, ensure};

use super::{NodeState, RunningPod};
use crate::{
    container::{cdi, edits::Mount},
    model::{
        allocation::{Allocation, Amount, Claimed, Owner, Share, Source, Steps},
        cause::{self, Finding},
        device::Device,
        gpu::{DeviceRef, Gpu},
        id::Uuid,
        units::Mib,
    },
    node::slice::SliceDevice,
    request::claim::{Claim, TimeSlice},
    scheduling::capacity::holdings,
};

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimName {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// What it takes to prepare one claim.
#[derive(Debug, Default, PartialEq)]
pub struct ClaimSetup {
    /// One for each device that it holds, with no pod yet.
    pub allocations: Vec<Allocation>,
    /// Each request's name, with that of a device.
    pub devices: Vec<(String, String)>,
    /// The memory on each of its cards. Empty for a claim with no share, which needs no limiter.
    pub caps: Vec<(Uuid, Mib)>,
    /// The cards whose time slice is not the default.
    pub time_slices: Vec<(Uuid, TimeSlice)>,
}

impl ClaimName {
    fn of(allocation: &Allocation) -> Option<Self> {
        let Claimed { uid, name, .. } = allocation.claimed()?.clone();
        Some(Self { namespace: allocation.owner.namespace.clone(), name, uid })
    }
}

impl NodeState {
    /// An error says why the claim cannot be prepared, for now or at all.
    pub fn claim_setup(&self, name: &ClaimName, claim: &Claim) -> Result<ClaimSetup, Finding> {
        let refusal = |error: anyhow::Error| match error.downcast::<Finding>() {
            Ok(finding) => finding,
            Err(error) => {
                cause::CLAIM_NOT_PREPARED.found(format!("claim {}: {error:#}", name.name))
            }
        };
        self.plan_claim(name, claim).map_err(refusal)
    }

    fn plan_claim(&self, name: &ClaimName, claim: &Claim) -> Result<ClaimSetup> {
        let driver = self.observed.driver.as_ref().filter(|_| self.is_examined());
        driver.context("the gpuyard agent is starting")?.as_ref().map_err(Finding::clone)?;
        let (offered, mut setup) = (self.slice_devices(), ClaimSetup::default());
        for given in claim.given() {
            let found = offered.iter().find(|it| it.name == given.device);
            let &SliceDevice { device, replica, partition, .. } = found
                .with_context(|| format!("this node does not offer {} any more", given.device))?;
            let (gpu, request) = (device.gpu, given.request().to_owned());
            setup.devices.push((request.clone(), given.device.clone()));
            let time_slice = claim.time_slice(given)?;
            if given.admin_access {
                continue;
            }
            self.objection(gpu).map_or(Ok(()), Err)?;
            let amount = match given.share() {
                Some((memory, compute))
                    if memory < gpu.sellable() || (1..100).contains(&compute) =>
                {
                    Amount::Share(Share { memory, compute, steps: Steps::ONLY })
                }
                _ if let Some(partition) = partition => Amount::Instance(partition),
                _ if replica.is_some() => Amount::Replica,
                _ => Amount::All,
            };
            if time_slice != TimeSlice::Default {
                ensure!(
                    amount == Amount::All && device.mig.is_none(),
                    "only a claim that has a whole card can set its time slice; take the interval out"
                );
                setup.time_slices.push((gpu.uuid.clone(), time_slice));
            }
            let claimed = Claimed {
                uid: name.uid.clone(),
                name: name.name.clone(),
                device: given.device.clone(),
                ..Claimed::default()
            };
            setup.add(name, device, amount, Claimed { requests: vec![request], ..claimed });
        }
        ensure!(!setup.devices.is_empty(), "the scheduler has allocated it no GPU");
        setup.allocations.iter().try_for_each(|new| self.check_room(new))?;

        if setup.allocations.iter().any(Allocation::is_share) {
            let cap = |it: &Allocation| {
                let whole = self
                    .gpu_of(it)
                    .filter(|_| it.device == it.card && it.partition().is_none())
                    .map(Gpu::sellable);
                Some((it.card.clone(), it.share().map(|share| share.memory).or(whole)?))
            };
            setup.caps =
                Vec::from_iter(BTreeMap::from_iter(setup.allocations.iter().filter_map(cap)));
        }
        Ok(setup)
    }

    fn gpu_of(&self, allocation: &Allocation) -> Option<&Gpu> {
        self.checkpoint.inventory.as_ref()?.gpu(&allocation.card)
    }

    /// The ledger has the last word. A claim that no pod uses any more is in nobody's way.
    fn check_room(&self, new: &Allocation) -> Result<()> {
        let gpu = self.gpu_of(new).context("its card has gone")?;
        ensure!(
            !self.is_held_without_claim(gpu),
            "a pod has {} from the device plugin",
            gpu.label()
        );
        let is_other = |it: &&Allocation| {
            it.claimed()
                .zip(new.claimed())
                .is_some_and(|(it, new)| it.uid != new.uid && !it.pod.is_empty())
        };
        let others = Vec::from_iter(self.checkpoint.allocations.iter().filter(is_other).cloned());
        let device = Device::from(DeviceRef { gpu, mig: gpu.instance(&new.device) });
        let held = holdings(&device, &others);
        let has_room = match new.amount {
            Amount::All => held.is_empty(),
            Amount::Instance(partition) => {
                held.iter().all(|it| it.slices != 0 && it.slices & partition.mask() == 0)
            }
            Amount::Replica => held.iter().all(|it| it.allocation.amount == Amount::Replica),
            Amount::Share(share) => {
                held.iter().all(|it| it.allocation.is_share())
                    && held.iter().map(|it| it.memory).chain([share.memory]).sum::<Mib>()
                        <= device.memory
            }
        };
        has_room.then_some(()).ok_or_else(|| anyhow!("other claims still hold {}", gpu.label()))
    }

    /// The claim's CDI spec. `limiter` is what the containers of its shares mount.
    pub fn claim_spec(
        &self,
        uid: &str,
        setup: &ClaimSetup,
        staged: &Path,
        limiter: &[Mount],
    ) -> Option<String> {
        let is_share = |name: &str| {
            setup.allocations.iter().any(|it| it.is_share() && it.claim_key() == Some((uid, name)))
        };
        let mut devices = self.slice_devices();
        devices.retain(|it| setup.devices.iter().any(|(_, name)| *name == it.name));
        let entries = devices.iter().map(|it| {
            (
                cdi::claim_device(uid, &it.name),
                DeviceRef {
                    mig: it.device.mig.or_else(|| it.device.gpu.instance_at(&it.partition?)),
                    ..it.device
                },
                if is_share(&it.name) { limiter } else { &[] },
            )
        });
        let extras = &self.checkpoint.policy.extra_devices;
        Some(cdi::claim_spec(self.resources()?, extras, staged, &Vec::from_iter(entries)))
    }

    /// Replaces what the claim holds. With no allocations, it is unprepared.
    pub fn record_claim(&mut self, uid: &str, allocations: Vec<Allocation>) {
        self.checkpoint.replace(|it| it.claimed().is_some_and(|it| it.uid == uid), allocations);
    }

    /// The claims that no pod of this node has. The kubelet may never unprepare one whose pod was deleted by force.
    pub fn unused_claims(&self) -> Vec<ClaimName> {
        let unused = self
            .checkpoint
            .allocations
            .iter()
            .filter(|it| it.pod_uid().is_some_and(|uid| uid.is_empty()));
        let mut names = Vec::from_iter(
            unused.filter(|_| self.observed.pods.is_some()).filter_map(ClaimName::of),
        );
        names.sort();
        names.dedup();
        names
    }

    /// Gives each container that uses a claim's device an allocation of it.
    pub(super) fn find_claim_users(&mut self) {
        let Some(pods) = &self.observed.pods else { return };
        let devices =
            self.checkpoint.allocations.iter().filter_map(|it| Some((it.claim_key()?, it)));
        let found = BTreeMap::from_iter(devices).into_values().flat_map(|it| users(it, pods));
        self.checkpoint.replace(Allocation::is_by_claim, Vec::from_iter(found));
    }
}

fn users(allocation: &Allocation, pods: &[RunningPod]) -> Vec<Allocation> {
    let (Some(claimed), namespace) = (allocation.claimed(), &allocation.owner.namespace) else {
        return Vec::new();
    };
    let with = |pod: &RunningPod, container: &str| Allocation {
        owner: Owner {
            namespace: namespace.clone(),
            pod: pod.request.name.clone(),
            container: container.into(),
        },
        source: Source::Claim(Claimed { pod: pod.request.uid.clone(), ..claimed.clone() }.into()),
        ..allocation.clone()
    };
    let mut found = Vec::new();
    for pod in pods.iter().filter(|pod| pod.request.namespace == *namespace) {
        let uses = pod.claims.iter().filter(|it| it.claim == claimed.name);
        let own = uses
            .clone()
            .filter(|it| it.request.as_ref().is_none_or(|name| claimed.requests.contains(name)));
        let own = Vec::from_iter(own.map(|it| with(pod, &it.container)));
        // The pod holds the devices that none of its containers use, too.
        found.extend(uses.take(usize::from(own.is_empty())).map(|_| with(pod, "")).chain(own));
    }
    if found.is_empty() { vec![with(&RunningPod::default(), "")] } else { found }
}

impl ClaimSetup {
    /// Two requests may get shares of one card, which then have one cap.
    fn add(
        &mut self,
        name: &ClaimName,
        DeviceRef { gpu, mig }: DeviceRef,
        amount: Amount,
        claimed: Claimed,
    ) {
        for known in &mut self.allocations {
            if let (Amount::Share(sum), Source::Claim(own), Amount::Share(new)) =
                (&mut known.amount, &mut known.source, amount)
                && own.device == claimed.device
            {
                (sum.memory, sum.compute) =
                    ([sum.memory, new.memory].into_iter().sum(), sum.compute + new.compute);
                return own.requests.extend(claimed.requests);
            }
        }
        self.allocations.push(Allocation {
            card: gpu.uuid.clone(),
            owner: Owner { namespace: name.namespace.clone(), ..Owner::default() },
            device: mig.map_or(&gpu.uuid, |mig| &mig.uuid).clone(),
            amount,
            source: Source::Claim(claimed.into()),
        });
    }
}
