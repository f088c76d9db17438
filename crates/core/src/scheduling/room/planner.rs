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

/// Every node gets a quick look, and the most promising a thorough one.
const SHORTLIST: usize = 48;
/// The nodes with the most room, which are all that a moved pod is offered.
const DESTINATIONS: usize = 256;
/// The new scores that one pod's destination may take.
const EFFORT: usize = 32;
/// The sets of victims that are tried out for one pod, and those in which a victim may displace others.
const TRIES: usize = 24;
const CHAINS: usize = 12;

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
        self.find_destinations(|_| true);
        self.search(pod, most, &[]).or_else(|| self.chain(pod, most))
    }

    /// Moves every GPU pod off a node, to nodes that are in use anyway.
    pub fn empty(&mut self, at: usize) -> Option<Vec<Victim>> {
        let site = self.sites[at].clone();
        let has_gpus = |it: &&Resident| site.size_of(&it.footprint) > 0;
        self.find_destinations(|other| {
            other.name != site.name
                && other.residents().iter().any(|it| other.size_of(&it.footprint) > 0)
        });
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

    fn find_destinations(&mut self, is_wanted: impl Fn(&Site) -> bool) {
        self.destinations =
            (0..self.sites.len()).filter(|&at| is_wanted(&self.sites[at])).collect();
        self.destinations.sort_by_cached_key(|&at| {
            Reverse(self.sites[at].free().capacity().free_milli() as u64)
        });
        self.destinations.truncate(DESTINATIONS);
    }

    /// The sites on which moving `most` pods would do, the most promising first.
    fn shortlist(
        &self,
        pod: &Pod,
        most: usize,
        may_go: impl Fn(&Resident, &Site) -> bool,
    ) -> Vec<(usize, usize)> {
        let quick = |at: usize| {
            let site = &*self.sites[at];
            let victims =
                site.victims(&pod.request.resources, &self.movable(site, |it| may_go(it, site)))?;
            Some((
                victims.len(),
                victims.iter().map(|it| site.size_of(&it.footprint)).sum::<u64>(),
                at,
            ))
        };
        let mut ranked = Vec::from_iter(
            (0..self.sites.len()).filter(|&at| self.may_run(pod, at)).filter_map(quick),
        );
        ranked.sort_unstable();
        // A thorough look may find one fewer.
        ranked
            .into_iter()
            .filter(|it| it.0 <= most + 1)
            .take(SHORTLIST)
            .map(|(count, _, at)| (count, at))
            .collect()
    }

    /// A pod that is not bound has only just been planned there.
    fn movable<'s>(
        &self,
        site: &'s Site,
        mut may_go: impl FnMut(&Resident) -> bool,
    ) -> Vec<((), &'s Resident)> {
        let is_protected =
            |pod: &Pod| self.rules.budgets.breaches([&pod.request.uid].into_iter()).any(|it| it);
        let own = site.residents().iter().filter(|it| {
            it.pod.is_bound && (self.rules.may_evict)(&it.pod, site) && !is_protected(&it.pod)
        });
        own.filter(|it| may_go(it)).map(|it| ((), it)).collect()
    }

    /// The sets of up to `most` victims on those sites, the smallest first.
    fn sets(
        &self,
        pod: &Pod,
        most: usize,
        sites: &[(usize, usize)],
        mut may_go: impl FnMut(&Resident, usize) -> bool,
    ) -> Vec<(usize, Vec<Resident>)> {
        let mut sets = Vec::new();
        for &(_, at) in sites {
            let own = self.sites[at].victim_sets(
                &pod.request.resources,
                &self.movable(&self.sites[at], |it| may_go(it, at)),
            );
            sets.extend(own.into_iter().filter(|set| set.len() <= most).map(|set| (at, set)));
        }
        sets.sort_by_cached_key(|(at, set)| {
            (set.len(), set.iter().map(|it| self.sites[*at].size_of(&it.footprint)).sum::<u64>())
        });
        sets.into_iter()
            .take(TRIES)
            .map(|(at, set)| (at, set.into_iter().cloned().collect()))
            .collect()
    }

    /// A way in which every victim goes to room that is free. `besides` are being moved already.
    fn search(&mut self, pod: &Pod, most: usize, besides: &[Victim]) -> Option<Way> {
        let free = || self.destinations.iter().map(|&at| self.sites[at].free().capacity());
        let (most_units, most_milli) =
            (free().map(|it| it.units()).max()?, free().map(|it| it.free_milli() as u64).max()?);
        let could_fit = |it: &Resident, site: &Site| {
            it.pod.request.resources.whole <= most_units
                && site.size_of(&it.footprint) <= most_milli
        };
        let sites = self.shortlist(pod, most, could_fit);

        let mut known = HashMap::<Request, bool>::default();
        let has_place = |it: &Resident, at: usize| {
            let request = &it.pod.request.resources;
            // On its own node, it brings its CPU and RAM along.
            (request.wants_gpus() && self.sites[at].free().capacity().admits(request))
                || *known
                    .entry(request.clone())
                    .or_insert_with(|| free().any(|it| it.has_room_for(request)))
        };
        let (start, mut best) = (self.undo.len(), None::<(f64, Way)>);
        for (at, set) in self.sets(pod, most, &sites, has_place) {
            if best.as_ref().is_some_and(|(_, way)| way.victims.len() < set.len()) {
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
    fn chain(&mut self, pod: &Pod, most: usize) -> Option<Way> {
        let (request, direct) = (&pod.request.resources, most.checked_sub(1)?);
        // A victim that needs all that the pod needs would be no easier to place.
        let is_easier = |it: &Resident| !needs_no_less(&it.pod.request.resources, request);
        let sites = self.shortlist(pod, direct, |it, _| is_easier(it));
        let mut best = None::<Way>;
        for (at, set) in
            self.sets(pod, direct, &sites, |it, _| is_easier(it)).into_iter().take(CHAINS)
        {
            let most = best.as_ref().map_or(most, |way| way.victims.len() - 1);
            if set.len() < most {
                best = self.try_chain(pod, at, &set, most).or(best);
                self.revert(0);
            }
        }
        best
    }

    fn try_chain(&mut self, pod: &Pod, at: usize, set: &[Resident], most: usize) -> Option<Way> {
        let mut way = self.displace(pod, at, set)?;
        for number in 0..set.len() {
            if !self.rehouse(&mut way.victims[number]) {
                let victim = way.victims[number].pod.clone();
                let left = Some(most - way.victims.len()).filter(|&left| left > 0)?;
                let further = self.search(&victim, left, &way.victims)?;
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
