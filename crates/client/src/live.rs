//! The overview with what is in use right now, and the pods that wait.

mod agents;
mod holders;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use gpuyard_api::{gpu_view::Command, pod::Pod};
use gpuyard_core::{
    model::cause::Finding,
    scheduling::room::plans::{Plan, State},
};
use k8s_openapi::jiff::Timestamp;
use kube::{Client, ResourceExt, api::ListParams};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

pub use self::holders::Holder;
use crate::{
    Target,
    claims::GpuClaims,
    overview::Overview,
    quotas, room,
    scope::Scope,
    survey::{self, Survey},
    views,
};

const EVERY: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(45);
/// Each takes a pass over all nodes. The replicas of a workload count as one.
const MAX_EXPLAINED: usize = 16;

#[derive(Debug, Serialize, Deserialize)]
pub struct Live {
    #[serde(flatten)]
    pub overview: Overview,
    pub pods: Vec<Holder>,
    pub waiting: Vec<Waiting>,
    /// Those of the last hour, newest first.
    pub evictions: Vec<Eviction>,
}

/// What gpuyard has done, or is doing, to make room.
#[derive(Debug, Serialize, Deserialize)]
pub struct Eviction {
    pub story: String,
    pub state: State,
    /// Those of its pods that the reader may see.
    pub namespaces: BTreeSet<String>,
}

/// A pod that asks for GPUs, and has no node.
#[derive(Debug, Serialize, Deserialize)]
pub struct Waiting {
    pub namespace: String,
    pub name: String,
    /// The scheduler's words.
    pub reason: String,
    pub findings: Vec<Finding>,
}

pub fn load(target: &Target, scope: &Scope) -> Result<Live> {
    crate::block_on(async { fetch_or_ask(&target.connect().await?, scope).await })
}

/// Fetches again and again, the less often the longer it takes, until `each` says no.
pub async fn follow(
    target: &Target,
    scope: &Scope,
    mut each: impl FnMut(Result<Live>) -> bool,
) -> Result<()> {
    let client = target.connect().await?;
    loop {
        let start = Instant::now();
        if !each(fetch_or_ask(&client, scope).await) {
            return Ok(());
        }
        sleep((start.elapsed() * 2).clamp(EVERY, PATIENCE)).await;
    }
}

async fn fetch_or_ask(client: &Client, scope: &Scope) -> Result<Live> {
    let live =
        async { views::or_ask(fetch(client, scope).await, client, Command::Top, scope).await };
    timeout(PATIENCE, live).await.ok().context("the API server does not answer")?
}

pub async fn fetch(client: &Client, scope: &Scope) -> Result<Live> {
    let unplaced = ListParams::default().fields("status.phase=Pending,spec.nodeName=").match_any();
    let mut survey = Survey::take(client, scope.confinement()).await?;
    let pods = scope.api::<Pod>(client);
    let (pending, quotas) = tokio::join!(pods.list(&unplaced), quotas::list(client, scope));
    let gap = pending
        .as_ref()
        .err()
        .map(|error| format!("Waiting pods are unknown: {}", gpuyard_api::error_text(error)));
    let mut pending = Vec::from_iter(pending.into_iter().flatten());
    let claims = GpuClaims::of(&pending, scope.api(client)).await;
    pending.retain(|pod| {
        (pod.request().resources.wants_gpus() || claims.has_one_for(pod)) && !pod.spec.is_gated()
    });

    // Nodes are large, and otherwise only their cordons matter.
    let cordoned = ListParams::default().fields("spec.unschedulable=true");
    let needed =
        if pending.is_empty() && quotas.is_empty() { cordoned } else { survey::gpu_nodes() };
    _ = survey.list_nodes(client, &needed.match_any()).await;
    let mut overview = Overview::new(client, scope, &survey, quotas).await?;

    let is_confined = scope.confinement().is_some();
    let asked = Vec::from_iter(
        overview
            .nodes
            .iter()
            .filter(|node| !is_confined || node.has_pods())
            .map(|node| &*node.name),
    );
    let (glances, silence) = agents::poll(client, &asked).await;
    overview.gaps.extend(silence.into_iter().chain(gap));
    let pods = holders::gather(&mut overview.nodes, glances, is_confined);
    Ok(Live {
        overview,
        pods,
        waiting: explain(&survey, &pending),
        evictions: evictions(client, scope).await,
    })
}

async fn evictions(client: &Client, scope: &Scope) -> Vec<Eviction> {
    let (plans, now) = (room::plans(client).await.plans, Timestamp::now().as_second());
    let eviction = |plan: &Plan| {
        let pods = plan.pod.iter().chain(plan.victims.iter().map(|victim| &victim.pod));
        let namespaces =
            BTreeSet::from_iter(pods.map(|pod| pod.namespace.clone()).filter(|it| scope.has(it)));
        let story = plan.story(|namespace| scope.confinement().is_none_or(|own| own == namespace));
        (!namespaces.is_empty()).then_some(Eviction { story, state: plan.state, namespaces })
    };
    plans
        .iter()
        .rev()
        .filter(|plan| plan.is_recent(now) && !plan.victims.is_empty())
        .filter_map(eviction)
        .collect()
}

fn explain(survey: &Survey, pending: &[Pod]) -> Vec<Waiting> {
    let mut known = Vec::new();
    let waiting = |pod: &Pod| {
        let kind = (pod.request().resources, pod.spec.placement());
        if known.len() < MAX_EXPLAINED && known.iter().all(|(other, _)| *other != kind) {
            known.push((kind.clone(), survey.unplaced(pod)));
        }
        Waiting {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            reason: pod.refusal().unwrap_or("no scheduler has looked at it yet").into(),
            findings: known
                .iter()
                .find(|(other, _)| *other == kind)
                .map(|(_, findings)| findings.clone())
                .unwrap_or_default(),
        }
    };
    pending.iter().map(waiting).collect()
}
