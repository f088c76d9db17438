//! What runs on each node.
//!
//! Each task owns one conversation (with the driver, the kubelet or the API server), retries it for
//! ever, and meets the others only in the shared [`NodeState`]. So a part that is down stops nothing else.

mod dra;
mod driver;
mod enforce;
mod grpc;
mod health;
mod leave;
mod ledger;
mod leftovers;
mod metrics;
mod notices;
mod nri;
mod owners;
mod plugin;
mod pod_resources;
mod pods;
mod publish;
mod reshape;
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
use gpuyard_core::driver::files::STAGED_LIBRARIES;
use gpuyard_host::{Root, kernel, ledger::LedgerFile, process, worker::WorkerPool};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
    time::sleep,
};

pub use crate::nri::validator::run as run_validator;
use crate::{
    ledger::Ledger,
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
    /// The folder of the certificate with which the metrics are served.
    pub metrics_tls: Option<PathBuf>,
    /// Whether it keeps an NRI validator on the host.
    pub runs_validator: bool,
    /// Whether it reads its Node and the pods as that node, which may read no other's.
    pub reads_as_node: bool,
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
    accounts: metrics::SharedAccounts,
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
        tokio::spawn(metrics::serve(config.metrics_tls.clone(), metered.clone()));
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
    let (ledger, mut state) = Ledger::open(&config.root, file);
    state.observed.kubelet.folders = process::listeners(&config.root).kubelet(&config.kubelet_dir);
    state.observed.agent = config.pod_uid.as_str().into();
    state.observed.machine.model = kernel::product_name(&config.root);
    let shared = Shared::new(state);

    // Driver calls block, for as long as the worker's deadline.
    let (round_done, rounds) = tokio::sync::watch::channel(());
    let (outbox, inbox) = notices::channel();
    let node = Node {
        config: config.clone(),
        shared: shared.clone(),
        pool: WorkerPool::default(),
        hold: driver::WorkerLock::default(),
        meters: metrics::Meters::default(),
        accounts: metrics::SharedAccounts::default(),
        outbox,
    };
    shared.update(|state| {
        state.checkpoint.health.start(kernel::boot_id(&config.root));
        state.checkpoint.recover_shares(shares::served(&config.root));
        dra::recover(&config.root, state);
    });
    let announcements = health::announce(&node);
    let examiner = health::start(&node);
    let reshaping = reshape::run(&node, examiner.clone());
    node.spawn(move |node| driver::supervise(node, &examiner, &round_done));
    node.spawn(|node| enforce::run(node));
    node.spawn(|node| metrics::sample(node));
    metered.get_or_init(|| node.clone());

    let allocated = Arc::new(Notify::new());
    tokio::select! {
            () = driver::watchdog(&shared, rounds) => Err(anyhow!("the thread that watches the driver has panicked")),
            () = async { stop.await; shares::drain(&shared).await; publish::withdraw(&shared).await } => Ok(()),
            never = runtime::serve(shares::Handler { config: config.clone(), shared: shared.clone(), pool: node.pool.clone() }) => match never {},
            () = async { ledger.keep(&shared).await; leave::leave(&node).await } => Ok(()),
            never = health::prove(&node) => match never {},
            never = announcements => match never {},
            never = metrics::keep_accounts(&node) => match never {},
            never = health::repair(&node) => match never {},
    never = reshaping => match never {},
            never = plugin::run(&config, &shared, &allocated) => match never {},
            never = pod_resources::follow(&config, &shared, &allocated) => match never {},
            never = talk_to_the_api_server(&node, inbox) => match never {},
        }
}

async fn talk_to_the_api_server(node: &Node, inbox: Inbox) -> Infallible {
    let Node { config, shared, .. } = node;
    state::until(&mut shared.subscribe(), |state| state.observed.driver.is_some()).await;
    let connect = async || {
        let own = gpuyard_api::config().await?;
        let mut reading = own.clone();
        if !config.reads_as_node {
            return gpuyard_api::client(own).map(|client| (client.clone(), client));
        }
        reading.auth_info.impersonate = Some(format!("system:node:{}", config.node_name));
        Ok((gpuyard_api::client(own)?, gpuyard_api::client(reading)?))
    };
    let (client, reader) = loop {
        match connect().await {
            Ok(clients) => break clients,
            Err(error) => tracing::warn!("no credentials for the API server: {error}"),
        }
        sleep(RESCAN * 6).await;
    };
    tokio::select! {
            never = publish::run(client.clone(), &reader, config, shared) => never,
    never = dra::run(client.clone(), node) => never,
            never = notices::deliver(client, config, inbox) => never,
            never = pods::follow(reader.clone(), config, shared) => never,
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
