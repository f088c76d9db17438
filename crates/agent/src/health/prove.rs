//! Runs the self-test's kernel on each card that has not had it with this driver, and again after a failure.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{StreamExt, stream::FuturesUnordered};
use gpuyard_core::model::gpu::Gpu;
use gpuyard_host::worker;
use tokio::time::{sleep, timeout};

use super::{cure, now};
use crate::{
    Node,
    state::{self, State},
};

/// Doubled after each failure.
const RETRY: Duration = Duration::from_secs(5);
const SLOWEST_RETRY: Duration = Duration::from_secs(300);
/// With a wrong `kubeletDir`, the kubelet never tells who holds the cards.
const KUBELET_PATIENCE: Duration = Duration::from_secs(3);

pub(crate) async fn prove(node: &Node) -> Infallible {
    let mut changes = node.shared.subscribe();
    // The policy may keep a card out, and pods from before may hold one.
    state::until(&mut changes, |state| state.briefing.is_some() && state.residents.is_some()).await;
    _ = timeout(KUBELET_PATIENCE, state::until(&mut changes, |state| state.knows_whole_grants))
        .await;
    // A card's next try is absent while one runs.
    let (mut retries, mut running) =
        (BTreeMap::<String, (Option<Instant>, Duration)>::new(), FuturesUnordered::new());
    loop {
        let (driver, due) = node.shared.read(|state| {
            let is_due = |gpu: &&Gpu| match retries.get(&gpu.uuid) {
                Some((None, _)) => false,
                Some((Some(at), _)) if state.is_tried(gpu) => {
                    state.ledger.health.has_failed_proof(&gpu.uuid) && *at <= Instant::now()
                }
                _ => !state.is_tried(gpu) || state.ledger.health.has_failed_proof(&gpu.uuid),
            };
            (
                state.driver_name(),
                Vec::from_iter(
                    state
                        .gpus()
                        .iter()
                        .filter(|gpu| may_be_tried(state, gpu))
                        .filter(is_due)
                        .cloned(),
                ),
            )
        });
        for (driver, gpu) in due.into_iter().filter_map(|gpu| Some((driver.clone()?, gpu))) {
            retries.entry(gpu.uuid.clone()).or_insert((None, RETRY)).0 = None;
            running.push(
                async move { (cure::blocking(node, &gpu, try_card).await, gpu.uuid, driver) },
            );
        }
        tokio::select! {
            Some((outcome, card, driver)) = running.next() => {
                match retries.get_mut(&card).filter(|_| outcome.is_err()) {
                    Some(retry) => *retry = (Some(Instant::now() + retry.1), SLOWEST_RETRY.min(retry.1 * 2)),
                    None => _ = retries.remove(&card),
                }
                node.shared.update(|state| {
                    // A driver that went away meanwhile has not failed.
                    if state.driver_name().as_ref() == Some(&driver) {
                        state.ledger.health.record_proof(&card, &driver, outcome, now());
                    }
                });
            }
            _ = changes.changed() => {}
            () = sleep(RETRY), if !retries.is_empty() => {}
        }
    }
}

fn may_be_tried(state: &State, gpu: &Gpu) -> bool {
    let health = &state.ledger.health;
    let is_sound = !health.faults.contains_key(&gpu.uuid) || health.has_failed_proof(&gpu.uuid);
    is_sound && health.is_examined && state.is_wanted(gpu) && !state.is_changing_driver()
}

/// A card that is at work is taken at its word, and not disturbed, unless it has failed before.
fn try_card(node: &Node, gpu: &Gpu) -> Result<()> {
    let (is_granted, has_failed) = node.shared.read(|state| {
        (
            state.ledger.grants.iter().any(|grant| grant.card == gpu.uuid),
            state.ledger.health.has_failed_proof(&gpu.uuid),
        )
    });
    let has_processes = || {
        node.switchboard
            .line(worker::DEADLINE)
            .processes(&gpu.uuid)
            .is_ok_and(|all| !all.is_empty())
    };
    if !has_failed && (is_granted || has_processes()) {
        return Ok(());
    }
    cure::test(node, gpu).inspect(|()| tracing::info!("{} has passed the self-test", gpu.label()))
}
