//! Carries out `core::maintenance`'s plans: repairs and driver changes, within one budget.
//!
//! It remembers nothing: the slots are in the policy's status, and each pass works out the next step
//! from what stands. The slots are written only over the version that was read, and every other step
//! can be repeated. So the replicas need no leader, and a restart resumes midway.

mod driver;
mod driver_set;
mod node;
mod status;

use std::{convert::Infallible, time::Duration};

use gpuyard_api::{
    error_text,
    gpu_policy::{self, GpuPolicy},
    notice::Notice,
    pod::evicts_on_fault,
};
use gpuyard_core::maintenance::{
    plan::{ClusterState, NodeAction, Plan, Rules},
    repair::{MaintenanceSlot, Need},
};
use gpuyard_formats::Convert;
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    core::DeserializeGuard,
};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::cluster::{Cluster, node_summary, record_gpu_node};

pub(crate) use self::node::Target;

/// This is also the time that the scheduler has to hear of a taint or a withdrawn card.
const BETWEEN_PASSES: Duration = Duration::from_millis(500);
/// While something is awaited of which no watch tells, such as a disruption budget's leave.
const RETRY: Duration = Duration::from_secs(2);

pub(crate) async fn run(cluster: &Cluster, release: &str) -> Infallible {
    cluster.complete().await;
    loop {
        let policy = cluster.active_policy();
        let due = policy.is_some_and(|policy| {
            let plan = plan(&cluster.nodes(), &policy, true);
            !plan.progress.is_at_rest || policy.status != Some(status::of(&policy, &plan, None))
        });
        if due {
            report(pass(cluster, release).await);
        }
        sleep(BETWEEN_PASSES).await;
        _ = timeout(if due { RETRY } else { Duration::MAX }, cluster.changed.notified()).await;
    }
}

fn report(outcome: kube::Result<()>) {
    match outcome {
        // Another replica was quicker.
        Err(kube::Error::Api(status)) if status.is_conflict() => {}
        Err(error) => {
            tracing::warn!("cannot go on with a repair or a driver change: {}", error_text(&error))
        }
        Ok(()) => {}
    }
}

fn slots_of(policy: &GpuPolicy) -> Vec<MaintenanceSlot> {
    policy.status.as_ref().map(|status| status.turns.clone().convert()).unwrap_or_default()
}

fn plan(nodes: &ClusterState, policy: &GpuPolicy, may_change_drivers: bool) -> Plan {
    let (generation, slots) = (policy.metadata.generation, &slots_of(policy));
    let rules =
        Rules { policy: &policy.spec.clone().convert(), generation, slots, may_change_drivers };
    nodes.plan(&rules, Timestamp::now().as_second().unsigned_abs())
}

#[tracing::instrument(name = "maintenance", skip_all)]
async fn pass(cluster: &Cluster, release: &str) -> kube::Result<()> {
    let client = &cluster.client;
    let policy = Api::<GpuPolicy>::all(client.clone()).get_opt(gpu_policy::NAME).await?;
    let Some(policy) = policy.filter(|policy| !gpu_policy::is_leaving(policy)) else {
        return Ok(());
    };
    // What is done to a node rests on a fresh look, since a watch may lag.
    let mut nodes = cluster.nodes().clone();
    for MaintenanceSlot { node: name, .. } in &slots_of(&policy) {
        let gpu_node = Api::<DeserializeGuard<_>>::all(client.clone()).get_opt(name).await?;
        match gpu_node {
            Some(DeserializeGuard(Err(_))) => {}
            readable => _ = record_gpu_node(&mut nodes, name, readable.and_then(|it| it.0.ok())),
        }
        nodes.set_node(
            name,
            Api::all(client.clone()).get_opt(name).await?.as_ref().map(node_summary),
        );
    }
    let (mut plan, mut obstacle) = (plan(&nodes, &policy, true), None);
    // No node may lose its driver before the next one's DaemonSet exists.
    match driver_set::reconcile(client, release, &plan).await {
        Err(kube::Error::Api(refusal))
            if refusal.is_conflict() || refusal.is_already_exists() || refusal.is_not_found() =>
        {
            return Ok(());
        }
        Err(kube::Error::Api(refusal)) => {
            (plan, obstacle) = (self::plan(&nodes, &policy, false), Some(refusal.message))
        }
        outcome => outcome?,
    }
    execute(client, &nodes, &policy, &plan, obstacle).await
}

async fn execute(
    client: &Client,
    nodes: &ClusterState,
    policy: &GpuPolicy,
    plan: &Plan,
    obstacle: Option<String>,
) -> kube::Result<()> {
    for name in &plan.restored {
        let node = Target { client, name };
        node.set_taint(false).await?;
        if let Some(troubled) = nodes.troubled(name) {
            node.withdraw_orders(troubled).await?;
        }
    }
    let status = status::of(policy, plan, obstacle);
    if policy.status.as_ref() != Some(&status) {
        let patch = json!({ "metadata": { "resourceVersion": policy.resource_version() }, "status": status });
        let policies = Api::<GpuPolicy>::all(client.clone());
        policies
            .patch_status(gpu_policy::NAME, &PatchParams::default(), &Patch::Merge(patch))
            .await?;
    }
    for (name, need) in &plan.started {
        let reason = if *need == Need::Driver { "GpuDriverChange" } else { "GpuRepair" };
        Target { client, name }.tell(Notice::news(reason, need)).await;
    }
    for (name, action) in &plan.actions {
        tracing::debug!(node = name, ?action);
        let node = Target { client, name };
        report(match (action, nodes.troubled(name)) {
            (NodeAction::Repair(need, slot), Some(troubled)) => {
                node.advance(troubled, need, slot).await
            }
            (NodeAction::Repair(..), None) => Ok(()),
            (NodeAction::EvictOverruns(uids), _) => node
                .evict(|pod| pod.uid().is_some_and(|uid| uids.contains(&uid.into())))
                .await
                .map(drop),
            // The annotation is read again, since an agent's word alone must not evict a pod.
            (NodeAction::EvictFromFaultyCards(uids), _) => node
                .evict(|pod| {
                    evicts_on_fault(pod) && pod.uid().is_some_and(|uid| uids.contains(&uid.into()))
                })
                .await
                .map(drop),
            (NodeAction::Driver(step), _) => node.take(step, &plan.progress.drivers[name]).await,
        });
    }
    Ok(())
}
