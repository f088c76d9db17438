//! What runs on each node.
//!
//! Each task owns one conversation (with the driver, the kubelet or the API server), retries it for
//! ever, and meets the others only in the shared [`NodeState`]. So a part that is down stops nothing else.

mod driver;
mod enforce;
mod grpc;
mod health;
mod leave;
mod leftovers;
mod metrics;
mod notices;
mod nri;
mod owners;
mod plugin;
mod pod_resources;
mod pods;
mod publish;
mod runtime;
mod shares;
mod state;
mod watch;

use std::{
    convert::Infallible,
    path::PathBuf,
    sync::{Arc, OnceLock},
    thread::{self, Thread},
    time::Duration,
};

use anyhow::{Result, anyhow};
use gpuyard_core::{
    driver::files::STAGED_LIBRARIES,
    model::cause,
    node::{
        checkpoint::Checkpoint,
        state::{NodeState, Saved},
    },
};
use gpuyard_host::{Root, kernel, ledger::LedgerFile, worker::WorkerPool};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
    task::spawn_blocking,
    time::sleep,
};

use crate::{
    notices::{Inbox, Outbox},
    state::Shared,
};

const RESCAN: Duration = Duration::from_secs(5);

/// Paths are the host's.
#[derive(Debug, Clone)]
pub struct Config {
    pub node_name: String,
    pub root: Root,
    /// Searched for when absent.
    pub driver_root: Option<PathBuf>,
    pub state_dir: PathBuf,
    pub kubelet_dir: PathBuf,
    /// Its own, by which the controller sees that it is up.
    pub pod_uid: String,
    /// Whether it may make the shim the default runtime of a node that has no NRI.
    pub configures_runtime: bool,
    /// Whether the metrics have Huawei CCE's names too.
    pub serves_cce: bool,
}

impl Config {
    fn staged_dir(&self) -> PathBuf {
        self.root.resolve(self.state_dir.join("driver"))
    }
}

/// What the threads that talk to the driver work with.
#[derive(Clone)]
struct Node {
    config: Arc<Config>,
    shared: Shared,
    pool: WorkerPool,
    hold: driver::WorkerLock,
    meters: metrics::Meters,
    outbox: Outbox,
}

impl Node {
    fn spawn(&self, work: impl FnOnce(&Self) + Send + 'static) -> Thread {
        let node = self.clone();
        thread::spawn(move || work(&node)).thread().clone()
    }

    /// The staged libraries, as this process finds them.
    fn libraries(&self) -> PathBuf {
        self.config.root.unresolved(&self.config.staged_dir().join(STAGED_LIBRARIES))
    }
}

/// Runs until it is told to stop.
pub fn run(config: Config) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let stop = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        let file = LedgerFile::new(&config.root, &config.state_dir);
        let mut stop = std::pin::pin!(stop);
        let metered = Arc::new(OnceLock::new());
        tokio::spawn(metrics::serve(metered.clone()));
        tokio::select! {
            () = &mut stop => Ok(()),
            () = wait_for_a_gpu(&config.root, &file) => Box::pin(serve(Arc::new(config.clone()), file.clone(), &metered, stop)).await,
        }
    });
    runtime.shutdown_background();
    outcome
}

async fn serve(
    config: Arc<Config>,
    file: LedgerFile,
    metered: &OnceLock<Node>,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let loaded = file.load();
    let mut state = NodeState::new(loaded.as_ref().cloned().unwrap_or_default());
    state.observed.agent = config.pod_uid.as_str().into();
    state.observed.machine.model = kernel::product_name(&config.root);
    let shared = Shared::new(state);
    let keep_ledger = async {
        let error = match loaded {
            Ok(saved) => return save_ledger(&file, saved, &shared).await,
            Err(error) => error,
        };
        shared.report(&cause::LEDGER_NOT_SAVED, Some(format!("{error:#}")));
        state::until(&mut shared.subscribe(), |state| state.desired.is_leaving).await;
    };

    // Driver calls block, for as long as the worker's deadline.
    let (round_done, rounds) = tokio::sync::watch::channel(());
    let (outbox, inbox) = notices::channel();
    let node = Node {
        config: config.clone(),
        shared: shared.clone(),
        pool: WorkerPool::default(),
        hold: driver::WorkerLock::default(),
        meters: metrics::Meters::default(),
        outbox,
    };
    shared.update(|state| {
        state.checkpoint.health.start(kernel::boot_id(&config.root));
        state.checkpoint.recover_shares(shares::served(&config.root));
    });
    let announcements = health::announce(&node);
    let examiner = health::start(&node);
    node.spawn(move |node| driver::supervise(node, &examiner, &round_done));
    node.spawn(|node| enforce::run(node));
    node.spawn(|node| metrics::sample(node));
    metered.get_or_init(|| node.clone());

    let allocated = Arc::new(Notify::new());
    tokio::select! {
        () = driver::watchdog(&shared, rounds) => Err(anyhow!("the thread that watches the driver has panicked")),
        () = async { stop.await; shares::drain(&shared).await; publish::withdraw(&shared).await } => Ok(()),
        never = runtime::serve(shares::Handler { config: config.clone(), shared: shared.clone(), pool: node.pool.clone() }) => match never {},
        () = async { keep_ledger.await; leave::leave(&node).await } => Ok(()),
        never = health::prove(&node) => match never {},
        never = announcements => match never {},
        never = health::repair(&node) => match never {},
        never = plugin::run(&config, &shared, &allocated) => match never {},
        never = pod_resources::follow(&config, &shared, &allocated) => match never {},
        never = talk_to_the_api_server(&config, &shared, inbox) => match never {},
    }
}

async fn talk_to_the_api_server(config: &Config, shared: &Shared, inbox: Inbox) -> Infallible {
    state::until(&mut shared.subscribe(), |state| state.observed.driver.is_some()).await;
    let client = loop {
        match gpuyard_api::connect().await {
            Ok(client) => break client,
            Err(error) => tracing::warn!("no credentials for the API server: {error}"),
        }
        sleep(RESCAN * 6).await;
    };
    tokio::select! {
        never = publish::run(client.clone(), config, shared) => never,
        never = notices::deliver(client.clone(), config, inbox) => never,
        never = pods::follow(client, config, shared) => never,
    }
}

/// A node that never had a GPU costs the API server nothing: no client exists before this returns.
async fn wait_for_a_gpu(root: &Root, ledger: &LedgerFile) {
    let is_bare = || {
        !ledger.exists()
            && kernel::loaded_version(root).is_none()
            && gpuyard_host::cards(root).is_empty()
    };
    if is_bare() {
        tracing::info!("this node has no NVIDIA GPU; idle until one appears");
        while is_bare() {
            sleep(RESCAN).await;
        }
    }
}

/// Returns when gpuyard is leaving the node.
async fn save_ledger(file: &LedgerFile, mut saved: Checkpoint, shared: &Shared) {
    let mut changes = shared.subscribe();
    loop {
        let ledger = match state::until(&mut changes, |state| {
            state.checkpoint != saved || state.desired.is_leaving
        })
        .await
        {
            state if state.desired.is_leaving => return,
            state => state.checkpoint.clone(),
        };
        let file = file.clone();
        let written = spawn_blocking(move || file.save(&ledger).map(|()| ledger)).await;
        let written = written.unwrap_or_else(|error| Err(error.into()));
        shared.report(
            &cause::LEDGER_NOT_SAVED,
            written.as_ref().err().map(|error| format!("{error:#}")),
        );
        match written {
            Ok(ledger) => {
                shared.update(|state| state.observed.saved = Saved::of(&ledger));
                saved = ledger;
            }
            Err(_) => sleep(RESCAN).await,
        }
    }
}
