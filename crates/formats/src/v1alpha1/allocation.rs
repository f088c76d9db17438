//! Allocations, which the `GpuNode` and the ledger call grants.

use gpuyard_core::model::{
    allocation::{self, Allocation, Amount, Owner, Share, Source},
    device::{self, AdvertisedDevice},
    id::Uuid,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Convert;

// A card is offered one way at a time.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Offer {
    Whole,
    Shared,
    TimeSliced,
    #[serde(rename = "MIG")]
    Mig,
}

/// One container's hold on one card.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    /// The card's UUID.
    pub card: String,
    /// How much of the card is held.
    pub kind: Offer,
    pub namespace: String,
    pub pod: String,
    pub container: String,
    /// Present when the kind is Shared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share: Option<Slice>,
    /// The kubelet's device, unless that is the card itself, as nvidia.com/gpu.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device: Option<Listing>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Slice {
    pub pod_uid: String,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
    /// Percent of the card's time; 0 reserves none.
    pub compute: u32,
    pub steps: Steps,
}

/// The steps of a pod's start in which a container runs. Those that never run together reuse room.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Steps {
    pub first: u32,
    pub last: u32,
}

/// One of the kubelet's devices.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Listing {
    pub resource: String,
    pub id: String,
}

convert!(enum Offer = device::Offer { Whole, Shared, TimeSliced, Mig });
convert!(Steps = allocation::Steps { first, last });
convert!(Listing = AdvertisedDevice { resource, id });

impl Convert<Allocation> for Grant {
    fn convert(self) -> Allocation {
        let Self { card, namespace, pod, container, share, device, kind: _ } = self;
        let (card, owner) = (Uuid::from(card), Owner { namespace, pod, container });
        let Some(Slice { pod_uid, memory_mib, compute, steps }) = share else {
            let device = device.convert().unwrap_or_else(|| AdvertisedDevice::whole(&card));
            return Allocation::by_kubelet(owner, card, device);
        };
        let share = Share { memory: memory_mib.into(), compute, steps: steps.convert() };
        Allocation::by_scheduler(owner, card, pod_uid.into(), share)
    }
}

impl Convert<Grant> for Allocation {
    fn convert(self) -> Grant {
        let kind = self.kind().convert();
        let Self { card, owner: Owner { namespace, pod, container }, amount, source, .. } = self;
        let (share, device) = match (amount, source) {
            (Amount::Share(Share { memory, compute, steps }), Source::Scheduler(uid)) => {
                let (pod_uid, steps) = (uid.into(), steps.convert());
                (Some(Slice { pod_uid, memory_mib: memory.0, compute, steps }), None)
            }
            (_, Source::Kubelet(device)) if device != AdvertisedDevice::whole(&card) => {
                (None, Some(device.convert()))
            }
            _ => (None, None),
        };
        Grant { card: card.into(), kind, namespace, pod, container, share, device }
    }
}
