use std::{sync::Arc, time::Instant};

use proptest::{collection::vec, prelude::*};

use super::{
    picture::{Means, Picture},
    plans::{Plan, Plans, State},
};
use crate::{
    fixtures::{pod_request, seeded, shares, t4s},
    request::{
        Request,
        placement::{Host, Taint},
        traits::Traits,
    },
    scheduling::scheduler::{Gpus, Pod, Scheduler},
};

const NODES: [&str; 2] = ["a", "b"];
const PREEMPTION: Means =
    Means { idle: std::collections::BTreeSet::new(), moves: 0, preemption: true };

fn moves(moves: usize) -> Means {
    Means { moves, ..Means::default() }
}

fn whole(whole: u32) -> Request {
    Request { whole, ..Request::default() }
}

/// Its controller is named by its first letter.
fn pod(name: &str, request: Request, priority: i32) -> Pod {
    let traits = Arc::new(Traits {
        owner: Some(name[..1].to_uppercase().into()),
        is_movable: true,
        ..Traits::default()
    });
    Pod {
        request: pod_request(name, request),
        priority,
        traits,
        is_up: true,
        is_waiting: true,
        ..Pod::default()
    }
}

/// Each node has two cards of 1000 MiB. A pod has its name, node, card, MiB and priority.
fn cluster(pods: &[(&str, usize, usize, u64, i32)]) -> Scheduler {
    let mut scheduler = Scheduler::default();
    for node in NODES {
        let agent = format!("0{node}");
        scheduler.set_pod(pod(&agent, Request::default(), i32::MAX), Some(node));
        scheduler.set_gpus(
            node,
            Some(Gpus {
                devices: t4s(&[1000, 1000]),
                agent: Some(agent.into()),
                ..Gpus::default()
            }),
        );
    }
    for &(name, node, card, mib, priority) in pods {
        let mut pod = pod(name, shares(&[mib]), priority);
        pod.request.plan = [("c0".into(), vec![format!("GPU-{card}").into()])].into();
        scheduler.set_pod(pod, Some(NODES[node]));
    }
    scheduler
}

fn picture(scheduler: &Scheduler) -> Picture {
    scheduler.picture(NODES.map(|node| (node.into(), Arc::default())).into(), 0)
}

fn victims(plans: &[Plan]) -> String {
    let mut names =
        Vec::from_iter(plans.iter().flat_map(|plan| &plan.victims).map(|it| &*it.pod.name));
    names.sort_unstable();
    names.join(" ")
}

fn start(scheduler: &mut Scheduler, means: &Means) -> Plans {
    let mut plans =
        Plans { plans: picture(scheduler).plans(&Plans::default(), means, 1), ..Plans::default() };
    assert_eq!(plans.start(scheduler, 0), Some(0));
    scheduler.set_holds(plans.holds());
    plans
}

fn place(scheduler: &mut Scheduler, pod: Pod) -> Option<&'static str> {
    let node = scheduler.choose(&pod, &NODES, Instant::now())?;
    let plan = scheduler.claim(&pod.request.uid, node, Instant::now()).unwrap().plan;
    let mut bound = pod;
    bound.request.plan = plan.into_iter().collect();
    scheduler.set_pod(bound, Some(node));
    Some(node)
}

const FULL: &[(&str, usize, usize, u64, i32)] = &[
    ("x", 0, 0, 700, 0),
    ("y", 0, 1, 500, 1),
    ("z", 0, 1, 500, -1),
    ("p", 1, 0, 1000, 2),
    ("q", 1, 1, 1000, 9),
];

#[test]
fn preemption_takes_the_cheapest_victims_that_the_pod_may_take() {
    let preempted = |request, change: fn(&mut Picture)| {
        let mut scheduler = cluster(FULL);
        scheduler.set_pod(pod("w", request, 5), None);
        let mut picture = picture(&scheduler);
        change(&mut picture);
        victims(&picture.plans(&Plans::default(), &PREEMPTION, 1))
    };
    assert_eq!(preempted(shares(&[300]), |_| {}), "");
    assert_eq!(preempted(shares(&[500]), |_| {}), "z");
    assert_eq!(preempted(whole(1), |_| {}), "x");
    assert_eq!(preempted(whole(2), |_| {}), "x y z");
    assert_eq!(preempted(whole(3), |_| {}), "");
    assert_eq!(preempted(whole(1), |it| it.budgets.add(0, ["x".into()])), "y z");
    assert_eq!(preempted(whole(2), |it| it.budgets.add(0, ["x".into()])), "x y z");
    assert_eq!(
        preempted(whole(1), |it| Arc::make_mut(&mut it.waiting[0].pod.traits).never_preempts =
            true),
        ""
    );
    let elsewhere = |it: &mut Picture| {
        Arc::make_mut(&mut it.waiting[0].pod.traits).has_other_needs = true;
        it.waiting[0].passed = vec!["b".into()];
    };
    assert_eq!(preempted(whole(1), elsewhere), "p");

    let mut scheduler = cluster(FULL);
    scheduler.set_pod(pod("w", whole(1), 5), None);
    let tainted = Host {
        taints: vec![Taint { effect: "NoSchedule".into(), ..Taint::default() }],
        ..Host::default()
    };
    let mut picture =
        scheduler.picture([("a".into(), tainted.into()), ("b".into(), Arc::default())].into(), 0);
    assert_eq!(victims(&picture.plans(&Plans::default(), &PREEMPTION, 1)), "p");
}

#[test]
fn freed_room_is_held_for_its_pod_until_that_comes_or_time_runs_out() {
    for (request, comes) in [(shares(&[1000]), true), (whole(1), true), (whole(1), false)] {
        let (mut scheduler, waiter) = (cluster(FULL), pod("w", request, 5));
        scheduler.set_pod(waiter.clone(), None);
        let mut plans = start(&mut scheduler, &PREEMPTION);
        let small = || pod("s", shares(&[100]), 0);
        assert_eq!(place(&mut scheduler, small()), None);
        assert_eq!(picture(&scheduler).plans(&plans, &PREEMPTION, 1), []);
        assert_eq!([5, 11].map(|now| plans.clone().start(&scheduler, now)), [None, Some(0)]);

        scheduler.remove_pod(&"x".into());
        assert_eq!(scheduler.pods_to_wake(Instant::now()), [("default".into(), "w".into())]);
        assert_eq!(
            [place(&mut scheduler, small()), place(&mut scheduler, pod("t", whole(1), 0))],
            [None; 2]
        );
        if comes {
            assert_eq!(place(&mut scheduler, waiter), Some("a"));
        }
        plans.advance(&scheduler, if comes { 1 } else { 61 });
        assert_eq!(
            (plans.plans[0].state, plans.holds()),
            (if comes { State::Done } else { State::Failed }, Vec::new())
        );
        scheduler.set_holds(plans.holds());
        assert_eq!(place(&mut scheduler, small()).is_none(), comes);
    }
}

#[test]
fn a_moved_pod_has_its_place_held_and_is_not_moved_again() {
    let mut scheduler = cluster(&[
        ("x", 0, 0, 500, 0),
        ("y", 0, 1, 600, 0),
        ("p", 1, 0, 1000, 0),
        ("q", 1, 1, 500, 1),
    ]);
    let waiter = pod("w", whole(1), 0);
    scheduler.set_pod(waiter.clone(), None);
    let mut guarded = picture(&scheduler);
    guarded.budgets.add(0, ["x".into()]);
    assert_eq!(guarded.plans(&Plans::default(), &moves(8), 1), []);

    let mut plans = start(&mut scheduler, &moves(1));
    assert_eq!(
        plans.plans[0].story(|_| true),
        "to make room for default/w on a, gpuyard moves default/x from a to b"
    );
    assert!(!plans.plans[0].story(|_| false).contains("default"));
    scheduler.remove_pod(&"x".into());
    assert_eq!(place(&mut scheduler, pod("s", shares(&[500]), 0)), None);
    assert_eq!(place(&mut scheduler, pod("x2", shares(&[500]), 0)), Some("b"));
    assert_eq!(place(&mut scheduler, waiter), Some("a"));
    plans.advance(&scheduler, 1);
    assert_eq!(
        (plans.plans[0].state, plans.moves_in_last_hour(1), plans.moves_in_last_hour(3600)),
        (State::Done, 1, 0)
    );

    scheduler.set_holds(plans.holds());
    ["q", "y"].into_iter().for_each(|name| scheduler.remove_pod(&name.into()));
    place(&mut scheduler, pod("k", shares(&[1000]), 1));
    scheduler.remove_pod(&"w".into());
    let mut half = pod("m", shares(&[500]), 1);
    half.request.plan = [("c0".into(), vec!["GPU-0".into()])].into();
    scheduler.set_pod(half, Some("a"));
    scheduler.set_pod(pod("v", whole(1), 0), None);
    plans.advance(&scheduler, 9999);
    assert_eq!(
        [&Plans::default(), &plans].map(|past| victims(&picture(&scheduler).plans(
            past,
            &moves(8),
            1
        ))),
        ["x2", ""]
    );
}

#[test]
fn only_a_pod_that_ends_soon_spares_the_others() {
    let preempted = |ends_at| {
        let mut scheduler = cluster(FULL);
        scheduler
            .set_pod(Pod { ends_at: Some(ends_at), ..pod("q", shares(&[1000]), 9) }, Some("b"));
        scheduler.set_pod(pod("w", whole(1), 5), None);
        victims(&picture(&scheduler).plans(&Plans::default(), &PREEMPTION, 1))
    };
    assert_eq!([-100, 30, 86_400].map(preempted), ["x", "", "x"]);
}

#[test]
fn a_pod_with_no_place_displaces_another() {
    let mut scheduler = cluster(&[
        ("x", 0, 0, 600, 0),
        ("y", 0, 1, 700, 1),
        ("p", 1, 0, 400, 1),
        ("q", 1, 0, 300, 0),
        ("r", 1, 1, 1000, 1),
    ]);
    scheduler.set_pod(pod("w", whole(1), 0), None);
    assert_eq!(
        [1, 2].map(|most| victims(&picture(&scheduler).plans(&Plans::default(), &moves(most), 1))),
        ["", "q x"]
    );
}

#[test]
fn the_least_used_node_is_emptied_into_the_others() {
    let scheduler = cluster(&[
        ("x", 0, 0, 300, 0),
        ("y", 0, 1, 300, 0),
        ("p", 1, 0, 1000, 0),
        ("q", 1, 1, 400, 0),
    ]);
    let emptied = |node| victims(picture(&scheduler).empty(&Plans::default(), node).as_slice());
    assert_eq!([None, Some("b")].map(emptied), ["x y", ""]);
    assert_eq!(picture(&cluster(&[("x", 0, 0, 300, 0)])).empty(&Plans::default(), None), None);
}

#[test]
fn idle_pods_give_way_once_and_do_not_take_turns() {
    let mut scheduler = cluster(&[
        ("x", 0, 0, 1000, 0),
        ("y", 0, 1, 1000, 0),
        ("p", 1, 0, 1000, 0),
        ("q", 1, 1, 1000, 0),
    ]);
    let (waiter, idle) = (
        pod("w", shares(&[1000]), 0),
        Means { idle: ["x".into(), "y".into()].into(), ..Means::default() },
    );
    scheduler.set_pod(waiter.clone(), None);
    let mut plans = start(&mut scheduler, &idle);
    let gone = victims(&plans.plans);
    assert!(gone == "x" || gone == "y");
    scheduler.remove_pod(&gone.as_str().into());
    scheduler.set_pod(pod(&format!("{gone}2"), shares(&[1000]), 0), None);
    assert_eq!(place(&mut scheduler, waiter), Some("a"));
    plans.advance(&scheduler, 1);
    scheduler.set_holds(plans.holds());
    assert_eq!(picture(&scheduler).plans(&plans, &idle, 1), []);
}

proptest! {
    #![proptest_config(seeded())]
    /// Against every subset of a node's pods.
    #[test]
    fn preemption_finds_a_way_if_there_is_one_and_evicts_nobody_in_vain(
        pods in vec((0..2_usize, 0..2_usize, 1..=333_u64, 0..4_i32), 4..12), mib in 300..=1000_u64, cards in 1..=2_usize,
    ) {
        let names = Vec::from_iter((0..pods.len()).map(|at| format!("p{at}")));
        let is_over = |at: usize| pods[..=at].iter().filter(|it| (it.0, it.1) == (pods[at].0, pods[at].1)).map(|it| it.2).sum::<u64>() > 1000;
        let pods = Vec::from_iter((0..pods.len()).filter(|&at| !is_over(at)).map(|at| (&*names[at], pods[at].0, pods[at].1, pods[at].2, pods[at].3)));
        let (mut scheduler, mut request) = (cluster(&pods), shares(&[mib]));
        request.parts[0].share.cards = cards as u32;
        scheduler.set_pod(pod("w", request, 3), None);
        let plans = picture(&scheduler).plans(&Plans::default(), &PREEMPTION, 1);

        let fits_without = |gone: u32| (0..2).any(|node| {
            let used = |card| (0..pods.len()).filter(|&at| gone >> at & 1 == 0 && (pods[at].1, pods[at].2) == (node, card)).map(|at| pods[at].3).sum::<u64>();
            (0..2).filter(|&card| used(card) + mib <= 1000).count() >= cards
        });
        let top = |gone: u32| (0..pods.len()).filter(|at| gone >> at & 1 == 1).map(|at| pods[at].4).max();
        let lowest = (0..1 << pods.len()).filter(|&gone| top(gone) < Some(3) && fits_without(gone)).map(top).min();
        let chosen = plans.iter().flat_map(|plan| &plan.victims).map(|it| 1 << pods.iter().position(|pod| pod.0 == it.pod.name).unwrap()).sum::<u32>();
        prop_assert_eq!(top(chosen), lowest.flatten());
        prop_assert!(chosen == 0 || fits_without(chosen));
        prop_assert!((0..pods.len()).all(|at| chosen >> at & 1 == 0 || !fits_without(chosen ^ 1 << at)));
    }
}
