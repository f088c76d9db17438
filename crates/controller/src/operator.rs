//! Takes nodes through their cures and their driver changes, within one budget.
//!
//! It remembers nothing: the turns are in the policy's status, and each pass works out the next step
//! from what stands. The turns are written only over the version that was read, and every other step
//! can be repeated. So the replicas need no leader, and a restart resumes midway.

mod driver;
mod driver_set;
mod node;
mod status;
mod ward;

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use gpuyard_api::{
    gpu_policy::{self, GpuPolicy, GpuPolicyStatus},
    notice::Notice,
};
use gpuyard_core::maintenance::{
    repair::{self, MaintenanceSlot, Need},
    rollout::Step,
};
use k8s_openapi::{apimachinery::pkg::util::intstr::IntOrString, jiff::Timestamp};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::{sleep, timeout};

use self::ward::Agenda;
use crate::cluster::Cluster;

pub(crate) use self::{node::Target, ward::Ward};

/// Also the time that the scheduler has to hear of a taint or a withdrawn card.
const BETWEEN_PASSES: Duration = Duration::from_millis(500);
/// While something is awaited of which no watch tells, such as a disruption budget's leave.
const RETRY: Duration = Duration::from_secs(2);

pub(crate) async fn run(cluster: &Cluster, release: &str) -> Infallible {
    cluster.complete().await;
    loop {
        let due = {
            let ward = cluster.ward();
            let policy = ward.policy.as_ref().filter(|policy| !policy.is_leaving());
            policy.is_some_and(|policy| ward.agenda(policy).calls_for_a_pass(policy))
        };
        if due {
            report(pass(cluster, release).await);
        }
        sleep(BETWEEN_PASSES).await;
        _ = timeout(if due { RETRY } else { Duration::MAX }, cluster.ward_changed.notified()).await;
    }
}

fn report(outcome: kube::Result<()>) {
    match outcome {
        // Another replica was quicker.
        Err(kube::Error::Api(status)) if status.is_conflict() => {}
        Err(error) => tracing::warn!("cannot go on with a repair or a driver change: {error}"),
        Ok(()) => {}
    }
}

fn turns_of(policy: &GpuPolicy) -> &[MaintenanceSlot] {
    policy.status.as_ref().map_or(&[], |status| &status.turns)
}

async fn pass(cluster: &Cluster, release: &str) -> kube::Result<()> {
    let (client, policies) = (&cluster.client, Api::<GpuPolicy>::all(cluster.client.clone()));
    let Some(policy) =
        policies.get_opt(gpu_policy::NAME).await?.filter(|policy| !policy.is_leaving())
    else {
        return Ok(());
    };
    let (before, mut ward) = (turns_of(&policy), cluster.ward().clone());
    // What is done to a node rests on a fresh look, since a watch may lag.
    for MaintenanceSlot { node, .. } in before {
        ward.set_gpu_node(node, Api::all(client.clone()).get_opt(node).await?.as_ref());
        ward.set_node(node, Api::all(client.clone()).get_opt(node).await?.as_ref());
    }
    let mut agenda = ward.agenda(&policy);
    // No node may lose its driver before the next one's DaemonSet exists.
    if agenda.members.values().any(|member| member.target().is_some())
        && let Err(error) = driver_set::reconcile(client, release, &agenda).await
    {
        let kube::Error::Api(refusal) = error else { return Err(error) };
        if refusal.is_conflict() || refusal.is_already_exists() || refusal.is_not_found() {
            return Ok(());
        }
        agenda.rollout.steps.retain(|_, step| matches!(step, Step::Wait));
        agenda.obstacle = Some(refusal.message);
    }
    let Agenda { repairs, rollout, tainted, .. } = &agenda;
    let steps = rollout.steps.iter().map(|(name, step)| (name.clone(), step.need()));
    let needs = BTreeMap::from_iter(steps.chain(repairs.clone()));
    let budget = match &policy.spec.max_unavailable {
        Some(IntOrString::Int(count)) => count.to_string(),
        Some(IntOrString::String(percent)) => percent.clone(),
        None => "10%".into(),
    };
    let now = Timestamp::now().as_second().unsigned_abs();
    let turns = repair::turns(before, &needs, repair::budget(&budget, agenda.members.len()), now);
    let has = |turns: &[MaintenanceSlot], node: &str| turns.iter().any(|turn| turn.node == node);

    // A turn is given back only once the node is as it was.
    let is_over = |name: &&String| !(has(&turns, name) && repairs.contains_key(*name));
    for name in before.iter().map(|turn| &turn.node).chain(tainted).filter(is_over) {
        let node = Target { client, name };
        node.set_taint(false).await?;
        if let Some(gpu_node) = ward.troubled(name) {
            node.withdraw_orders(gpu_node).await?;
        }
    }
    let status = GpuPolicyStatus { turns: turns.clone(), ..status::of(&policy, &agenda) };
    if policy.status.as_ref() != Some(&status) {
        let patch = json!({ "metadata": { "resourceVersion": policy.resource_version() }, "status": status });
        policies
            .patch_status(gpu_policy::NAME, &PatchParams::default(), &Patch::Merge(patch))
            .await?;
        for MaintenanceSlot { node: name, .. } in
            turns.iter().filter(|turn| !has(before, &turn.node))
        {
            let reason = if needs[name] == Need::Driver { "GpuDriverChange" } else { "GpuRepair" };
            Target { client, name }.tell(Notice::news(reason, &needs[name])).await;
        }
    }

    let held = Vec::from_iter(turns.iter().filter(|turn| has(before, &turn.node)).cloned());
    for turn in &held {
        if let Some((need, gpu_node)) = repairs.get(&turn.node).zip(ward.troubled(&turn.node)) {
            report(Target { client, name: &turn.node }.advance(gpu_node, need, turn).await);
        }
    }
    for (name, uids) in &agenda.overruns {
        report(
            Target { client, name }
                .evict(|pod| pod.uid().is_some_and(|uid| uids.contains(&uid)))
                .await
                .map(drop),
        );
    }
    let may_be_taken =
        |(name, step): &(&String, &Step)| step.need() != Need::Driver || has(&held, name);
    for (name, step) in rollout.steps.iter().filter(may_be_taken) {
        report(Target { client, name }.take(step, &agenda.members[name]).await);
    }
    Ok(())
}
