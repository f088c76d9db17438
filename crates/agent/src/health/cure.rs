//! Carries out orders, and tests the cards that have had their cure. One thing at a time.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use gpuyard_core::{
    health::{Action, Stage},
    model::gpu::Gpu,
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
use crate::{
    Node,
    state::{self, State},
};

const SAVE_PATIENCE: Duration = Duration::from_secs(10);
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(900);

enum Task {
    Obey(Action, u64),
    Test,
}

fn next(state: &State) -> Option<(Gpu, Task)> {
    state.gpus().iter().find_map(|gpu| {
        let fault = state.ledger.health.faults.get(&gpu.uuid)?;
        let is_free = || {
            let is_held =
                |gpu: &Gpu| state.ledger.grants.iter().any(|grant| grant.card == gpu.uuid);
            state.knows_whole_grants
                && !state.reset_peers(gpu).into_iter().chain([gpu]).any(is_held)
        };
        let task = match state.orders.get(&gpu.uuid) {
            Some(order) if order.action == Action::Release && order.fault == fault.id => {
                Task::Obey(order.action, fault.id)
            }
            Some(order) if fault.is_due(order) && (order.action == Action::Reboot || is_free()) => {
                Task::Obey(order.action, fault.id)
            }
            _ if fault.stage == Stage::Testing => Task::Test,
            _ => return None,
        };
        Some((gpu.clone(), task))
    })
}

pub(crate) async fn cure(node: &Node) -> Infallible {
    let mut changes = node.shared.subscribe();
    loop {
        let due = next(&*state::until(&mut changes, |state| next(state).is_some()).await);
        match due {
            Some((gpu, Task::Obey(Action::Release, fault))) => {
                node.shared.update(|state| state.ledger.health.release(&gpu.uuid, fault))
            }
            Some((gpu, Task::Obey(Action::Reset, _))) => {
                treat(node, &gpu, Stage::Resetting, reset(node, &gpu)).await
            }
            Some((gpu, Task::Obey(Action::Reboot, _))) => {
                treat(node, &gpu, Stage::Rebooting, reboot(node)).await
            }
            Some((gpu, Task::Test)) => {
                let outcome = blocking(node, &gpu, test).await;
                node.shared.update(|state| match outcome {
                    Err(why) if selftest::may_pass_later(&why) => {
                        state.ledger.health.postpone_test(&gpu.uuid)
                    }
                    outcome => state.ledger.health.tested(&gpu.uuid, outcome, now()),
                });
            }
            None => {}
        }
    }
}

async fn treat(
    node: &Node,
    gpu: &Gpu,
    stage: Stage,
    treatment: impl Future<Output = Result<(), String>>,
) {
    let enter = |outcome: Result<Stage, String>| {
        node.shared.update(|state| {
            match (state.ledger.health.faults.get_mut(&gpu.uuid), outcome) {
                (Some(fault), Ok(stage)) => fault.stage = stage,
                (Some(fault), Err(why)) => fault.hinder(&why),
                (None, _) => {}
            }
        });
    };
    enter(Ok(stage));
    enter(treatment.await.map(|()| Stage::Treated));
}

async fn reset(node: &Node, gpu: &Gpu) -> Result<(), String> {
    blocking(node, gpu, |Node { hold, config, shared, .. }, gpu| {
        let state = shared.read(State::clone);
        // With every card unreadable, the state has no driver, and yet a reset may be the cure.
        let supply =
            gpuyard_host::observe(&config.root, &state.cards, config.driver_root.as_deref())?;
        let cards = [gpu].into_iter().chain(state.reset_peers(gpu));
        let addresses = Vec::from_iter(cards.map(|gpu| &*gpu.pci));
        hold.without_nvml(|| {
            remedy::reset(&config.root, &supply.driver, &config.staged_dir(), &addresses)
        })
    })
    .await
}

/// Returns only if it fails.
async fn reboot(node: &Node) -> Result<(), String> {
    // A node that forgot its tries could reboot for ever.
    let is_saved = |state: &State| state.saved_faults == state.ledger.health.faults;
    if timeout(SAVE_PATIENCE, state::until(&mut node.shared.subscribe(), is_saved)).await.is_err() {
        return Err("the ledger cannot be saved, so the node was not rebooted".into());
    }
    let root = node.config.root.clone();
    flatten(spawn_blocking(move || remedy::reboot(&root)).await)?;
    sleep(SHUTDOWN_PATIENCE).await;
    Err("the node did not go down".into())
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
) -> Result<(), String> {
    let (node, gpu) = (node.clone(), gpu.clone());
    flatten(spawn_blocking(move || work(&node, &gpu)).await)
}

fn flatten(outcome: Result<Result<()>, tokio::task::JoinError>) -> Result<(), String> {
    outcome.unwrap_or_else(|error| Err(error.into())).map_err(|error| format!("{error:#}"))
}
