//! A copy of the cluster, and the choice of whom to make room for, and by which means.

use std::{cmp::Reverse, collections::BTreeSet, ops::RangeInclusive, sync::Arc};

use foldhash::HashSet;

use super::{
    budgets::Budgets,
    planner::{self, Planner, Rules, Spot, Test, Way},
    plans::{Plan, Plans, Reason, State, Victim},
    site::{Resident, Site},
};
use crate::{
    model::id::PodUid,
    request::placement::{Hosts, Placement},
    scheduling::{footprint::Hold, packer::Packer, pod::Pod},
};

const MAX_MOVES_FOR_A_POD: usize = 8;
/// A pod that has not taken this many offers in an hour waits for something that the planner does not see.
const MAX_FAILURES: usize = 3;
/// The time beyond the victims' grace, for a pod to be made and placed.
const SLACK_SECONDS: i64 = 60;
/// The seconds from now in which a pod that is being deleted must end, to count as gone.
const SETTLING: RangeInclusive<i64> = -30..=120;
/// So long a grace holds no room for longer.
const MAX_PATIENCE_SECONDS: i64 = 3600;

type Find<'a> = &'a dyn Fn(&mut Planner) -> Option<Way>;

#[derive(Debug, Clone)]
pub struct Waiter {
    pub pod: Pod,
    /// For a pod with other needs, the nodes on which those are met.
    pub passed: Vec<Arc<str>>,
    /// Where each of its volumes can be used.
    pub volumes: Vec<Placement>,
}

/// Who may be evicted. The gentlest means that makes room is taken.
#[derive(Debug, Clone, Default)]
pub struct Means {
    pub idle: BTreeSet<PodUid>,
    pub moves: usize,
    pub preemption: bool,
}

pub struct Picture {
    /// The most urgent first, and of those the oldest.
    pub waiting: Vec<Waiter>,
    pub budgets: Budgets,
    sites: Vec<Arc<Site>>,
    packer: Packer,
    hosts: Hosts,
    now: i64,
}

impl Picture {
    pub fn new(
        sites: Vec<Arc<Site>>,
        packer: Packer,
        hosts: Hosts,
        waiting: Vec<Waiter>,
        now: i64,
    ) -> Self {
        Self { waiting, budgets: Budgets::default(), sites, packer, hosts, now }
    }

    /// Puts everything in order, so that the same cluster gives the same plans.
    fn sort(&mut self) {
        self.sites.sort_by(|a, b| a.name.cmp(&b.name));
        self.waiting.sort_by_key(|Waiter { pod, .. }| {
            (Reverse(pod.priority), pod.created, pod.request.uid.clone())
        });
    }

    /// Up to `count` plans, each of which builds on those before it.
    pub fn plans(&mut self, past: &Plans, means: &Means, count: usize) -> Vec<Plan> {
        self.sort();
        let (mut sites, mut means, mut plans) = (self.sites.clone(), means.clone(), Vec::new());
        let (waiting, mut hopeless) = (std::mem::take(&mut self.waiting), HashSet::default());
        let holds = past.holds();
        for waiter @ Waiter { pod, .. } in &waiting {
            let own = past
                .plans
                .iter()
                .filter(|plan| plan.pod.as_ref().is_some_and(|it| it.uid == pod.request.uid));
            let failed = Vec::from_iter(
                own.filter(|plan| plan.state == State::Failed)
                    .map(|plan| (plan.reason, &*plan.node)),
            );
            let is_served = holds.iter().any(|hold| pod.answers_to(&hold.holder));
            let kind = (
                &pod.request.resources,
                pod.priority,
                Arc::as_ptr(&pod.traits),
                &pod.nominated,
                failed.clone(),
            );
            if plans.len() == count || is_served || hopeless.contains(&kind) {
                continue;
            }
            match self.serve(&mut sites, waiter, &failed, past, &means) {
                Some(plan) => {
                    means.moves -= plan.victims.iter().filter(|it| it.to.is_some()).count();
                    plans.push(plan);
                }
                None => _ = hopeless.insert(kind),
            }
        }
        drop(hopeless);
        self.waiting = waiting;
        plans
    }

    fn serve(
        &mut self,
        sites: &mut [Arc<Site>],
        waiter: &Waiter,
        failed: &[(Reason, &str)],
        past: &Plans,
        means: &Means,
    ) -> Option<Plan> {
        let Self { packer, hosts, budgets, now, .. } = self;
        let pod = &waiter.pod;
        // Room that a pod is stuck in, or will not leave for long, is no room to count on.
        let is_settling = |site: &Site| {
            site.settles_at == 0
                || pod.nominated.is_some()
                || SETTLING.contains(&(site.settles_at - *now))
        };
        let suits = |reason, site: &Site| {
            waiter.suits(hosts, site)
                && is_settling(site)
                && !failed.contains(&(reason, &site.name))
        };
        // Otherwise two idle workloads would take each other's card in turn.
        let was_idle = past
            .plans
            .iter()
            .filter(|plan| plan.reason == Reason::Idle)
            .flat_map(|plan| &plan.victims);
        let was_idle = was_idle.flat_map(|victim| &victim.owner).any(|owner| pod.answers_to(owner));
        let is_idle = |other: &Pod, site: &Site| {
            site.has_agent
                && other.priority <= pod.priority
                && means.idle.contains(&other.request.uid)
        };
        let may_move = |other: &Pod, site: &Site| {
            other.priority <= pod.priority && is_movable(past, other, site)
        };
        let is_lesser = |other: &Pod, _: &Site| other.is_bound && other.priority < pod.priority;

        let before = sites.to_vec();
        let mut attempt = |reason, may_evict: Test, find: Find| {
            (failed.iter().filter(|it| it.0 == reason).count() < MAX_FAILURES).then_some(())?;
            let may_run = |other: &Pod, site: &Site| {
                is_open_to(hosts, other, site)
                    && (other.request.uid != pod.request.uid || suits(reason, site))
            };
            let mut planner =
                Planner::new(sites, packer, Rules { may_run: &may_run, may_evict, budgets });
            find(&mut planner).inspect(|way| planner.apply(pod, way))
        };
        let free = attempt(Reason::Preemption, &|_, _| false, &|planner| planner.spot_for(pod));
        let (reason, way) = if free.is_some() || pod.nominated.is_some() {
            // Room is there or on its way. If kube-scheduler has made it, it knows of no cards to hold.
            (Reason::Preemption, free.filter(|_| pod.nominated.is_some())?)
        } else {
            let idle = |planner: &mut Planner| {
                planner.evict_for(pod).filter(|way| planner.is_within_budgets(&way.victims))
            };
            let moves =
                |planner: &mut Planner| planner.move_for(pod, means.moves.min(MAX_MOVES_FOR_A_POD));
            let preempts = !pod.traits.never_preempts;
            let ways: [(_, _, Test, Find); 3] = [
                (Reason::Idle, !means.idle.is_empty() && preempts && !was_idle, &is_idle, &idle),
                (Reason::Move, means.moves > 0, &may_move, &moves),
                (Reason::Preemption, means.preemption && preempts, &is_lesser, &|planner| {
                    planner.evict_for(pod)
                }),
            ];
            let mut allowed = ways.into_iter().filter(|way| way.1);
            allowed.find_map(|(reason, _, may_evict, find)| {
                Some((reason, attempt(reason, may_evict, find)?))
            })?
        };
        let hold = hold(&before, &way.spot, pod.request.uid.clone(), 0);
        Some(Plan {
            pod: Some(pod.request.pod_name()),
            hold: Some(hold),
            ..plan(&before, reason, way.spot.site, &way.victims, *now)
        })
    }

    /// Moves all GPU pods off that node, or else off the least used one that can be emptied.
    pub fn empty(&mut self, past: &Plans, node: Option<&str>) -> Option<Plan> {
        self.sort();
        let Self { sites, packer, hosts, budgets, now, .. } = self;
        let used = |site: &Site| {
            site.residents().iter().map(|it| site.size_of(&it.footprint)).sum::<u64>()
        };
        let is_wanted =
            |&at: &usize| used(&sites[at]) > 0 && node.is_none_or(|node| node == &*sites[at].name);
        let mut order = Vec::from_iter((0..sites.len()).filter(is_wanted));
        order.sort_by_cached_key(|&at| used(&sites[at]));
        let may_run = |pod: &Pod, site: &Site| is_open_to(hosts, pod, site);
        let may_evict = |pod: &Pod, site: &Site| pod.is_bound && is_movable(past, pod, site);
        let mut planner = Planner::new(
            sites,
            packer,
            Rules { may_run: &may_run, may_evict: &may_evict, budgets },
        );
        let (at, victims) = order.into_iter().find_map(|at| Some((at, planner.empty(at)?)))?;
        Some(plan(sites, Reason::Move, at, &victims, *now))
    }
}

impl Waiter {
    fn suits(&self, hosts: &Hosts, site: &Site) -> bool {
        let reaches = |volume: &Placement| {
            hosts
                .get(&*site.name)
                .is_some_and(|host| volume.rules_out(&site.name, &host.labels).is_none())
        };
        match &self.pod.nominated {
            Some(node) => **node == *site.name,
            None => {
                (!self.pod.traits.has_other_needs || self.passed.contains(&site.name))
                    && self.volumes.iter().all(reaches)
            }
        }
    }
}

fn is_open_to(hosts: &Hosts, pod: &Pod, site: &Site) -> bool {
    hosts
        .get(&*site.name)
        .is_some_and(|host| pod.traits.placement.barrier(&site.name, host).is_none())
}

/// A moved pod has a new UID, so its controller's pods on the node that it went to all count as moved.
fn is_movable(past: &Plans, pod: &Pod, site: &Site) -> bool {
    let mut moved = past.plans.iter().flat_map(|plan| &plan.victims);
    pod.traits.is_movable
        && !moved.any(|it| it.owner == pod.traits.owner && it.to.as_deref() == Some(&site.name))
}

fn hold(
    sites: &[Arc<Site>],
    Spot { site, footprint }: &Spot,
    holder: PodUid,
    besides: usize,
) -> Hold {
    Hold { node: sites[*site].name.to_string(), holder, besides, footprint: footprint.clone() }
}

/// `sites` are as they were before it.
fn plan(
    sites: &[Arc<Site>],
    reason: Reason,
    at: usize,
    victims: &[planner::Victim],
    now: i64,
) -> Plan {
    let victim = |(number, planner::Victim { pod, from, to }): (usize, &planner::Victim)| {
        let held = to.as_ref().zip(pod.traits.owner.clone()).map(|(to, owner)| {
            let stays = |it: &&Resident| {
                it.pod.answers_to(&owner)
                    && victims.iter().all(|gone| gone.pod.request.uid != it.pod.request.uid)
            };
            let comes = |it: &&planner::Victim| {
                it.pod.answers_to(&owner)
                    && it.to.as_ref().is_some_and(|other| other.site == to.site)
            };
            let besides = sites[to.site].residents().iter().filter(stays).count()
                + victims[..number].iter().filter(comes).count();
            hold(sites, to, owner, besides)
        });
        Victim {
            pod: pod.request.pod_name(),
            owner: pod.traits.owner.clone(),
            from: sites[from.site].name.to_string(),
            to: to.as_ref().map(|to| sites[to.site].name.to_string()),
            hold: held,
        }
    };
    let grace = victims
        .iter()
        .map(|it| i64::from(it.pod.traits.grace_seconds))
        .fold(sites[at].settles_at - now, i64::max);
    Plan {
        reason,
        state: State::Open,
        node: sites[at].name.to_string(),
        pod: None,
        hold: None,
        victims: victims.iter().enumerate().map(victim).collect(),
        started: None,
        patience_seconds: grace.clamp(0, MAX_PATIENCE_SECONDS) + SLACK_SECONDS,
    }
}
