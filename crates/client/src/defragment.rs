//! Plans moves with the caller's rights, and leaves them for the controller to make.

use anyhow::{Context, Result, ensure};
use gpuyard_api::{
    gpu_policy::{self, GpuPolicy},
    pod::{LIVE, Pod},
};
use gpuyard_core::{
    model::policy::Policy,
    scheduling::{
        room::{
            picture::{Means, Picture},
            plans::{Plan, State},
        },
        scheduler::Scheduler,
    },
};
use gpuyard_formats::Convert;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client, api::ListParams};

use crate::{
    Target, room,
    survey::{self, Survey},
};

/// The plans must fit on their Lease.
const MAX_MOVES_AN_HOUR: usize = 200;
const MAX_PLANS: usize = 32;

#[derive(Clone)]
pub enum Goal {
    /// Lets waiting pods run.
    Place,
    /// Empties that node, or the least used one.
    Empty(Option<String>),
}

pub struct Outcome {
    pub plans: Vec<Plan>,
    /// The GPU pods that wait.
    pub waiting: usize,
}

pub fn run(target: &Target, goal: Goal, is_dry_run: bool) -> Result<Outcome> {
    crate::block_on(async {
        let client = target.connect().await?;
        let (lease, now) = (room::find(&client).await?, Timestamp::now().as_second());
        let mut past = room::read(&lease)?;
        ensure!(
            is_dry_run || past.plans.iter().all(|plan| plan.state != State::Open),
            "gpuyard is making room already; try again when that is done"
        );
        let mut survey = Survey::take(&client, None).await?;
        survey.list_nodes(&client, &survey::gpu_nodes()).await.context("cannot list the nodes")?;
        if let Goal::Empty(Some(node)) = &goal {
            ensure!(
                survey.statuses.contains_key(node),
                "there is no GPU node {node}; `gpuyard status` lists them"
            );
        }
        let mut scheduler = scheduler(&client, &survey).await?;
        scheduler.set_holds(past.holds());

        let picture = scheduler.picture(survey.hosts(), now);
        let (waiting, known) = (picture.waiting.len(), past.clone());
        let means = Means {
            moves: MAX_MOVES_AN_HOUR.saturating_sub(past.moves_in_last_hour(now)),
            ..Means::default()
        };
        ensure!(
            means.moves > 0,
            "{MAX_MOVES_AN_HOUR} pods have been moved in the last hour; try again later"
        );
        let plan = move |picture: &mut Picture| match &goal {
            Goal::Place => picture.plans(&known, &means, MAX_PLANS),
            Goal::Empty(node) => Vec::from_iter(picture.empty(&known, node.as_deref())),
        };
        let mut plans = room::plan(&client, picture, plan).await?;
        plans.retain(|plan| !plan.victims.is_empty());
        if !is_dry_run && !plans.is_empty() {
            past.plans.extend(plans.clone());
            let leases = Api::namespaced(
                client.clone(),
                lease.metadata.namespace.as_deref().unwrap_or_default(),
            );
            let written = room::write(&leases, lease, &past)
                .await
                .context("cannot hand the plan to the controller")?;
            written.context("the controller has made a plan meanwhile; try again")?;
        }
        Ok(Outcome { plans, waiting })
    })
}

/// The same that the controller keeps.
async fn scheduler(client: &Client, survey: &Survey) -> Result<Scheduler> {
    let mut scheduler = Scheduler::default();
    if let Ok(policy) = Api::<GpuPolicy>::all(client.clone()).get(gpu_policy::NAME).await {
        let policy: Policy = policy.spec.convert();
        scheduler.set_strategy(policy.scheduling.strategy);
    }
    let mut page = ListParams::default().fields(LIVE).limit(2000);
    loop {
        let pods =
            Api::<Pod>::all(client.clone()).list(&page).await.context("cannot list the pods")?;
        for pod in pods.iter().filter(|pod| !pod.spec.is_gated()) {
            scheduler.set_pod(pod.summary(), pod.spec.node_name.as_deref());
        }
        match pods.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => page = page.continue_token(&token),
            None => break,
        }
    }
    for (name, status) in &survey.statuses {
        scheduler.set_allocatable(name, survey.nodes.get(name).map(|node| node.capacity()));
        scheduler.set_gpus(name, Some(status.clone().into()));
    }
    Ok(scheduler)
}
