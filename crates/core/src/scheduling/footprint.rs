//! What one pod takes of a node, in a form that can be taken off any state of that node.

use serde::{Deserialize, Serialize};

use super::capacity::{FreeCapacity, Holding, holdings};
use crate::{
    model::{
        allocation::{Allocation, Amount},
        device::Device,
        id::PodUid,
        resource::WHOLE,
        units::Mib,
    },
    request::Request,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Footprint {
    pub(super) cpu_milli: u64,
    pub(super) ram_mib: u64,
    /// The whole cards that the kubelet has yet to name.
    pub(super) pending: u32,
    /// By their places in the node's devices.
    pub(super) devices: Vec<(usize, Taken)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Taken {
    /// Memory, and a floor of the time.
    Share(Mib, u32),
    Units(u32),
    /// The mask of MIG instances.
    Slices(u32),
}

impl Footprint {
    /// `allocations` are the pod's own.
    pub(super) fn of(request: &Request, devices: &[Device], allocations: &[Allocation]) -> Self {
        let (mut taken, mut given) = (Vec::new(), 0);
        for (at, device) in devices.iter().enumerate() {
            for Holding { allocation, memory, floor, slices, .. } in holdings(device, allocations) {
                let is_unit = allocation.advertised().is_some_and(|it| it.resource == WHOLE);
                given += u32::from(is_unit);
                taken.push((
                    at,
                    match allocation.amount {
                        Amount::Share(_) => Taken::Share(memory, floor),
                        Amount::Replica => Taken::Units(is_unit.into()),
                        Amount::All => Taken::Units(u32::MAX),
                        Amount::Instance(_) => Taken::Slices(slices),
                    },
                ));
            }
        }
        taken.shrink_to_fit();
        let Request { cpu_milli, ram_mib, whole, .. } = *request;
        Self { cpu_milli, ram_mib, pending: whole.saturating_sub(given), devices: taken }
    }

    pub fn cards(&self) -> impl Iterator<Item = usize> {
        self.devices.iter().map(|&(at, _)| at)
    }
}

impl FreeCapacity {
    pub(super) fn occupy(&mut self, footprint: &Footprint) {
        self.cpu_milli = self.cpu_milli.saturating_sub(footprint.cpu_milli);
        self.ram_mib = self.ram_mib.saturating_sub(footprint.ram_mib);
        self.pending += footprint.pending;
        for &(at, taken) in &footprint.devices {
            match (self.devices.get_mut(at), taken) {
                (Some(card), Taken::Share(memory, floor)) => card.take_share(memory, floor),
                (Some(card), Taken::Units(count)) => card.take_units(count),
                (Some(card), Taken::Slices(mask)) => card.take_slices(mask),
                (None, _) => {}
            }
        }
    }

    /// Keeps room for a pod that is yet to come, also where its victims still are. The kubelet chooses
    /// whole cards, so those are held by their number, and closed to further shares.
    pub(super) fn hold(&mut self, footprint: &Footprint) {
        let mut later = footprint.clone();
        later.devices.retain(|&(at, taken)| {
            let Taken::Units(count) = taken else { return true };
            later.pending += count;
            self.devices.get(at).is_some_and(|card| card.units == 0)
        });
        self.occupy(&later);
    }
}

/// Room that is kept for a waiting pod, or for the next pod of a controller.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub node: String,
    /// The UID of that pod or controller.
    pub holder: PodUid,
    /// The holder's pods that the node has anyway. One more ends the hold.
    pub besides: usize,
    pub footprint: Footprint,
}
