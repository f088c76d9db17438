//! Takes nodes with faults through their cures, within the budget.
//!
//! It remembers nothing: the turns are in the policy's status, and each pass works out the next step
//! from what stands. The turns are written only over the version that was read, and every other step
//! can be repeated. So the replicas need no leader, and a restart resumes midway.

mod node;

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    time::Duration,
};

use gpuyard_api::{
    gpu_node::GpuNode,
    gpu_policy::{self, GpuPolicy},
    notice::Notice,
};
use gpuyard_core::{
    health::repair::{self, Need, Patient, Turn},
    policy::Remediation,
};
use k8s_openapi::{apimachinery::pkg::util::intstr::IntOrString, jiff::Timestamp};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::sleep;

use self::node::Target;
use crate::cluster::Cluster;

const BETWEEN_PASSES: Duration = Duration::from_secs(2);

/// What the watches tell of the nodes, so that a healthy cluster costs no request.
#[derive(Debug, Clone, Default)]
pub(crate) struct Ward {
    gpu_nodes: BTreeSet<String>,
    faulty: BTreeMap<String, GpuNode>,
    pub(crate) tainted: BTreeSet<String>,
    pub(crate) has_turns: bool,
}

impl Ward {
    pub(crate) fn set(&mut self, name: &str, node: Option<&GpuNode>) {
        self.gpu_nodes.remove(name);
        self.faulty.remove(name);
        self.gpu_nodes.extend(node.map(|_| name.into()));
        let faulty = node.filter(|node| !patients(node).is_empty());
        self.faulty.extend(faulty.map(|node| (name.into(), node.clone())));
    }

    fn has_work(&self, allowed: Remediation) -> bool {
        self.has_turns || !self.tainted.is_empty() || !needs(&self.faulty, allowed).is_empty()
    }
}

fn patients(node: &GpuNode) -> Vec<Patient<'_>> {
    let Some(status) = &node.status else { return Vec::new() };
    let patients = status.cards.iter().filter_map(|card| {
        Some(Patient {
            card: &card.uuid,
            fault: card.fault.as_ref()?,
            has_pods: status.grants.iter().any(|grant| grant.card == card.uuid),
            order: node.spec.orders.get(&card.uuid),
        })
    });
    patients.collect()
}

fn needs(nodes: &BTreeMap<String, GpuNode>, allowed: Remediation) -> BTreeMap<String, Need> {
    let need =
        |(name, node): (&String, _)| Some((name.clone(), repair::need(&patients(node), allowed)?));
    nodes.iter().filter_map(need).collect()
}

pub(crate) async fn run(cluster: &Cluster) -> Infallible {
    cluster.complete().await;
    loop {
        let allowed = cluster.policy.borrow().as_ref().map(|policy| policy.health.remediation);
        if allowed.is_some_and(|allowed| cluster.ward().has_work(allowed)) {
            report(pass(cluster).await);
        }
        sleep(BETWEEN_PASSES).await;
    }
}

fn report(outcome: kube::Result<()>) {
    match outcome {
        // Another replica was quicker.
        Err(kube::Error::Api(status)) if status.is_conflict() => {}
        Err(error) => tracing::warn!("cannot go on with a repair: {error}"),
        Ok(()) => {}
    }
}

async fn pass(cluster: &Cluster) -> kube::Result<()> {
    let client = &cluster.client;
    let policies = Api::<GpuPolicy>::all(client.clone());
    let Ward { gpu_nodes, mut faulty, tainted, .. } = cluster.ward().clone();
    let policy = policies
        .get_opt(gpu_policy::NAME)
        .await?
        .unwrap_or_else(|| GpuPolicy::new("", Default::default()));
    let before = policy.status.clone().unwrap_or_default().turns;
    // What is done to a node rests on a fresh look, since a watch may lag.
    for Turn { node, .. } in &before {
        faulty.remove(node);
        faulty.extend(
            Api::all(client.clone()).get_opt(node).await?.map(|fresh| (node.clone(), fresh)),
        );
    }
    let needs = needs(&faulty, policy.spec.health.remediation);
    let budget = match &policy.spec.max_unavailable {
        Some(IntOrString::Int(count)) => count.to_string(),
        Some(IntOrString::String(percent)) => percent.clone(),
        None => "10%".into(),
    };
    let now = Timestamp::now().as_second().unsigned_abs();
    let turns = repair::turns(&before, &needs, repair::budget(&budget, gpu_nodes.len()), now);
    let has = |turns: &[Turn], node: &str| turns.iter().any(|turn| turn.node == node);

    // A turn is given back only once the node is as it was.
    for name in
        before.iter().map(|turn| &turn.node).chain(&tainted).filter(|name| !has(&turns, name))
    {
        let node = Target { client, name };
        node.set_taint(false).await?;
        if let Some(gpu_node) = faulty.get(name) {
            node.withdraw_orders(gpu_node).await?;
        }
    }
    if turns != before {
        let patch = json!({ "metadata": { "resourceVersion": policy.resource_version() }, "status": { "turns": turns } });
        policies
            .patch_status(gpu_policy::NAME, &PatchParams::default(), &Patch::Merge(patch))
            .await?;
        for Turn { node: name, .. } in turns.iter().filter(|turn| !has(&before, &turn.node)) {
            Target { client, name }.tell(Notice::news("GpuRepair", &needs[name])).await;
        }
    }
    for turn in turns.iter().filter(|turn| has(&before, &turn.node)) {
        let node = Target { client, name: &turn.node };
        report(node.advance(&faulty[&turn.node], &needs[&turn.node], turn).await);
    }
    Ok(())
}
