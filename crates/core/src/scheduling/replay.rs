//! Places a list of pods one by one, as the extender would. None sees a later one, and none waits.

pub mod mig;

use std::sync::Arc;

use foldhash::HashSet;

use super::{
    capacity::FreeCapacity,
    packer::{EFFORT, Packer},
    pod,
    room::{
        budgets::Budgets,
        planner::{Planner, Rules, Spot, Way},
        site::{Resident, Site},
    },
    trace::{Node, Pod},
};
use crate::{
    model::policy::Strategy,
    request::{PodRequest, Request},
};

#[derive(Debug, Clone, Copy, Default)]
pub struct Options {
    pub strategy: Strategy,
    /// The other pods go where the default scheduler would put them.
    pub only_shares: bool,
    /// Every pod goes there, and takes the first card that fits.
    pub dra: bool,
    /// Every pod takes the first node, card and offset that fit.
    pub first_fit: bool,
    /// The most moves for one pod that would be turned away.
    pub moves: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    Place,
    Evict,
    End,
}

/// Pods and nodes are named by their places in the lists.
#[derive(Debug, Clone, PartialEq)]
pub struct Step {
    pub action: Action,
    pub pod: usize,
    pub node: usize,
    pub cards: Vec<usize>,
}

struct Replay<'a> {
    nodes: &'a [Node],
    pods: &'a [Pod],
    options: Options,
    sites: Vec<Arc<Site>>,
    packer: Packer,
    spots: Vec<Option<Spot>>,
    log: Vec<Step>,
    last_moved: Vec<usize>,
    /// The requests for which no moves were found, since a pod last ended or moved.
    hopeless: HashSet<&'a Request>,
}

/// Every step, in order. Pods come by their times if they have any, and at one instant, ends come first.
pub fn replay(nodes: &[Node], pods: &[Pod], options: Options) -> Vec<Step> {
    let site = |node: &Node| {
        Arc::new(Site::new(node.name.as_str().into(), node.capacity.clone(), Vec::new()))
    };
    let mut replay = Replay {
        nodes,
        pods,
        options,
        sites: nodes.iter().map(site).collect(),
        packer: Packer::default(),
        spots: vec![None; pods.len()],
        log: Vec::new(),
        last_moved: Vec::new(),
        hopeless: HashSet::default(),
    };
    replay.packer.set_strategy(options.strategy);
    let mut events = Vec::new();
    for (at, pod) in pods.iter().enumerate() {
        let (start, end) = pod.life.unwrap_or((0.0, f64::INFINITY));
        events.push((start, (true, at, false)));
        // A pod that lasts no time ends right after it has come.
        events.extend(end.is_finite().then_some((end, (start == end, at, true))));
    }
    events.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
    for (_, (_, at, is_end)) in events {
        if is_end { replay.remove(at, Action::End) } else { replay.arrive(at) }
    }
    replay.log
}

fn number(pod: &pod::Pod) -> usize {
    pod.request.uid.parse().expect("a replayed pod's UID is its place in the list")
}

impl Replay<'_> {
    fn pod(&self, at: usize) -> pod::Pod {
        let request = PodRequest {
            uid: at.to_string().into(),
            resources: self.pods[at].request.clone(),
            ..PodRequest::default()
        };
        pod::Pod { request, is_bound: true, ..pod::Pod::default() }
    }

    fn arrive(&mut self, at: usize) {
        let request = &self.pods[at].request;
        self.packer.learn(request);
        if let Some(spot) = self.choose(request) {
            self.place(at, spot);
        } else if let Some(Way { spot, victims }) = self.make_room(at) {
            self.last_moved = victims.iter().map(|it| number(&it.pod)).collect();
            victims.iter().for_each(|it| self.remove(number(&it.pod), Action::Evict));
            self.place(at, spot);
            for victim in victims {
                self.place(number(&victim.pod), victim.to.expect("a moved pod has a place"));
            }
        }
    }

    fn choose(&mut self, request: &Request) -> Option<Spot> {
        // This much the scheduler checks before it calls the extender.
        let free = |at: usize| self.sites[at].free();
        let feasible = Vec::from_iter(
            (0..self.sites.len()).filter(|&at| free(at).capacity().has_cpu_and_ram_for(request)),
        );
        if self.options.first_fit {
            let fit = |site: usize| Some((site, mig::first_fit(free(site).capacity(), request)?));
            let (site, fit) = feasible.into_iter().find_map(fit)?;
            return Some(Spot { site, footprint: free(site).capacity().footprint(request, &fit) });
        }
        let site = if self.options.dra || (self.options.only_shares && request.parts.is_empty()) {
            let fitting = feasible.into_iter().filter(|&at| free(at).capacity().admits(request));
            fitting.min_by_key(|&at| {
                -default_score(&self.nodes[at].capacity, free(at).capacity(), request)
            })?
        } else {
            let scores = self.packer.scores_within(
                EFFORT,
                request,
                feasible.iter().map(|&at| free(at)),
                |_, _| None,
            );
            feasible.into_iter().zip(scores).filter_map(|(at, score)| Some((score?, at))).min()?.1
        };
        let fit = match self.options.dra {
            true => free(site)
                .capacity()
                .fits(request)
                .into_iter()
                .min_by_key(|fit| fit.parts.clone())?,
            false => self.packer.best(request, free(site))?.1,
        };
        Some(Spot { site, footprint: free(site).capacity().footprint(request, &fit) })
    }

    fn make_room(&mut self, at: usize) -> Option<Way> {
        let (pod, request) = (self.pod(at), &self.pods[at].request);
        (self.options.moves > 0 && self.hopeless.insert(request)).then_some(())?;
        let may_evict = |pod: &pod::Pod, _: &Site| {
            let at = number(pod);
            self.pods[at].is_movable && !self.last_moved.contains(&at)
        };
        let budgets = Budgets::default();
        let rules = Rules { may_run: &|_, _| true, may_evict: &may_evict, budgets: &budgets };
        Planner::new(&mut self.sites, &mut self.packer, rules).move_for(&pod, self.options.moves)
    }

    fn place(&mut self, at: usize, spot: Spot) {
        let resident = Resident { pod: self.pod(at).into(), footprint: spot.footprint.clone() };
        Arc::make_mut(&mut self.sites[spot.site]).change(|own| own.push(resident));
        self.record(Action::Place, at, &spot);
        self.spots[at] = Some(spot);
    }

    fn remove(&mut self, at: usize, action: Action) {
        if let Some(spot) = self.spots[at].take() {
            Arc::make_mut(&mut self.sites[spot.site])
                .change(|own| own.retain(|it| number(&it.pod) != at));
            self.record(action, at, &spot);
            self.hopeless.clear();
            if action == Action::End {
                self.packer.learn_of_end(&self.pods[at].request);
            }
        }
    }

    fn record(&mut self, action: Action, pod: usize, spot: &Spot) {
        self.log.push(Step {
            action,
            pod,
            node: spot.site,
            cards: spot.footprint.cards().collect(),
        });
    }
}

/// Each placed pod's last place, in the order of the list.
pub fn placements(log: &[Step]) -> Vec<&Step> {
    let mut places = Vec::from_iter(log.iter().rev().filter(|step| step.action == Action::Place));
    places.sort_by_key(|step| step.pod);
    places.dedup_by_key(|step| step.pod);
    places
}

/// The thousandths of a card that are allocated at the end. For a timeline, it gives their mean over
/// the second half of the time in which pods arrive, since the cluster begins empty.
pub fn allocated_milli(pods: &[Pod], log: &[Step]) -> f64 {
    let starts = pods.iter().filter_map(|pod| Some(pod.life?.0));
    let (first, last) =
        starts.fold((f64::INFINITY, 0.0_f64), |(first, last), it| (first.min(it), last.max(it)));
    let middle = first.midpoint(last);
    let part = |pod: &Pod| match pod.life {
        Some((start, end)) if first < last => {
            (end.min(last) - start.max(middle)).max(0.0) / (last - middle)
        }
        Some((_, end)) if end <= last => 0.0,
        _ => 1.0,
    };
    placements(log)
        .iter()
        .fold(0.0, |sum, step| sum + pods[step.pod].gpu_milli as f64 * part(&pods[step.pod]))
}

/// `pod,node,gpus`, with `action` in front if asked for.
pub fn to_csv<'a>(
    nodes: &[Node],
    pods: &[Pod],
    steps: impl IntoIterator<Item = &'a Step>,
    has_actions: bool,
) -> anyhow::Result<String> {
    let (mut csv, first) = (csv::Writer::from_writer(Vec::new()), usize::from(!has_actions));
    csv.write_record(&["action", "pod", "node", "gpus"][first..])?;
    for Step { action, pod, node, cards } in steps {
        let (action, cards) = (
            format!("{action:?}").to_lowercase(),
            Vec::from_iter(cards.iter().map(usize::to_string)),
        );
        csv.write_record(
            &[&action, &pods[*pod].name, &nodes[*node].name, &cards.join("|")][first..],
        )?;
    }
    Ok(String::from_utf8(csv.into_inner()?)?)
}

/// kube-scheduler's LeastAllocated and BalancedAllocation, which look at CPU and RAM alone.
fn default_score(empty: &FreeCapacity, capacity: &FreeCapacity, request: &Request) -> i64 {
    let left = |free: u64, wanted: u64, all: u64| (free - wanted) as f64 / all.max(1) as f64;
    let (cpu, ram) = (
        left(capacity.cpu_milli, request.cpu_milli, empty.cpu_milli),
        left(capacity.ram_mib, request.ram_mib, empty.ram_mib),
    );
    ((cpu + ram) * 50.0) as i64 + (100.0 - (cpu - ram).abs() * 50.0) as i64
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;
    use crate::{fixtures::seeded, model::policy::Strategy, scheduling::trace};

    const HEADER: &str =
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,movable,creation_time,deletion_time";

    #[test]
    fn a_whole_pod_behind_two_half_empty_cards_takes_one_move() {
        let nodes = trace::nodes("sn,cpu_milli,memory_mib,gpu\nn,9,9,2").unwrap();
        let rows = "a,0,0,1,500,0,0,\nb,0,0,1,500,1,0,5\nc,0,0,1,500,1,1,\nwhole,0,0,1,1000,1,5,5";
        let pods = trace::pods(&format!("{HEADER}\n{rows}"), true).unwrap();
        let log = replay(&nodes, &pods, Options { moves: 8, ..Options::default() });
        let steps = "place,a,n,0 place,b,n,0 place,c,n,1 end,b,n,0 evict,c,n,1 place,whole,n,1 place,c,n,0 end,whole,n,1";
        assert_eq!(
            to_csv(&nodes, &pods, &log, true).unwrap(),
            format!("action,pod,node,gpus {steps} ").replace(' ', "\n")
        );
        assert_eq!(allocated_milli(&pods, &log), 1500.0);
    }

    proptest! {
        #![proptest_config(seeded())]
        /// Against plain arithmetic.
        #[test]
        fn never_oversells_loses_no_pod_and_turns_away_none_that_fits(
            counts in vec(0..5_usize, 1..5),
            asks in vec((0..4_u64, prop_oneof![(Just(1), 1..=1000_u64), (0..3_usize, Just(1000))], 0..4_u8, 1..30_usize), 0..60),
            strategy in select(&[Strategy::LeastFragmentation, Strategy::Binpack, Strategy::Spread][..]),
            only_shares: bool,
            moves in 0..5_usize,
        ) {
            let nodes: String = counts.iter().map(|count| format!("\nn,9,9,{count}")).collect();
            let rows: String = asks.iter().enumerate().map(|(at, (cpu, (cards, milli), movable, life))| {
                format!("\np,{cpu},0,{cards},{milli},{},{at},{}", movable.min(&1), at + life)
            }).collect();
            let nodes = trace::nodes(&format!("sn,cpu_milli,memory_mib,gpu{nodes}")).unwrap();
            let pods = trace::pods(&format!("{HEADER}{rows}"), true).unwrap();
            let mut log = replay(&nodes, &pods, Options { strategy, only_shares, moves, ..Options::default() }).into_iter().peekable();

            let mut free: Vec<_> = counts.iter().map(|&count| (9, vec![1000; count])).collect();
            let take = |free: &mut [(u64, Vec<u64>)], step: &Step| {
                let ((cpu, (cards, milli), ..), node) = (asks[step.pod], &mut free[step.node]);
                let change = |left: u64, amount| if step.action == Action::Place { left.checked_sub(amount).unwrap() } else { left + amount };
                assert_eq!(step.cards.len(), cards);
                node.0 = change(node.0, cpu);
                step.cards.iter().for_each(|&at| node.1[at] = change(node.1[at], milli));
            };
            for (now, &(cpu, (cards, milli), ..)) in asks.iter().enumerate() {
                while let Some(end) = log.next_if(|it| it.action == Action::End && it.pod + asks[it.pod].3 == now) {
                    take(&mut free, &end);
                }
                let fits = free.iter().any(|node| node.0 >= cpu && node.1.iter().filter(|&&free| free >= milli).count() >= cards);
                let next = log.clone().find(|it| it.action != Action::Evict);
                if next.is_none_or(|it| (it.action, it.pod) != (Action::Place, now)) {
                    prop_assert!(!fits);
                    continue;
                }
                let evicted = Vec::from_iter(std::iter::from_fn(|| log.next_if(|it| it.action == Action::Evict)));
                prop_assert!(evicted.len() <= moves && evicted.is_empty() == fits && evicted.iter().all(|it| pods[it.pod].is_movable));
                let placed = Vec::from_iter(log.by_ref().take(1 + evicted.len()));
                prop_assert!(placed[1..].iter().map(|it| it.pod).eq(evicted.iter().map(|it| it.pod)));
                evicted.iter().chain(&placed).for_each(|step| take(&mut free, step));
            }
            log.for_each(|step| take(&mut free, &step));
            prop_assert!(free.iter().all(|node| node.0 == 9 && node.1.iter().all(|&free| free == 1000)));
        }
    }
}
