//! A second NRI plugin, in a process of its own on the host. It refuses the shares that the agent has not served.
//!
//! NRI starts a container as it is while a plugin is away. This one comes after the agent, and sees the
//! container as the agent has left it. It needs no API server, driver or disk, so it has little to fail by.

use std::{
    convert::Infallible,
    future,
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use gpuyard_api::nri as wire;
use gpuyard_core::model::cause;
use gpuyard_host::validator::{self, PROGRAM};
use tokio::{net::UnixStream, task::spawn_blocking, time::sleep};

use super::{
    awaits_share,
    session::{Request, Session},
};
use crate::{Config, state::Shared};

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Each try copies the binary.
const RETRY: Duration = Duration::from_secs(30);

/// The validator's process. It ends when the runtime hangs up, or its own file has gone.
pub fn run() -> Result<()> {
    let socket = validator::inherited_socket()?;
    socket.set_nonblocking(true)?;
    // A failure to start could stop the runtime, and without the lock the agent only starts another.
    let _lock = validator::hold_lock(&socket);
    let retirement = async {
        while !validator::is_retired() {
            sleep(LOOK_EVERY).await;
        }
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::select! {
            ended = validate(UnixStream::from_std(socket)?) => ended.map(|never| match never {}),
            () = retirement => Ok(()),
        }
    })
}

async fn validate(socket: UnixStream) -> Result<Infallible> {
    let (index, name) = PROGRAM.split_once('-').context("no index")?;

    let mut session = Session::open(socket, index, name, &[wire::CREATE_CONTAINER]).await?;
    loop {
        let verdict = match session.next().await? {
            Request::Create(event) if event.container.as_ref().is_some_and(awaits_share) => {
                Err(cause::SHARE_NOT_GRANTED
                    .found("the gpuyard agent has not given this container its share")
                    .into())
            }
            // An agent that has started this process waits for the line.
            Request::Existing(_) => {
                _ = writeln!(io::stdout());
                Ok(Vec::new())
            }
            _ => Ok(Vec::new()),
        };
        session.answer(verdict).await?;
    }
}

/// The kubelet's runtime.
#[derive(Clone)]
pub(crate) struct Runtime {
    pub(crate) socket: PathBuf,
    pub(crate) pid: u32,
    pub(crate) survives_failed_plugins: bool,
}

/// The agent's side, for as long as it is connected to that runtime.
pub(crate) async fn keep(config: &Config, shared: &Shared, runtime: &Runtime) -> Infallible {
    while config.runs_validator && !shared.read(|state| state.desired.is_leaving) {
        let (root, Runtime { socket, pid, survives_failed_plugins }) =
            (config.root.clone(), runtime.clone());
        let outcome =
            spawn_blocking(move || validator::ensure(&root, pid, &socket, survives_failed_plugins))
                .await;
        let trouble = outcome.unwrap_or_else(|error| Err(error.into())).err();
        shared.report(
            &cause::NRI_VALIDATOR_MISSING,
            trouble.as_ref().map(|error| format!("{error:#}")),
        );
        sleep(if trouble.is_some() { RETRY } else { LOOK_EVERY }).await;
    }
    validator::remove(&config.root);
    future::pending().await
}
