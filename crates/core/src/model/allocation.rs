//! Who holds how much of which device, and on whose word.

use super::{
    device::{AdvertisedDevice, Offer},
    gpu::{Gpu, MigInstance},
    id::{PodUid, Uuid},
    mig::Partition,
    units::Mib,
};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Allocation {
    pub card: Uuid,
    pub owner: Owner,
    /// The card itself, or a MIG instance on it.
    pub device: Uuid,
    pub amount: Amount,
    pub source: Source,
}

/// A container. It is empty for a device that the kubelet has taken and does not list yet.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub namespace: String,
    pub pod: String,
    pub container: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Amount {
    All,
    Share(Share),
    /// A replica reserves neither memory nor time.
    Replica,
    /// A MIG instance that the agent makes for it. The device is the card, since a reboot can change the instance's UUID.
    Instance(Partition),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// The kubelet tells a pod's name, and not its UID.
    Kubelet(AdvertisedDevice),
    Scheduler(PodUid),
    /// DRA. The claim has an allocation for each container that uses it, and those count once.
    Claim(Box<Claimed>),
}

/// One device of a ResourceClaim, which is in its owner's namespace.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claimed {
    pub uid: String,
    pub name: String,
    /// The device's name in the node's ResourceSlice.
    pub device: String,
    /// The claim's requests that it serves.
    pub requests: Vec<String>,
    /// Empty, as is the owner's name, while no pod is known to use it.
    pub pod: PodUid,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Share {
    pub memory: Mib,
    /// Percent of the card's time; 0 reserves none.
    pub compute: u32,
    pub steps: Steps,
}

/// The steps of a pod's start in which a container runs. Those that never run together reuse room.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Steps {
    pub first: u32,
    pub last: u32,
}

impl Allocation {
    pub fn by_kubelet(owner: Owner, card: Uuid, advertised: AdvertisedDevice) -> Self {
        let device =
            if advertised.is_on_instance() { advertised.target().into() } else { card.clone() };
        let amount =
            if advertised.kind() == Offer::TimeSliced { Amount::Replica } else { Amount::All };
        Self { card, owner, device, amount, source: Source::Kubelet(advertised) }
    }

    pub fn by_scheduler(owner: Owner, card: Uuid, pod: PodUid, share: Share) -> Self {
        let (amount, source) = (Amount::Share(share), Source::Scheduler(pod));
        Self { device: card.clone(), card, owner, amount, source }
    }

    pub fn share(&self) -> Option<&Share> {
        if let Amount::Share(share) = &self.amount { Some(share) } else { None }
    }

    pub fn is_share(&self) -> bool {
        self.share().is_some()
    }

    pub fn partition(&self) -> Option<Partition> {
        if let Amount::Instance(partition) = self.amount { Some(partition) } else { None }
    }

    /// The MIG instance that it holds of its card, if that exists.
    pub fn instance_on<'a>(&self, gpu: &'a Gpu) -> Option<&'a MigInstance> {
        self.partition().map_or_else(|| gpu.instance(&self.device), |it| gpu.instance_at(&it))
    }

    pub fn pod_uid(&self) -> Option<&PodUid> {
        match &self.source {
            Source::Kubelet(_) => None,
            Source::Scheduler(uid) => Some(uid),
            Source::Claim(claimed) => Some(&claimed.pod),
        }
    }

    pub fn is_by_kubelet(&self) -> bool {
        matches!(self.source, Source::Kubelet(_))
    }

    pub fn is_by_scheduler(&self) -> bool {
        matches!(self.source, Source::Scheduler(_))
    }

    pub fn is_by_claim(&self) -> bool {
        matches!(self.source, Source::Claim(_))
    }

    pub fn claimed(&self) -> Option<&Claimed> {
        if let Source::Claim(claimed) = &self.source { Some(claimed) } else { None }
    }

    /// The same for all the containers that use one device of one claim.
    pub fn claim_key(&self) -> Option<(&str, &str)> {
        self.claimed().map(|it| (&*it.uid, &*it.device))
    }

    pub fn advertised(&self) -> Option<&AdvertisedDevice> {
        if let Source::Kubelet(device) = &self.source { Some(device) } else { None }
    }

    pub fn kind(&self) -> Offer {
        match self.amount {
            Amount::Share(_) => Offer::Shared,
            Amount::Replica => Offer::TimeSliced,
            Amount::All if self.device == self.card => Offer::Whole,
            Amount::All | Amount::Instance(_) => Offer::Mig,
        }
    }
}

impl Share {
    pub fn floor(&self, card: Mib) -> u32 {
        floor(self.memory, self.compute, card)
    }
}

/// The percent of a card's time that no other pod can reserve: what the share reserves, or else as
/// large a part as it has of the memory.
pub fn floor(memory: Mib, compute: u32, card: Mib) -> u32 {
    match compute {
        0 => (memory.0.saturating_mul(100) / card.0.max(1)).clamp(1, 100) as u32,
        reserved => reserved,
    }
}

impl Steps {
    /// Those of a pod that has no init container.
    pub const ONLY: Self = Self { first: 0, last: 0 };

    /// The most that is held at any one time.
    pub fn peak(holds: impl Iterator<Item = (Self, u64)> + Clone) -> u64 {
        let at = |step| {
            holds
                .clone()
                .filter(|(steps, _)| (steps.first..=steps.last).contains(&step))
                .fold(0, |sum: u64, hold| sum.saturating_add(hold.1))
        };
        holds.clone().map(|(steps, _)| at(steps.first)).max().unwrap_or(0)
    }
}
