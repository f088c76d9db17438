//! Prepares and unprepares claims. Either can be done any number of times.
//!
//! All of a claim's files lie in `/run`. The kubelet prepares it again after a reboot.

use std::{
    convert::Infallible,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use gpuyard_api::{dra::ResourceClaim, error_text};
use gpuyard_core::{
    model::{
        cause::{self, Finding},
        gpu::Gpu,
    },
    node::{
        checkpoint::Checkpoint,
        state::{ClaimName, ClaimSetup, NodeState},
    },
    request::claim::{Claim, TimeSlice},
};
use gpuyard_host::{Root, ledger::LedgerFile, limits, remedy};
use kube::{Api, Client};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep, timeout_at},
};

use crate::{Node, leftovers, state};

const FOLDER: &str = "/run/gpuyard/claims";
/// A claim's folder has a file in this one for each card whose time slice must be put back.
const SLICED: &str = "time-sliced";
/// The time for the agent to start, or to hear that the card's last pod has ended.
const PATIENCE: Duration = Duration::from_secs(10);
const BETWEEN_SWEEPS: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Claims {
    pub(super) client: Client,
    pub(super) node: Node,
}

/// Has the claim's limiter, and a copy of its allocations. So the kubelet need not wait for the ledger.
pub(crate) fn folder(uid: &str) -> PathBuf {
    Path::new(FOLDER).join(uid)
}

fn spec_path(uid: &str) -> PathBuf {
    format!("/run/cdi/gpuyard-claim-{uid}.json").into()
}

/// Takes in the claims that have been prepared since the node booted.
pub(crate) fn recover(root: &Root, state: &mut NodeState) {
    for uid in root.list(FOLDER) {
        if let Some(copy) = LedgerFile::new(root, &folder(&uid)).peek() {
            state.record_claim(&uid, copy.allocations);
        }
    }
}

impl Claims {
    /// Gives each request's name, with that of a device.
    #[tracing::instrument(skip_all, fields(claim = %name.name))]
    pub(super) async fn prepare(&self, name: &ClaimName) -> Result<Vec<(String, String)>, Finding> {
        let (Node { config, shared, pool, .. }, start) = (&self.node, Instant::now());
        let refusal =
            |error| cause::CLAIM_NOT_PREPARED.found(format!("claim {}: {error:#}", name.name));
        let claim = self
            .read(name)
            .await
            .and_then(|it| it.context("it has no device of this node"))
            .map_err(refusal)?;
        let is_possible =
            |state: &NodeState| claim.is_refused() || state.claim_setup(name, &claim).is_ok();
        _ = timeout_at(start + PATIENCE, state::until(&mut shared.subscribe(), is_possible)).await;
        let setup = shared.update(|state| {
            let setup = state.claim_setup(name, &claim)?;
            state.record_claim(&name.uid, setup.allocations.clone());
            Ok::<_, Finding>(setup)
        })?;
        let shapeless = |state: &NodeState| {
            setup.allocations.iter().find_map(|it| state.shaped_device(it).err())
        };
        // A claim's instances are made only once its pod is known.
        let is_shaped = |state: &NodeState| shapeless(state).is_none();
        _ = timeout_at(start + PATIENCE * 3, state::until(&mut shared.subscribe(), is_shaped))
            .await;
        shared.read(shapeless).map_or(Ok(()), |why| Err(refusal(anyhow::anyhow!(why))))?;
        let is_its = |gpu: &Gpu| setup.allocations.iter().any(|it| it.card == gpu.uuid);
        leftovers::wait(&config.root, pool, shared, is_its, start + PATIENCE * 2).await?;
        self.write_files(&name.uid, &setup).map_err(refusal)?;
        for (card, slice) in &setup.time_slices {
            config.root.write(folder(&name.uid).join(SLICED).join(&**card), "").map_err(refusal)?;
            self.set_time_slice(card.to_string(), *slice).await.map_err(refusal)?;
        }
        tracing::debug!(devices = ?setup.devices, took = ?start.elapsed(), "prepared");
        Ok(setup.devices)
    }

    /// Nothing once it has been deleted, or has none of this node's devices.
    async fn read(&self, name: &ClaimName) -> Result<Option<Claim>> {
        let claims = Api::<ResourceClaim>::namespaced(self.client.clone(), &name.namespace);
        let found = claims.get_opt(&name.name).await.context("cannot read it")?;
        let found =
            found.filter(|it| it.metadata.uid.as_ref() == Some(&name.uid)).map(|it| it.claim);
        Ok(found
            .filter(|claim| claim.given().any(|given| given.pool == self.node.config.node_name)))
    }

    fn write_files(&self, uid: &str, setup: &ClaimSetup) -> Result<()> {
        let Node { config, shared, .. } = &self.node;
        let (root, folder) = (&config.root, folder(uid));
        let copy = LedgerFile::new(root, &folder);
        // A claim keeps its UID when it is allocated anew, and must not keep its old budget.
        if copy.peek().is_some_and(|old| old.allocations != setup.allocations) {
            fs::remove_dir_all(root.local(&folder))?;
        }
        copy.save(&Checkpoint { allocations: setup.allocations.clone(), ..Checkpoint::default() })?;
        let mut limiter = Vec::new();
        if !setup.caps.is_empty() {
            limiter = limits::prepare(root, &folder, &setup.caps)?;
            limiter.push(limits::claim_mark(root, &folder, uid));
            limits::ensure_executable(root, &config.state_dir, &mut limiter)?;
        }
        let spec =
            shared.read(|state| state.claim_spec(uid, setup, &config.staged_dir(), &limiter));
        root.write(spec_path(uid), &spec.context("the driver has gone")?)
    }

    async fn set_time_slice(&self, card: String, slice: TimeSlice) -> Result<()> {
        let config = self.node.config.clone();
        spawn_blocking(move || {
            remedy::set_time_slice(&config.root, &config.staged_dir(), &card, slice)
        })
        .await?
    }

    pub(super) async fn unprepare(&self, uid: &str) -> Result<()> {
        ensure!(!uid.is_empty() && !uid.contains(['/', '.']), "{uid:?} is no UID");
        let Node { config, shared, .. } = &self.node;
        // After a forced delete, the next claim may have set its own by now.
        let is_still_ours = |card: &String| {
            let mut others = config.root.list(FOLDER).into_iter().filter(|other| other != uid);
            !others.any(|other| config.root.exists(folder(&other).join(SLICED).join(card)))
        };
        for card in config.root.list(folder(uid).join(SLICED)).into_iter().filter(is_still_ours) {
            // A card that has failed must not keep its pod from ending.
            if let Err(error) = self.set_time_slice(card, TimeSlice::Default).await {
                tracing::warn!("{error:#}");
            }
        }
        let outcomes = [
            fs::remove_file(config.root.local(spec_path(uid))),
            fs::remove_dir_all(config.root.local(folder(uid))),
        ];
        shared.update(|state| state.record_claim(uid, Vec::new()));
        let failure = outcomes
            .into_iter()
            .filter_map(Result::err)
            .find(|error| error.kind() != ErrorKind::NotFound);
        failure.map_or(Ok(()), Err).context("cannot remove the claim's files")
    }

    /// The kubelet may never unprepare the claim of a pod that was deleted by force, or while the node was down.
    pub(super) async fn sweep(&self) -> Infallible {
        loop {
            sleep(BETWEEN_SWEEPS).await;
            for name in self.node.shared.read(NodeState::unused_claims) {
                if let Ok(None) = self.read(&name).await
                    && let Err(error) = self.unprepare(&name.uid).await
                {
                    tracing::warn!(
                        "claim {}/{}: {}",
                        name.namespace,
                        name.name,
                        error_text(&*error)
                    );
                }
            }
        }
    }
}
