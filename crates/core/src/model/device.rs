//! What pods can be given: cards and MIG instances, and the names that the kubelet knows them by.

use std::sync::Arc;

use super::{gpu::DeviceRef, id::Uuid, mig::Slices, resource::WHOLE, units::Mib};

/// A card or a MIG instance, with its real memory and the ways in which pods can have it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Device {
    pub uuid: Uuid,
    /// The card's name, in lower case.
    pub model: Arc<str>,
    /// Its memory, without the driver's reserve.
    pub memory: Mib,
    /// What processes outside all allocations hold.
    pub foreign: Mib,
    /// The card, for a MIG instance.
    pub parent: Option<Uuid>,
    pub is_offered: bool,
    pub takes_shares: bool,
    /// A reservation pod holds it at the kubelet, so only shares can have it.
    pub is_reserved: bool,
    /// How often it counts as `nvidia.com/gpu`: once, once for each replica, or not at all.
    pub units: u32,
    /// Present on a card that makes MIG instances on demand.
    pub slices: Option<Slices>,
}

impl Device {
    /// A sound card that can be had whole or in shares.
    pub fn card(uuid: Uuid, model: &str, memory: Mib) -> Self {
        let model = model.to_lowercase().into();
        Self {
            uuid,
            model,
            memory,
            is_offered: true,
            takes_shares: true,
            units: 1,
            ..Self::default()
        }
    }
}

impl From<DeviceRef<'_>> for Device {
    fn from(DeviceRef { gpu, mig }: DeviceRef<'_>) -> Self {
        let (uuid, memory) =
            mig.map_or((&gpu.uuid, gpu.sellable()), |mig| (&mig.uuid, mig.shape.memory));
        Self {
            parent: mig.map(|_| gpu.uuid.clone()),
            ..Self::card(uuid.clone(), &gpu.name, memory)
        }
    }
}

/// A card is offered one way at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Offer {
    Whole,
    Shared,
    TimeSliced,
    Mig,
}

/// One of the kubelet's devices: a card, a MIG instance, or a replica of either.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct AdvertisedDevice {
    pub resource: String,
    pub id: String,
}

impl AdvertisedDevice {
    pub fn whole(card: &str) -> Self {
        Self { resource: WHOLE.into(), id: card.into() }
    }

    /// The card or the MIG instance.
    pub fn target(&self) -> &str {
        target(&self.id)
    }

    pub fn is_on_instance(&self) -> bool {
        self.id.starts_with("MIG-")
    }

    pub fn kind(&self) -> Offer {
        match self.target() == self.id {
            false => Offer::TimeSliced,
            true if self.is_on_instance() => Offer::Mig,
            true => Offer::Whole,
        }
    }
}

/// A replica's id is its target's, `::` and its number.
pub(crate) fn target(id: &str) -> &str {
    id.split_once("::").map_or(id, |(target, _)| target)
}
