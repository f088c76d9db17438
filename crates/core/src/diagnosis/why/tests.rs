use super::*;
use crate::{
    fixtures::{hear, pod_request, ready_node, shares},
    model::{
        allocation::{Amount, Owner},
        device::AdvertisedDevice,
        units::Mib,
    },
};

/// Cards of 1000 MiB, with a share of that size on each.
fn node(held: &[u64]) -> Candidate {
    let mut node = ready_node(held.len() as u32);
    for gpu in &mut node.checkpoint.inventory.as_mut().unwrap().gpus {
        (gpu.memory, gpu.reserved) = (Some(Mib(1000)), None);
    }
    let pod = |(card, &mib): (usize, &u64)| PodRequest {
        plan: [("c0".into(), vec![format!("GPU-{card}").into()])].into(),
        ..pod_request(&format!("on{card}"), shares(&[mib]))
    };
    hear(&mut node, &Vec::from_iter(held.iter().enumerate().filter(|it| *it.1 > 0).map(pod)));
    let status = NodeStatus { findings: Vec::new(), ..node.plan.status };
    Candidate { name: "n".into(), barrier: None, status }
}

fn barred(barrier: Barrier, held: &[u64]) -> Candidate {
    Candidate { barrier: Some(barrier), ..node(held) }
}

fn faulty(held: &[u64]) -> Candidate {
    let mut node = node(held);
    node.status.cards[0].offer = None;
    node.status.findings.push(cause::UNCORRECTABLE_ECC.found("").about(&"GPU-0".into()));
    node
}

fn causes(request: &Request, nodes: &[Candidate]) -> String {
    Vec::from_iter(unplaced(request, nodes).into_iter().map(|finding| finding.cause)).join(" ")
}

fn whole(whole: u32) -> Request {
    Request { whole, ..Request::default() }
}

#[test]
fn tells_the_reasons_apart() {
    let tainted = || barred(Barrier::Taint("team".into()), &[0]);
    let mut broken = node(&[]);
    broken.status.findings.push(cause::DRIVER_NOT_INSTALLED.found(""));
    for (nodes, mib, wanted) in [
        (vec![], 600, "no-gpu-nodes"),
        (vec![node(&[900, 1000])], 600, "all-gpus-in-use"),
        (vec![node(&[600, 600])], 600, "room-only-across-cards"),
        (vec![node(&[0, 0])], 1001, "request-fits-no-node"),
        (vec![tainted(), node(&[1000])], 600, "all-gpus-in-use gpu-node-excluded"),
        (vec![tainted(), broken], 600, "driver-not-installed gpu-node-excluded"),
        (vec![faulty(&[0])], 600, "uncorrectable-ecc"),
        (vec![faulty(&[900])], 600, "uncorrectable-ecc all-gpus-in-use"),
        (vec![tainted(), node(&[400])], 600, ""),
    ] {
        assert_eq!(causes(&shares(&[mib]), &nodes), wanted);
    }
}

#[test]
fn a_node_that_the_pod_does_not_want_is_the_last_to_be_blamed() {
    let unwanted = || barred(Barrier::Selector(None), &[0]);
    assert_eq!(causes(&whole(1), &[unwanted(), node(&[1000])]), "all-gpus-in-use");
    let evidence = |nodes: &[Candidate]| unplaced(&whole(1), nodes).remove(0).evidence;
    assert_eq!(
        evidence(&[unwanted(), barred(Barrier::Cordon, &[1])]),
        "n could hold it, but it is cordoned"
    );
    assert!(evidence(&[unwanted()]).ends_with("the pod's node affinity"));
}

#[test]
fn a_whole_pod_is_told_of_in_cards() {
    let evidence = unplaced(&whole(1), &[node(&[400, 400])]).remove(0).evidence;
    assert!(evidence.starts_with("it asks for 1 whole GPU(s); 1.2 are free in all"), "{evidence}");
}

#[test]
fn a_pod_on_a_faulty_card_keeps_another_off_a_sound_one() {
    let mut node = faulty(&[0, 0]);
    let held =
        Allocation::by_kubelet(Owner::default(), "GPU-0".into(), AdvertisedDevice::whole("GPU-0"));
    node.status.allocations.push(held);
    assert_eq!(causes(&whole(1), &[node]), "uncorrectable-ecc all-gpus-in-use");
}

#[test]
fn a_share_whose_floor_an_earlier_release_has_sold_is_starved() {
    let (mut status, pod) = (node(&[900, 10]).status, pod_request("on0", shares(&[900])));
    assert_eq!(placed(&pod, false, &status), []);
    let other = &mut status.allocations[1];
    (other.card, other.device) = ("GPU-0".into(), "GPU-0".into());
    let Amount::Share(share) = &mut other.amount else { panic!("{other:?}") };
    share.compute = 100;
    assert_eq!(placed(&pod, false, &status)[0].cause, "share-starved");
}

#[test]
fn a_share_that_has_lost_its_card_waits_on_its_node() {
    let (status, pod) = (node(&[900]).status, pod_request("late", shares(&[900])));
    assert_eq!(placed(&pod, true, &status)[0].cause, "share-not-granted");
    assert_eq!(placed(&pod, false, &status), []);
}
