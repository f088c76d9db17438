//! Answers the runtime's question of what a container with a share gets.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use gpuyard_api::gpu_node::Via;
use gpuyard_core::{
    container::edits::{Access, Files, container_edits},
    model::{allocation::Grant, cause, gpu::DeviceRef},
    node::{checkpoint::Checkpoint, resources},
};
use gpuyard_host::{
    Root,
    agent_socket::{Answer, Question},
    ledger::LedgerFile,
    limits, stage,
};
use tokio::time::{sleep, timeout};

use crate::{
    Config,
    state::{self, Shared, State},
};

/// Each share's limiter and its files. In memory, since they change all the time.
pub(crate) const FOLDER: &str = "/run/gpuyard/shares";
/// Within the pod's grace period.
const DRAIN: Duration = Duration::from_secs(25);

#[derive(Clone)]
pub(crate) struct Handler {
    pub(crate) config: Arc<Config>,
    pub(crate) shared: Shared,
}

pub(crate) fn folder(pod_uid: &str, container: &str) -> PathBuf {
    [FOLDER, pod_uid, container].iter().collect()
}

/// Each served pod's folder has a copy of its grants, which outlasts a damaged ledger.
fn copy_of_grants(root: &Root, pod_uid: &str) -> LedgerFile {
    LedgerFile::new(root, &Path::new(FOLDER).join(pod_uid))
}

/// The grants by which containers have been started since the node booted.
pub(crate) fn served(root: &Root) -> impl Iterator<Item = Grant> {
    let copies = root.list(FOLDER).into_iter().filter_map(|uid| copy_of_grants(root, &uid).peek());
    copies.flat_map(|copy| copy.grants)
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

impl Handler {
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
            Some(DeviceRef { gpu: state.ledger.inventory.as_ref()?.gpu(&grant.card)?, mig: None })
        });
        let Some(devices) = devices.collect::<Option<Vec<_>>>() else {
            return refusal("the pod's card is not on this node any more");
        };

        let (policy, staged) = (&state.ledger.policy, self.config.staged_dir());
        let mut edits = container_edits(
            supply,
            Access {
                devices: &devices,
                extras: &policy.extra_devices,
                files: Files::Staged(&staged),
            },
        );
        let caps = Vec::from_iter(
            own.iter().filter_map(|grant| Some((&*grant.card, grant.share.as_ref()?.memory_mib))),
        );
        let (root, copy) =
            (&self.config.root, Checkpoint { grants: pod.clone(), ..Checkpoint::default() });
        let saved =
            copy_of_grants(root, pod_uid).save(&copy).and_then(|()| stage::complete(root, &edits));
        match saved.and_then(|()| limits::prepare(root, &folder(pod_uid, container), &caps)) {
            Ok(mounts) => edits.mounts.extend(mounts),
            Err(error) => return refusal(&format!("{error:#}")),
        }
        edits.env.extend(resources::variables(
            devices[0].gpu,
            slice.memory_mib,
            &pod,
            policy.sharing.gpushare_unit,
        ));
        Ok(Some(edits))
    }
}
