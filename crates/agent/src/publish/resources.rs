//! The Node's extended resources. Capacity and allocatable go in one write, or the second lags by 10 s.

use std::collections::BTreeMap;

use gpuyard_api::{GPU_RESOURCE, node::Node};
use gpuyard_core::{
    model::{gpu::Gpu, resource::INSTANCE_PREFIX},
    node::{resources, state::NodeState},
};
use serde_json::{Value, json};

/// The devices that are listed, and those of them that pods may be sent to, by resource.
pub(super) type Counts = BTreeMap<String, (u64, u64)>;

/// Nothing of what the kubelet does not hear from us, since it would fail the pods that came.
pub(super) fn counts(state: &NodeState) -> Counts {
    let count = |resource: &String| {
        let own = state.plan.advertised.iter().filter(|it| it.device.resource == *resource);
        let healthy = own.clone().filter(|it| it.is_healthy && !state.desired.is_stopping).count();
        let awaited = if resource == GPU_RESOURCE { state.plan.awaited_cards.len() } else { 0 };
        (resource.clone(), (own.count() as u64, healthy.saturating_sub(awaited) as u64))
    };
    state.observed.kubelet.registered.iter().filter(|_| !state.stands_back()).map(count).collect()
}

pub(super) fn allocatable(node: &Node, name: &str) -> Option<u64> {
    Some(node.allocatable_milli(name)? / 1000)
}

/// The count of whole cards that a [`patch`] writes.
pub(super) fn count_in(patch: &Value) -> Option<u32> {
    patch["allocatable"][GPU_RESOURCE].as_str()?.parse().ok()
}

/// A merge patch of the Node's status, if one is due.
pub(super) fn patch(
    state: &NodeState,
    node: &Node,
    counts: &Counts,
    before: &Counts,
) -> Option<Value> {
    let current = |name: &str| allocatable(node, name);
    let mut patch = Value::Null;
    let mut set = |name: &str, capacity: Option<u64>, allocatable: Option<u64>| {
        for (list, amount) in [("capacity", capacity), ("allocatable", allocatable)] {
            patch[list][name] = json!(amount.map(|amount| amount.to_string()));
        }
    };

    // The kubelet says the same up to 10 s later, so this speaks only at a change, or of a count that is
    // too high. The controller may have lowered it ahead of a share, and a withdrawal must not raise it again.
    let is_due = |&(name, count): &(&String, &(u64, u64))| {
        before.get(name) != Some(count) || current(name).is_some_and(|current| current > count.1)
    };
    for (name, &(listed, healthy)) in counts.iter().filter(is_due) {
        let is_withdrawal = before.get(name).is_some_and(|before| healthy < before.1);
        set(
            name,
            Some(listed),
            Some(
                current(name)
                    .filter(|_| is_withdrawal)
                    .map_or(healthy, |current| current.min(healthy)),
            ),
        );
    }

    // A kubelet that restarts fails running pods if a total is 0 or has shrunk, but not if it is absent.
    let has_shares = state.checkpoint.allocations.iter().any(|it| !it.is_by_kubelet());
    let takes_shares = |gpu: &&_| !state.stands_back() && state.takes_shares(gpu);
    // A pod whose limits have become claims keeps them, and each device must be able to take one.
    let (gpus, is_served) = match state.is_dra() {
        true => (
            Vec::from_iter(
                state
                    .slice_devices()
                    .iter()
                    .filter(|it| it.partition.is_none())
                    .map(|it| it.device.gpu),
            ),
            Some(true),
        ),
        false => (
            Vec::from_iter(state.gpus().iter().filter(takes_shares)),
            state.sharing().map(|via| via.is_ok()),
        ),
    };
    let makes_instances = |gpu: &&Gpu| {
        !state.stands_back()
            && (state.on_demand(gpu).is_some() || (state.is_dra() && gpu.is_in_mig_mode()))
    };
    let mut totals = BTreeMap::from_iter(
        node.resources()
            .filter(|name| name.starts_with(INSTANCE_PREFIX))
            .map(|name| (name.to_owned(), 0)),
    );
    totals.extend(resources::instance_totals(&Vec::from_iter(
        state.gpus().iter().filter(makes_instances),
    )));
    totals.extend(
        resources::totals(&gpus, state.checkpoint.policy.sharing.gpushare_unit)
            .map(|(name, total)| (name.into(), total)),
    );
    for (name, &total) in &totals {
        let wanted = match is_served {
            Some(true) if has_shares => Some(total.max(current(name).unwrap_or(0))),
            Some(true) => Some(total),
            Some(false) if !has_shares => None,
            _ => current(name),
        };
        let wanted = wanted.filter(|&total| total > 0);
        if wanted != current(name) {
            set(name, wanted, wanted);
        }
    }
    (!patch.is_null()).then_some(patch)
}

#[cfg(test)]
mod tests {
    use gpuyard_core::{
        model::{
            allocation::{Allocation, Owner, Share, Steps},
            resource,
            units::Mib,
        },
        node::{state::Settings, status::Via},
    };

    use super::*;

    fn node(allocatable: Value) -> Node {
        serde_json::from_value(json!({ "status": { "allocatable": allocatable } })).unwrap()
    }

    #[test]
    fn a_total_never_shrinks_under_running_shares() {
        let mut state = NodeState::default();
        (state.desired.settings, state.observed.runtime) =
            (Some(Settings::default()), Some(Ok(Via::Nri)));
        let node = node(json!({ resource::MILLI: "2k" }));
        assert_eq!(
            patch(&state, &node, &Counts::new(), &Counts::new()).unwrap()["allocatable"],
            json!({ resource::MILLI: null })
        );

        let share = Share { memory: Mib(1), compute: 0, steps: Steps { first: 0, last: 0 } };
        state.checkpoint.allocations =
            vec![Allocation::by_scheduler(Owner::default(), "lost".into(), "pod".into(), share)];
        assert_eq!(patch(&state, &node, &Counts::new(), &Counts::new()), None);
    }

    #[test]
    fn a_withdrawal_keeps_the_controllers_lower_count() {
        let cards = |count| Counts::from([(GPU_RESOURCE.into(), (count, count))]);
        let written = |now, before| {
            patch(
                &NodeState::default(),
                &node(json!({ GPU_RESOURCE: "1" })),
                &cards(now),
                &cards(before),
            )
            .map(|patch| patch["allocatable"][GPU_RESOURCE].clone())
        };
        assert_eq!(
            [written(2, 3), written(3, 2), written(2, 2), written(0, 0)],
            [Some(json!("1")), Some(json!("3")), None, Some(json!("0"))]
        );
    }
}
