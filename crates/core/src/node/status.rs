//! What a node and the controller tell each other. The `GpuNode` CRD describes each field.

use std::collections::BTreeMap;

use crate::{
    driver::installer::Installation,
    health::{Fault, Order},
    model::{
        allocation::{Allocation, Amount, Owner},
        cause::Finding,
        device::{Device, Offer},
        id::{PodUid, Uuid},
        mig::{Partition, Profile, Slices},
        resource::{MIG_PREFIX, WHOLE},
        units::Mib,
        version::Version,
    },
    scheduling::{
        autoscaling::Card,
        capacity::{Holding, holdings},
        scheduler::Gpus,
        tenants::Report,
    },
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeSpec {
    pub isolated: BTreeMap<Uuid, String>,
    pub orders: BTreeMap<Uuid, Order>,
    pub driver: Option<String>,
    pub admitting: Option<PodUid>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeStatus {
    pub driver_version: Option<Version>,
    pub cuda_version: Option<Version>,
    pub offered: u32,
    pub sharing: Option<SharingStatus>,
    pub dra: bool,
    pub cards: Vec<CardStatus>,
    pub allocations: Vec<Allocation>,
    pub findings: Vec<Finding>,
    pub installation: Option<Installation>,
    pub pool: Option<String>,
    pub policy_generation: Option<i64>,
    pub observed_generation: Option<i64>,
    pub overruns: Vec<PodUid>,
    pub idle_pods: BTreeMap<PodUid, u64>,
    pub fault_evictions: Vec<PodUid>,
    pub uninstall_report: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct CardStatus {
    pub index: u32,
    pub uuid: Uuid,
    pub name: String,
    pub minor: u32,
    pub memory: Option<Mib>,
    pub reserved: Option<Mib>,
    pub pci: String,
    pub numa_node: Option<u32>,
    pub offer: Option<Offer>,
    pub fault: Option<Fault>,
    pub foreign: Option<Mib>,
    pub advertised: BTreeMap<String, u32>,
    pub instances: BTreeMap<Uuid, Mib>,
    pub unshared: bool,
    pub draining: bool,
    pub excluded: bool,
    pub reset_with: Vec<Uuid>,
    pub reserved_by: Option<String>,
    pub on_demand: Option<OnDemand>,
    /// It is withdrawn, to get its declared MIG layout.
    pub reshaping: bool,
}

/// A card that makes MIG instances as pods ask for them.
#[derive(Debug, Clone, PartialEq)]
pub struct OnDemand {
    pub profiles: Vec<Profile>,
    /// The instances that somebody else has made, which stay.
    pub foreign: Vec<Partition>,
    /// Whether it can be had whole while it is idle.
    pub may_be_whole: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SharingStatus {
    pub via: Via,
    pub agent: PodUid,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Via {
    Nri,
    Shim,
}

impl CardStatus {
    /// What pods can have of it.
    pub fn sellable(&self) -> Mib {
        self.memory.unwrap_or_default().saturating_sub(self.reserved.unwrap_or_default())
    }

    /// What is held of the card and its instances, each with the part of a GPU that it is billed as.
    pub fn holdings<'a>(&self, allocations: &'a [Allocation]) -> Vec<(Holding<'a>, f64)> {
        let part = |Holding { allocation, memory, compute, .. }: &Holding| match allocation.amount {
            Amount::Replica => 1.0 / f64::from(self.advertised.values().sum::<u32>().max(1)),
            _ => {
                (memory.0 as f64 / self.sellable().0.max(1) as f64).max(f64::from(*compute) / 100.0)
            }
        };
        let devices = self.devices(allocations);
        let held = devices.iter().flat_map(|device| holdings(device, allocations));
        held.map(|holding| (holding, part(&holding))).collect()
    }

    /// The part of a GPU that one container holds here.
    pub fn part_of(&self, allocations: &[Allocation], container: &Owner) -> f64 {
        let own = Vec::from_iter(allocations.iter().filter(|it| it.owner == *container).cloned());
        self.holdings(&own).iter().map(|(_, part)| part).sum()
    }

    /// The card, followed by its MIG instances.
    pub fn devices(&self, allocations: &[Allocation]) -> Vec<Device> {
        let card = Device {
            is_offered: self.offer.is_some() && !self.draining,
            is_reserved: self.reserved_by.is_some(),
            ..Device::card(self.uuid.clone(), &self.name, self.sellable())
        };
        let divided = Device { takes_shares: false, units: 0, ..card.clone() };
        let units = self.advertised.get(WHOLE).copied().unwrap_or(0);
        let card = match (self.advertised.is_empty(), self.instances.is_empty()) {
            (true, _) => Device {
                foreign: self.foreign.unwrap_or_default(),
                takes_shares: !self.unshared,
                units: self.on_demand.as_ref().is_none_or(|it| it.may_be_whole).into(),
                slices: self.on_demand.as_ref().map(|it| Slices {
                    profiles: it.profiles.clone().into(),
                    taken: Partition::union(it.foreign.clone()),
                }),
                ..card
            },
            (false, true) => Device { units, ..divided.clone() },
            (false, false) => divided.clone(),
        };
        // The status counts the units of all instances together. While the strategy changes, only the
        // instances that pods hold as units have any.
        let holds_a_unit = |uuid: &Uuid| {
            let mut held = allocations
                .iter()
                .filter(|it| it.device == *uuid)
                .filter_map(Allocation::advertised);
            held.any(|device| device.resource == WHOLE)
        };
        let mut instances = Vec::from_iter(&self.instances);
        instances.sort_by_key(|(uuid, _)| !holds_a_unit(uuid));
        let count = instances.len() as u32;
        let instances = (0..).zip(instances).map(|(at, (uuid, &memory))| {
            let units = units / count + u32::from(at < units % count);
            Device {
                uuid: uuid.clone(),
                memory,
                parent: Some(self.uuid.clone()),
                units,
                ..divided.clone()
            }
        });
        [card].into_iter().chain(instances).collect()
    }
}

impl NodeStatus {
    /// `uid` is that of the `GpuNode`.
    pub fn report(&self, uid: String) -> Report {
        let cards = self.cards.iter().map(|card| Card {
            is_shared: card.offer == Some(Offer::Shared) && !self.dra,
            reserved_by: card.reserved_by.clone(),
        });
        let listed =
            self.cards.iter().filter(|_| !self.dra).flat_map(|card| card.advertised.keys());
        let instances = listed.filter(|name| name.starts_with(MIG_PREFIX)).cloned().collect();
        Report {
            uid,
            cards: cards.collect(),
            warned_at: self.idle_pods.clone(),
            is_dra: (self.dra || self.policy_generation.is_some()).then_some(self.dra),
            instances,
        }
    }

    /// The cards that shares can land on, or on which instances can be made. With DRA, a claim for a share can also get a card that takes none.
    pub fn shareable_cards(&self) -> Vec<Device> {
        let cards = self.cards.iter().filter(|card| !card.excluded);
        cards
            .flat_map(|card| card.devices(&[]))
            .filter(|device| {
                device.takes_shares
                    || device.slices.is_some()
                    || (self.dra && device.parent.is_none() && device.units > 0)
            })
            .collect()
    }
}

impl From<NodeStatus> for Gpus {
    fn from(status: NodeStatus) -> Self {
        let cards = status.cards.iter().filter(|card| !card.excluded);
        let devices = cards.flat_map(|card| card.devices(&status.allocations));
        let devices =
            devices.map(|it| Device { is_offered: it.is_offered && !status.dra, ..it }).collect();
        Self {
            devices,
            allocations: status.allocations,
            agent: status.sharing.map(|sharing| sharing.agent),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{partition, ready_node},
        model::policy::MigStrategy,
        node::state::Settings,
        request::Request,
        scheduling::capacity::FreeCapacity,
    };

    #[test]
    fn a_selector_names_mig_instances_by_their_card() {
        let (mut node, mut settings) = (ready_node(2), Settings::default());
        let gpus = &mut node.checkpoint.inventory.as_mut().unwrap().gpus;
        gpus.iter_mut().for_each(|gpu| partition(gpu, &["1g.10gb"; 2]));
        settings.policy.nodes.offering.mig_strategy = MigStrategy::Single;
        node.desired.settings = Some(settings);
        node.replan();
        let capacity = FreeCapacity::new(&Gpus::from(node.plan.status).devices, &[]);
        let admits = |whole| {
            let mut request = Request { whole, ..Request::default() };
            request.selector.uuids = vec!["gpu-1".into()];
            capacity.admits(&request)
        };
        assert_eq!((capacity.units(), admits(2), admits(3)), (4, true, false));
    }
}
