//! The pods through which autoscalers, which know only whole cards, see shares.
//!
//! A reservation holds a shared card, so that it looks taken. A stand-in waits for a whole card on
//! behalf of waiting shares, so that a node is added. No scheduler ever places it.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::{
    model::policy::Labels,
    request::{
        gpu_pod::GpuPod,
        placement::{CORDON, Host, Hosts, Placement},
    },
};

/// Cluster Autoscaler adds no node for a pod below this.
const LOWEST_PRIORITY: i32 = -10;
/// The rest get theirs as these are served.
const MAX_STAND_INS: usize = 256;
/// A reservation that holds no card by then is made anew.
const RETRY_SECONDS: i64 = 10;
/// A node with one of these is being emptied, and would wait for each new reservation to go.
const DRAINING: [&str; 3] = [CORDON, "ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"];

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct StandIn {
    pub placement: Placement,
    pub cards: u64,
    pub cpu_milli: u64,
    pub ram_mib: u64,
}

/// One of a node's cards.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Card {
    pub is_shared: bool,
    pub reserved_by: Option<String>,
}

/// A reservation pod that exists.
#[derive(Debug, Clone, Default)]
pub struct Reservation {
    pub name: String,
    pub age_seconds: i64,
    pub is_running: bool,
    pub is_terminating: bool,
}

/// The names of the reservations to make on one node, and to delete.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    pub create: Vec<String>,
    pub delete: Vec<String>,
}

/// Every replica comes to the same names, so that none makes a pod twice.
fn name(kind: &str, of: &impl Serialize, number: usize) -> String {
    let digest = Sha256::digest(serde_json::json!(of).to_string());
    format!(
        "{kind}-{}-{number}",
        String::from_iter(digest[..5].iter().map(|byte| format!("{byte:02x}")))
    )
}

pub fn reservations(node: &str, host: &Host, cards: &[Card], existing: &[Reservation]) -> Changes {
    let held =
        |pod: &Reservation| cards.iter().find(|card| card.reserved_by.as_ref() == Some(&pod.name));
    let mut bare = cards.iter().filter(|card| card.is_shared && card.reserved_by.is_none()).count();
    let mut delete = Vec::new();
    // Those that run have the first claim, and every replica deletes the same ones.
    let mut living = Vec::from_iter(existing.iter().filter(|pod| !pod.is_terminating));
    living.sort_by_key(|pod| (!pod.is_running, &pod.name));
    for pod in living {
        match held(pod) {
            Some(card) if card.is_shared => {}
            // One that runs has a card, though an agent or a kubelet that has just started cannot tell which.
            None if pod.age_seconds < RETRY_SECONDS || pod.is_running && bare > 0 => {
                bare = bare.saturating_sub(1);
            }
            _ => delete.push(pod.name.clone()),
        }
    }
    let is_draining = host.taints.iter().any(|taint| DRAINING.contains(&&*taint.key));
    let names = (0..).map(|number| name("reservation", &node, number));
    let unused = names.filter(|name| existing.iter().all(|pod| pod.name != *name));
    Changes { create: unused.take(if is_draining { 0 } else { bare }).collect(), delete }
}

/// By name. `sharing` has the labels of the nodes that take shares.
pub fn stand_ins<'a>(
    pods: impl Iterator<Item = &'a GpuPod>,
    hosts: &Hosts,
    sharing: &Labels,
) -> BTreeMap<String, StandIn> {
    let waits = |pod: &&GpuPod| {
        pod.is_waiting
            && !pod.is_foreign
            && !pod.request.resources.parts.is_empty()
            && pod.priority >= LOWEST_PRIORITY
    };
    let mut waiting = Vec::from_iter(pods.filter(waits).map(|pod| (pod.milli(hosts), pod)));
    waiting.sort_by_key(|&(milli, pod)| (Reverse(milli), &pod.request.uid));

    // First fit, largest first. Each has the thousandths that are left on it.
    let mut packed = Vec::<(u64, &Placement, StandIn)>::new();
    for (milli, pod) in waiting {
        let request = &pod.request.resources;
        if let Some((left, _, stand_in)) = packed
            .iter_mut()
            .find(|(left, placement, _)| *left >= milli && **placement == pod.placement)
        {
            // The sum could be more than any node has, and then none would be added.
            (stand_in.cpu_milli, stand_in.ram_mib) =
                (stand_in.cpu_milli.max(request.cpu_milli), stand_in.ram_mib.max(request.ram_mib));
            *left -= milli;
        } else if packed.len() < MAX_STAND_INS {
            let spread = request.parts.iter().map(|part| part.share.cards).max().unwrap_or(0);
            let cards = milli.div_ceil(1000).max(u64::from(spread) + u64::from(request.whole));
            let mut placement = pod.placement.clone();
            placement.node_selector.extend(sharing.clone());
            let stand_in = StandIn {
                placement,
                cards,
                cpu_milli: request.cpu_milli,
                ram_mib: request.ram_mib,
            };
            packed.push((if cards == 1 { 1000 - milli } else { 0 }, &pod.placement, stand_in));
        }
    }
    let mut named = BTreeMap::new();
    for (at, (.., stand_in)) in packed.iter().enumerate() {
        let number = packed[..at].iter().filter(|(.., other)| other == stand_in).count();
        named.insert(name("stand-in", stand_in, number), stand_in.clone());
    }
    named
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{gpu_pod, shares},
        request::placement::Taint,
    };

    fn waiting(at: usize, mib: u64) -> GpuPod {
        GpuPod { is_waiting: true, ..gpu_pod(&at.to_string(), shares(&[mib])) }
    }

    fn cards_for(pods: &[GpuPod]) -> Vec<u64> {
        stand_ins(pods.iter(), &Hosts::new(), &Labels::new()).values().map(|it| it.cards).collect()
    }

    #[test]
    fn waiting_shares_ask_for_the_cards_that_they_would_fill() {
        let sized = |sizes: &[u64]| {
            Vec::from_iter(sizes.iter().enumerate().map(|(at, &mib)| waiting(at, mib)))
        };
        assert_eq!(cards_for(&sized(&[7456; 5])), [1; 3]);
        // Their sum is under two cards, but no two fit on one.
        assert_eq!(cards_for(&sized(&[9000; 3])), [1; 3]);
        let second = |change: fn(&mut GpuPod)| {
            let mut pods = sized(&[1000; 2]);
            change(&mut pods[1]);
            cards_for(&pods).iter().sum::<u64>()
        };
        assert_eq!(second(|_| {}), 1);
        assert_eq!(second(|pod| pod.request.resources.parts[0].share.compute = 100), 2);
        assert_eq!(second(|pod| pod.request.resources.parts[0].share.cards = 2), 3);
        assert_eq!(
            second(|pod| pod.placement.node_selector = [("a".into(), "b".into())].into()),
            2
        );
        assert_eq!(
            cards_for(&[
                GpuPod { priority: -11, ..waiting(0, 1) },
                GpuPod { is_foreign: true, ..waiting(1, 1) }
            ]),
            [0; 0]
        );
    }

    #[test]
    fn each_shared_card_has_one_reservation() {
        let pod = |number, age_seconds| Reservation {
            name: name("reservation", &"n", number),
            age_seconds,
            ..Reservation::default()
        };
        let card = |is_shared, number: Option<usize>| Card {
            is_shared,
            reserved_by: number.map(|it| pod(it, 0).name),
        };
        let cards = [
            card(true, Some(0)),
            card(false, Some(1)),
            card(true, None),
            card(true, None),
            card(false, None),
        ];
        let existing = [pod(0, 99), pod(1, 99), pod(2, 0), pod(4, 99)];
        let expected =
            Changes { create: vec![pod(3, 0).name], delete: vec![pod(1, 0).name, pod(4, 0).name] };
        assert_eq!(reservations("n", &Host::default(), &cards, &existing), expected);
        let cordoned = Host {
            taints: vec![Taint { key: CORDON.into(), ..Taint::default() }],
            ..Host::default()
        };
        assert_eq!(reservations("n", &cordoned, &cards, &[]), Changes::default());
    }

    #[test]
    fn reservations_that_run_outlast_an_agent_that_has_not_heard_of_them_yet() {
        let running = [0, 1, 2].map(|number| Reservation {
            name: name("reservation", &"n", number),
            age_seconds: 99,
            is_running: true,
            is_terminating: false,
        });
        let cards = vec![Card { is_shared: true, reserved_by: None }; 2];
        let expected = Changes { create: Vec::new(), delete: vec![running[2].name.clone()] };
        assert_eq!(reservations("n", &Host::default(), &cards, &running), expected);

        let young = Reservation { name: "young".into(), ..Reservation::default() };
        let [first, second, third] = running;
        let shuffled = [young, third, second, first];
        assert_eq!(reservations("n", &Host::default(), &cards, &shuffled), expected);
    }
}
