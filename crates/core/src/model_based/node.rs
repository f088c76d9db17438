//! One node: the agent's real state, its disk, and a kubelet that records what containers were given.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Instant,
};

use fastrand::Rng;
use serde_json::json;

use super::node_name;
use crate::{
    fixtures::{ready_node, take_mig_step},
    health::{RepairAction, Symptom},
    model::{
        allocation::{Allocation, Owner, floor},
        cause,
        device::{AdvertisedDevice, Offer},
        gpu::Gpu,
        id::{PodUid, Uuid},
        mig::Partition,
        policy::MigStrategy,
        resource::WHOLE,
        units::Mib,
    },
    node::{
        checkpoint::Checkpoint,
        state::{MigStep, NodeState, RunningPod, Saved, Settings},
        status::NodeSpec,
    },
    request::PodRequest,
};

pub(super) const CARDS: usize = 3;

#[derive(Clone)]
pub(super) struct Node {
    pub(super) agent: NodeState,
    ledger: Checkpoint,
    settings: Settings,
    /// The healthy devices, as the kubelet last heard of them.
    healthy: Vec<AdvertisedDevice>,
    admitted: BTreeMap<PodUid, Admitted>,
    /// The cards as they are, which the ledger may not know yet.
    cards: Vec<Gpu>,
    is_on_demand: bool,
}

#[derive(Clone)]
struct Admitted {
    request: PodRequest,
    devices: Vec<AdvertisedDevice>,
    /// The caps of each container that has started, in the order of the request's parts.
    caps: Vec<Vec<(Uuid, Mib)>>,
    /// The copy in the pod's folder.
    served: Vec<Allocation>,
}

impl Admitted {
    /// The most memory and time that its containers are promised of a card at one time.
    fn peak(&self, gpu: &Gpu) -> (u64, u32) {
        let at = |step: u32| {
            let running = self.request.resources.parts.iter().zip(&self.caps);
            let running =
                running.filter(|(part, _)| (part.steps.first..=part.steps.last).contains(&step));
            let held = running.filter_map(|(part, caps)| {
                let memory = caps.iter().find(|cap| cap.0 == gpu.uuid)?.1;
                Some((memory.0, floor(memory, part.share.compute, gpu.sellable())))
            });
            held.fold((0, 0), |sum, held| (sum.0 + held.0, sum.1 + held.1))
        };
        (0..2).map(at).fold((0, 0), |most, held| (most.0.max(held.0), most.1.max(held.1)))
    }
}

impl Node {
    pub(super) fn new(number: usize) -> Self {
        let mut agent = ready_node(CARDS as u32);
        agent.observed.agent = format!("agent-{}", node_name(number)).into();
        agent.replan();
        let (ledger, settings) = (agent.checkpoint.clone(), Settings::default());
        let mut node = Self {
            cards: agent.gpus().to_vec(),
            is_on_demand: false,
            agent,
            ledger,
            settings,
            healthy: Vec::new(),
            admitted: BTreeMap::new(),
        };
        node.tell_kubelet();
        node
    }

    fn update<T>(&mut self, change: impl FnOnce(&mut NodeState) -> T) -> T {
        let result = change(&mut self.agent);
        self.agent.replan();
        result
    }

    pub(super) fn hear_of_pods(&mut self, pods: Vec<PodRequest>) {
        let running = |request| RunningPod { request, is_pending: true, ..RunningPod::default() };
        self.update(|agent| agent.observed.pods = Some(pods.into_iter().map(running).collect()));
    }

    /// The agent asks the kubelet's pod-resources API.
    pub(super) fn poll(&mut self, now: Instant) {
        let list = self.admitted.values().flat_map(|Admitted { request, devices, .. }| {
            let (namespace, pod) = (request.namespace.clone(), request.name.clone());
            let owner = Owner { namespace, pod, container: "main".into() };
            devices.iter().map(move |device| (owner.clone(), device.clone()))
        });
        let list = list.collect();
        self.update(|agent| agent.record_kubelet(list, now));
    }

    /// The agent hears of its Node's count.
    pub(super) fn observe_count(&mut self, count: u32, now: Instant) {
        self.update(|agent| agent.observed.count.observe(count, now));
    }

    /// The count that the agent writes.
    pub(super) fn count(&self) -> u32 {
        let plan = &self.agent.plan;
        plan.advertised.iter().filter(|it| it.is_counted()).count() as u32
            - plan.awaited_cards.len() as u32
    }

    pub(super) fn save(&mut self) {
        self.ledger = self.agent.checkpoint.clone();
        self.update(|agent| agent.observed.saved = Saved::of(&agent.checkpoint));
    }

    /// The agent dies with whatever it had not saved, and starts as the real one does.
    pub(super) fn restart(&mut self, loses_ledger: bool, published: Vec<Allocation>, now: Instant) {
        if loses_ledger {
            self.ledger = ready_node(CARDS as u32).checkpoint;
        }
        let old = std::mem::replace(&mut self.agent, NodeState::new(self.ledger.clone())).observed;
        let served = Vec::from_iter(self.admitted.values().flat_map(|pod| pod.served.clone()));
        self.update(|agent| {
            agent.checkpoint.recover_shares(served);
            let new = &mut agent.observed;
            (new.agent, new.driver, new.runtime) = (old.agent, old.driver, old.runtime);
        });
        self.ask_driver();
        self.update(|agent| agent.obey(NodeSpec::default(), published));
        self.apply(self.settings.clone());
        self.healthy.clear();
        // The plugin registers only after this.
        self.poll(now);
    }

    fn apply(&mut self, mut settings: Settings) {
        settings.policy.scheduling.whole_gpus = true;
        if self.is_on_demand {
            let offering = &mut settings.policy.nodes.offering;
            (offering.mig_strategy, offering.mig.leave_for_whole_cards) =
                (MigStrategy::OnDemand, true);
        }
        self.settings = settings.clone();
        self.update(|agent| agent.desired.settings = Some(settings));
    }

    pub(super) fn make_instances_on_demand(&mut self) {
        self.is_on_demand = true;
        self.apply(Settings::default());
    }

    fn ask_driver(&mut self) {
        self.agent.checkpoint.inventory.as_mut().unwrap().gpus.clone_from(&self.cards);
        self.update(|agent| agent.observed.reshaping.has_asked_driver = true);
    }

    /// The instances of the containers that have started, by pod.
    fn instances_on(&self, card: &Uuid) -> Vec<BTreeSet<Partition>> {
        let own = |pod: &Admitted| {
            let started = pod.served.iter().filter(|it| {
                pod.request.containers[..pod.caps.len()].contains(&it.owner.container)
            });
            started.filter(|it| it.card == *card).filter_map(Allocation::partition).collect()
        };
        self.admitted.values().map(own).collect()
    }

    pub(super) fn reshape(&mut self, fails_halfway: bool) -> Option<()> {
        let (uuid, step) = self.agent.plan.mig.first()?.clone();
        let gpu = self.cards.iter_mut().find(|gpu| gpu.uuid == uuid)?;
        take_mig_step(gpu, step);
        if fails_halfway && matches!(step, MigStep::Create(_)) {
            gpu.mig_instances.pop();
        }
        self.ask_driver();
        Some(())
    }

    pub(super) fn change_policy(&mut self, random: &mut Rng) {
        let card = random.usize(..CARDS);
        let offerings = [
            json!({}),
            json!({ "timeSlicing": { "resources": [{ "replicas": 3, "cards": [card] }] } }),
            json!({ "unsharedCards": [card] }),
            json!({ "excludedCards": [card] }),
        ];
        let mut settings = Settings::default();
        settings.policy.nodes.offering =
            serde_json::from_value(random.choice(offerings).unwrap()).unwrap();
        self.apply(settings);
    }

    pub(super) fn toggle_fault(&mut self, card: usize) {
        let card = self.agent.gpus()[card].uuid.clone();
        self.update(|agent| {
            let health = &mut agent.checkpoint.health;
            let finding = cause::GPU_HARDWARE_INIT_FAILURE.found("it does not answer");
            match health.faults.get(&card).map(|fault| fault.id) {
                Some(fault) => health.release(&card, fault),
                None => health.suffer(&card, Symptom::new(finding, RepairAction::Reboot), 1),
            }
        });
    }

    /// Ends all faults, and goes back to the default policy.
    pub(super) fn restore(&mut self) {
        self.agent.checkpoint.health.faults.clear();
        self.apply(Settings::default());
    }

    pub(super) fn tell_kubelet(&mut self) {
        let healthy = self.agent.plan.advertised.iter().filter(|it| it.is_healthy);
        self.healthy = healthy.map(|it| it.device.clone()).collect();
    }

    pub(super) fn healthy_count(&self) -> u32 {
        self.healthy.len() as u32
    }

    pub(super) fn has_admitted(&self, uid: &PodUid) -> bool {
        self.admitted.contains_key(uid)
    }

    /// Gives nothing where the kubelet would fail the pod.
    pub(super) fn admit(&mut self, pod: &PodRequest, random: &mut Rng, now: Instant) -> Option<()> {
        let is_free = |device: &&_| self.admitted.values().all(|pod| !pod.devices.contains(device));
        let count = pod.resources.whole as usize;
        let devices = random.choose_multiple(self.healthy.iter().filter(is_free).cloned(), count);
        if count > 0 {
            let ids = Vec::from_iter(devices.iter().map(|device| device.id.clone()));
            (ids.len() == count).then_some(())?;
            self.update(|agent| agent.hand_out(WHOLE, &[&ids], Path::new("/"), now)).ok()?;
        }
        let admitted =
            Admitted { request: pod.clone(), devices, caps: Vec::new(), served: Vec::new() };
        self.admitted.insert(pod.uid.clone(), admitted);
        Some(())
    }

    /// Each pod's next container asks for its share. Gives nothing if none got one.
    pub(super) fn start_containers(&mut self) -> Option<()> {
        let start = |(uid, pod): (&PodUid, &mut Admitted)| {
            let container = pod.request.containers.get(pod.caps.len())?;
            let setup = self.agent.share_setup(uid, container, Path::new("/")).ok()??;
            pod.caps.push(setup.caps);
            pod.served = setup.pod;
            Some(())
        };
        (self.admitted.iter_mut().filter_map(start).count() > 0).then_some(())
    }

    pub(super) fn stop(&mut self, uid: &PodUid) {
        self.admitted.remove(uid);
    }

    pub(super) fn check_containers(&self) -> Result<(), String> {
        for gpu in &self.cards {
            let used = Vec::from_iter(self.instances_on(&gpu.uuid).into_iter().flatten());
            let masks = used.iter().map(|it| u64::from(it.mask())).sum::<u64>();
            if masks != u64::from(Partition::union(used.clone()))
                || used.iter().any(|it| gpu.instance_at(it).is_none())
            {
                return Err(format!("pods use {used:?} of {gpu:?}"));
            }
            let peaks = self.admitted.values().map(|pod| pod.peak(gpu));
            let (mib, compute) = peaks.fold((0, 0), |sum, peak| (sum.0 + peak.0, sum.1 + peak.1));
            let devices = self.admitted.values().flat_map(|pod| &pod.devices);
            let devices = Vec::from_iter(devices.filter(|device| device.target() == &*gpu.uuid));
            let is_sound = match devices[..] {
                [] => Mib(mib) <= gpu.sellable() && compute <= 100,
                [_] => mib == 0,
                _ => mib == 0 && devices.iter().all(|device| device.kind() == Offer::TimeSliced),
            };
            if !is_sound
                || (gpu.is_in_mig_mode() && mib > 0)
                || !(used.is_empty() || devices.is_empty())
            {
                let card = &gpu.uuid;
                return Err(format!(
                    "{card} has {devices:?}, and shares of {mib} MiB and {compute}%"
                ));
            }
        }
        Ok(())
    }

    pub(super) fn check_plans(&self) {
        for Admitted { request, caps, .. } in self.admitted.values() {
            for (container, caps) in request.containers.iter().zip(caps) {
                let (_, planned) = request.plan.iter().find(|(name, _)| name == container).unwrap();
                assert!(
                    caps.iter().all(|(card, _)| planned.contains(card)),
                    "{caps:?}, {request:?}"
                );
            }
        }
    }
}
