//! What a container with a share is given when the runtime creates it.

use std::path::Path;

use super::NodeState;
use crate::{
    container::edits::{Access, Edits, Files, container_edits},
    model::{
        allocation::Allocation,
        cause::{self, Finding},
        id::{PodUid, Uuid},
        units::Mib,
    },
    node::resources::variables,
    request::{GRANTED, MARKER},
};

/// All but the limiter's files, which the agent makes from this.
#[derive(Debug, PartialEq)]
pub struct ShareSetup {
    pub edits: Edits,
    /// The container's memory on each of its cards. Empty for MIG instances, which need no limiter.
    pub caps: Vec<(Uuid, Mib)>,
    /// The shares of all the pod's containers.
    pub pod: Vec<Allocation>,
}

impl NodeState {
    /// Nothing for a container that has no share. An error says why it cannot have its share yet.
    pub fn share_setup(
        &self,
        uid: &PodUid,
        container: &str,
        staged: &Path,
    ) -> Result<Option<ShareSetup>, Finding> {
        let refusal = |evidence: &str| Err(cause::SHARE_NOT_GRANTED.found(evidence));
        let asks = self
            .pods()
            .find(|pod| pod.uid == *uid)
            .map(|pod| pod.containers.iter().any(|name| name == container));
        let resources = match (&self.observed.driver, asks) {
            // The container has set the marker by itself.
            (_, Some(false)) => return Ok(None),
            (Some(driver), _) => driver.as_ref().map_err(Finding::clone)?,
            (None, _) => return refusal("the gpuyard agent is starting"),
        };
        let is_its = |it: &&Allocation| it.is_by_scheduler() && it.pod_uid() == Some(uid);
        let pod = Vec::from_iter(self.checkpoint.allocations.iter().filter(is_its).cloned());
        let own = || pod.iter().filter(|it| it.owner.container == container);
        if own().next().is_none() {
            return match (asks, self.sharing()) {
                (None, _) => refusal("the gpuyard agent has not heard of this pod yet"),
                _ if self.is_dra() => {
                    refusal("its node has turned to DRA since the pod was placed")
                }
                (_, Some(Err(finding))) => Err(finding),
                _ if let Some(finding) = self.share_obstacle() => Err(finding),
                _ if self.observed.kubelet.is_list_partial => {
                    refusal("the gpuyard agent is starting")
                }
                _ if !self.plan.awaited_cards.is_empty() => {
                    refusal("its card is still being withdrawn from other schedulers")
                }
                _ => refusal(
                    "InsufficientResourceOnSingleGPU: no card of this node has room for the pod's share",
                ),
            };
        };
        if !own().all(|share| self.observed.saved.allocations.contains(share)) {
            return self
                .share_obstacle()
                .map_or_else(|| refusal("the node's ledger has not been saved yet"), Err);
        }
        let device = |it: &Allocation| {
            self.shaped_device(it).map_err(|why| cause::SHARE_NOT_GRANTED.found(why))
        };
        let devices = &own().map(device).collect::<Result<Vec<_>, _>>()?;
        let policy = &self.checkpoint.policy;
        let access =
            Access { devices, extras: &policy.extra_devices, files: Files::Staged(staged) };
        let mut edits = container_edits(resources, access);
        let caps =
            Vec::from_iter(own().filter_map(|it| Some((it.card.clone(), it.share()?.memory))));
        match caps.first() {
            Some(&(_, memory)) => {
                edits.env.extend(variables(devices[0], memory, &pod, policy.sharing.gpushare_unit))
            }
            None => _ = edits.env.insert(MARKER.into(), GRANTED.into()),
        }
        Ok(Some(ShareSetup { edits, caps, pod }))
    }
}
