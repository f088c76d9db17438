//! Watches the driver: readies the machine, stages the files and keeps a worker.

use std::{
    sync::{Arc, Mutex, PoisonError},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use gpuyard_core::{
    driver::{
        files::{CUDA, NVML, STAGED_LIBRARIES},
        resources::{self, DriverResources},
    },
    model::{
        cause::{self, Finding},
        gpu::Inventory,
    },
    node::state::NodeState,
};
use gpuyard_host::{
    cdi, device_nodes, engine, installer, kernel,
    stage::stage,
    worker::{self, Worker},
};
use tokio::{sync::watch, time::timeout};

use crate::{Config, Node, state::Shared};

/// Files are polled, since inotify sees nothing of `/proc` and its limits are often used up.
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// While the driver works and [`stamps`] holds still, since a whole look takes hundreds of calls.
const SCAN_EVERY: Duration = Duration::from_secs(30);
/// How often to look for a driver to arrive, or an order to let go of one.
const GLANCE_EVERY: Duration = Duration::from_millis(50);
const ASK_EVERY: Duration = Duration::from_secs(30);

/// NVML's last answer, and the machine that it was given on.
struct Answer {
    resources: DriverResources,
    worker: Option<Worker>,
    inventory: Result<Inventory, Finding>,
    at: Instant,
    good_for: Duration,
}

/// Whoever holds this has the say over the worker.
#[derive(Clone, Default)]
pub(crate) struct WorkerLock(Arc<Mutex<Option<Answer>>>);

/// Ends the worker, and waits a while for its handles to close, and those of one that has just failed.
fn let_go(node: &Node, answer: &mut Option<Answer>) {
    *answer = None;
    node.pool.wait_for_exits();
}

/// Lets go of the driver until `work` is done.
pub(crate) fn without_nvml<T>(node: &Node, work: impl FnOnce() -> T) -> T {
    let mut answer = node.hold.0.lock().unwrap_or_else(PoisonError::into_inner);
    let_go(node, &mut answer);
    work()
}

/// Lets `work` change the cards, and then asks the driver anew. It gets a function that closes the agent's handles.
pub(crate) fn change<T>(node: &Node, work: impl FnOnce(&mut dyn FnMut()) -> T) -> T {
    let mut answer = node.hold.0.lock().unwrap_or_else(PoisonError::into_inner);
    let outcome = work(&mut || let_go(node, &mut answer));
    if let Some(answer) = &mut *answer {
        answer.good_for = Duration::ZERO;
    }
    look(node, kernel::boot_id(&node.config.root).as_ref(), &mut answer);
    outcome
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
                state.observed.driver = Some(Err(cause::DRIVER_HUNG.found(evidence)));
                state.checkpoint.proven_in_boot = None;
            }),
        }
    }
}

/// `examiner` is woken whenever there is a new worker or a new card to examine.
pub(crate) fn supervise(node: &Node, examiner: &Thread, rounds: &watch::Sender<()>) -> ! {
    let boot_id = kernel::boot_id(&node.config.root);
    let mut last = None::<(Instant, _)>;
    loop {
        let (signs, stamps) = (signs(node), stamps(node));
        let is_still = last.as_ref().is_some_and(|(at, before)| {
            stamps.is_some() && stamps == *before && at.elapsed() < SCAN_EVERY
        });
        if let Ok(mut answer) = node.hold.0.try_lock()
            && !node.shared.read(|state| state.desired.is_leaving)
            && !(is_still
                && answer
                    .as_mut()
                    .and_then(|answer| answer.worker.as_mut())
                    .is_some_and(Worker::is_alive))
        {
            last = Some((Instant::now(), stamps));
            let view = |state: &NodeState| {
                (
                    state.observed.driver.clone(),
                    state.observed.machine.cards.clone(),
                    state.gpus().to_vec(),
                )
            };
            let before = (answer.is_some(), node.shared.read(view));
            look(node, boot_id.as_ref(), &mut answer);
            if before != (answer.is_some(), node.shared.read(view)) {
                examiner.unpark();
            }
        }
        rounds.send_replace(());
        let start = Instant::now();
        // A node that serves is worth no more than a look now and then.
        let is_serving = node.shared.read(|state| {
            matches!(state.observed.driver, Some(Ok(_))) && !state.is_changing_driver()
        });
        while start.elapsed() < LOOK_EVERY && (is_serving || signs == self::signs(node)) {
            thread::sleep(if is_serving { LOOK_EVERY } else { GLANCE_EVERY });
        }
    }
}

/// What calls for a look at once.
fn signs(Node { config, shared, .. }: &Node) -> impl PartialEq + use<> {
    let wishes = shared.read(|state| (state.checkpoint.driver_order.clone(), state.is_vacant()));
    (wishes, kernel::loaded_version(&config.root), installer::running(&config.root))
}

/// What changes when a working driver stops working, or its surroundings change. Nothing for a broken one.
fn stamps(Node { config, shared, .. }: &Node) -> Option<impl PartialEq + use<>> {
    let (mut paths, policy) = shared.read(|state| {
        let driver = &state.observed.driver.as_ref()?.as_ref().ok()?.driver;
        (!state.is_changing_driver() && !state.observed.machine.survey.is_abandoned)
            .then_some(())?;
        let folders =
            [NVML, CUDA].map(|name| Some(driver.library(name)?.path.parent()?.to_owned()));
        Some((Vec::from_iter(folders.into_iter().flatten()), state.checkpoint.policy.clone()))
    })?;
    paths.extend(["/dev", "/etc/containerd/config.toml", "/etc/cdi", "/run/cdi"].map(Into::into));
    paths.push(config.state_dir.join("driver").join(STAGED_LIBRARIES));
    let changed = paths
        .iter()
        .map(|path| config.root.unresolved(path).metadata().and_then(|file| file.modified()).ok());
    Some((
        Vec::from_iter(changed),
        config.root.read("/proc/devices").ok()?,
        policy,
        installer::container(&config.root),
    ))
}

fn look(node: &Node, boot_id: Option<&String>, answer: &mut Option<Answer>) {
    let Node { config, shared, .. } = node;
    let cards = gpuyard_host::cards(&config.root);
    let observed = gpuyard_host::observe(&config.root, &cards, config.driver_root.as_deref());
    // Second, so that a root which is mounted in between does not look like one left behind.
    let survey = installer::survey(&config.root, config.driver_root.as_deref());
    let awaited = shared.read(|state| state.reason_to_let_go(&survey, observed.is_ok(), boot_id));
    let lets_go = awaited.is_some();
    // The worker ends before anyone hears of it, since the modules are then unloaded.
    // It is awaited only once, or one that is stuck would hold up every look.
    if lets_go && answer.is_some() {
        let_go(node, answer);
    }
    let prepared =
        awaited.map_or(observed, Err).and_then(|resources| prepare(config, shared, resources));
    shared.update(|state| {
        (state.observed.machine.cards, state.observed.machine.survey) = (cards, survey);
        // After a mere restart of the agent, NVML will say what it said before: do not wait for it.
        let known = state.checkpoint.inventory.as_ref().map(|inventory| &inventory.driver_version);
        if let (None, Ok(resources)) = (&state.observed.driver, &prepared)
            && boot_id.is_some()
            && state.checkpoint.proven_in_boot.as_ref() == boot_id
            && known == Some(&resources.driver.version)
        {
            state.observed.driver = Some(Ok(resources.clone()));
        }
    });

    // A broken driver ends the worker, whose open handles would block the repair.
    let last = answer.take();
    let proven = prepared.and_then(|resources| {
        let Answer { resources, inventory, .. } = answer.insert(ask(node, resources, last));
        let (mut resources, inventory) = (resources.clone(), inventory.clone()?);
        device_nodes::complete(&config.root, &mut resources, &inventory)?;
        Ok((resources, inventory))
    });
    if let Ok((resources, inventory)) = &proven {
        let refreshed = cdi::refresh(&config.root, resources, inventory);
        shared.report(&cause::CDI_SPEC_STALE, refreshed.err().map(|error| format!("{error:#}")));
    }
    shared.update(|state| {
        state.checkpoint.proven_in_boot = boot_id.filter(|_| proven.is_ok()).cloned();
        if lets_go || proven.is_ok() {
            state.checkpoint.served_in_boot.clone_from(&state.checkpoint.proven_in_boot);
        }
        match &proven {
            Ok((_, inventory)) => {
                state.checkpoint.record_inventory(inventory.clone(), &state.observed.machine.cards)
            }
            Err(finding)
                if finding.cause == cause::NO_GPU.id
                    && state.checkpoint.health.faults.is_empty() =>
            {
                state.checkpoint.inventory = None
            }
            Err(_) => {}
        }
        state.observed.reshaping.has_asked_driver = proven.is_ok();
        state.observed.driver = Some(proven.map(|(resources, _)| resources));
    });
    let unloaded =
        shared.read(NodeState::is_blocked_by_nouveau).then(|| kernel::unload_nouveau(&config.root));
    let refusal = unloaded
        .and_then(Result::err)
        .map(|error| format!("nouveau cannot be unloaded: {error:#}"));
    shared.report(&cause::NOUVEAU_HOLDS_GPU, refusal);
    shared.report(
        &cause::LEFTOVER_DEFAULT_RUNTIME_AFTER_UNINSTALL,
        engine::leftover_default_runtime(&config.root),
    );
}

/// All that can be done without calling the driver. On a failure the staged files stay as they are,
/// for the containers that use them.
fn prepare(
    config: &Config,
    shared: &Shared,
    mut resources: DriverResources,
) -> Result<DriverResources, Finding> {
    let extras = shared.read(|state| state.checkpoint.policy.extra_devices.clone());
    resources.nodes = device_nodes::ensure(&config.root, &resources.driver.root, &extras)?;
    resources::check_cuda(&resources)?;
    resources.open_nodes = device_nodes::open_copies(&config.root, &resources.nodes);
    stage(&config.root, &resources.driver, &config.staged_dir())
        .map_err(|error| cause::STATE_DIRECTORY_UNUSABLE.found(format!("{error:#}")))?;
    Ok(resources)
}

/// One card's hang must not take the others out, so it is asked again without those that are found hung.
fn inventory(node: &Node) -> Result<Inventory, Finding> {
    let hung = |state: &NodeState| {
        let hung =
            state.gpus().iter().filter(|gpu| state.checkpoint.health.hung.contains(&gpu.uuid));
        Vec::from_iter(hung.map(|gpu| gpu.index))
    };
    let (mut nvml, start) = (node.pool.connect(LOOK_EVERY), Instant::now());
    loop {
        match nvml.inventory(&node.shared.read(hung)) {
            Err(finding) if finding.cause != cause::DRIVER_HUNG.id => return Err(finding),
            Err(_) if start.elapsed() < worker::DEADLINE => {}
            answer => {
                return answer.or(Err(cause::DRIVER_HUNG
                    .found(format!("NVML gave no answer in {:?}", worker::DEADLINE))));
            }
        }
    }
}

fn ask(node: &Node, resources: DriverResources, last: Option<Answer>) -> Answer {
    let (mut kept, mut retry_in) = (None, LOOK_EVERY);
    if let Some(mut last) = last.filter(|last| last.resources == resources) {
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

    let is_new = kept.is_none();
    let asked = kept.map_or_else(|| Worker::start(&node.libraries(), &node.pool), Ok);
    let asked = asked.and_then(|worker| Ok((inventory(node)?, worker)));
    let at = Instant::now();
    match asked {
        Ok((inventory, worker)) => {
            if is_new {
                let (count, version) = (inventory.gpus.len(), &inventory.driver_version);
                tracing::info!(
                    "driver {version} in {} has {count} GPU(s)",
                    resources.driver.root.display()
                );
            }
            Answer {
                resources,
                worker: Some(worker),
                inventory: Ok(inventory),
                at,
                good_for: ASK_EVERY,
            }
        }
        Err(finding) => {
            Answer { resources, worker: None, inventory: Err(finding), at, good_for: retry_in }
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
        assert_eq!(shared.read(|state| state.plan.status.findings[0].cause.clone()), "driver-hung");
    }
}
