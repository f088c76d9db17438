//! Allocations, which the `GpuNode` and the ledger call grants.

use gpuyard_core::model::{
    allocation::{self, Allocation, Amount, Claimed, Owner, Share, Source},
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
    /// Present when it is held through DRA. The containers that use one claim's device each have a grant of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    /// Present for a MIG instance that is made on demand.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<Instance>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Instance {
    pub pod_uid: String,
    pub partition: super::Partition,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub name: String,
    pub uid: String,
    /// The device's name in the node's ResourceSlice.
    pub device: String,
    /// The UUID of the card, or of its MIG instance.
    pub uuid: String,
    /// The claim's requests that the device serves.
    pub requests: Vec<String>,
    /// Empty while no pod uses the claim.
    pub pod_uid: String,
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
        let Self { card, namespace, pod, container, share, device, claim, instance, kind } = self;
        let (card, owner) = (Uuid::from(card), Owner { namespace, pod, container });
        let share = share.map(|Slice { pod_uid, memory_mib, compute, steps }| {
            (
                pod_uid,
                Amount::Share(Share { memory: memory_mib.into(), compute, steps: steps.convert() }),
            )
        });
        let share =
            share.or(instance.map(|it| (it.pod_uid, Amount::Instance(it.partition.convert()))));
        match (claim, share) {
            (Some(Claim { name, uid, device, uuid, requests, pod_uid }), share) => {
                let plain = if kind == Offer::TimeSliced { Amount::Replica } else { Amount::All };
                let amount = share.map_or(plain, |(_, amount)| amount);
                let claimed = Claimed { uid, name, device, requests, pod: pod_uid.into() };
                Allocation {
                    card,
                    owner,
                    device: uuid.into(),
                    amount,
                    source: Source::Claim(claimed.into()),
                }
            }
            (None, Some((pod, amount))) => Allocation {
                device: card.clone(),
                card,
                owner,
                amount,
                source: Source::Scheduler(pod.into()),
            },
            (None, None) => {
                let device = device.convert().unwrap_or_else(|| AdvertisedDevice::whole(&card));
                Allocation::by_kubelet(owner, card, device)
            }
        }
    }
}

impl Convert<Grant> for Allocation {
    fn convert(self) -> Grant {
        let kind = self.kind().convert();
        let instance = self
            .partition()
            .zip(self.pod_uid())
            .map(|(it, pod)| Instance { pod_uid: pod.to_string(), partition: it.convert() });
        let share = self.share().zip(self.pod_uid()).map(|(share, pod)| Slice {
            pod_uid: pod.to_string(),
            memory_mib: share.memory.0,
            compute: share.compute,
            steps: share.steps.convert(),
        });
        let Self { card, owner: Owner { namespace, pod, container }, device: uuid, source, .. } =
            self;
        let (device, claim) = match source {
            Source::Kubelet(device) if device != AdvertisedDevice::whole(&card) => {
                (Some(device.convert()), None)
            }
            Source::Claim(claimed) => {
                let Claimed { uid, name, device, requests, pod } = *claimed;
                (
                    None,
                    Some(Claim {
                        name,
                        uid,
                        device,
                        uuid: uuid.into(),
                        requests,
                        pod_uid: pod.into(),
                    }),
                )
            }
            _ => (None, None),
        };
        Grant { card: card.into(), kind, namespace, pod, container, share, device, claim, instance }
    }
}
