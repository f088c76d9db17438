use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    fixtures::{hear, instances, mig_profiles, pod_request, ready_node, shares, take_mig_step},
    model::allocation::Steps,
    node::{
        slice::{Counters, Shares},
        state::Saved,
    },
};

fn set_policy(node: &mut NodeState, offering: Value) {
    node.desired.settings.as_mut().unwrap().policy.nodes.offering = from_value(offering).unwrap();
    node.replan();
}

fn card(node: &mut NodeState, index: usize) -> &mut Gpu {
    &mut node.checkpoint.inventory.as_mut().unwrap().gpus[index]
}

/// Takes all steps that are due, and tells them.
fn settle(node: &mut NodeState) -> Vec<String> {
    let step = || {
        node.observed.saved = Saved::of(&node.checkpoint);
        node.replan();
        let (uuid, step) = node.plan.mig.first()?.clone();
        let index = node.gpus().iter().position(|gpu| gpu.uuid == uuid)?;
        take_mig_step(card(node, index), step);
        Some(step.to_string())
    };
    std::iter::from_fn(step).take(20).collect()
}

#[test]
fn idle_instances_give_way_and_running_ones_stay() {
    let mut node = ready_node(1);
    set_policy(
        &mut node,
        json!({ "migStrategy": "on-demand", "mig": { "leaveForWholeCards": true } }),
    );
    let [small, medium, large] = [("1g.10gb", 1), ("2g.20gb", 2), ("4g.40gb", 1)]
        .map(|(name, count)| pod_request(name, instances(name, count)));
    hear(&mut node, &[small.clone(), medium]);
    assert_eq!(node.plan.mig, [], "nothing is made before the ledger has it");
    assert!(node.share_setup(&small.uid, "c0", "/".as_ref()).is_err());
    assert_eq!(
        settle(&mut node),
        [
            "turning MIG on",
            "making 2g.20gb at slice 2",
            "making 2g.20gb at slice 4",
            "making 1g.10gb at slice 6"
        ]
    );
    assert!(node.share_setup(&small.uid, "c0", "/".as_ref()).unwrap().unwrap().caps.is_empty());
    assert_eq!(node.plan.advertised, []);

    hear(&mut node, &[small, large]);
    assert_eq!(settle(&mut node), ["destroying 2g.20gb at slice 2", "making 4g.40gb at slice 0"]);
    let share = pod_request("share", shares(&[1000]));
    hear(&mut node, std::slice::from_ref(&share));
    assert!(node.share_setup(&share.uid, "c0", "/".as_ref()).is_err());
    assert_eq!(settle(&mut node).last().unwrap(), "turning MIG off");
    assert!(
        node.checkpoint.made.is_empty() && node.share_setup(&share.uid, "c0", "/".as_ref()).is_ok()
    );
}

#[test]
fn an_init_container_hands_its_instance_on() {
    let (mut node, mut request) = (ready_node(1), instances("4g.40gb", 1));
    set_policy(&mut node, json!({ "migStrategy": "on-demand" }));
    request.parts.push(request.parts[0]);
    request.parts[1].steps = Steps { first: 1, last: 1 };
    hear(&mut node, &[pod_request("pod", request)]);
    assert_eq!((node.checkpoint.allocations.len(), settle(&mut node).len()), (2, 2));
}

#[test]
fn only_a_layout_destroys_what_others_have_made() {
    let (mut node, theirs) = (ready_node(2), mig_profiles()[2].partitions().next().unwrap());
    [MigStep::SetMode(true), MigStep::Create(theirs)]
        .into_iter()
        .for_each(|step| take_mig_step(card(&mut node, 0), step));
    node.desired
        .settings
        .as_mut()
        .unwrap()
        .labels
        .insert(layout::LABEL.into(), "all-disabled".into());
    set_policy(
        &mut node,
        json!({ "migStrategy": "on-demand", "mig": { "followLabel": true, "leaveForWholeCards": true } }),
    );
    hear(&mut node, &[pod_request("pod", instances("7g.80gb", 1))]);
    assert_eq!((settle(&mut node).len(), &*node.checkpoint.allocations[0].card), (2, "GPU-1"));
    assert_eq!(node.plan.advertised[0].device.resource, "nvidia.com/mig-3g.40gb");

    // The label counts for nothing until the policy says so.
    set_policy(
        &mut node,
        json!({ "migStrategy": "mixed", "mig": { "layout": "all-3g.40gb", "dryRun": true } }),
    );
    assert_eq!((settle(&mut node).len(), node.layout_state()), (0, Some("pending")));
    set_policy(&mut node, json!({ "migStrategy": "mixed", "mig": { "layout": "all-3g.40gb" } }));
    assert_eq!(settle(&mut node), ["making 3g.40gb at slice 4"], "the card with a pod waits");
    hear(&mut node, &[]);
    assert_eq!((settle(&mut node).len(), node.layout_state()), (3, Some("success")));
}

#[test]
fn a_pending_mode_is_reset_into_being_or_called_off() {
    let mut node = ready_node(1);
    card(&mut node, 0).mig.is_switch_pending = true;
    for (layout, step) in
        [("all-enabled", MigStep::Reset), ("all-disabled", MigStep::SetMode(false))]
    {
        set_policy(&mut node, json!({ "migStrategy": "mixed", "mig": { "layout": layout } }));
        assert_eq!(node.plan.mig[0].1, step);
    }
}

#[test]
fn each_card_publishes_its_partitions_as_its_cluster_wants_them() {
    let mut node = ready_node(2);
    set_policy(&mut node, json!({ "migStrategy": "on-demand", "dra": true }));
    let mut devices = |shares, counters| {
        (node.observed.dra_shares, node.observed.dra_counters) = (Some(shares), counters);
        Vec::from_iter(
            node.slices()
                .unwrap()
                .iter()
                .map(|slice| slice["devices"].as_array().map_or(0, Vec::len)),
        )
    };
    assert_eq!(devices(Shares::Off, Counters::WithDevices), [26, 26]);
    assert_eq!(devices(Shares::On, Counters::InOwnSlice), [0, 26, 0, 26]);
    assert_eq!(devices(Shares::FirstDeviceOnly, Counters::WithDevices), [2]);
}

#[test]
fn idle_instances_stay_the_agents_through_a_bad_reading_and_another_strategy() {
    let (mut node, on_demand) = (ready_node(1), json!({ "migStrategy": "on-demand" }));
    set_policy(&mut node, on_demand.clone());
    hear(&mut node, &[pod_request("small", instances("1g.10gb", 1))]);
    settle(&mut node);
    hear(&mut node, &[]);
    let told = std::mem::take(&mut card(&mut node, 0).mig);
    set_policy(&mut node, json!({ "migStrategy": "mixed" }));
    card(&mut node, 0).mig = told;
    set_policy(&mut node, on_demand);
    hear(&mut node, &[pod_request("large", instances("7g.80gb", 1))]);
    assert_eq!(settle(&mut node), ["destroying 1g.10gb at slice 6", "making 7g.80gb at slice 0"]);

    let gone = crate::container::cgroup::Membership {
        pod_uid: Some("small".into()),
        ..Default::default()
    };
    assert!(node.leftovers(&node.gpus()[0], &[(gone, 1 << 30)]).is_some());
}

#[test]
fn a_layout_leaves_alone_what_nobody_could_have_or_the_admin_keeps_whole() {
    let (mut node, mig) = (ready_node(1), json!({ "layout": "all-balanced" }));
    set_policy(&mut node, json!({ "mig": mig }));
    assert_eq!((settle(&mut node).len(), node.layout_state()), (0, Some("failed")));
    set_policy(&mut node, json!({ "mig": mig, "migStrategy": "mixed", "unsharedCards": [0] }));
    assert_eq!(settle(&mut node).len(), 0);
}
