//! Keeps a way into the container runtime: NRI where it has that, else the shim.

use std::{
    convert::Infallible,
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use gpuyard_core::{
    model::cause,
    node::{sockets, state::NodeState, status::Via},
};
use gpuyard_host::{
    Root, agent_socket,
    engine::{self, Engine, Goal},
    process, validator,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    task::spawn_blocking,
    time::{sleep, timeout},
};

use crate::{
    nri::{self, Plugin, validator::Runtime},
    shares::Handler,
    state::{self, Shared},
};

/// Short, since until NRI is back, no share can start.
const REDIAL: Duration = Duration::from_millis(100);
const REDIALS: u32 = 300;
const LOOK_EVERY: Duration = Duration::from_secs(2);
const MAX_SHIMS: usize = 256;
/// Each look at a foreign runtime makes it list its containers.
const FOREIGN_FOR: Duration = Duration::from_secs(30);
const REGISTER_WITHIN: Duration = Duration::from_secs(30);

pub(crate) async fn serve(handler: Handler) -> Infallible {
    tokio::select! {
        never = keep_a_way_in(&handler) => never,
        never = answer_the_shim(&handler) => never,
    }
}

async fn keep_a_way_in(handler: &Handler) -> Infallible {
    let Handler { config, shared, .. } = handler;
    let (mut may_configure, mut trouble) = (config.configures_runtime, None);
    // A runtime that is down leaves its socket behind, and must not be taken for one that has no NRI.
    let had_nri = config.root.exists(sockets::NRI) || validator::is_installed(&config.root);
    let (mut redials, mut foreign) = (if had_nri { REDIALS } else { 0 }, Vec::new());
    loop {
        if let Some((plugin, runtime)) = register(handler, &mut foreign).await {
            (may_configure, redials) = (false, REDIALS);
            set_runtime(shared, Ok(Via::Nri));
            let Err(error) = tokio::select! {
                ended = plugin.serve(handler) => ended,
                never = nri::validator::keep(config, shared, &runtime) => match never {},
            };
            tracing::info!("NRI hung up: {error:#}");
            set_runtime(shared, Err(anyhow!("the container runtime's NRI is away: {error:#}")));
        }
        // A runtime that had NRI is most likely restarting.
        if let Some(left) = redials.checked_sub(1) {
            redials = left;
            sleep(REDIAL).await;
            continue;
        }

        // A runtime that lets no plugin connect still starts the validator, which would refuse the shim's shares.
        if engine::default_is_shim(&config.root) || !config.runs_validator {
            validator::remove(&config.root);
        }
        shared.report(&cause::NRI_VALIDATOR_MISSING, None);

        let is_wanted =
            |state: &NodeState| state.is_selected() == Some(true) && !state.stands_back();
        if may_configure && shared.read(is_wanted) {
            // Once: a runtime must not be restarted over and over.
            may_configure = false;
            let root = config.root.clone();
            if !engine::default_is_shim(&root) {
                shared.update(|state| state.checkpoint.has_edited_runtime = true);
            }
            trouble = spawn_blocking(move || set_up_the_shim(&root))
                .await
                .unwrap_or_else(|error| Err(error.into()))
                .err();
        }
        let via = match &trouble {
            _ if engine::default_is_shim(&config.root) => Ok(Via::Shim),
            Some(error) => Err(anyhow!(
                "the shim could not be set up, so this node offers whole GPUs only: {error:#}"
            )),
            None if let Some((socket, _)) = foreign.first() => Err(anyhow!(
                "the NRI at {} is another runtime's than the kubelet's, so this node offers whole GPUs only; give the kubelet's runtime a socket_path of its own that ends in nri.sock",
                socket.display()
            )),
            None => Err(anyhow!(
                "the container runtime has neither NRI nor the shim as its default, so this node offers whole GPUs only"
            )),
        };
        set_runtime(shared, via);
        let is_due = |state: &NodeState| may_configure && is_wanted(state);
        _ = timeout(LOOK_EVERY, state::until(&mut shared.subscribe(), is_due)).await;
    }
}

/// Finds the kubelet's runtime among those that listen. `foreign` has the others, with when each was tried.
async fn register(
    handler: &Handler,
    foreign: &mut Vec<(PathBuf, Instant)>,
) -> Option<(Plugin, Runtime)> {
    let root = &handler.config.root;
    foreign.retain(|(_, tried)| tried.elapsed() < FOREIGN_FOR);
    for path in process::listeners(root).nri() {
        if foreign.iter().all(|(other, _)| *other != path)
            && let Ok(socket) = UnixStream::connect(root.local(&path)).await
        {
            let pid =
                socket.peer_cred().ok().and_then(|peer| peer.pid()).unwrap_or(0).unsigned_abs();
            match timeout(REGISTER_WITHIN, Plugin::register(socket, handler)).await {
                Ok(Ok(Some(plugin))) => {
                    let survives_failed_plugins = plugin.runtime_survives_failed_plugins();
                    return Some((plugin, Runtime { socket: path, pid, survives_failed_plugins }));
                }
                Ok(Ok(None)) => foreign.push((path, Instant::now())),
                Ok(Err(error)) => {
                    tracing::info!("cannot register at {}: {error:#}", path.display())
                }
                Err(_) => tracing::info!("{} does not answer", path.display()),
            }
        }
    }
    None
}

fn set_runtime(shared: &Shared, via: Result<Via>) {
    let via = via.map_err(|error| cause::SHARING_UNAVAILABLE.found(error));
    shared.set(|state| &mut state.observed.runtime, Some(via));
}

pub(crate) fn engine(root: &Root) -> Engine {
    if root.exists("/run/crio/crio.sock") { Engine::Crio } else { Engine::Containerd }
}

fn set_up_the_shim(root: &Root) -> Result<()> {
    let plan = engine::plan(root, engine(root), None, Goal::Configure { as_default: true })?;
    if !plan.is_empty() {
        tracing::info!("setting up the shim in {}", plan.config.display());
        // A newer shim alone needs no restart.
        plan.apply(root, !plan.changes.is_empty())?
            .iter()
            .for_each(|note| tracing::warn!("{note}"));
    }
    Ok(())
}

async fn answer_the_shim(handler: &Handler) -> Infallible {
    let root = &handler.config.root;
    let listen = || {
        DirBuilder::new().recursive(true).mode(0o700).create(root.local(agent_socket::FOLDER))?;
        _ = fs::remove_file(root.local(agent_socket::PATH));
        UnixListener::bind(root.local(agent_socket::PATH))
    };
    let Ok(listener) =
        listen().inspect_err(|error| tracing::warn!("the shim cannot reach this agent: {error}"))
    else {
        return std::future::pending().await;
    };
    let connections = Arc::new(Semaphore::new(MAX_SHIMS));
    loop {
        let permit = connections.clone().acquire_owned().await;
        let Ok((mut socket, _)) = listener.accept().await else {
            sleep(REDIAL).await;
            continue;
        };
        let handler = handler.clone();
        tokio::spawn(timeout(Duration::from_secs(10), async move {
            let (mut line, _permit) = (String::new(), permit);
            BufReader::new(&mut socket).take(4096).read_line(&mut line).await?;
            let answer =
                handler.answer(&serde_json::from_str(&line)?, Duration::from_secs(5)).await;
            socket.write_all((serde_json::to_string(&answer)? + "\n").as_bytes()).await
        }));
    }
}
