//! The time of one plan, on 5,000 full nodes with 8 cards each. `cargo xtask bench room` runs it.

use std::{sync::Arc, time::Instant};

use gpuyard_core::{
    model::{allocation::Steps, device::Device, units::Mib},
    request::{Memory, Part, PodRequest, Request, ShareRequest, placement::Hosts, traits::Traits},
    scheduling::{
        room::{picture::Means, plans::Plans},
        scheduler::{Gpus, Pod, Scheduler},
    },
};

const NODES: usize = 5000;

fn pod(uid: String, whole: u32, milli: Option<u64>, priority: i32) -> Pod {
    let share = |milli| ShareRequest { cards: 1, memory: Memory::Milli(milli), compute: 0 };
    let parts = Vec::from_iter(
        milli.map(|milli| Part { share: share(milli), steps: Steps { first: 0, last: 0 } }),
    );
    let resources = Request { cpu_milli: 1000, whole, parts, ..Request::default() };
    let containers = Vec::from_iter(milli.map(|_| "main".into()));
    let request = PodRequest { uid: uid.into(), resources, containers, ..PodRequest::default() };
    let traits =
        Traits { owner: Some("owner".into()), is_movable: true, ..Traits::default() }.into();
    Pod { request, priority, traits, is_up: true, is_waiting: true, ..Pod::default() }
}

fn main() {
    let (mut scheduler, mut hosts, mut random) =
        (Scheduler::default(), Hosts::new(), fastrand::Rng::with_seed(1));
    for node in (0..NODES).map(|number| format!("node-{number}")) {
        scheduler.set_pod(pod(node.clone(), 0, None, i32::MAX), Some(&node));
        let devices = Vec::from_iter(
            (0..8).map(|at| Device::card(format!("{node}-{at}").into(), "T4", Mib(14_912))),
        );
        for (at, card) in devices.iter().enumerate() {
            for number in 0..2 + at % 2 {
                let mut pod = pod(
                    format!("{}-{number}", card.uuid),
                    0,
                    Some(random.u64(150..=333)),
                    random.i32(0..3),
                );
                pod.request.plan = [("main".into(), vec![card.uuid.clone()])].into();
                scheduler.set_pod(pod, Some(&node));
            }
        }
        scheduler.set_allocatable(&node, Some((96_000, 1 << 20)));
        scheduler.set_gpus(
            &node,
            Some(Gpus { devices, allocations: Vec::new(), agent: Some(node.as_str().into()) }),
        );
        hosts.insert(node, Arc::default());
    }
    let (mut longest, mut is_left) = (Default::default(), true);
    while is_left {
        let start = Instant::now();
        is_left = scheduler.prepare_picture();
        longest = start.elapsed().max(longest);
    }
    println!(
        "{} shares; the first picture holds the filter up for at most {longest:.1?} at a time",
        NODES * 20
    );

    let (preemption, moves) =
        (Means { preemption: true, ..Means::default() }, Means { moves: 8, ..Means::default() });
    for (name, means) in [("preemption", preemption), ("moves", moves)] {
        for (whole, milli) in [(0, Some(800)), (1, None), (4, None), (8, None)] {
            scheduler.set_pod(pod("waiter".into(), whole, milli, 5), None);
            let mut runs = Vec::from_iter((0..9).map(|_| {
                let start = Instant::now();
                let mut picture = scheduler.picture(hosts.clone(), 0);
                let copied = start.elapsed();
                let victims = picture
                    .plans(&Plans::default(), &means, 1)
                    .pop()
                    .map_or(0, |plan| plan.victims.len());
                (start.elapsed(), copied, victims)
            }));
            runs.sort();
            let ((all, copied, victims), cards) =
                (runs[4], f64::from(whole) + milli.unwrap_or(0) as f64 / 1000.0);
            println!(
                "{name} for {cards} GPU(s): {victims} victim(s) in {all:.1?}, of which {copied:.1?} hold the filter up"
            );
        }
    }
}
