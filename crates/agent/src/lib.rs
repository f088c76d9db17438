//! What runs on each node.
//!
//! Each task owns one conversation (with the driver, the kubelet or the API server), retries it for
//! ever, and meets the others only in the shared [`State`]. So a part that is down stops nothing else.

mod driver;
mod grants;
mod grpc;
mod nri;
mod plugin;
mod pods;
mod publish;
mod shares;
mod state;
mod watch;

use std::{convert::Infallible, path::PathBuf, sync::Arc, thread, time::Duration};

use anyhow::{Result, anyhow};
use gpuyard_core::cause;
use gpuyard_host::{Root, kernel, ledger::LedgerFile};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
    task::spawn_blocking,
    time::sleep,
};

use crate::state::Shared;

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
}

impl Config {
    fn staged_dir(&self) -> PathBuf {
        self.root.resolve(self.state_dir.join("driver"))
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
        tokio::select! {
            () = &mut stop => Ok(()),
            () = wait_for_a_gpu(&config.root, &file) => Box::pin(serve(Arc::new(config.clone()), file.clone(), stop)).await,
        }
    });
    runtime.shutdown_background();
    outcome
}

async fn serve(
    config: Arc<Config>,
    file: LedgerFile,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let loaded = file.load();
    let shared = Shared::new(loaded.as_ref().cloned().unwrap_or_default());
    let keep_ledger = async {
        let Err(error) = loaded else { return save_ledger(file, &shared).await };
        shared.report(&cause::LEDGER_NOT_SAVED, Some(format!("{error:#}")));
        std::future::pending().await
    };

    // Driver calls block, for as long as the worker's deadline.
    let (round_done, rounds) = tokio::sync::watch::channel(());
    thread::spawn({
        let (config, shared) = (config.clone(), shared.clone());
        move || driver::supervise(&config, &shared, &round_done)
    });

    let allocated = Arc::new(Notify::new());
    tokio::select! {
        () = driver::watchdog(&shared, rounds) => Err(anyhow!("the thread that watches the driver has panicked")),
        () = async { stop.await; shares::drain(&shared).await } => Ok(()),
        never = shares::serve(&config, &shared) => match never {},
        never = keep_ledger => match never {},
        never = plugin::run(&config, &shared, &allocated) => match never {},
        never = grants::follow(&config, &shared, &allocated) => match never {},
        never = talk_to_the_api_server(&config, &shared) => match never {},
    }
}

async fn talk_to_the_api_server(config: &Config, shared: &Shared) -> Infallible {
    state::until(&mut shared.subscribe(), |state| state.supply.is_some()).await;
    let client = loop {
        match kube::Client::try_default().await {
            Ok(client) => break client,
            Err(error) => tracing::warn!("no credentials for the API server: {error}"),
        }
        sleep(RESCAN * 6).await;
    };
    tokio::select! {
        never = publish::run(client.clone(), config, shared) => never,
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

async fn save_ledger(file: LedgerFile, shared: &Shared) -> Infallible {
    let mut changes = shared.subscribe();
    let mut saved = changes.borrow().ledger.clone();
    loop {
        let ledger = state::until(&mut changes, |state| state.ledger != saved).await.ledger.clone();
        let file = file.clone();
        let written = spawn_blocking(move || file.save(&ledger).map(|()| ledger)).await;
        let written = written.unwrap_or_else(|error| Err(error.into()));
        shared.report(
            &cause::LEDGER_NOT_SAVED,
            written.as_ref().err().map(|error| format!("{error:#}")),
        );
        match written {
            Ok(ledger) => {
                shared.update(|state| state.saved_grants.clone_from(&ledger.grants));
                saved = ledger;
            }
            Err(_) => sleep(RESCAN).await,
        }
    }
}
