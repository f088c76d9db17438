//! The pacer against the simulated card, on a clock of the test's own.

use std::collections::VecDeque;

use gpuyard_core::sharing::pace::{self, Pacer, Reading};
use gpuyard_sim::card::{Card, SAMPLE_PERIOD};

const STEP: u64 = 250_000;
const SECONDS: u64 = 30;

/// A kernel's microseconds, and how many the program lets queue.
type Load = (u64, usize);

const BUSY: Load = (1400, 600);
const SYNCHRONISING: Load = (1400, 1);

/// Each program's percent of the card's time, with what it has left in its queue, which it would run
/// unhindered once its neighbour had gone. The agent looks `late` nanoseconds after each sample.
fn run(programs: &[(u32, Load)], late: u64) -> Vec<f64> {
    run_paced(
        Vec::from_iter(programs.iter().map(|&(percent, load)| (Pacer::new(percent, 0), load))),
        late,
    )
}

fn run_paced(programs: Vec<(Pacer, Load)>, late: u64) -> Vec<f64> {
    let mut card = Card::default();
    card.seats_used = programs.len();
    let mut pacers = Vec::from_iter(programs.iter().map(|(pacer, _)| pacer.clone()));
    let (mut queues, mut launches) =
        (vec![VecDeque::new(); programs.len()], vec![0; programs.len()]);
    let mut is_waiting = vec![false; programs.len()];
    for now in (0..(SECONDS + 1) * 1_000_000_000).step_by(STEP as usize) {
        card.advance(now);
        if now % SAMPLE_PERIOD == late {
            let samples = card.samples_after(now.saturating_sub(SAMPLE_PERIOD));
            let reading = |seat: usize| Reading {
                launches: launches[seat] + u64::from(is_waiting[seat]),
                busy: samples
                    .iter()
                    .filter(|sample| sample.seat == seat)
                    .map(|sample| sample.percent as f64 / 500.0)
                    .sum(),
            };
            pace::step(&mut Vec::from_iter(pacers.iter_mut().zip((0..).map(reading))), 0.2);
        }
        for (at, &(_, (micros, depth))) in
            programs.iter().enumerate().filter(|_| now >= 1_000_000_000)
        {
            let (seat, queue) = (&mut card.seats[at], &mut queues[at]);
            while queue.pop_front_if(|end| *end <= seat.done).is_some() {}
            while queue.len() < depth && launches[at] < pacers[at].ceiling() {
                seat.submitted += micros * 1000;
                queue.push_back(seat.submitted);
                launches[at] += 1;
            }
            is_waiting[at] = queue.len() < depth;
        }
    }
    Vec::from_iter(card.seats[..programs.len()].iter().map(|seat| {
        100.0 * seat.submitted as f64
            / (SECONDS * 1_000_000_000 + seat.submitted - seat.done) as f64
    }))
}

#[test]
fn shares_hold_alone_and_beside_a_busy_neighbour() {
    let mut misses = Vec::new();
    for (load, late) in
        [(23, 600), BUSY, (50_000, 600), SYNCHRONISING].into_iter().zip([10, 60, 110, 190])
    {
        for percent in [10, 30, 60] {
            let alone = run(&[(percent, load)], late * 1_000_000)[0];
            let beside = run(&[(percent, load), (0, BUSY)], late * 1_000_000);
            let off = |got: f64| (got - f64::from(percent)).abs();

            if off(alone) > 3.0 || off(beside[0]) > 5.0 || beside[0] + beside[1] < 85.0 {
                misses.push((load, percent, alone, beside));
            }
        }
    }
    assert!(misses.is_empty(), "{misses:.1?}");
}

#[test]
fn two_shares_hold_beside_each_other() {
    let got = run(&[(10, SYNCHRONISING), (60, SYNCHRONISING)], 0);
    assert!((got[0] - 10.0).abs() < 5.0 && (got[1] - 60.0).abs() < 5.0, "{got:?}");
}

#[test]
fn beside_a_reservation_each_share_keeps_its_floor() {
    let pacers =
        [Pacer::new(20, 0), Pacer::new(0, 0).with_floor(70), Pacer::new(0, 0).with_floor(10)];
    let got = run_paced(pacers.map(|pacer| (pacer, BUSY)).into(), 0);
    assert!(got[0] > 15.0 && got[1] > 60.0 && got[2] > 5.0, "{got:?}");
}

#[test]
fn small_shares_give_way_to_a_large_one_and_use_what_it_leaves() {
    let beside_five = |load| {
        let small = std::iter::repeat_n((Pacer::new(0, 0).with_floor(4), BUSY), 5);
        run_paced([(Pacer::new(0, 0).with_floor(80), load)].into_iter().chain(small).collect(), 0)
    };
    let got = beside_five(BUSY);
    assert!(got[0] > 65.0 && got[1..].iter().all(|&percent| percent > 2.0), "{got:?}");
    let got = beside_five((23, 1));
    assert!(got.iter().sum::<f64>() > 80.0, "{got:?}");
}
