//! What is offered of each card, and how.

use std::collections::BTreeMap;

use gpuyard_api::gpu_node::Card;
use gpuyard_core::{
    driver::resources,
    model::{
        allocation::Grant,
        device::{AdvertisedDevice, Offer},
        gpu::Gpu,
        policy::MigStrategy,
    },
    node::advertise,
};

use super::State;

impl State {
    pub(super) fn list(&mut self) {
        let offering = &self.ledger.policy.offering;
        let list = |gpu: &Gpu| {
            let grants = self.ledger.grants.iter().filter(|grant| grant.card == gpu.uuid);
            let given = self.just_allocated.iter().filter(|(_, (card, _))| *card == gpu.uuid);
            let held = Vec::from_iter(
                grants.filter_map(Grant::listing).chain(given.map(|(listing, _)| listing.clone())),
            );
            let planned = match advertise::planned(gpu, self.gpus(), offering) {
                _ if self.stands_back() => return Vec::new(),
                // A card with shares is left out until it is empty.
                _ if self.ledger.is_shared(&gpu.uuid) => Vec::new(),
                Ok(planned) => planned,
                // It counts in the node's capacity, as an unhealthy card.
                Err(_) if offering.mig_strategy == MigStrategy::None && !offering.excludes(gpu) => {
                    vec![AdvertisedDevice::whole(&gpu.uuid)]
                }
                Err(_) => Vec::new(),
            };
            advertise::listed(planned, &Vec::from_iter(&held))
        };
        self.listings = self.gpus().iter().map(|gpu| (gpu.uuid.clone(), list(gpu))).collect();
    }

    fn listings_of(&self, gpu: &Gpu) -> &[AdvertisedDevice] {
        self.listings.get(&gpu.uuid).map_or(&[], Vec::as_slice)
    }

    /// All that the kubelet is told of, with its card and whether it is healthy.
    pub(crate) fn listings(&self) -> impl Iterator<Item = (&AdvertisedDevice, &Gpu, bool)> {
        self.gpus().iter().flat_map(|gpu| {
            let is_healthy =
                matches!(self.offer(gpu), Some(Offer::Whole | Offer::TimeSliced | Offer::Mig));
            self.listings_of(gpu).iter().map(move |listing| (listing, gpu, is_healthy))
        })
    }

    /// Whether the policy has a use for it.
    pub(crate) fn is_wanted(&self, gpu: &Gpu) -> bool {
        !self.stands_back()
            && advertise::planned(gpu, self.gpus(), &self.ledger.policy.offering).is_ok()
    }

    pub(crate) fn is_excluded(&self, gpu: &Gpu) -> bool {
        self.stands_back() || self.ledger.policy.offering.excludes(gpu)
    }

    pub(crate) fn offer(&self, gpu: &Gpu) -> Option<Offer> {
        resources::check_node(self.supply.as_ref()?.as_ref().ok()?, gpu).ok()?;
        let is_sound =
            self.ledger.health.is_examined && self.objection(gpu).is_none() && self.is_tried(gpu);
        (is_sound && self.is_wanted(gpu) && !self.is_changing_driver()).then_some(())?;
        match self.ledger.is_shared(&gpu.uuid) {
            true => Some(Offer::Shared),
            false => self.listings_of(gpu).first().map(AdvertisedDevice::kind),
        }
    }

    /// As the `GpuNode` shows it.
    pub(crate) fn card(&self, gpu: &Gpu) -> Card {
        let mut pieces = BTreeMap::new();
        for listing in self.listings_of(gpu).iter().filter(|listing| listing.kind() != Offer::Whole)
        {
            *pieces.entry(listing.resource.clone()).or_default() += 1;
        }
        Card {
            index: gpu.index,
            uuid: gpu.uuid.clone(),
            name: gpu.name.clone(),
            minor: gpu.minor,
            memory_mib: gpu.memory_mib,
            reserved_mib: gpu.reserved_mib,
            pci: gpu.pci.clone(),
            numa_node: self.numa_node(gpu),
            offer: self.offer(gpu),
            fault: self.ledger.health.faults.get(&gpu.uuid).cloned(),
            foreign_mib: self.foreign.get(&gpu.uuid).copied(),
            pieces,
            instances_mib: gpu
                .mig_instances
                .iter()
                .map(|mig| (mig.uuid.clone(), mig.shape.memory_mib))
                .collect(),
            unshared: !self.ledger.policy.offering.takes_shares(gpu),
            excluded: self.is_excluded(gpu),
            reset_with: self.reset_peers(gpu).iter().map(|peer| peer.uuid.clone()).collect(),
        }
    }
}
