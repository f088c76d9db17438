//! Places a list of pods one by one, as the extender would. None sees a later one, and none leaves.

use super::{
    capacity::FreeCapacity,
    packer::{EFFORT, KeyedCapacity, Packer},
    trace::{Node, Pod},
};
use crate::{model::policy::Strategy, request::Request};

#[derive(Debug, Clone, PartialEq)]
pub struct Placed {
    pub node: usize,
    pub cards: Vec<usize>,
}

/// Where each pod went. With `only_shares`, the other pods go where the default scheduler would put them.
pub fn replay(
    nodes: &[Node],
    pods: &[Pod],
    strategy: Strategy,
    only_shares: bool,
) -> Vec<Option<Placed>> {
    let mut packer = Packer::default();
    packer.set_strategy(strategy);
    let mut capacities: Vec<_> =
        nodes.iter().map(|node| KeyedCapacity::new(node.capacity.clone())).collect();
    let mut feasible = Vec::new();
    let place = |Pod { request, .. }: &Pod| {
        packer.learn(request);
        // This much the scheduler checks before it calls the extender.
        feasible.clear();
        feasible.extend(
            (0..capacities.len())
                .filter(|&at| capacities[at].capacity().has_cpu_and_ram_for(request)),
        );
        let is_left_to_default = only_shares && request.parts.is_empty();
        let sites = feasible.iter().map(|&at| &capacities[at]);
        let scores = if is_left_to_default {
            sites.map(|site| site.last_resort(request)).collect()
        } else {
            packer.scores_within(EFFORT, request, sites, |_, _| None)
        };
        let fitting = feasible.iter().zip(scores).filter_map(|(&at, score)| Some((score?, at)));
        let (_, node) = if is_left_to_default {
            fitting.min_by_key(|&(_, at)| {
                -default_score(&nodes[at].capacity, capacities[at].capacity(), request)
            })?
        } else {
            fitting.min()?
        };

        let mut capacity = capacities[node].capacity().clone();
        let (_, fit) = packer.best(request, &capacities[node])?;
        capacity.take(request, &fit);
        let cards = (0..capacity.devices.len()).filter(|&at| fit.uses(at)).collect();
        capacities[node] = KeyedCapacity::new(capacity);
        Some(Placed { node, cards })
    };
    pods.iter().map(place).collect()
}

/// `pod,node,gpus`, for the pods that were placed.
pub fn to_csv(
    nodes: &[Node],
    pods: &[Pod],
    placements: &[Option<Placed>],
) -> anyhow::Result<String> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record(["pod", "node", "gpus"])?;
    for (pod, placed) in
        pods.iter().zip(placements).filter_map(|(pod, placed)| Some((pod, placed.as_ref()?)))
    {
        let cards: Vec<_> = placed.cards.iter().map(usize::to_string).collect();
        csv.write_record([&pod.name, &nodes[placed.node].name, &cards.join("|")])?;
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

    proptest! {
        #![proptest_config(seeded())]
        /// Against plain arithmetic.
        #[test]
        fn never_oversells_and_never_turns_away_a_pod_that_fits(
            counts in vec(0..5_usize, 1..5),
            asks in vec((0..4_u64, prop_oneof![(Just(1), 1..=1000_u64), (0..3_usize, Just(1000))]), 0..40),
            strategy in select(&[Strategy::LeastFragmentation, Strategy::Binpack, Strategy::Spread][..]),
            only_shares: bool,
        ) {
            let nodes: String = counts.iter().map(|count| format!("\nn,9,9,{count}")).collect();
            let pods: String = asks.iter().map(|(cpu, (cards, milli))| format!("\np,{cpu},0,{cards},{milli}")).collect();
            let nodes = trace::nodes(&format!("sn,cpu_milli,memory_mib,gpu{nodes}")).unwrap();
            let pods = trace::pods(&format!("name,cpu_milli,memory_mib,num_gpu,gpu_milli{pods}")).unwrap();

            let mut free: Vec<_> = counts.iter().map(|&count| (9, vec![1000; count])).collect();
            for (placed, (cpu, (cards, milli))) in replay(&nodes, &pods, strategy, only_shares).into_iter().zip(asks) {
                let fits = |node: &(u64, Vec<u64>)| node.0 >= cpu && node.1.iter().filter(|&&free| free >= milli).count() >= cards;
                prop_assert_eq!(placed.is_some(), free.iter().any(fits));
                let Some(placed) = placed else { continue };
                let node = &mut free[placed.node];
                prop_assert!(node.0 >= cpu && placed.cards.len() == cards && placed.cards.iter().all(|&at| node.1[at] >= milli));
                node.0 -= cpu;
                placed.cards.iter().for_each(|&at| node.1[at] -= milli);
            }
        }
    }
}
