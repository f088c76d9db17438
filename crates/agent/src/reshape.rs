//! Carries out the planner's MIG steps, one at a time, and asks the driver anew after each.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    thread::Thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use gpuyard_core::{
    model::id::Uuid,
    node::state::{MigStep, NodeState},
};
use gpuyard_host::remedy;
use tokio::{task::spawn_blocking, time::timeout};

use crate::{Node, driver, state};

/// A busy driver has taken 10 s to walk its instances.
const DEADLINE: Duration = Duration::from_secs(30);
/// A change of mode stops the driver's worker, and with it the pacing of other cards' shares. So tries grow rarer.
const RETRY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

/// `examiner` is woken when there is a new worker.
pub(crate) async fn run(node: &Node, examiner: Thread) -> Infallible {
    let (shared, mut waits) = (&node.shared, BTreeMap::<Uuid, (Instant, Duration)>::new());
    loop {
        let has_step =
            |state: &NodeState, card: &Uuid| state.plan.mig.iter().any(|(it, _)| it == card);
        shared.update_if(|state| {
            waits.retain(|card, _| has_step(state, card));
            state
                .observed
                .reshaping
                .failures
                .extract_if(.., |card, _| !waits.contains_key(card))
                .count()
                > 0
        });
        let due = |state: &NodeState| {
            let is_due =
                |card| waits.get(card).is_none_or(|(since, wait)| since.elapsed() >= *wait);
            state.plan.mig.iter().find(|(card, _)| is_due(card)).map(|(card, _)| card.clone())
        };
        let patience = if waits.is_empty() { Duration::MAX } else { RETRY.0 };
        _ = timeout(patience, state::until(&mut shared.subscribe(), |state| due(state).is_some()))
            .await;
        let Some(card) = shared.read(due) else { continue };

        let (own, its) = (node.clone(), card.clone());
        let outcome =
            spawn_blocking(move || take_step(&own, &its)).await.expect("a panic ends the process");
        examiner.unpark();
        shared.update(|state| match outcome {
            Ok(()) => _ = waits.remove(&card),
            Err(error) => {
                let wait = waits.get(&card).map_or(RETRY.0, |(_, last)| RETRY.1.min(*last * 2));
                waits.insert(card.clone(), (Instant::now(), wait));
                state.observed.reshaping.failures.insert(card, format!("{error:#}"));
            }
        });
    }
}

fn take_step(node: &Node, card: &Uuid) -> Result<()> {
    let Node { config, shared, pool, .. } = node;
    let outcome = driver::change(node, |let_go| {
        // The step is chosen only now, since a pod may have come while the driver was being looked at.
        let chosen = shared.update(|state| {
            let &(_, step) = state.plan.mig.iter().find(|(it, _)| it == card)?;
            let address = state.gpus().iter().find(|gpu| gpu.uuid == *card)?.pci.clone();
            let driver = state.resources()?.driver.clone();
            state.observed.reshaping.busy = Some(card.clone());
            Some((step, address, driver))
        });
        let Some((step, address, driver)) = chosen else { return Ok(None) };
        tracing::info!("{card}: {step}");
        let (root, staged, mut nvml) = (&config.root, config.staged_dir(), pool.connect(DEADLINE));
        if matches!(step, MigStep::SetMode(_) | MigStep::Reset) {
            let_go();
        }
        match step {
            MigStep::SetMode(is_on) => {
                remedy::set_mig_mode(root, &driver, &staged, &address, is_on)
            }
            MigStep::Reset => remedy::reset(root, &driver, &staged, &[&address]),
            MigStep::Create(partition) => {
                nvml.create_instance(card, partition).map_err(|it| anyhow!(it.evidence))
            }
            MigStep::Destroy(partition) => {
                nvml.destroy_instance(card, partition).map_err(|it| anyhow!(it.evidence))
            }
        }
        .map(|()| Some(step))
    });
    shared.update(|state| state.observed.reshaping.busy = None);
    // A step that succeeds and changes nothing would be taken for ever, with no pause.
    let Some(step) = outcome? else { return Ok(()) };
    let is_done = shared.read(|state| !state.plan.mig.contains(&(card.clone(), step)));
    is_done.then_some(()).with_context(|| format!("{step} had no effect"))
}
