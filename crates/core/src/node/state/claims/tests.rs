use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    fixtures::{pod_request, ready_node},
    model::{device::AdvertisedDevice, resource::DRA_DRIVER},
    node::slice::Shares,
    request::{Request, claim::ClaimUse},
};

fn set_dra(node: &mut NodeState, is_on: bool) {
    node.desired.settings.as_mut().unwrap().policy.nodes.offering.dra = is_on;
    node.replan();
}

fn dra_node(cards: u32, shares: Shares) -> NodeState {
    let mut node = ready_node(cards);
    node.observed.dra_shares = Some(shares);
    set_dra(&mut node, true);
    node
}

fn published(node: &NodeState) -> Vec<String> {
    let name = |device: &Value| {
        let mark = if device["allowMultipleAllocations"] == true { "+" } else { "" };
        format!("{}{mark}", device["name"].as_str().unwrap())
    };
    node.slices()
        .unwrap()
        .iter()
        .flat_map(|it| it["devices"].as_array().unwrap())
        .map(name)
        .collect()
}

/// Prepares a claim of `gpu-0` for a pod of the same name, with those containers.
fn prepare(
    node: &mut NodeState,
    name: &str,
    memory: Option<&str>,
    containers: &[&str],
) -> Result<ClaimSetup, Finding> {
    let consumed = Value::from_iter(memory.map(|memory| ("memory", memory)));
    let given = json!({ "request": "gpu", "driver": DRA_DRIVER, "device": "gpu-0", "consumedCapacity": consumed });
    let claim =
        from_value(json!({ "status": { "allocation": { "devices": { "results": [given] } } } }))
            .unwrap();
    let uses = containers.iter().map(|&it| ClaimUse {
        claim: name.into(),
        container: it.into(),
        request: None,
    });
    let pod = RunningPod {
        request: pod_request(name, Request::default()),
        claims: uses.collect(),
        ..RunningPod::default()
    };
    node.observed.pods.as_mut().unwrap().push(pod);
    let setup = node.claim_setup(
        &ClaimName { namespace: "default".into(), name: name.into(), uid: name.into() },
        &claim,
    )?;
    node.record_claim(name, setup.allocations.clone());
    node.replan();
    Ok(setup)
}

#[test]
fn shares_are_published_only_where_the_scheduler_can_place_them() {
    assert_eq!(published(&dra_node(1, Shares::Off)), ["gpu-0"]);
    assert_eq!(published(&dra_node(1, Shares::FirstDeviceOnly)), ["gpu-0+", "end-of-slice"]);
    assert_eq!(published(&dra_node(2, Shares::FirstDeviceOnly)), ["gpu-1", "gpu-0"]);
    assert_eq!(published(&dra_node(2, Shares::On)), ["gpu-1+", "gpu-0+"]);
}

#[test]
fn the_ledger_oversells_no_card_whatever_the_scheduler_says() {
    let mut node = dra_node(1, Shares::On);
    assert_eq!(
        prepare(&mut node, "a", Some("50Gi"), &["one", "two"]).unwrap().caps,
        [("GPU-0".into(), Mib(51200))]
    );
    // The two containers count once.
    prepare(&mut node, "b", Some("20Gi"), &["one"]).unwrap();
    assert_eq!(node.checkpoint.allocations.len(), 3);
    for memory in [Some("20Gi"), None] {
        assert!(
            prepare(&mut node, "c", memory, &["one"])
                .unwrap_err()
                .evidence
                .contains("other claims still hold")
        );
    }
    node.observed.pods.as_mut().unwrap().clear();
    node.replan();
    assert_eq!(Vec::from_iter(node.unused_claims().into_iter().map(|it| it.name)), ["a", "b"]);
    assert!(prepare(&mut node, "c", None, &["one"]).unwrap().caps.is_empty());
}

#[test]
fn a_card_is_never_offered_both_ways() {
    let healthy = |node: &NodeState| node.plan.advertised.iter().filter(|it| it.is_healthy).count();
    let mut node = ready_node(2);
    let (card, now) = (Uuid::from("GPU-0"), std::time::Instant::now());
    node.checkpoint.allocations.push(Allocation::by_kubelet(
        Owner::default(),
        card.clone(),
        AdvertisedDevice::whole(&card),
    ));
    node.observed.count.observe(2, now);
    node.observed.dra_shares = Some(Shares::Off);
    set_dra(&mut node, true);
    // A scheduler may still go by the Node's count.
    assert_eq!((healthy(&node), published(&node).len()), (0, 0));
    node.observed.count = Default::default();
    assert_eq!(published(&node), ["gpu-0"]);

    prepare(&mut node, "a", None, &["one"]).unwrap();
    node.checkpoint.allocations.retain(Allocation::is_by_claim);
    set_dra(&mut node, false);
    assert_eq!((healthy(&node), published(&node).len()), (0, 0));
    node.checkpoint.has_slice = false;
    node.replan();
    assert_eq!(healthy(&node), 1);
}

#[test]
fn a_held_card_gets_replicas_only_once_it_is_idle() {
    let mut node = dra_node(2, Shares::On);
    prepare(&mut node, "a", None, &["one"]).unwrap();
    node.desired.settings.as_mut().unwrap().policy.nodes.offering.time_slicing =
        from_value(json!({ "resources": [{ "replicas": 2 }] })).unwrap();
    node.replan();
    assert_eq!(published(&node), ["gpu-1-replica-0", "gpu-1-replica-1"]);
    assert!(node.plan.status.cards[1].draining);
}
