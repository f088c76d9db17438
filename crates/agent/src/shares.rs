//! Applies shares to containers: through NRI where the runtime has it, else through the shim.

use std::{
    convert::Infallible,
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use gpuyard_api::gpu_node::Via;
use gpuyard_core::{
    cause,
    edits::{Files, Request, container_edits},
    gpu::Device,
    share,
};
use gpuyard_host::{
    Root,
    agent_socket::{self, Answer, Question},
    engine::{self, Engine, Goal},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    task::spawn_blocking,
    time::{sleep, timeout},
};

use crate::{
    Config, nri,
    state::{self, Shared, State},
};

/// Short, since until NRI is back, containers slip through.
const REDIAL: Duration = Duration::from_millis(100);
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Within the pod's grace period.
const DRAIN: Duration = Duration::from_secs(25);

#[derive(Clone)]
pub(crate) struct Desk {
    pub(crate) config: Arc<Config>,
    shared: Shared,
}

pub(crate) async fn serve(config: &Arc<Config>, shared: &Shared) -> Infallible {
    let desk = Desk { config: config.clone(), shared: shared.clone() };
    tokio::select! {
        never = keep_a_way_in(&desk) => never,
        never = answer_the_shim(&desk) => never,
    }
}

/// Before the agent leaves: the controller has stopped placing shares here, and those that it has
/// placed should get their cards first.
pub(crate) async fn drain(shared: &Shared) {
    if shared.read(|state| state.sharing() == Some(Ok(Via::Nri))) {
        // For a binding that is under way.
        sleep(Duration::from_secs(1)).await;
        let is_done = |state: &State| {
            state
                .residents
                .iter()
                .flatten()
                .all(|resident| !resident.is_pending || resident.tenant.containers.is_empty())
        };
        _ = timeout(DRAIN, state::until(&mut shared.subscribe(), is_done)).await;
    }
}

impl Desk {
    /// Waits that long for the pod to be known, and its grant to be on disk.
    pub(crate) async fn answer(&self, question: &Question, patience: Duration) -> Answer {
        _ = timeout(
            patience,
            state::until(&mut self.shared.subscribe(), |state| {
                self.answer_now(state, question).is_ok()
            }),
        )
        .await;
        self.shared.read(|state| self.answer_now(state, question))
    }

    fn answer_now(&self, state: &State, Question { pod_uid, container }: &Question) -> Answer {
        let refusal = |evidence: &str| Err(cause::SHARE_NOT_GRANTED.found(evidence).to_string());
        let mut pod = state.ledger.grants.clone();
        pod.retain(|grant| grant.share.as_ref().is_some_and(|slice| slice.pod_uid == *pod_uid));
        let own: Vec<_> = pod.iter().filter(|grant| grant.container == *container).collect();

        let asks = state
            .tenants()
            .find(|tenant| tenant.uid == *pod_uid)
            .map(|tenant| tenant.containers.contains(container));
        let supply = match (&state.supply, asks) {
            // It has set the marker by itself.
            (_, Some(false)) => return Ok(None),
            (Some(Ok(supply)), _) => supply,
            (Some(Err(finding)), _) => return Err(finding.to_string()),
            (None, _) => return refusal("the gpuyard agent is starting"),
        };
        let Some(slice) = own.first().and_then(|grant| grant.share.as_ref()) else {
            return match (asks, state.sharing()) {
                (None, _) => refusal("the gpuyard agent has not heard of this pod yet"),
                (_, Some(Err(finding))) => Err(finding.to_string()),
                _ => refusal(
                    "InsufficientResourceOnSingleGPU: no card of this node has room for the pod's share",
                ),
            };
        };
        if !own.iter().all(|grant| state.saved_grants.contains(grant)) {
            return refusal("the node's ledger has not been saved yet");
        }
        let devices = own.iter().map(|grant| {
            Some(Device { gpu: state.ledger.inventory.as_ref()?.gpu(&grant.card)?, mig: None })
        });
        let Some(devices) = devices.collect::<Option<Vec<_>>>() else {
            return refusal("the pod's card is not on this node any more");
        };

        let (policy, staged) = (&state.ledger.policy, self.config.staged_dir());
        let mut edits = container_edits(
            supply,
            Request {
                devices: &devices,
                extras: &policy.extra_devices,
                files: Files::Staged(&staged),
            },
        );
        edits.env.extend(share::node::variables(
            devices[0].gpu,
            slice.memory_mib,
            &pod,
            policy.sharing.gpushare_unit,
        ));
        Ok(Some(edits))
    }
}

async fn keep_a_way_in(desk: &Desk) -> Infallible {
    let Desk { config, shared } = desk;
    let (mut may_configure, mut trouble) = (config.configures_runtime, None);
    let mut redials = 0_u32;
    loop {
        if let Ok(socket) = UnixStream::connect(config.root.local(nri::SOCKET)).await {
            (may_configure, redials) = (false, 300);
            let Err(error) = nri::session(socket, desk, || {
                shared.update(|state| state.via = Some(Ok(Via::Nri)))
            })
            .await;
            tracing::info!("NRI hung up: {error:#}");
            shared.update(|state| {
                state.via = Some(Err(format!("the container runtime's NRI is away: {error:#}")))
            });
        }
        // A runtime that had NRI is most likely restarting.
        if let Some(left) = redials.checked_sub(1) {
            redials = left;
            sleep(REDIAL).await;
            continue;
        }

        if may_configure && shared.read(|state| state.is_selected == Some(true)) {
            // Once: a runtime must not be restarted over and over.
            may_configure = false;
            let root = config.root.clone();
            trouble = spawn_blocking(move || set_up_the_shim(&root))
                .await
                .unwrap_or_else(|error| Err(error.into()))
                .err();
        }
        let via = match &trouble {
            _ if engine::default_is_shim(&config.root) => Ok(Via::Shim),
            Some(error) => Err(format!("the shim could not be set up, so this node offers whole GPUs only: {error:#}")),
            None => Err("the container runtime has neither NRI nor the shim as its default, so this node offers whole GPUs only".into()),
        };
        shared.update(|state| state.via = Some(via));
        let is_due = |state: &State| may_configure && state.is_selected == Some(true);
        _ = timeout(LOOK_EVERY, state::until(&mut shared.subscribe(), is_due)).await;
    }
}

fn set_up_the_shim(root: &Root) -> Result<()> {
    let engine = if root.exists("/run/crio/crio.sock") { Engine::Crio } else { Engine::Containerd };
    let plan = engine::plan(root, engine, None, Goal::Configure { as_default: true })?;
    if !plan.is_empty() {
        tracing::info!("setting up the shim in {}", plan.config.display());
        // A newer shim alone needs no restart.
        plan.apply(root, !plan.changes.is_empty())?
            .iter()
            .for_each(|note| tracing::warn!("{note}"));
    }
    Ok(())
}

async fn answer_the_shim(desk: &Desk) -> Infallible {
    let root = &desk.config.root;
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
    loop {
        let Ok((mut socket, _)) = listener.accept().await else {
            sleep(REDIAL).await;
            continue;
        };
        let desk = desk.clone();
        tokio::spawn(timeout(Duration::from_secs(10), async move {
            let mut line = String::new();
            BufReader::new(&mut socket).take(4096).read_line(&mut line).await?;
            let answer = desk.answer(&serde_json::from_str(&line)?, Duration::from_secs(5)).await;
            socket.write_all((serde_json::to_string(&answer)? + "\n").as_bytes()).await
        }));
    }
}
