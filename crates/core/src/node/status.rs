//! What a node and the controller tell each other. The `GpuNode` CRD describes each field.

use std::collections::BTreeMap;

use crate::{
    driver::installer::Installation,
    health::{Fault, Order},
    model::{
        allocation::Allocation,
        cause::Finding,
        device::{Device, Offer},
        id::{PodUid, Uuid},
        resource::WHOLE,
        units::Mib,
        version::Version,
    },
    scheduling::scheduler::Gpus,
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
    pub cards: Vec<CardStatus>,
    pub allocations: Vec<Allocation>,
    pub findings: Vec<Finding>,
    pub installation: Option<Installation>,
    pub pool: Option<String>,
    pub policy_generation: Option<i64>,
    pub observed_generation: Option<i64>,
    pub overruns: Vec<PodUid>,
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

    /// The card, followed by its MIG instances.
    pub fn devices(&self, allocations: &[Allocation]) -> Vec<Device> {
        let card = Device {
            is_offered: self.offer.is_some() && !self.draining,
            ..Device::card(self.uuid.clone(), &self.name, self.sellable())
        };
        let divided = Device { takes_shares: false, units: 0, ..card.clone() };
        let units = self.advertised.get(WHOLE).copied().unwrap_or(0);
        let card = match (self.advertised.is_empty(), self.instances.is_empty()) {
            (true, _) => Device {
                foreign: self.foreign.unwrap_or_default(),
                takes_shares: !self.unshared,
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

impl From<NodeStatus> for Gpus {
    fn from(status: NodeStatus) -> Self {
        let cards = status.cards.iter().filter(|card| !card.excluded);
        let devices = cards.flat_map(|card| card.devices(&status.allocations)).collect();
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
