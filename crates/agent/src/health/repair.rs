//! Carries out orders, and tests the cards that have had their repair. One thing at a time.

use std::{convert::Infallible, time::Duration};

use anyhow::{Result, bail};
use gpuyard_core::{
    health::{Action, Stage},
    model::gpu::Gpu,
    node::state::{NodeState, RepairStep},
};
use gpuyard_host::{
    remedy,
    selftest::{self, Bench},
};
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::now;
use crate::{Node, driver, state};

const SAVE_PATIENCE: Duration = Duration::from_secs(10);
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(900);

pub(crate) async fn repair(node: &Node) -> Infallible {
    let mut changes = node.shared.subscribe();
    loop {
        let due = state::until(&mut changes, |state| state.plan.repair.is_some())
            .await
            .plan
            .repair
            .clone();
        match due {
            Some((gpu, RepairStep::Obey(Action::Release, fault))) => {
                node.shared.update(|state| state.checkpoint.health.release(&gpu.uuid, fault))
            }
            Some((gpu, RepairStep::Obey(Action::Reset, _))) => {
                treat(node, &gpu, Stage::Resetting, reset(node, &gpu)).await
            }
            Some((gpu, RepairStep::Obey(Action::Reboot, _))) => {
                treat(node, &gpu, Stage::Rebooting, reboot(node)).await
            }
            Some((gpu, RepairStep::Test)) => {
                let outcome = blocking(node, &gpu, test).await;
                node.shared.update(|state| match outcome {
                    Err(why) if selftest::may_pass_later(&why) => {
                        state.checkpoint.health.postpone_test(&gpu.uuid)
                    }
                    outcome => state.checkpoint.health.tested(&gpu.uuid, failure(outcome), now()),
                });
            }
            None => {}
        }
    }
}

async fn treat(node: &Node, gpu: &Gpu, stage: Stage, treatment: impl Future<Output = Result<()>>) {
    let enter = |outcome: Result<Stage>| {
        node.shared.update(|state| {
            match (state.checkpoint.health.faults.get_mut(&gpu.uuid), outcome) {
                (Some(fault), Ok(stage)) => fault.stage = stage,
                (Some(fault), Err(why)) => fault.hinder(&format!("{why:#}")),
                (None, _) => {}
            }
        });
    };
    enter(Ok(stage));
    enter(treatment.await.map(|()| Stage::Treated));
}

async fn reset(node: &Node, gpu: &Gpu) -> Result<()> {
    blocking(node, gpu, |node @ Node { config, shared, .. }, gpu| {
        let state = shared.read(NodeState::clone);
        // With every card unreadable, the state has no driver, and yet a reset may be the repair.
        let resources = gpuyard_host::observe(
            &config.root,
            &state.observed.machine.cards,
            config.driver_root.as_deref(),
        )?;
        let cards = [gpu].into_iter().chain(state.reset_peers(gpu));
        let addresses = Vec::from_iter(cards.map(|gpu| &*gpu.pci));
        driver::without_nvml(node, || {
            remedy::reset(&config.root, &resources.driver, &config.staged_dir(), &addresses)
        })
    })
    .await
}

/// Returns only if it fails.
async fn reboot(node: &Node) -> Result<()> {
    // A node that forgot its tries could reboot for ever.
    let is_saved =
        |state: &NodeState| state.observed.saved.faults == state.checkpoint.health.faults;
    if timeout(SAVE_PATIENCE, state::until(&mut node.shared.subscribe(), is_saved)).await.is_err() {
        bail!("the ledger cannot be saved, so the node was not rebooted");
    }
    let root = node.config.root.clone();
    spawn_blocking(move || remedy::reboot(&root)).await??;
    sleep(SHUTDOWN_PATIENCE).await;
    bail!("the node did not go down")
}

pub(super) fn test(node: &Node, gpu: &Gpu) -> Result<()> {
    // CUDA has nothing to run on, and nothing is offered.
    if gpu.is_in_mig_mode() && gpu.mig_instances.is_empty() {
        return Ok(());
    }
    let outcome = Bench { libraries: &node.libraries(), gpu }.kernel();
    outcome.map(drop).map_err(|error| error.context("the self-test failed"))
}

pub(super) async fn blocking(
    node: &Node,
    gpu: &Gpu,
    work: fn(&Node, &Gpu) -> Result<()>,
) -> Result<()> {
    let (node, gpu) = (node.clone(), gpu.clone());
    spawn_blocking(move || work(&node, &gpu)).await?
}

pub(super) fn failure(outcome: Result<()>) -> Option<String> {
    outcome.err().map(|error| format!("{error:#}"))
}
