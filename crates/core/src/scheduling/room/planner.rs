//! The cheapest evictions, or moves, after which a pod fits.

use std::{cmp::Reverse, sync::Arc};

use foldhash::HashMap;

use super::{
    budgets::Budgets,
    site::{Resident, Site},
};
use crate::{
    request::Request,
    scheduling::{footprint::Footprint, packer::Packer, pod::Pod},
};

/// The nodes that get a thorough look after a quick one.
const SHORTLIST: usize = 48;
/// The nodes with the most room, which are all that a moved pod is offered.
const DESTINATIONS: usize = 256;
/// The new scores that one pod's destination may take.
const EFFORT: usize = 16;
/// The sets of victims that are tried out for one pod, and those in which a victim may displace others.
const TRIES: usize = 24;
const CHAINS: usize = 12;
/// Once there is a way, others are compared with it until so many moves have been tried.
const COMPARED: usize = 8;
/// The kinds of pods that a chain is sought for.
const KINDS: usize = 24;
/// Moves are sought on so many of the nodes that they could clear, those with the most room first.
const SAMPLED: usize = 512;

pub type Test<'a> = &'a dyn Fn(&Pod, &Site) -> bool;

pub struct Rules<'a> {
    pub may_run: Test<'a>,
    pub may_evict: Test<'a>,
    pub budgets: &'a Budgets,
}

/// Sites are named by their places in the planner's list.
#[derive(Debug, Clone)]
pub struct Spot {
    pub site: usize,
    pub footprint: Footprint,
}

#[derive(Debug, Clone)]
pub struct Victim {
    pub pod: Arc<Pod>,
    pub from: Spot,
    pub to: Option<Spot>,
}

#[derive(Debug, Clone)]
pub struct Way {
    pub spot: Spot,
    pub victims: Vec<Victim>,
}

/// Only [`Self::apply`] leaves the sites changed.
pub struct Planner<'a> {
    sites: &'a mut [Arc<Site>],
    packer: &'a mut Packer,
    rules: Rules<'a>,
    /// What the sites were before each change.
    undo: Vec<(usize, Arc<Site>)>,
    destinations: Vec<usize>,
}

impl<'a> Planner<'a> {
    pub fn new(sites: &'a mut [Arc<Site>], packer: &'a mut Packer, rules: Rules<'a>) -> Self {
        Self { sites, packer, rules, undo: Vec::new(), destinations: Vec::new() }
    }

    fn may_run(&self, pod: &Pod, at: usize) -> bool {
        let site = &self.sites[at];
        (site.has_agent || pod.request.resources.parts.is_empty())
            && (self.rules.may_run)(pod, site)
    }

    /// Where the pod fits with no eviction.
    pub fn spot_for(&mut self, pod: &Pod) -> Option<Way> {
        let fits = |&at: &usize| {
            self.sites[at].free().capacity().has_room_for(&pod.request.resources)
                && self.may_run(pod, at)
        };
        let way = self.displace(pod, (0..self.sites.len()).find(fits)?, &[]);
        self.revert(0);
        way
    }

    /// The cheapest victims, by kube-scheduler's ranking. A budget is broken only if nothing else will do.
    pub fn evict_for(&mut self, pod: &Pod) -> Option<Way> {
        let (request, Rules { may_evict, budgets, .. }) = (&pod.request.resources, &self.rules);
        let candidates = |at: usize| {
            let site = &*self.sites[at];
            let mut own =
                Vec::from_iter(site.residents().iter().filter(|it| may_evict(&it.pod, site)));
            own.sort_by_key(|it| Reverse(it.pod.priority));
            let breaches = budgets.breaches(own.iter().map(|it| &it.pod.request.uid));
            Vec::from_iter(
                own.iter().zip(breaches).map(|(&it, breach)| ((breach, it.pod.priority), it)),
            )
        };
        let cost = |victims: &[&Resident]| {
            let pods = victims.iter().map(|it| &it.pod);
            let breaches =
                budgets.breaches(pods.clone().map(|pod| &pod.request.uid)).filter(|&it| it).count();
            // Each counts for something, so that more victims of negative priority are no bargain.
            let sum: i64 =
                pods.clone().map(|pod| i64::from(pod.priority) - i64::from(i32::MIN)).sum();
            let top = pods.map(|pod| (pod.priority, Reverse(pod.created))).max();
            (breaches, top.map(|it| it.0), sum, victims.len(), top)
        };
        let open = (0..self.sites.len()).filter(|&at| self.may_run(pod, at));
        let mut ranked =
            Vec::from_iter(open.filter_map(|at| {
                Some((cost(&self.sites[at].victims(request, &candidates(at))?), at))
            }));
        ranked.sort_unstable();
        let sets = ranked.into_iter().take(SHORTLIST).flat_map(|(_, at)| {
            self.sites[at]
                .victim_sets(request, &candidates(at))
                .into_iter()
                .map(move |set| (at, set))
        });
        let (at, victims) = sets.min_by_key(|(_, set)| cost(set))?;
        let way = self.displace(pod, at, &Vec::from_iter(victims.into_iter().cloned()));
        self.revert(0);
        way
    }

    /// The fewest moves, up to `most`, and of those the ones that leave the least waste.
    pub fn move_for(&mut self, pod: &Pod, most: usize) -> Option<Way> {
        let mut open = self.by_room();
        self.destinations = open.iter().copied().take(DESTINATIONS).collect();
        open.retain(|&at| self.may_run(pod, at));
        self.search(pod, &open, most, &[]).or_else(|| self.chain(pod, &open, most))
    }

    /// Moves every GPU pod off a node, to nodes that are in use anyway.
    pub fn empty(&mut self, at: usize) -> Option<Vec<Victim>> {
        let site = self.sites[at].clone();
        let has_gpus = |it: &&Resident| site.size_of(&it.footprint) > 0;
        let is_in_use =
            |other: &Site| other.residents().iter().any(|it| other.size_of(&it.footprint) > 0);
        let others = self
            .by_room()
            .into_iter()
            .filter(|&other| other != at && is_in_use(&self.sites[other]));
        self.destinations = others.take(DESTINATIONS).collect();
        let own = Vec::from_iter(site.residents().iter().filter(has_gpus).cloned());
        let mut victims = self.lift(at, &own);
        let is_done = own.iter().all(|it| (self.rules.may_evict)(&it.pod, &site))
            && victims.iter_mut().all(|victim| self.rehouse(victim))
            && self.is_within_budgets(&victims);
        self.revert(0);
        is_done.then_some(victims)
    }

    pub fn apply(&mut self, pod: &Pod, way: &Way) {
        self.enact(pod, way);
        self.undo.clear();
    }

    fn enact(&mut self, pod: &Pod, Way { spot, victims }: &Way) {
        for Victim { pod, from, .. } in victims {
            self.change(from.site, |own| own.retain(|it| it.pod.request.uid != pod.request.uid));
        }
        let moved = victims.iter().filter_map(|it| Some((&*it.pod, it.to.as_ref()?)));
        [(pod, spot)].into_iter().chain(moved).for_each(|(pod, spot)| self.settle(pod, spot));
    }

    fn by_room(&self) -> Vec<usize> {
        let mut all = Vec::from_iter(0..self.sites.len());
        all.sort_by_cached_key(|&at| Reverse(self.sites[at].free().capacity().free_milli() as u64));
        all
    }

    /// A pod that is not bound has only just been planned there.
    fn movable<'s>(
        &self,
        site: &'s Site,
        mut may_go: impl FnMut(&Resident) -> bool,
    ) -> Vec<((), &'s Resident)> {
        let is_protected = |pod: &Pod| {
            !self.rules.budgets.is_empty()
                && self.rules.budgets.breaches([&pod.request.uid].into_iter()).any(|it| it)
        };
        let own = site.residents().iter().filter(|it| {
            it.pod.is_bound && (self.rules.may_evict)(&it.pod, site) && !is_protected(&it.pod)
        });
        own.filter(|it| may_go(it)).map(|it| ((), it)).collect()
    }

    /// The sets of up to `most` victims on the most promising of those sites, the smallest first.
    fn sets(
        &self,
        pod: &Pod,
        sites: &[usize],
        most: usize,
        mut may_go: impl FnMut(&Request, &Site) -> bool,
    ) -> Vec<(usize, Vec<Resident>)> {
        let request = &pod.request.resources;
        let mut candidates = |at: usize| {
            self.movable(&self.sites[at], |it| may_go(&it.pod.request.resources, &self.sites[at]))
        };
        let weight = |at: usize, set: &[&Resident]| {
            (set.len(), set.iter().map(|it| self.sites[at].size_of(&it.footprint)).sum::<u64>())
        };
        let quick = sites.iter().filter_map(|&at| {
            Some((weight(at, &self.sites[at].victims(request, &candidates(at))?), at))
        });
        // A thorough look may find one fewer.
        let mut ranked =
            Vec::from_iter(quick.take(SAMPLED).filter(|((count, _), _)| *count <= most + 1));
        ranked.sort_unstable();
        let mut sets = Vec::new();
        for (_, at) in ranked.into_iter().take(SHORTLIST) {
            let own = self.sites[at].victim_sets(request, &candidates(at));
            sets.extend(own.into_iter().filter(|set| set.len() <= most).map(|set| (at, set)));
        }
        sets.sort_by_cached_key(|(at, set)| weight(*at, set));
        sets.into_iter()
            .take(TRIES)
            .map(|(at, set)| (at, set.into_iter().cloned().collect()))
            .collect()
    }

    /// Tells whether a pod that leaves a site has free room to go to.
    fn has_place(&self) -> impl FnMut(&Request, &Site) -> bool {
        let mut known = HashMap::<Request, bool>::default();
        move |request, site| {
            let has_room = |&at: &usize| self.sites[at].free().capacity().has_room_for(request);
            let elsewhere = known.get(request).copied();
            let elsewhere = elsewhere.unwrap_or_else(|| {
                *known.entry(request.clone()).or_insert(self.destinations.iter().any(has_room))
            });
            // On its own node, it brings its CPU and RAM along.
            elsewhere || (request.wants_gpus() && site.free().capacity().admits(request))
        }
    }

    /// A way in which every victim goes to room that is free. `besides` are being moved already.
    fn search(
        &mut self,
        pod: &Pod,
        sites: &[usize],
        most: usize,
        besides: &[Victim],
    ) -> Option<Way> {
        let sets = self.sets(pod, sites, most, self.has_place());
        let (start, mut best) = (self.undo.len(), None::<(f64, Way)>);
        for (tries, (at, set)) in sets.into_iter().enumerate() {
            if best.as_ref().is_some_and(|(_, way)| {
                way.victims.len() < set.len() || tries * set.len() >= COMPARED
            }) {
                break;
            }
            if let Some(mut way) = self.displace(pod, at, &set)
                && self.is_within_budgets(way.victims.iter().chain(besides))
                && way.victims.iter_mut().all(|victim| self.rehouse(victim))
            {
                let waste = self.waste_since(start);
                best = best.filter(|(least, _)| *least <= waste).or(Some((waste, way)));
            }
            self.revert(start);
        }
        best.map(|(_, way)| way)
    }

    /// A way in which a victim that finds no room displaces others.
    fn chain(&mut self, pod: &Pod, sites: &[usize], most: usize) -> Option<Way> {
        let direct = most.checked_sub(1).filter(|&direct| direct > 0)?;
        let displacing = self.displacing(&pod.request.resources, direct);
        let mut has_place = self.has_place();
        let sets = self.sets(pod, sites, direct, move |request, site| {
            displacing.contains(request) || has_place(request, site)
        });
        let mut best = None::<Way>;
        for (at, set) in sets.into_iter().take(CHAINS) {
            let most = best.as_ref().map_or(most, |way| way.victims.len() - 1);
            if set.len() < most {
                best = self.try_chain(pod, at, &set, most).or(best);
                self.revert(0);
            }
        }
        best
    }

    /// The commonest requests of movable pods that have no place, and could get one by moving others.
    fn displacing(&mut self, waiting: &Request, most: usize) -> Vec<Request> {
        let (mut kinds, mut has_place) =
            (HashMap::<&Request, (usize, &Arc<Pod>)>::default(), self.has_place());
        for site in self.sites.iter().step_by(self.sites.len() / SAMPLED + 1) {
            for (_, Resident { pod, .. }) in self.movable(site, |_| true) {
                kinds.entry(&pod.request.resources).or_insert((0, pod)).0 += 1;
            }
        }
        // A victim that needs all that the pod needs would be no easier to place.
        kinds.retain(|request, _| {
            !needs_no_less(request, waiting) && !has_place(request, &Site::default())
        });
        drop(has_place);
        let mut kinds =
            Vec::from_iter(kinds.into_values().map(|(count, pod)| (count, pod.clone())));
        kinds.sort_by(|a, b| (b.0, &a.1.request.uid).cmp(&(a.0, &b.1.request.uid)));
        let pods = kinds.into_iter().take(KINDS).map(|(_, pod)| pod);
        pods.filter(|pod| self.search(pod, &self.open_to(pod), most, &[]).is_some())
            .map(|pod| pod.request.resources.clone())
            .collect()
    }

    fn open_to(&self, pod: &Pod) -> Vec<usize> {
        self.destinations.iter().copied().filter(|&at| self.may_run(pod, at)).collect()
    }

    fn try_chain(&mut self, pod: &Pod, at: usize, set: &[Resident], most: usize) -> Option<Way> {
        let mut way = self.displace(pod, at, set)?;
        for number in 0..set.len() {
            if !self.rehouse(&mut way.victims[number]) {
                let victim = way.victims[number].pod.clone();
                let left = Some(most - way.victims.len()).filter(|&left| left > 0)?;
                let further = self.search(&victim, &self.open_to(&victim), left, &way.victims)?;
                self.enact(&victim, &further);
                way.victims[number].to = Some(further.spot);
                way.victims.extend(further.victims);
            }
        }
        self.is_within_budgets(&way.victims).then_some(way)
    }

    pub fn is_within_budgets<'v>(&self, victims: impl IntoIterator<Item = &'v Victim>) -> bool {
        !self.rules.budgets.breaches(victims.into_iter().map(|it| &it.pod.request.uid)).any(|it| it)
    }

    /// Takes them off, and gives the largest first.
    fn lift(&mut self, at: usize, residents: &[Resident]) -> Vec<Victim> {
        self.change(at, |own| {
            own.retain(|it| residents.iter().all(|gone| !Arc::ptr_eq(&gone.pod, &it.pod)))
        });
        let victim = |it: &Resident| Victim {
            pod: it.pod.clone(),
            from: Spot { site: at, footprint: it.footprint.clone() },
            to: None,
        };
        let mut victims = Vec::from_iter(residents.iter().map(victim));
        victims.sort_by_key(|it| {
            Reverse((
                self.sites[at].size_of(&it.from.footprint),
                it.pod.request.resources.cpu_milli,
            ))
        });
        victims
    }

    fn displace(&mut self, pod: &Pod, at: usize, residents: &[Resident]) -> Option<Way> {
        let victims = self.lift(at, residents);
        Some(Way { spot: self.place(pod, at)?, victims })
    }

    fn rehouse(&mut self, victim: &mut Victim) -> bool {
        let (pod, request) = (&victim.pod, &victim.pod.request.resources);
        let changed =
            self.undo.iter().map(|it| it.0).filter(|_| self.destinations.len() == DESTINATIONS);
        let mut open = Vec::from_iter(self.destinations.iter().copied().chain(changed));
        open.retain(|&at| {
            self.sites[at].free().capacity().has_room_for(request) && self.may_run(pod, at)
        });
        // The fullest are the likeliest to be best.
        open.reverse();
        let scores = self.packer.scores_within(
            EFFORT,
            request,
            open.iter().map(|&at| self.sites[at].free()),
            |_, _| None,
        );
        let best = scores.into_iter().zip(open).filter_map(|(score, at)| Some((score?, at))).min();
        victim.to = best.and_then(|(_, at)| self.place(pod, at));
        victim.to.is_some()
    }

    fn place(&mut self, pod: &Pod, site: usize) -> Option<Spot> {
        let (request, free) = (&pod.request.resources, self.sites[site].free());
        let spot = Spot {
            site,
            footprint: free.capacity().footprint(request, &self.packer.best(request, free)?.1),
        };
        self.settle(pod, &spot);
        Some(spot)
    }

    fn settle(&mut self, pod: &Pod, Spot { site, footprint }: &Spot) {
        let pod = Arc::new(Pod { is_bound: false, ..pod.clone() });
        self.change(*site, |own| own.push(Resident { pod, footprint: footprint.clone() }));
    }

    fn change(&mut self, at: usize, change: impl FnOnce(&mut Vec<Resident>)) {
        self.undo.push((at, self.sites[at].clone()));
        Arc::make_mut(&mut self.sites[at]).change(change);
    }

    fn revert(&mut self, to: usize) {
        for (at, site) in self.undo.drain(to..).rev() {
            self.sites[at] = site;
        }
    }

    fn waste_since(&mut self, start: usize) -> f64 {
        let mut before = Vec::from_iter(&self.undo[start..]);
        before.sort_by_key(|it| it.0);
        before.dedup_by_key(|it| it.0);
        before
            .iter()
            .map(|(at, site)| {
                self.packer.cost_of(self.sites[*at].free()) - self.packer.cost_of(site.free())
            })
            .sum()
    }
}

fn needs_no_less(victim: &Request, pod: &Request) -> bool {
    victim.selector == pod.selector
        && victim.cpu_milli >= pod.cpu_milli
        && victim.ram_mib >= pod.ram_mib
        && victim.whole >= pod.whole
        && (pod.parts.is_empty()
            || victim.parts == pod.parts
            || (victim.whole > 0 && pod.parts.len() == 1))
}
