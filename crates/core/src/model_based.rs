//! Drives the agent's and the scheduler's planners through seeded steps, against a model of the API
//! server and the kubelets. The checks read what containers were given, and not what a planner believes.

mod control_plane;
mod node;
mod room;
mod why;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use fastrand::Rng;

use self::{
    control_plane::{ApiPod, ApiServer, Controller},
    node::{CARDS, Node},
};
use crate::{
    fixtures::{instances, mig_profiles, pod_request, shares},
    model::{allocation::Steps, id::PodUid},
    request::{Memory, Request},
    scheduling::room::picture::Means,
};

const NODES: usize = 3;
const MAX_PODS: usize = 16;
/// The cluster is emptied this often, so that a leak cannot hide behind a pod.
const STEPS_A_ROUND: u32 = 500;

#[derive(Debug, Clone, Copy)]
enum Step {
    CreateShare,
    CreateWhole,
    CreateInstance,
    /// The agent takes a MIG step, or half of one.
    Reshape,
    EndPod,
    Schedule,
    /// Another scheduler binds a whole-GPU pod by the node's count alone.
    ScheduleForeign,
    Bind,
    LoseBinding,
    ControllerHearsOfPod,
    ControllerHearsOfNode,
    ControllerLosesWatch,
    ControllerRestarts,
    AgentHearsOfPods,
    AgentLosesWatch,
    AgentPolls,
    AgentSaves,
    AgentPublishes,
    AgentRestarts,
    AgentLosesLedger,
    KubeletHears,
    /// It counts all healthy cards, also those that shares wait for.
    KubeletPublishes,
    KubeletAdmits,
    /// It goes by a list of devices that is out of date.
    KubeletAdmitsEarly,
    StartContainers,
    ToggleFault,
    ChangePolicy,
    PlanPreemption,
    PlanMoves,
    Evict,
}

/// Each step with its weight. Messages are late in every run.
const USUAL: &[(Step, usize)] = &[
    (Step::CreateShare, 6),
    (Step::EndPod, 6),
    (Step::Schedule, 12),
    (Step::Bind, 12),
    (Step::ControllerHearsOfPod, 20),
    (Step::ControllerHearsOfNode, 12),
    (Step::AgentHearsOfPods, 16),
    (Step::AgentPolls, 8),
    (Step::AgentSaves, 12),
    (Step::AgentPublishes, 10),
    (Step::KubeletHears, 10),
    (Step::KubeletPublishes, 1),
    (Step::KubeletAdmits, 14),
    (Step::StartContainers, 14),
];

const WHOLE_PODS: &[(Step, usize)] = &[(Step::CreateWhole, 5), (Step::ScheduleForeign, 6)];

const MIG: &[(Step, usize)] = &[(Step::CreateInstance, 10), (Step::Reshape, 24)];

const MAKING_ROOM: &[(Step, usize)] =
    &[(Step::PlanPreemption, 2), (Step::PlanMoves, 8), (Step::Evict, 6)];

const TROUBLE: &[(Step, usize)] = &[
    (Step::KubeletAdmitsEarly, 6),
    (Step::LoseBinding, 1),
    (Step::ControllerLosesWatch, 1),
    (Step::ControllerRestarts, 1),
    (Step::AgentLosesWatch, 1),
    (Step::AgentRestarts, 1),
    (Step::AgentLosesLedger, 1),
    (Step::ToggleFault, 1),
    (Step::ChangePolicy, 1),
];

struct World {
    random: Rng,
    now: Instant,
    began: Instant,
    api: ApiServer,
    controller: Controller,
    nodes: [Node; NODES],
    created: u32,
    /// The pods that a kubelet has failed.
    rejected: u32,
}

fn node_name(number: usize) -> String {
    format!("node{number}")
}

impl World {
    fn new(seed: u64) -> Self {
        let (nodes, mut api) = (std::array::from_fn(Node::new), ApiServer::default());
        for (number, node) in nodes.iter().enumerate() {
            let request = pod_request(&node.agent.observed.agent, Request::default());
            api.put(ApiPod {
                request,
                node: Some(number),
                is_foreign: true,
                priority: i32::MAX,
                owner: None,
            });
            api.publish(number, node.agent.plan.status.clone());
        }
        let controller = Controller::new(&mut api);
        Self {
            random: Rng::with_seed(seed),
            now: Instant::now(),
            began: Instant::now(),
            api,
            controller,
            nodes,
            created: 0,
            rejected: 0,
        }
    }

    fn create(&mut self, request: Request, is_foreign: bool) {
        if self.api.gpu_pods().count() < MAX_PODS {
            let request = pod_request(&self.next_name(), request);
            let (priority, owner) = (
                self.random.i32(0..2),
                (self.random.u8(..4) > 0).then(|| format!("of-{}", request.uid).into()),
            );
            self.api.put(ApiPod { request, node: None, is_foreign, priority, owner });
        }
    }

    fn next_name(&mut self) -> String {
        self.created += 1;
        format!("pod{:06}", self.created)
    }

    fn random_share(&mut self) -> Request {
        let random = &mut self.random;
        let mut request = shares(&vec![0; random.choice([1, 1, 1, 2]).unwrap()]);
        let has_init_container = random.bool();
        for (step, part) in (0..).zip(&mut request.parts) {
            let sizes = [Memory::Milli(random.u64(1..=1000)), Memory::Mib(random.u64(1..50_000))];
            part.share.memory = random.choice(sizes).unwrap();
            part.share.compute = random.choice([0, 0, 0, 30, 60]).unwrap();
            part.share.cards = random.choice([1, 1, 1, 1, 2]).unwrap();
            if has_init_container {
                part.steps = Steps { first: step, last: step };
            }
        }
        request
    }

    fn end(&mut self, uid: &PodUid) {
        self.nodes.iter_mut().for_each(|node| node.stop(uid));
        self.api.remove(uid);
    }

    fn any_pod(&mut self, is_wanted: impl Fn(&ApiPod) -> bool) -> Option<ApiPod> {
        let pods = Vec::from_iter(self.api.gpu_pods().filter(|pod| is_wanted(pod)));
        self.random.choice(pods).cloned()
    }

    /// The agent waits for longer than its watch of the pods lags, which is all that it relies on.
    fn write_count(&mut self, number: usize, count: u32) {
        let node = &mut self.nodes[number];
        while let Some(pods) = self.api.agent_watches[number]
            .pop_front_if(|_| node.agent.observed.count.next_change().is_some())
        {
            node.hear_of_pods(pods);
        }
        self.api.counts[number] = count;
        node.observe_count(count, self.now);
    }

    /// Gives nothing for a step that found nothing to do.
    fn take(&mut self, step: Step, number: usize) -> Option<()> {
        let Self { random, now, api, controller, nodes, .. } = self;
        let node = &mut nodes[number];
        match step {
            Step::CreateShare => {
                let request = self.random_share();
                self.create(request, false);
            }
            Step::CreateWhole => {
                let (whole, is_foreign) = (random.choice([1, 1, 2])?, random.bool());
                self.create(Request { whole, ..Request::default() }, is_foreign);
            }
            Step::CreateInstance => {
                let profile = random.choice(mig_profiles())?.name.to_string();
                let request = instances(&profile, random.choice([1, 1, 1, 2])?);
                self.create(request, false);
            }
            Step::Reshape => node.reshape(random.u8(..5) == 0)?,
            Step::EndPod => {
                let pod = self.any_pod(|_| true)?;
                self.end(&pod.request.uid);
            }
            Step::Schedule => controller.schedule(random, *now)?,
            Step::ScheduleForeign => {
                let waiting = api.gpu_pods().filter(|pod| pod.is_foreign && pod.node.is_none());
                let fitting =
                    waiting.filter(|pod| api.has_count_for(&pod.request.resources, number));
                let pod = random.choice(Vec::from_iter(fitting))?.clone();
                api.put(ApiPod { node: Some(number), ..pod });
            }
            Step::Bind => controller.bind(api, *now)?,
            Step::LoseBinding => controller.lose_binding()?,
            Step::ControllerHearsOfPod => controller.hear_of_pod(api)?,
            Step::ControllerHearsOfNode => controller.hear_of_node(api)?,
            Step::ControllerLosesWatch => controller.list(api),
            Step::ControllerRestarts => *controller = Controller::new(api),
            Step::AgentHearsOfPods => node.hear_of_pods(api.agent_watches[number].pop_front()?),
            Step::AgentLosesWatch => api.list_for_agent(number),
            Step::AgentPolls => node.poll(*now),
            Step::AgentSaves => node.save(),
            Step::AgentPublishes => {
                // The kubelet's socket is quicker than the API server and a scheduler together.
                node.tell_kubelet();
                api.publish(number, node.agent.plan.status.clone());
                self.write_count(number, self.nodes[number].count());
            }
            Step::KubeletPublishes => {
                node.tell_kubelet();
                self.write_count(number, self.nodes[number].healthy_count());
            }
            Step::AgentRestarts | Step::AgentLosesLedger => {
                let published = api.statuses[&number].allocations.clone();
                node.restart(matches!(step, Step::AgentLosesLedger), published, *now);
                node.observe_count(api.counts[number], *now);
                api.list_for_agent(number);
            }
            Step::KubeletHears => node.tell_kubelet(),
            Step::KubeletAdmits => {
                node.tell_kubelet();
                self.take(Step::KubeletAdmitsEarly, number)?;
            }
            Step::KubeletAdmitsEarly => {
                let pod = api.pods_on(number).find(|pod| !node.has_admitted(&pod.uid))?.clone();
                if node.admit(&pod, random, *now).is_none() {
                    self.rejected += 1;
                    self.end(&pod.uid);
                    return None;
                }
            }
            Step::StartContainers => node.start_containers()?,
            Step::ToggleFault => node.toggle_fault(random.usize(..CARDS)),
            Step::ChangePolicy => node.change_policy(random),
            Step::PlanPreemption => self.plan(&Means { preemption: true, ..Means::default() })?,
            Step::PlanMoves => self.plan(&Means { moves: 8, ..Means::default() })?,
            Step::Evict => self.evict()?,
        }
        Some(())
    }

    /// Delivers every message, and lets every reservation and hand-out run out.
    fn settle(&mut self) {
        use Step::*;
        for _ in 0..4 {
            self.now += Duration::from_secs(60);
            for number in 0..NODES {
                while self.take(AgentHearsOfPods, number).is_some() {}
                while self.take(KubeletAdmits, number).is_some() {}
                for step in [AgentPolls, AgentSaves, AgentPublishes, KubeletHears] {
                    self.take(step, number);
                }
            }
            for step in [ControllerHearsOfPod, ControllerHearsOfNode] {
                while self.take(step, 0).is_some() {}
            }
            self.controller.scheduler.pods_to_wake(self.now);
            self.advance_plans();
        }
    }

    /// Once all pods have ended and all faults have gone, every card can be had again.
    fn check_nothing_is_leaked(&mut self) {
        while self.take(Step::EndPod, 0).is_some() {}
        while self.take(Step::Bind, 0).is_some() || self.controller.is_binding() {}
        self.nodes.iter_mut().for_each(Node::restore);
        self.settle();
        let mut every_card = shares(&[0]);
        every_card.parts[0].share.memory = Memory::Milli(1000);
        (every_card.parts[0].share.cards, every_card.parts[0].share.compute) = (CARDS as u32, 100);
        for (number, node) in self.nodes.iter().enumerate() {
            assert!(node.agent.is_vacant(), "{:?}", node.agent.checkpoint.allocations);
            assert_eq!(node.healthy_count(), CARDS as u32);
            for request in [&every_card, &Request { whole: CARDS as u32, ..Request::default() }] {
                assert!(self.controller.would_place(request, number, self.now));
            }
        }
    }
}

/// `check` sees the world after each step. Gives the number of waiting pods that `why` has explained.
fn run(count: u32, weights: &[(Step, usize)], check: impl Fn(&World)) -> u32 {
    let seed = std::env::var("GPUYARD_SEED").map_or(1, |seed| seed.parse().unwrap());
    let steps = weights.iter().flat_map(|&(step, weight)| std::iter::repeat_n(step, weight));
    let (steps, mut world) = (Vec::from_iter(steps), World::new(seed));
    if steps.iter().any(|step| matches!(step, Step::Reshape)) {
        world.nodes.iter_mut().for_each(Node::make_instances_on_demand);
    }
    let (mut taken, mut explained) = (BTreeMap::<String, u32>::new(), 0);
    for number in 1..=count {
        let (step, node) = (*world.random.choice(&steps).unwrap(), world.random.usize(..NODES));
        world.now += Duration::from_millis(world.random.u64(..200));
        *taken.entry(format!("{step:?}")).or_default() +=
            u32::from(world.take(step, node).is_some());
        if let Err(oversold) = world.nodes[node].check_containers() {
            panic!("seed {seed}, step {number}, {step:?} on node {node}: {oversold}");
        }
        check(&world);
        if number % STEPS_A_ROUND == 0 {
            explained += world.check_waiting_pods_are_explained();
            world.check_nothing_is_leaked();
        }
    }
    // A model in which pods never start would pass every check.
    assert!(taken.values().all(|&times| times > count / 2000), "{taken:?}");
    explained
}

#[test]
fn no_device_is_oversold_or_leaked_and_each_wait_is_explained() {
    let explained = run(100_000, &[USUAL, WHOLE_PODS, TROUBLE].concat(), |_| {});
    assert!(explained > 50, "{explained}");
}

#[test]
fn with_no_trouble_each_share_gets_the_card_that_was_planned_for_it() {
    run(20_000, USUAL, |world| world.nodes.iter().for_each(Node::check_plans));
}

#[test]
fn no_whole_pod_is_rejected_because_of_shares() {
    run(50_000, &[USUAL, WHOLE_PODS].concat(), |world| assert_eq!(world.rejected, 0));
}

#[test]
fn making_room_oversells_nothing_and_leaks_no_hold() {
    run(50_000, &[USUAL, WHOLE_PODS, TROUBLE, MAKING_ROOM].concat(), |_| {});
}

#[test]
fn no_instance_is_destroyed_under_a_pod_or_left_behind() {
    // After either, an idle instance is rightly taken for somebody else's.
    let mut trouble = TROUBLE.to_vec();
    trouble.retain(|(step, _)| !matches!(step, Step::AgentLosesLedger | Step::ChangePolicy));
    run(50_000, &[USUAL, WHOLE_PODS, &trouble, MAKING_ROOM, MIG].concat(), |_| {});
}
