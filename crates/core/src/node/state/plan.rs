//! The planner: from what is observed, desired and recorded to what the node offers and does.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
};

use super::{MigStep, NodeState, Settings, repair::RepairStep};
use crate::{
    driver::resources::check_node,
    model::{
        allocation::Allocation,
        cause::{self, Finding},
        device::{AdvertisedDevice, Offer},
        gpu::Gpu,
        id::Uuid,
        policy::{MigStrategy, Offering},
        resource::WHOLE,
    },
    node::{
        advertise, checks, labels, layout,
        status::{CardStatus, NodeStatus, SharingStatus},
    },
    scheduling::allocate::allocate,
};

/// The agent's tasks make the kubelet, the API server and the cards agree with this.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    /// The device lists for the kubelet.
    pub advertised: Vec<Advertised>,
    /// The healthy cards that shares wait for, which the Node's count must leave out.
    pub awaited_cards: BTreeSet<Uuid>,
    /// Whether the kubelet's list needs a healthy device that stands for no card. With none, it fails
    /// a share that a LimitRange has given `nvidia.com/gpu: 0`.
    pub needs_placeholder: bool,
    /// The status for the `GpuNode`.
    pub status: NodeStatus,
    /// The next step of a repair, for one card at a time.
    pub repair: Option<(Gpu, RepairStep)>,
    /// The next step for each card whose MIG mode or instances must change.
    pub mig: Vec<(Uuid, MigStep)>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Advertised {
    pub device: AdvertisedDevice,
    pub numa_node: Option<u32>,
    pub is_healthy: bool,
}

impl Advertised {
    /// Whether the kubelet counts it in the node's allocatable `nvidia.com/gpu`.
    pub fn is_counted(&self) -> bool {
        self.is_healthy && self.device.resource == WHOLE
    }
}

impl NodeState {
    /// Records the node's policy and its shares in the checkpoint, and makes the plan anew.
    pub fn replan(&mut self) {
        self.note_pending_pods();
        let pool = self.pool();
        if let Some(settings) = &self.desired.settings {
            self.checkpoint.policy = settings.policy.for_pool(pool.as_deref());
            layout::follow_label(&mut self.checkpoint.policy.offering, &settings.labels);
        }
        self.checkpoint.has_slice |= self.is_dra();
        self.find_claim_users();
        let mut awaited_cards = BTreeSet::new();
        if let Some((shares, awaited)) = self.allocate_shares() {
            self.checkpoint.replace(Allocation::is_by_scheduler, shares);
            awaited_cards = awaited;
        }
        self.note_made_instances();
        for pod in self.observed.pods.iter().flatten().filter(|pod| pod.is_admitted) {
            self.desired.admitting.remove(&pod.request.uid);
        }
        self.plan = self.make_plan(pool, awaited_cards);
    }

    fn pool(&self) -> Option<String> {
        let Settings { policy, labels, .. } = self.desired.settings.as_ref()?;
        // A pool's own settings change labels such as the product, which must not take the node out of it.
        let plain = LazyCell::new(|| {
            labels.clone().into_iter().chain(self.labels(&Offering::default())).collect()
        });
        let pool = policy.pools.iter().find(|pool| labels::holds(&plain, &pool.node_selector));
        pool.map(|pool| pool.name.clone())
    }

    /// Ends the shares of pods that have gone, and makes those of new pods that fit. Also gives the
    /// cards that new pods wait for. Nothing until the pods are known.
    fn allocate_shares(&self) -> Option<(Vec<Allocation>, BTreeSet<Uuid>)> {
        self.observed.pods.as_ref()?;
        let (kubelet, recorded) = (&self.observed.kubelet, &self.checkpoint.allocations);
        let takes_shares = kubelet.has_listed
            && !kubelet.is_list_partial
            && self.is_selected() == Some(true)
            && !self.checkpoint.has_slice;
        let cards = self.gpus().iter().filter(|_| takes_shares);
        let cards = Vec::from_iter(cards.map(|gpu| self.card(gpu)));
        let devices = Vec::from_iter(cards.iter().flat_map(|(card, _)| card.devices(recorded)));
        let units = Vec::from_iter(cards.into_iter().map(|(card, advertised)| {
            let is_covered = self.is_covered(&card.uuid);
            (
                card.uuid,
                advertised.iter().filter(|it| it.is_counted() && !is_covered).count() as u32,
            )
        }));
        let handed_out = Vec::from_iter(kubelet.handed_out.keys());
        let shares = allocate(&devices, recorded, &handed_out, &Vec::from_iter(self.pods())).shares;
        Some(self.observed.count.grant(&units, recorded, &shares))
    }

    fn make_plan(&self, pool: Option<String>, awaited_cards: BTreeSet<Uuid>) -> Plan {
        let Self { observed, desired, checkpoint, .. } = self;
        let (cards, advertised): (Vec<_>, Vec<_>) =
            self.gpus().iter().map(|gpu| self.card(gpu)).unzip();
        let inventory = checkpoint.inventory.as_ref();
        let via = self
            .sharing()
            .and_then(Result::ok)
            .filter(|_| self.share_obstacle().is_none() && !self.is_dra());
        let status = NodeStatus {
            driver_version: inventory.map(|inventory| inventory.driver_version.clone()),
            cuda_version: inventory.and_then(|inventory| inventory.cuda_version.clone()),
            offered: cards.iter().filter_map(|card| card.offer).count() as u32,
            sharing: via.map(|via| SharingStatus { via, agent: observed.agent.clone() }),
            dra: self.is_dra(),
            cards,
            allocations: checkpoint.allocations.clone(),
            findings: self.findings(),
            installation: Some(self.installation()),
            pool,
            policy_generation: desired.settings.as_ref().and_then(|settings| settings.generation),
            observed_generation: desired.generation,
            fault_evictions: self.fault_evictions(),
            overruns: observed.overruns.iter().cloned().collect(),
            idle_pods: observed.idle_pods.clone(),
            uninstall_report: observed.uninstall_report.clone(),
        };
        let advertised =
            Vec::from_iter(advertised.into_iter().flatten().chain(self.reservation_markers()));
        let needs_placeholder =
            !desired.admitting.is_empty() && !advertised.iter().any(Advertised::is_counted);
        Plan {
            advertised,
            awaited_cards,
            needs_placeholder,
            status,
            repair: self.next_repair(),
            mig: self.next_mig_steps(),
        }
    }

    /// How the card is offered, as the `GpuNode` shows it and as the kubelet is told.
    fn card(&self, gpu: &Gpu) -> (CardStatus, Vec<Advertised>) {
        let (devices, retired) = self.devices_to_advertise(gpu);
        let (is_shared, is_left_to_dra) =
            (self.checkpoint.is_shared(&gpu.uuid), self.is_left_to_dra(gpu));
        let claimable = is_left_to_dra.then(|| self.planned(gpu).unwrap_or_default());
        let (offered, on_demand) = (claimable.as_ref().unwrap_or(&devices), self.on_demand(gpu));
        let offer = match offered.first() {
            _ if is_shared => Some(Offer::Shared),
            _ if self.checkpoint.is_divided(&gpu.uuid) => Some(Offer::Mig),
            first => first.map(AdvertisedDevice::kind).or(on_demand.as_ref().map(|_| Offer::Mig)),
        };
        let offer = offer.filter(|_| self.may_offer(gpu));
        let mut counts = BTreeMap::new();
        for device in offered.iter().filter(|device| device.kind() != Offer::Whole) {
            *counts.entry(device.resource.clone()).or_default() += 1;
        }
        let on_bus = self.observed.machine.cards.iter().find(|card| card.address == gpu.pci);
        let (numa_node, is_healthy) = (
            on_bus.and_then(|card| card.numa_node),
            offer.is_some() && !is_left_to_dra && (!is_shared || self.is_covered(&gpu.uuid)),
        );
        let (takes_shares, is_changing_hands) = match self.is_dra() {
            true => {
                let devices = self.slice_devices();
                (
                    devices.iter().any(|it| it.takes_shares && it.device.gpu.uuid == gpu.uuid),
                    self.is_held_otherwise(gpu, &devices),
                )
            }
            false => (self.takes_shares(gpu), is_left_to_dra),
        };
        let status = CardStatus {
            index: gpu.index,
            uuid: gpu.uuid.clone(),
            name: gpu.name.clone(),
            minor: gpu.minor,
            memory: gpu.memory,
            reserved: gpu.reserved,
            pci: gpu.pci.clone(),
            numa_node,
            offer,
            fault: self.checkpoint.health.faults.get(&gpu.uuid).cloned(),
            foreign: self.observed.warnings.get(&gpu.uuid).and_then(|warnings| warnings.foreign),
            advertised: counts,
            instances: gpu
                .mig_instances
                .iter()
                .filter(|_| on_demand.is_none())
                .map(|mig| (mig.uuid.clone(), mig.shape.memory))
                .collect(),
            unshared: !takes_shares,
            draining: is_changing_hands
                || self.observed.reshaping.failures.contains_key(&gpu.uuid)
                || (is_healthy && !retired.is_empty()),
            excluded: self.is_excluded(gpu),
            reset_with: self.reset_peers(gpu).iter().map(|peer| peer.uuid.clone()).collect(),
            reserved_by: self.reservation_of(&gpu.uuid).map(|pod| pod.request.name.clone()),
            reshaping: self.awaits_layout(gpu) && self.objection(gpu).is_none(),
            on_demand,
        };
        let advertised = |device: AdvertisedDevice| {
            let may_stay = !retired.contains(&device) || self.is_guarded(&device);
            Advertised { device, numa_node, is_healthy: is_healthy && may_stay }
        };
        (status, devices.into_iter().map(advertised).collect())
    }

    /// Whether gpuyard's scheduler can be trusted to keep the next pod off a device that the policy has
    /// retired. Otherwise only a lower count does, which also keeps pods off the node's other cards.
    fn is_guarded(&self, device: &AdvertisedDevice) -> bool {
        let (Some(settings), Some(pods)) = (&self.desired.settings, &self.observed.pods) else {
            return true;
        };
        let mut held =
            self.checkpoint.allocations.iter().filter(|it| it.advertised() == Some(device));
        let is_ours =
            |it: &Allocation| pods.iter().any(|pod| !pod.is_foreign && pod.request.holds(it));
        settings.policy.scheduling.whole_gpus && device.resource == WHOLE && held.any(is_ours)
    }

    /// Also gives those of them that are listed only because pods hold them.
    fn devices_to_advertise(&self, gpu: &Gpu) -> (Vec<AdvertisedDevice>, Vec<AdvertisedDevice>) {
        let offering = &self.checkpoint.policy.offering;
        let planned = match self.planned(gpu) {
            _ if self.stands_back() => return Default::default(),
            _ if self.is_left_to_dra(gpu) => Vec::new(),
            _ if self.checkpoint.is_shared(&gpu.uuid) && self.is_covered(&gpu.uuid) => {
                vec![AdvertisedDevice::whole(&gpu.uuid)]
            }
            // With no reservation, a card with shares is left out until it is empty.
            _ if self.checkpoint.is_divided(&gpu.uuid) => Vec::new(),
            Ok(planned) => planned,
            // The card counts in the node's capacity, as an unhealthy one.
            Err(_) if offering.mig_strategy == MigStrategy::None && !offering.excludes(gpu) => {
                vec![AdvertisedDevice::whole(&gpu.uuid)]
            }
            Err(_) => Vec::new(),
        };
        let held =
            self.checkpoint.allocations.iter().chain(self.observed.kubelet.handed_out.keys());
        let held = held.filter(|it| it.card == gpu.uuid).filter_map(Allocation::advertised);
        let retired = held.clone().filter(|device| !planned.contains(device)).cloned().collect();
        (advertise::listed(planned, &Vec::from_iter(held)), retired)
    }

    pub(super) fn may_offer(&self, gpu: &Gpu) -> bool {
        let can_be_opened =
            self.resources().is_some_and(|resources| check_node(resources, gpu).is_ok());
        let is_sound = self.checkpoint.health.is_examined
            && self.objection(gpu).is_none()
            && self.is_tried(gpu);
        can_be_opened
            && is_sound
            && !self.awaits_layout(gpu)
            && self.is_wanted(gpu)
            && !self.is_changing_driver()
    }

    /// A broken driver first, unless it is only the cards' faults that break it.
    fn findings(&self) -> Vec<Finding> {
        let mut findings = self.node_findings();
        let at = usize::from(
            matches!(&self.observed.driver, Some(Err(broken)) if broken.cause != cause::GPU_HARDWARE_INIT_FAILURE.id),
        );
        findings.splice(at..at, self.card_findings());
        findings
    }

    pub fn card_findings(&self) -> impl Iterator<Item = Finding> {
        let objections = self.gpus().iter().filter_map(|gpu| self.objection(gpu));
        let warnings = self.gpus().iter().filter_map(|gpu| self.observed.warnings.get(&gpu.uuid));
        objections.chain(warnings.flat_map(|warnings| warnings.findings.clone()))
    }

    pub fn node_findings(&self) -> Vec<Finding> {
        let mut findings = match (&self.observed.driver, &self.checkpoint.inventory) {
            (Some(Err(finding)), _) => vec![finding.clone()],
            (Some(Ok(resources)), Some(inventory)) => {
                checks::shortcomings(resources, inventory, &self.checkpoint.policy)
            }
            _ => Vec::new(),
        };
        findings.extend(self.mig_findings());
        findings.extend(self.installation_finding());
        findings.extend(self.checkpoint.other_plugin.iter().map(|socket| {
            cause::ANOTHER_DEVICE_PLUGIN
                .found(format!("{socket} serves this node's GPUs to the kubelet"))
        }));
        findings.extend(self.observed.reports.values().cloned());
        findings.extend(
            self.observed.kubelet.trouble.iter().map(|it| cause::KUBELET_UNREACHABLE.found(it)),
        );
        match self.is_dra() {
            true => findings.extend(self.dra_findings()),
            false => findings.extend(self.sharing().and_then(Result::err)),
        }
        findings
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use crate::{
        fixtures::{hear, pod_request, ready_node, shares},
        health::{RepairAction, Symptom},
        model::{allocation::Owner, cause, device::AdvertisedDevice},
        request::Request,
        scheduling::{capacity::FreeCapacity, scheduler::Gpus},
    };

    #[test]
    fn no_scheduler_gives_out_a_replica_once_time_slicing_is_off() {
        for is_ours in [true, false] {
            let mut node = ready_node(1);
            node.desired.settings.as_mut().unwrap().policy.scheduling.whole_gpus = true;
            hear(&mut node, &[pod_request("a", Request { whole: 1, ..Request::default() })]);
            node.observed.pods.as_mut().unwrap()[0].is_foreign = !is_ours;
            let owner = Owner { namespace: "default".into(), pod: "a".into(), ..Owner::default() };
            node.record_kubelet(vec![(owner, AdvertisedDevice::whole("GPU-0::0"))], Instant::now());
            node.replan();
            assert_eq!(node.plan.advertised[0].is_healthy, is_ours);
            // The replica's pod has ended, and the agent has yet to say so.
            assert_eq!(FreeCapacity::new(&Gpus::from(node.plan.status).devices, &[]).units(), 0);
        }
    }

    #[test]
    fn the_placeholder_is_listed_only_until_its_pod_is_admitted() {
        let mut node = ready_node(1);
        node.desired.admitting.insert("share".into());
        node.replan();
        assert!(!node.plan.needs_placeholder);
        hear(&mut node, &[pod_request("share", shares(&[1]))]);
        assert!(node.plan.needs_placeholder);
        node.observed.pods.as_mut().unwrap()[0].is_admitted = true;
        node.replan();
        assert!(!node.plan.needs_placeholder);
    }

    #[test]
    fn a_node_that_cannot_grant_a_share_attracts_none() {
        let (mut full, mut unlisted) = (ready_node(1), ready_node(1));
        assert!(full.plan.status.sharing.is_some());
        full.observed
            .reports
            .insert(cause::LEDGER_NOT_SAVED.id, cause::LEDGER_NOT_SAVED.found("full"));
        (unlisted.observed.kubelet.has_listed, unlisted.observed.kubelet.trouble) =
            (false, Some("no socket".into()));
        for (mut node, cause) in [(full, "ledger-not-saved"), (unlisted, "kubelet-unreachable")] {
            node.replan();
            assert_eq!(
                (node.plan.status.sharing, &*node.plan.status.findings[0].cause),
                (None, cause)
            );
        }
    }

    #[test]
    fn no_share_is_granted_before_init_containers_have_been_looked_for() {
        let mut node = ready_node(1);
        node.observed.pods = None;
        node.record_kubelet(Vec::new(), Instant::now());
        hear(&mut node, &[pod_request("share", shares(&[1]))]);
        assert_eq!(node.checkpoint.allocations, []);
        assert!(node.record_kubelet(Vec::new(), Instant::now()));
        node.replan();
        assert_eq!(node.checkpoint.allocations.len(), 1);
    }

    #[test]
    fn a_card_that_is_to_be_replaced_stays_out_when_the_ledger_is_lost() {
        let mut before = ready_node(2);
        for (card, repair) in [("GPU-0", RepairAction::Reset), ("GPU-1", RepairAction::Replace)] {
            before.checkpoint.health.suffer(
                &card.into(),
                Symptom::new(cause::GPU_FAULT.found("seen"), repair),
                1,
            );
        }
        before.replan();
        for (has_lost_ledger, faulty) in [(true, &["GPU-1"][..]), (false, &[])] {
            let mut node = ready_node(2);
            node.observed.has_lost_ledger = has_lost_ledger;
            node.recover_faults(before.plan.status.cards.clone());
            assert!(
                node.checkpoint.health.faults.keys().map(|card| &**card).eq(faulty.iter().copied())
            );
        }
    }
}
