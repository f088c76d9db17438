//! Answers the runtime's question of what a container with a share gets.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use gpuyard_core::{
    model::{allocation::Allocation, cause, gpu::Gpu},
    node::{
        checkpoint::Checkpoint,
        state::{NodeState, ShareSetup},
        status::Via,
    },
};
use gpuyard_host::{
    Root,
    agent_socket::{Answer, Question},
    ledger::LedgerFile,
    limits, stage,
    worker::WorkerPool,
};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{
    Config, leftovers,
    state::{self, Shared},
};

/// Each share's limiter and its files. In memory, since they change all the time.
pub(crate) const FOLDER: &str = "/run/gpuyard/shares";
/// The wait ends within the pod's grace period.
const DRAIN: Duration = Duration::from_secs(25);

#[derive(Clone)]
pub(crate) struct Handler {
    pub(crate) config: Arc<Config>,
    pub(crate) shared: Shared,
    pub(crate) pool: WorkerPool,
}

pub(crate) fn folder(pod_uid: &str, container: &str) -> PathBuf {
    [FOLDER, pod_uid, container].iter().collect()
}

/// Each served pod's folder has a copy of its allocations, which outlasts a damaged ledger.
fn copy_of_allocations(root: &Root, pod_uid: &str) -> LedgerFile {
    LedgerFile::new(root, &Path::new(FOLDER).join(pod_uid))
}

/// The allocations by which containers have been started since the node booted.
pub(crate) fn served(root: &Root) -> impl Iterator<Item = Allocation> {
    let copies =
        root.list(FOLDER).into_iter().filter_map(|uid| copy_of_allocations(root, &uid).peek());
    copies.flat_map(|copy| copy.allocations)
}

/// Runs before the agent leaves: the controller has stopped placing shares here, and those that it has
/// placed should get their cards first.
pub(crate) async fn drain(shared: &Shared) {
    if shared.read(|state| state.sharing() == Some(Ok(Via::Nri))) {
        // The pause is for a binding that is under way.
        sleep(Duration::from_secs(1)).await;
        let is_done = |state: &NodeState| {
            state
                .observed
                .pods
                .iter()
                .flatten()
                .all(|pod| !pod.is_pending || pod.request.containers.is_empty())
        };
        _ = timeout(DRAIN, state::until(&mut shared.subscribe(), is_done)).await;
    }
}

impl Handler {
    /// Waits that long for the pod to be known, its allocation to be on disk, and its memory to be free.
    #[tracing::instrument(skip_all, fields(pod = %pod_uid, %container))]
    pub(crate) async fn answer(
        &self,
        Question { pod_uid, container, minors }: &Question,
        patience: Duration,
    ) -> Answer {
        let (root, staged) = (&self.config.root, self.config.staged_dir());
        let (Self { shared, pool, .. }, until) = (self, Instant::now() + patience);
        if !minors.is_empty() {
            let is_cut = |state: &NodeState| {
                state
                    .gpus()
                    .iter()
                    .any(|gpu| minors.contains(&gpu.minor) && state.is_leaving_mig_mode(gpu))
            };
            if timeout_at(until, state::until(&mut shared.subscribe(), |state| !is_cut(state)))
                .await
                .is_err()
            {
                return Err(cause::MIG_CHANGE_PENDING
                    .found("its card is still leaving MIG mode")
                    .to_string());
            }
            let freed =
                leftovers::wait(root, pool, shared, |gpu| minors.contains(&gpu.minor), until);
            return freed.await.map(|()| None).map_err(|finding| finding.to_string());
        }
        let setup = |state: &NodeState| state.share_setup(pod_uid, container, &staged);
        _ = timeout_at(until, state::until(&mut shared.subscribe(), |state| setup(state).is_ok()))
            .await;
        if let Ok(Some(ShareSetup { pod, .. })) = shared.read(setup) {
            let is_its = |gpu: &Gpu| {
                pod.iter().any(|it| it.card == gpu.uuid && it.owner.container == *container)
            };
            leftovers::wait(root, pool, shared, is_its, until)
                .await
                .map_err(|it| it.to_string())?;
        }
        let prepare = |ShareSetup { mut edits, caps, pod }| {
            copy_of_allocations(root, pod_uid)
                .save(&Checkpoint { allocations: pod, ..Checkpoint::default() })?;
            stage::complete(root, &edits)?;
            if !caps.is_empty() {
                edits.mounts.extend(limits::prepare(root, &folder(pod_uid, container), &caps)?);
                limits::ensure_executable(root, &self.config.state_dir, &mut edits.mounts)?;
            }
            tracing::debug!(?caps, "gave the container its share");
            anyhow::Ok(edits)
        };
        let refusal = |error| cause::SHARE_NOT_GRANTED.found(format!("{error:#}"));
        let edits = self
            .shared
            .read(setup)
            .and_then(|setup| setup.map(prepare).transpose().map_err(refusal));
        edits.map_err(|finding| finding.to_string())
    }
}
