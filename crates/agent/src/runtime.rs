//! Keeps a way into the container runtime: NRI where it has that, else the shim.

use std::{
    convert::Infallible,
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow};
use gpuyard_core::{
    model::cause,
    node::{state::NodeState, status::Via},
};
use gpuyard_host::{
    Root, agent_socket,
    engine::{self, Engine, Goal},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    task::spawn_blocking,
    time::{sleep, timeout},
};

use crate::{
    nri,
    shares::Handler,
    state::{self, Shared},
};

/// Short, since until NRI is back, containers slip through.
const REDIAL: Duration = Duration::from_millis(100);
const REDIALS: u32 = 300;
const LOOK_EVERY: Duration = Duration::from_secs(2);
const MAX_SHIMS: usize = 256;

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
    let mut redials = if config.root.exists(nri::SOCKET) { REDIALS } else { 0 };
    loop {
        if let Ok(socket) = UnixStream::connect(config.root.local(nri::SOCKET)).await {
            (may_configure, redials) = (false, REDIALS);
            let Err(error) = nri::session(socket, handler, || {
                shared.update(|state| state.observed.runtime = Some(Ok(Via::Nri)))
            })
            .await;
            tracing::info!("NRI hung up: {error:#}");
            set_runtime(shared, Err(anyhow!("the container runtime's NRI is away: {error:#}")));
        }
        // A runtime that had NRI is most likely restarting.
        if let Some(left) = redials.checked_sub(1) {
            redials = left;
            sleep(REDIAL).await;
            continue;
        }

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
            None => Err(anyhow!(
                "the container runtime has neither NRI nor the shim as its default, so this node offers whole GPUs only"
            )),
        };
        set_runtime(shared, via);
        let is_due = |state: &NodeState| may_configure && is_wanted(state);
        _ = timeout(LOOK_EVERY, state::until(&mut shared.subscribe(), is_due)).await;
    }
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
