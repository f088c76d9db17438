//! The policy's conditions. None is named Ready, or `helm upgrade --wait` would wait for every node.

use gpuyard_api::gpu_policy::{Condition, GpuPolicy, GpuPolicyStatus};
use gpuyard_core::{
    driver::installer::Phase,
    maintenance::plan::{Plan, Progress},
};
use gpuyard_formats::Convert;
use k8s_openapi::jiff::Timestamp;

const MAX_NAMED: usize = 5;

/// `obstacle` is why the DaemonSets cannot be made.
pub(super) fn of(policy: &GpuPolicy, plan: &Plan, obstacle: Option<String>) -> GpuPolicyStatus {
    let Progress { drivers, rollout, unaware, .. } = &plan.progress;
    let condition = |name: &str, holds: bool, reason: &str, message: String| {
        let status = if holds { "True" } else { "False" };
        let mut known = policy.status.iter().flat_map(|status| &status.conditions);
        let since = known
            .find(|known| known.r#type == name && known.status == status)
            .map(|known| known.last_transition_time.clone());
        Condition {
            r#type: name.into(),
            status: status.into(),
            reason: reason.into(),
            message,
            observed_generation: policy.metadata.generation.unwrap_or(0),
            last_transition_time: since.unwrap_or_else(|| format!("{:.0}", Timestamp::now())),
        }
    };
    let unready = drivers.iter().filter(|(name, driver)| {
        !driver.is_up || driver.installation.phase != Phase::Ready || unaware.contains(*name)
    });
    let unready = Vec::from_iter(unready.map(|(name, _)| name));
    let is_unheard = |name: &&String| {
        drivers[*name].target().is_some() || drivers[*name].installation.phase == Phase::Missing
    };
    let moving =
        rollout.steps.keys().chain(&rollout.behind).chain(unaware.iter().filter(is_unheard));
    let moving = Vec::from_iter(std::collections::BTreeSet::from_iter(moving));
    let nodes_ready = match unready.len() {
        0 => condition(
            "NodesReady",
            true,
            "AllReady",
            "every GPU node has a proven driver, and has applied the policy".into(),
        ),
        _ => condition(
            "NodesReady",
            false,
            "SomeNotReady",
            format!("waiting for {}; see `kubectl get gpunodes -o wide`", named(&unready)),
        ),
    };
    let (reason, message) = match (Vec::from_iter(&rollout.failed), moving.len()) {
        _ if let Some(obstacle) = obstacle => {
            ("Halted", format!("cannot make the driver's DaemonSet: {obstacle}"))
        }
        (failed, _) if !failed.is_empty() => (
            "Halted",
            format!("the driver has failed on {}; see `kubectl gpuyard doctor`", named(&failed)),
        ),
        (_, 0) => ("Current", "no driver is to be installed or changed".into()),
        _ => ("Progressing", format!("still to do: {}", named(&moving))),
    };
    GpuPolicyStatus {
        turns: plan.slots.clone().convert(),
        nodes: format!("{}/{}", drivers.len() - unready.len(), drivers.len()),
        conditions: vec![
            nodes_ready,
            condition("DriversCurrent", reason == "Current", reason, message),
        ],
    }
}

fn named(nodes: &[&String]) -> String {
    let names = Vec::from_iter(nodes.iter().take(MAX_NAMED).map(|name| name.as_str())).join(", ");
    match nodes.len().saturating_sub(MAX_NAMED) {
        0 => names,
        more => format!("{names} and {more} more"),
    }
}
