//! Runs the self-test's kernel on each card that has not had it with this driver, and again after a failure.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{StreamExt, stream::FuturesUnordered};
use gpuyard_core::model::{gpu::Gpu, id::Uuid};
use gpuyard_host::worker;
use tokio::time::{sleep, timeout};

use super::{now, repair};
use crate::{Node, state};

/// Doubled after each failure.
const RETRY: Duration = Duration::from_secs(5);
const SLOWEST_RETRY: Duration = Duration::from_secs(300);
/// With a wrong `kubeletDir`, the kubelet never tells who holds the cards.
const KUBELET_PATIENCE: Duration = Duration::from_secs(3);

pub(crate) async fn prove(node: &Node) -> Infallible {
    let mut changes = node.shared.subscribe();
    // The policy may keep a card out, and pods from before may hold one.
    state::until(&mut changes, |state| {
        state.desired.settings.is_some() && state.observed.pods.is_some()
    })
    .await;
    _ = timeout(
        KUBELET_PATIENCE,
        state::until(&mut changes, |state| state.observed.kubelet.has_listed),
    )
    .await;
    // A card's next try is absent while one runs.
    let (mut retries, mut running) =
        (BTreeMap::<Uuid, (Option<Instant>, Duration)>::new(), FuturesUnordered::new());
    loop {
        let (driver, due) = node.shared.read(|state| {
            let is_due = |gpu: &&Gpu| match retries.get(&gpu.uuid) {
                Some((None, _)) => false,
                Some((Some(at), _)) if state.is_tried(gpu) => {
                    state.checkpoint.health.has_failed_proof(&gpu.uuid) && *at <= Instant::now()
                }
                _ => !state.is_tried(gpu) || state.checkpoint.health.has_failed_proof(&gpu.uuid),
            };
            (
                state.driver_name(),
                Vec::from_iter(
                    state
                        .gpus()
                        .iter()
                        .filter(|gpu| state.may_be_tried(gpu))
                        .filter(is_due)
                        .cloned(),
                ),
            )
        });
        for (driver, gpu) in due.into_iter().filter_map(|gpu| Some((driver.clone()?, gpu))) {
            retries.entry(gpu.uuid.clone()).or_insert((None, RETRY)).0 = None;
            running.push(async move {
                (repair::blocking(node, &gpu, try_card).await, gpu.uuid, driver)
            });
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
                        state.checkpoint.health.record_proof(&card, &driver, repair::failure(outcome), now());
                    }
                });
            }
            _ = changes.changed() => {}
            () = sleep(RETRY), if !retries.is_empty() => {}
        }
    }
}

/// A card that is at work is taken at its word, and not disturbed, unless it has failed before.
fn try_card(node: &Node, gpu: &Gpu) -> Result<()> {
    let (is_granted, has_failed) = node.shared.read(|state| {
        (state.checkpoint.is_held(&gpu.uuid), state.checkpoint.health.has_failed_proof(&gpu.uuid))
    });
    let has_processes = || {
        node.pool.connect(worker::DEADLINE).processes(&gpu.uuid).is_ok_and(|all| !all.is_empty())
    };
    if !has_failed && (is_granted || has_processes()) {
        return Ok(());
    }
    repair::test(node, gpu).inspect(|()| tracing::info!("{} has passed the self-test", gpu.label()))
}
