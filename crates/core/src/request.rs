//! What a pod asks for: the dialects, the one form that they become, and its admission.

pub mod admission;
pub mod claim;
pub mod dialect;
mod gangs;
pub mod gpu_pod;
pub mod kueue;
mod manifest;
pub mod namespace;
pub mod placement;
pub mod pod;
pub mod quantity;
pub mod quota;
mod required_plugins;
pub mod traits;
pub mod warnings;

use std::collections::BTreeMap;

use crate::model::{
    allocation::{Allocation, Source, Steps},
    id::{PodName, PodUid, Uuid},
    mig::InstanceRequest,
    resource::WHOLE,
    units::Mib,
};

pub const SCHEDULER: &str = "gpuyard";
/// A variable that tells the node which containers to ask about. It grants nothing: limits do.
pub const MARKER: &str = "GPUYARD_SHARE";
pub const REQUESTED: &str = "requested";
pub const GRANTED: &str = "granted";
/// The marker's value for a container that has set it by itself, and has no share.
pub const NO_SHARE: &str = "none";
/// The agent's name to the container runtime.
pub const NRI_PLUGIN: &str = "gpuyard";
/// gpushare's variables, which tell a program the size of its share, start with this.
pub(crate) const GPUSHARE_PREFIX: &str = "ALIYUN_COM_GPU_MEM_";

/// One container's request, whatever its dialect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ShareRequest {
    pub cards: u32,
    /// The memory on each card.
    pub memory: Memory,
    /// Percent of each card's time; 0 reserves none.
    pub compute: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Memory {
    /// Thousandths of whichever card it lands on.
    Milli(u64),
    Mib(u64),
    /// A MIG instance of its own. `cards` then counts instances, which may be on one card.
    Instance(InstanceRequest),
}

impl Memory {
    pub fn on_card_of(self, sellable: Mib) -> Mib {
        match self {
            Self::Milli(milli) => Mib((sellable.0 * milli / 1000).max(1)),
            Self::Mib(mib) | Self::Instance(InstanceRequest::AtLeast(Mib(mib))) => Mib(mib),
            // Only the card's profiles tell it exactly.
            Self::Instance(InstanceRequest::Profile(name)) => {
                Mib(u64::from(name.gigabytes) << 10).min(sellable)
            }
        }
    }

    pub fn instance(self) -> Option<InstanceRequest> {
        if let Self::Instance(request) = self { Some(request) } else { None }
    }
}

/// All that a pod wants of a node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Request {
    pub cpu_milli: u64,
    pub ram_mib: u64,
    pub whole: u32,
    /// One for each container with a share.
    pub parts: Vec<Part>,
    pub selector: Selector,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Part {
    pub share: ShareRequest,
    pub steps: Steps,
}

/// All in lower case. A model matches by any part of its name.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Selector {
    pub models: Vec<String>,
    pub not_models: Vec<String>,
    pub uuids: Vec<String>,
    pub not_uuids: Vec<String>,
}

/// The UUIDs of each container's cards, as a Binding carries them. For a MIG instance, `@` and its offset follow.
pub type BindingPlan = BTreeMap<String, Vec<Uuid>>;

impl Request {
    pub fn wants_gpus(&self) -> bool {
        self.whole > 0 || !self.parts.is_empty()
    }
}

impl Selector {
    pub(crate) fn allows_model(&self, model: &str) -> bool {
        let names = |models: &[String]| models.iter().any(|part| model.contains(part));
        (self.models.is_empty() || names(&self.models)) && !names(&self.not_models)
    }

    pub(crate) fn allows_uuid(&self, uuid: &str) -> bool {
        let names = |uuids: &[String]| uuids.iter().any(|named| named.eq_ignore_ascii_case(uuid));
        (self.uuids.is_empty() || names(&self.uuids)) && !names(&self.not_uuids)
    }
}

/// A [`BindingPlan`]'s entries. Its map would take more memory than the rest of a pod.
pub type Planned = Box<[(String, Vec<Uuid>)]>;

/// A pod that is on a node, or on its way there, and has not ended.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PodRequest {
    pub uid: PodUid,
    pub namespace: String,
    pub name: String,
    pub resources: Request,
    /// The container of each of the request's parts.
    pub containers: Vec<String>,
    /// Anyone who may edit the pod can write this, so it only chooses among cards that have room.
    pub plan: Planned,
}

impl PodRequest {
    pub fn holds(&self, Allocation { owner, source, .. }: &Allocation) -> bool {
        match source {
            Source::Scheduler(uid) => *uid == self.uid,
            Source::Claim(claimed) => claimed.pod == self.uid,
            // A later pod of the same name holds nothing unless it asks for such a device.
            Source::Kubelet(device) => {
                (self.resources.whole > 0 || device.resource != WHOLE)
                    && owner.pod == self.name
                    && owner.namespace == self.namespace
            }
        }
    }

    pub fn pod_name(&self) -> PodName {
        PodName {
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            uid: self.uid.clone(),
        }
    }
}
