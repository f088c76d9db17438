use super::*;
use crate::{
    fixtures::{pod_request, shares, t4s},
    request::Request,
};

fn pod(name: &str, request: Request) -> Pod {
    Pod { request: pod_request(name, request), is_up: true, ..Pod::default() }
}

fn gpus(node: &str, sizes: &[u64]) -> Gpus {
    Gpus {
        devices: t4s(sizes),
        allocations: Vec::new(),
        agent: Some(format!("agent-{node}").into()),
    }
}

fn cluster(nodes: &[(&str, &[u64])]) -> Scheduler {
    let mut scheduler = Scheduler::default();
    for &(name, sizes) in nodes {
        scheduler.set_gpus(name, Some(gpus(name, sizes)));
        scheduler.set_pod(pod(&format!("agent-{name}"), Request::default()), Some(name));
    }
    scheduler
}

fn bind(scheduler: &mut Scheduler, name: &str, mib: u64, card: &str) {
    let mut pod = pod(name, shares(&[mib]));
    pod.request.plan = [("c0".into(), vec![card.into()])].into();
    scheduler.set_pod(pod, Some("n"));
}

fn filter(scheduler: &mut Scheduler, name: &str, mib: u64) -> Filtered<'static> {
    scheduler.filter(pod(name, shares(&[mib])), &["n"], Instant::now())
}

#[test]
fn a_reservation_holds_room_until_it_expires() {
    let mut scheduler = cluster(&[("n", &[1000])]);
    assert_eq!(filter(&mut scheduler, "a", 600).fitting, ["n"]);
    assert_eq!(filter(&mut scheduler, "a", 600).fitting, ["n"], "the scheduler may ask twice");
    let refusal = &filter(&mut scheduler, "b", 600).refused[0].1;
    assert!(
        refusal.starts_with("InsufficientResourceOnSingleGPU") && refusal.ends_with("is 400 MiB"),
        "{refusal}"
    );

    scheduler.set_pod(Pod { is_waiting: true, ..pod("b", shares(&[600])) }, None);
    assert_eq!(scheduler.pods_to_wake(Instant::now()), []);
    assert_eq!(
        scheduler.pods_to_wake(Instant::now() + RESERVED_FOR),
        [("default".into(), "b".into())]
    );
    assert_eq!(scheduler.pods_to_wake(Instant::now() + RESERVED_FOR), []);
}

#[test]
fn a_choice_is_the_node_that_scoring_would_put_first() {
    let names = ["large", "small", "tiny"];
    let new = || cluster(&[(names[0], &[1000]), (names[1], &[600]), (names[2], &[100])]);
    let choose = |scheduler: &mut Scheduler, name| {
        scheduler.choose(&pod(name, shares(&[600])), &names, Instant::now())
    };
    let (mut scoring, first) = (new(), pod("a", shares(&[600])));
    scoring.filter(first.clone(), &names, Instant::now());
    assert_eq!(scoring.prioritize(&first, &names)[1], 10);

    let mut scheduler = new();
    let chosen = ["a", "a", "b", "c"].map(|name| choose(&mut scheduler, name));
    assert_eq!(chosen, [Some("small"), Some("small"), Some("large"), None]);

    let mut scheduler = new();
    scheduler.set_avoided("small", true);
    assert_eq!(choose(&mut scheduler, "a"), None);
}

#[test]
fn nodes_that_there_is_no_time_to_score_still_pass_the_filter() {
    let names = Vec::from_iter((0..2 * EFFORT).map(|number| number.to_string()));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    let sizes = Vec::from_iter((0..2 * EFFORT as u64).map(|number| [1000 - number]));
    let nodes = names.iter().zip(&sizes).map(|(name, size)| (*name, &size[..]));
    let mut scheduler = cluster(&Vec::from_iter(nodes));
    let needed = sizes[EFFORT + 9][0];
    let filtered = scheduler.filter(pod("a", shares(&[needed])), &names, Instant::now());
    assert_eq!(filtered.fitting, names[..EFFORT + 10]);
}

#[test]
fn no_share_goes_to_a_node_whose_agent_is_away() {
    let mut scheduler = cluster(&[("n", &[1000])]);
    filter(&mut scheduler, "a", 1);
    scheduler.set_pod(Pod { is_up: false, ..pod("agent-n", Request::default()) }, Some("n"));
    assert_eq!(
        scheduler.claim(&"a".into(), "n", Instant::now()),
        Err(ClaimError::RoomGone("n".into()))
    );
    assert!(filter(&mut scheduler, "a", 1).refused[0].1.contains("agent is away"));
}

#[test]
fn a_claim_on_an_idle_card_yields_to_a_whole_pod_of_another_scheduler() {
    let mut scheduler = cluster(&[("n", &[1000])]);
    filter(&mut scheduler, "a", 1);
    assert_eq!(
        scheduler.claim(&"a".into(), "n", Instant::now()).unwrap().whole_cards_left,
        Some(0)
    );
    let whole = pod("whole", Request { whole: 1, ..Request::default() });
    for is_foreign in [false, true] {
        scheduler.set_pod(Pod { is_foreign, ..whole.clone() }, None);
        assert_eq!(scheduler.has_foreign_whole_pods(), is_foreign);
    }
    scheduler.set_pod(whole, Some("n"));
    assert_eq!(
        scheduler.claim(&"a".into(), "n", Instant::now()),
        Err(ClaimError::RoomGone("n".into()))
    );
}

#[test]
fn preemption_frees_one_card_and_spares_the_rest() {
    let mut scheduler = cluster(&[("n", &[1000, 1000])]);
    for (name, mib, card) in
        [("a", 300, "GPU-0"), ("b", 700, "GPU-0"), ("c", 500, "GPU-1"), ("d", 500, "GPU-1")]
    {
        bind(&mut scheduler, name, mib, card);
    }
    let victims = |mib, priority| {
        scheduler.victims(
            &Pod { priority, ..pod("new", shares(&[mib])) },
            "n",
            &["a".into(), "c".into()],
            false,
        )
    };
    assert_eq!(victims(700, 1), Some(vec!["b".into()]));
    assert_eq!([victims(700, 0), victims(1001, 1)], [None, None]);
}

#[test]
fn a_whole_pod_may_go_where_another_plugin_serves_the_cards() {
    let mut scheduler = Scheduler::default();
    scheduler.set_allocatable("n", Some((1, 1)));
    let whole = pod("whole", Request { whole: 1, ..Request::default() });
    assert_eq!(scheduler.filter(whole, &["n"], Instant::now()).fitting, ["n"]);
    assert_eq!(scheduler.claim(&"whole".into(), "n", Instant::now()), Ok(Claim::default()));
    assert!(filter(&mut scheduler, "share", 1).fitting.is_empty());
}

#[test]
fn a_card_that_a_stranger_uses_is_a_whole_pods_last_resort() {
    let mut scheduler = cluster(&[("used", &[1000]), ("clean", &[1000; 4])]);
    let mut used = gpus("used", &[1000]);
    used.devices[0].foreign = 128.into();
    scheduler.set_gpus("used", Some(used));
    let mut choose = |name, whole| {
        let pod = pod(name, Request { whole, ..Request::default() });
        scheduler.choose(&pod, &["used", "clean"], Instant::now())
    };
    assert_eq!(
        [choose("a", 1), choose("b", 3), choose("c", 1)],
        ["clean", "clean", "used"].map(Some)
    );
}

#[test]
fn a_whole_pod_preempts_those_that_kube_scheduler_has_chosen() {
    let mut scheduler = cluster(&[("n", &[1000, 1000])]);
    let whole = |name| pod(name, Request { whole: 1, ..Request::default() });
    scheduler.set_pod(whole("a"), Some("n"));
    scheduler.set_pod(whole("b"), Some("n"));
    for victim in ["a", "b"] {
        let urgent = Pod { priority: 1, ..whole("urgent") };
        assert_eq!(
            scheduler.victims(&urgent, "n", &[victim.into()], false),
            Some(vec![victim.into()])
        );
    }
}

#[test]
fn kube_scheduler_preempts_where_the_planner_cannot_see_why_a_pod_waits() {
    let mut scheduler = cluster(&[("n", &[1000])]);
    bind(&mut scheduler, "a", 1000, "GPU-0");
    let urgent = Pod { priority: 1, ..pod("urgent", shares(&[500])) };
    let victims = |it: &Scheduler| it.victims(&urgent, "n", &["a".into()], it.is_planned(&urgent));
    assert_eq!(victims(&scheduler), None);
    scheduler.set_gpus("short-of-disk", Some(gpus("short-of-disk", &[1000])));
    assert_eq!(victims(&scheduler), Some(vec!["a".into()]));
}
