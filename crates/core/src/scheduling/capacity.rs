//! What is free on one node. Whatever shows or sells capacity works it out here.

use std::{collections::BTreeSet, sync::Arc};

use crate::model::{
    allocation::{Allocation, Amount, Share, Steps},
    device::Device,
    id::Uuid,
    mig::{Partition, Slices},
    resource::WHOLE,
    units::Mib,
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct FreeCapacity {
    pub devices: Vec<FreeDevice>,
    /// Free units that bound pods will take, once the kubelet has said which.
    pub pending: u32,
    pub cpu_milli: u64,
    pub ram_mib: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct FreeDevice {
    /// Selectors name a MIG instance by its card.
    pub card: Uuid,
    pub model: Arc<str>,
    pub size: Mib,
    pub allocated: Mib,
    /// Nothing of a device that is not offered.
    pub free: Mib,
    /// The percent of its time that is in no share's floor. Nothing of a device that takes no shares.
    pub free_compute: u32,
    /// How often it can still be had as `nvidia.com/gpu`.
    pub units: u32,
    /// Present while MIG instances can be made on it.
    pub slices: Option<Slices>,
}

/// What one pod's shares, or one of the kubelet's devices, hold of a device.
#[derive(Debug, Clone, Copy)]
pub struct Holding<'a> {
    pub allocation: &'a Allocation,
    pub memory: Mib,
    pub compute: u32,
    /// The time that others cannot reserve, which is `compute` at least.
    pub floor: u32,
    /// The mask of the MIG instances that are made for it.
    pub slices: u32,
}

/// Containers that never run together count once, and so does a device that an init container hands on, or that a claim shares.
pub fn holdings<'a>(device: &Device, allocations: &'a [Allocation]) -> Vec<Holding<'a>> {
    let mut own = Vec::from_iter(allocations.iter().filter(|it| it.device == device.uuid));
    own.sort_by_key(|it| {
        (it.advertised(), it.claim_key(), &it.owner.namespace, &it.owner.pod, &it.source)
    });
    let holding = |group: &[&'a Allocation]| {
        let group = if group[0].is_by_claim() { &group[..1] } else { group };
        let peak = |amount: &dyn Fn(&Share) -> u64| {
            let shares = group.iter().filter_map(|it| it.share());
            Steps::peak(shares.map(|share| (share.steps, amount(share))))
        };
        let partitions = BTreeSet::from_iter(group.iter().filter_map(|it| it.partition()));
        let (memory, compute) = match group[0].amount {
            Amount::All => (device.memory, if device.parent.is_some() { 0 } else { 100 }),
            Amount::Replica => (Mib::ZERO, 0),
            Amount::Instance(_) => (partitions.iter().map(|it| it.memory).sum(), 0),
            Amount::Share(_) => {
                (Mib(peak(&|it| it.memory.0)), peak(&|it| it.compute.into()) as u32)
            }
        };
        let floor = compute.max(peak(&|it| it.floor(device.memory).into()) as u32);
        Holding {
            allocation: group[0],
            memory,
            compute,
            floor,
            slices: Partition::union(partitions),
        }
    };
    let are_one = |a: &&Allocation, b: &&Allocation| {
        a.source == b.source || (a.is_by_claim() && a.claim_key() == b.claim_key())
    };
    own.chunk_by(are_one).map(holding).collect()
}

impl FreeDevice {
    fn new(device: &Device, allocations: &[Allocation]) -> Self {
        // A card of unknown size can still be had whole.
        let size = device.memory.max(Mib(1));
        let is_usable = device.is_offered && (device.units > 0 || device.slices.is_some());
        let mut free = Self {
            card: device.parent.as_ref().unwrap_or(&device.uuid).clone(),
            model: device.model.clone(),
            size,
            allocated: Mib::ZERO,
            free: if is_usable { size.saturating_sub(device.foreign) } else { Mib::ZERO },
            free_compute: if device.takes_shares { 100 } else { 0 },
            units: if is_usable && !device.is_reserved { device.units } else { 0 },
            slices: device.slices.clone().filter(|_| is_usable && !device.is_reserved),
        };
        if let Some(Slices { taken: taken @ 1.., .. }) = device.slices {
            free.take_slices(taken);
        }
        for Holding { allocation, memory, floor, slices, .. } in holdings(device, allocations) {
            free.allocated = [free.allocated, memory].into_iter().sum();
            match (allocation.amount, allocation.advertised()) {
                (Amount::Share(_), _) => free.take_share(memory, floor),
                (Amount::Instance(_), _) => free.take_slices(slices),
                (Amount::Replica, listed) => {
                    free.take_units(listed.is_none_or(|it| it.resource == WHOLE).into())
                }
                _ => free.take_units(u32::MAX),
            }
        }
        free
    }

    pub(crate) fn take_share(&mut self, memory: Mib, floor: u32) {
        self.free = self.free.saturating_sub(memory);
        self.slices = None;
        (self.free_compute, self.units) = (self.free_compute.saturating_sub(floor), 0);
    }

    pub(super) fn take_units(&mut self, count: u32) {
        self.slices = None;
        (self.free_compute, self.units) = (0, self.units.saturating_sub(count));
        if self.units == 0 {
            self.free = Mib::ZERO;
        }
    }

    pub(super) fn take_slices(&mut self, mask: u32) {
        let (free, all) = self.slices.as_mut().map_or((0, 1), |slices| {
            slices.taken |= mask;
            slices.count()
        });
        (self.free, self.free_compute, self.units) =
            (Mib(self.size.0 * u64::from(free) / u64::from(all)), 0, 0);
    }

    /// Tells apart two states of one model's cards.
    pub(super) fn taken_slices(&self) -> Option<u32> {
        self.slices.as_ref().map(|slices| slices.taken)
    }

    /// What is free, in thousandths of a card. Each free unit counts as a card, as it does for the pods that ask.
    pub fn free_milli(&self) -> f64 {
        match self.units {
            0 => (self.free.0 * 1000) as f64 / self.size.0 as f64,
            units => 1000.0 * f64::from(units),
        }
    }
}

impl FreeCapacity {
    /// The free capacity, with no CPU or RAM, and nothing pending.
    pub fn new(devices: &[Device], allocations: &[Allocation]) -> Self {
        let devices = devices.iter().map(|device| FreeDevice::new(device, allocations)).collect();
        Self { devices, ..Self::default() }
    }

    pub fn allocated(&self) -> Mib {
        self.devices.iter().map(|device| device.allocated).sum()
    }

    pub fn units(&self) -> u32 {
        self.devices.iter().map(|device| device.units).sum()
    }

    pub fn free_milli(&self) -> f64 {
        self.devices.iter().map(FreeDevice::free_milli).sum::<f64>()
            - 1000.0 * f64::from(self.pending.min(self.units()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{allocation::Owner, device::AdvertisedDevice};

    /// What is allocated, what is free, and the units left, once the kubelet has given out those ids.
    fn after(device: Device, ids: &[&str]) -> (u64, u64, u32) {
        let given = |id: &&str| {
            Allocation::by_kubelet(Owner::default(), "GPU-0".into(), AdvertisedDevice::whole(id))
        };
        let free = &FreeCapacity::new(&[device], &Vec::from_iter(ids.iter().map(given))).devices[0];
        (free.allocated.0, free.free.0, free.units)
    }

    #[test]
    fn each_kind_of_device_keeps_its_real_memory() {
        let card = Device::card("GPU-0".into(), "A100", Mib(40_000));
        let sliced = Device { units: 3, takes_shares: false, ..card.clone() };
        let instance =
            Device { uuid: "MIG-0".into(), memory: Mib(5000), units: 1, ..sliced.clone() };
        assert_eq!(after(card.clone(), &[]), (0, 40_000, 1));
        assert_eq!(after(card.clone(), &["GPU-0", "GPU-0"]), (40_000, 0, 0));
        assert_eq!(after(Device { foreign: Mib(1000), ..card }, &[]), (0, 39_000, 1));
        assert_eq!(after(sliced, &["GPU-0::0", "GPU-0::2", "GPU-0::0"]), (0, 40_000, 1));
        assert_eq!(after(instance.clone(), &["MIG-1"]), (0, 5000, 1));
        assert_eq!(after(instance, &["MIG-0"]), (5000, 0, 0));
    }
}
