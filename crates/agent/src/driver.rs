//! Watches the driver: readies the machine, stages the files and keeps a worker.

use std::{
    thread,
    time::{Duration, Instant},
};

use gpuyard_core::{
    cause::{self, Finding},
    diagnose,
    driver::STAGED_LIBRARIES,
    edits::Supply,
    gpu::Inventory,
    pci::PciCard,
};
use gpuyard_host::{
    cdi, device_nodes, engine, kernel,
    stage::stage,
    worker::{self, Switchboard, Worker},
};
use tokio::{sync::watch, time::timeout};

use crate::{Config, state::Shared};

/// Files are polled, since inotify sees nothing of `/proc` and its limits are often used up.
const LOOK_EVERY: Duration = Duration::from_secs(2);
const ASK_EVERY: Duration = Duration::from_secs(30);

/// NVML's last answer, and the machine that it was given on.
struct Answer {
    supply: Supply,
    worker: Option<Worker>,
    inventory: Result<Inventory, Finding>,
    at: Instant,
    good_for: Duration,
}

/// Reports a [`supervise`] that is stuck, as even a read of `/proc` can be with a hung driver.
/// Returns if it has panicked.
pub(crate) async fn watchdog(shared: &Shared, mut rounds: watch::Receiver<()>) {
    let patience = worker::DEADLINE + Duration::from_secs(15);
    loop {
        match timeout(patience, rounds.changed()).await {
            Ok(Ok(())) => {}
            Ok(Err(_)) => return,
            Err(_) => shared.update(|state| {
                let evidence = format!("a look at the driver has not returned in {patience:?}");
                state.supply = Some(Err(cause::DRIVER_HUNG.found(evidence)));
                state.ledger.proven_in_boot = None;
            }),
        }
    }
}

pub(crate) fn supervise(
    config: &Config,
    shared: &Shared,
    switchboard: &Switchboard,
    rounds: &watch::Sender<()>,
) -> ! {
    let boot_id = kernel::boot_id(&config.root);
    let mut answer = None;
    loop {
        let cards = gpuyard_host::cards(&config.root);
        let prepared = prepare(config, shared, &cards);
        shared.update(|state| {
            state.cards = cards;
            // After a mere restart of the agent, NVML will say what it said before: do not wait for it.
            let known = state.ledger.inventory.as_ref().map(|inventory| &inventory.driver_version);
            if let (None, Ok(supply)) = (&state.supply, &prepared)
                && boot_id.is_some()
                && state.ledger.proven_in_boot == boot_id
                && known == Some(&supply.driver.version)
            {
                state.supply = Some(Ok(supply.clone()));
            }
        });

        // A broken driver ends the worker, whose open handles would block the cure.
        let last = answer.take();
        let proven = prepared.and_then(|supply| {
            let Answer { supply, inventory, .. } =
                answer.insert(ask(config, switchboard, supply, last));
            let (mut supply, inventory) = (supply.clone(), inventory.clone()?);
            device_nodes::complete(&config.root, &mut supply, &inventory)?;
            Ok((supply, inventory))
        });
        if let Ok((supply, inventory)) = &proven {
            let refreshed = cdi::refresh(&config.root, supply, inventory);
            shared
                .report(&cause::CDI_SPEC_STALE, refreshed.err().map(|error| format!("{error:#}")));
        }
        shared.update(|state| {
            state.ledger.proven_in_boot = boot_id.clone().filter(|_| proven.is_ok());
            match &proven {
                Ok((_, inventory)) => state.ledger.inventory = Some(inventory.clone()),
                Err(finding) if finding.cause == cause::NO_GPU.id => state.ledger.inventory = None,
                Err(_) => {}
            }
            state.supply = Some(proven.map(|(supply, _)| supply));
        });

        shared.report(
            &cause::LEFTOVER_DEFAULT_RUNTIME,
            engine::leftover_default_runtime(&config.root),
        );
        rounds.send_replace(());
        thread::sleep(LOOK_EVERY);
    }
}

/// All that can be done without calling the driver. On a failure the staged files stay as they are,
/// for the containers that use them.
fn prepare(config: &Config, shared: &Shared, cards: &[PciCard]) -> Result<Supply, Finding> {
    let mut supply = gpuyard_host::observe(&config.root, cards, config.driver_root.as_deref())?;
    let extras = shared.read(|state| state.ledger.policy.extra_devices.clone());
    supply.nodes = device_nodes::ensure(&config.root, &supply.driver.root, &extras)?;
    diagnose::check_cuda(&supply)?;
    stage(&config.root, &supply.driver, &config.staged_dir())
        .map_err(|error| cause::STATE_DIR_UNUSABLE.found(format!("{error:#}")))?;
    Ok(supply)
}

fn ask(config: &Config, switchboard: &Switchboard, supply: Supply, last: Option<Answer>) -> Answer {
    let (mut kept, mut retry_in) = (None, LOOK_EVERY);
    if let Some(mut last) = last.filter(|last| last.supply == supply) {
        let died = last.worker.take_if(|worker| !worker.is_alive()).is_some();
        if !died && last.at.elapsed() < last.good_for {
            return last;
        }
        if last.inventory.is_err() {
            // Each try on a hung driver may leave a process that cannot be killed.
            retry_in = (last.good_for * 2).min(ASK_EVERY);
        }
        kept = last.worker;
    }

    let libraries = config.root.unresolved(&config.staged_dir().join(STAGED_LIBRARIES));
    let is_new = kept.is_none();
    let asked = kept.map_or_else(|| Worker::start(&libraries, switchboard), Ok);
    let asked =
        asked.and_then(|worker| Ok((switchboard.line(worker::DEADLINE).inventory()?, worker)));
    let at = Instant::now();
    match asked {
        Ok((inventory, worker)) => {
            if is_new {
                let (count, version) = (inventory.gpus.len(), &inventory.driver_version);
                tracing::info!(
                    "driver {version} in {} has {count} GPU(s)",
                    supply.driver.root.display()
                );
            }
            Answer {
                supply,
                worker: Some(worker),
                inventory: Ok(inventory),
                at,
                good_for: ASK_EVERY,
            }
        }
        Err(finding) => {
            Answer { supply, worker: None, inventory: Err(finding), at, good_for: retry_in }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stuck_look_is_a_hung_driver() {
        let (shared, (_sender, rounds)) = (Shared::new(Default::default()), watch::channel(()));
        timeout(Duration::from_secs(61), watchdog(&shared, rounds)).await.unwrap_err();
        assert_eq!(shared.read(|state| state.findings())[0].cause, "driver-hung");
    }
}
