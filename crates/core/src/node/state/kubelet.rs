//! The allocations of which the kubelet is the source: cards, MIG instances and replicas.

use std::{
    collections::BTreeSet,
    path::Path,
    time::{Duration, Instant},
};

use super::{Kubelet, NodeState};
use crate::{
    container::edits::{Access, Edits, Files, container_edits},
    model::{
        allocation::{Allocation, Owner},
        cause::{self, Finding},
        device::{AdvertisedDevice, Offer},
        gpu::DeviceRef,
        resource::{RESERVATION, WHOLE},
    },
    node::advertise,
};

/// The kubelet records a device only after Allocate has returned, so one that it does not list counts as held for this long.
const HAND_OUT_LASTS: Duration = Duration::from_secs(3);
/// A list that was asked for this long after Allocate no longer has the device's last holder.
pub const RECORDED_WITHIN: Duration = Duration::from_millis(200);
/// The API server can be late to tell of a pod that the kubelet lists. After this long, it never will.
const WATCH_LAG: Duration = Duration::from_secs(300);

#[derive(Debug, Clone)]
pub(super) struct HandOut {
    at: Instant,
    /// The namespaces and names of the pods that have been pending since. Its pod is one, once it is known.
    pods: BTreeSet<(String, String)>,
}

impl HandOut {
    fn new(at: Instant) -> Self {
        Self { at, pods: BTreeSet::new() }
    }
}

/// The text ends up in the pod's status.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum AllocateError {
    #[error("the driver has not been examined yet")]
    TooEarly,
    #[error(transparent)]
    Refused(Finding),
    #[error("{0} is not on this node any more; recreate the pod")]
    Gone(String),
    #[error("{0} has just been shared; recreate the pod")]
    Shared(String),
    #[error("{0} has just been withdrawn; recreate the pod")]
    Withdrawn(String),
    #[error("no shared card of this node lacks a reservation")]
    NothingToReserve,
}

impl NodeState {
    /// Checks and records in one step, so that no share can take a card in between. Each container has
    /// a list of ids, and gets its edits. After an error, nothing is recorded.
    pub fn hand_out(
        &mut self,
        resource: &str,
        containers: &[&[String]],
        staged: &Path,
        now: Instant,
    ) -> Result<Vec<Edits>, AllocateError> {
        if let Some(card) = self.observed.kubelet.reservations.due.take_if(|_| resource == WHOLE) {
            // A reservation only holds its card, and gets nothing of it.
            return match containers {
                [[id]] if **id == *card => Ok(vec![Edits::default()]),
                _ => Err(AllocateError::Withdrawn(card.into())),
            };
        }
        let driver = self.observed.driver.as_ref().ok_or(AllocateError::TooEarly)?;
        let resources =
            driver.as_ref().map_err(|finding| AllocateError::Refused(finding.clone()))?;
        let (policy, mut edits, mut taken) = (&self.checkpoint.policy, Vec::new(), Vec::new());
        for ids in containers {
            let asked = Vec::from_iter(
                ids.iter().map(|id| AdvertisedDevice { resource: resource.into(), id: id.clone() }),
            );
            let has_replica = asked.iter().any(|device| device.kind() == Offer::TimeSliced);
            if has_replica
                && ids.len() > 1
                && policy.offering.time_slicing.fail_requests_greater_than_one
            {
                let evidence = format!(
                    "the container asks for {} of {resource}, which this node time-slices",
                    ids.len()
                );
                return Err(AllocateError::Refused(
                    cause::SHARED_GPU_REQUEST_ABOVE_ONE.found(evidence),
                ));
            }
            let devices =
                &asked.iter().map(|device| self.offered(device)).collect::<Result<Vec<_>, _>>()?;
            let access =
                Access { devices, extras: &policy.extra_devices, files: Files::Staged(staged) };
            edits.push(container_edits(resources, access));
            taken.extend(
                asked
                    .into_iter()
                    .map(|device| (self.allocation(Owner::default(), device), HandOut::new(now))),
            );
        }
        self.observed.kubelet.handed_out.extend(taken);
        Ok(edits)
    }

    fn offered(&self, asked: &AdvertisedDevice) -> Result<DeviceRef<'_>, AllocateError> {
        let id = asked.id.clone();
        let Some(device) = self.device(&id) else { return Err(AllocateError::Gone(id)) };
        match self.objection(device.gpu) {
            Some(finding) => Err(AllocateError::Refused(finding)),
            None if self.checkpoint.is_divided(&id) => Err(AllocateError::Shared(id)),
            None if self.plan.advertised.iter().any(|it| it.is_healthy && it.device == *asked) => {
                Ok(device)
            }

            None => Err(AllocateError::Withdrawn(id)),
        }
    }

    /// Takes the kubelet's list of who holds what, which was asked for at `now`. Tells whether that was news.
    pub fn record_kubelet(
        &mut self,
        mut list: Vec<(Owner, AdvertisedDevice)>,
        now: Instant,
    ) -> bool {
        let has_other_reservations = self.observed.kubelet.reservations.record(&mut list);
        let listed = BTreeSet::from_iter(
            list.into_iter().map(|(owner, device)| self.allocation(owner, device)),
        );
        // Until all of the pods' cards are accounted for, any may be an init container's.
        let is_complete = self.pods().all(|pod| {
            listed.iter().filter(|it| pod.holds(it)).count() >= pod.resources.whole as usize
        });
        let is_partial = self.observed.pods.is_none();
        let Kubelet { has_listed, handed_out, is_list_partial, .. } = &mut self.observed.kubelet;
        let is_as_partial = std::mem::replace(is_list_partial, is_partial) == is_partial;
        let count = handed_out.len();
        handed_out.retain(|taken, HandOut { at, pods }| {
            let mut owners = listed.iter().filter(|it| it.source == taken.source).peekable();
            let is_new = |it: &Allocation| {
                !pods.contains(&(it.owner.namespace.clone(), it.owner.pod.clone()))
            };
            match owners.peek() {
                Some(_) => now < *at + if owners.any(is_new) { WATCH_LAG } else { RECORDED_WITHIN },
                None => now < *at + HAND_OUT_LASTS || !is_complete,
            }
        });
        let is_same =
            self.checkpoint.allocations.iter().filter(|it| it.is_by_kubelet()).eq(&listed);
        self.checkpoint.replace(Allocation::is_by_kubelet, listed);
        !(std::mem::replace(has_listed, true)
            && is_same
            && is_as_partial
            && handed_out.len() == count
            && !has_other_reservations)
    }

    /// The kubelet's list does not tell a pod that has ended from one that the API server has not told of yet.
    pub(super) fn note_pending_pods(&mut self) {
        for hand_out in self.observed.kubelet.handed_out.values_mut() {
            let pending = self.observed.pods.iter().flatten().filter(|pod| pod.is_pending);
            hand_out.pods.extend(
                pending.map(|pod| (pod.request.namespace.clone(), pod.request.name.clone())),
            );
        }
    }

    /// Chooses among the devices that the kubelet has free. It asks for them next, so no share may take one meanwhile.
    pub fn prefer(
        &mut self,
        resource: &str,
        available: Vec<String>,
        required: &[String],
        size: usize,
        now: Instant,
    ) -> Vec<String> {
        match &self.observed.kubelet.reservations.due {
            _ if resource == RESERVATION => return required.into(),
            Some(card) if resource == WHOLE => return vec![card.to_string()],
            _ => {}
        }
        let Some(inventory) = &self.checkpoint.inventory else { return required.into() };
        let chosen =
            advertise::preferred(inventory, &self.best_devices(available, size), required, size);
        for id in &chosen {
            let device = AdvertisedDevice { resource: resource.into(), id: id.clone() };
            let allocation = self.allocation(Owner::default(), device);
            self.observed.kubelet.handed_out.insert(allocation, HandOut::new(now));
        }
        chosen
    }

    fn best_devices(&self, mut available: Vec<String>, size: usize) -> Vec<String> {
        // The kubelet may not have heard yet. It tops up a short answer.
        let healthy = self.plan.advertised.iter().filter(|it| it.is_healthy);
        let healthy = BTreeSet::from_iter(healthy.map(|it| &it.device.id));
        available.retain(|id| healthy.contains(id) && !self.checkpoint.is_divided(id));
        let is_clear = |id: &&String| {
            let mut cards = self.plan.status.cards.iter();
            let card = self.device(id).and_then(|it| cards.find(|card| card.uuid == it.gpu.uuid));
            card.is_none_or(|card| {
                !card.draining
                    && !self
                        .device(id)
                        .is_some_and(|it| it.mig.is_none() && it.gpu.is_in_mig_mode())
                    && card.foreign.is_none()
                    && !self.plan.awaited_cards.contains(&card.uuid)
            })
        };
        let clear = Vec::from_iter(available.iter().filter(is_clear).cloned());
        if clear.len() >= size { clear } else { available }
    }

    fn device(&self, id: &str) -> Option<DeviceRef<'_>> {
        self.checkpoint.inventory.as_ref()?.device(id)
    }

    fn allocation(&self, owner: Owner, device: AdvertisedDevice) -> Allocation {
        let card = self
            .device(&device.id)
            .map_or_else(|| device.target().into(), |it| it.gpu.uuid.clone());
        Allocation::by_kubelet(owner, card, device)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{pod_request, ready_node, shares},
        node::state::RunningPod,
        request::{PodRequest, Request},
    };

    fn hear(node: &mut NodeState, request: PodRequest, is_pending: bool) {
        node.observed.pods =
            Some(vec![RunningPod { request, is_pending, ..RunningPod::default() }]);
        node.replan();
    }

    #[test]
    fn no_share_takes_a_card_between_the_kubelets_two_calls() {
        let (mut node, now) = (ready_node(2), Instant::now());
        let chosen = node.prefer(WHOLE, vec!["GPU-0".into(), "GPU-1".into()], &[], 1, now);
        let plan = [("c0".into(), vec![chosen[0].as_str().into()])].into();
        hear(&mut node, PodRequest { plan, ..pod_request("share", shares(&[1])) }, true);
        assert_eq!(node.hand_out(WHOLE, &[&chosen], Path::new("/"), now).err(), None);
    }

    #[test]
    fn a_card_is_kept_for_a_pod_of_which_the_api_server_is_late_to_tell() {
        let (mut node, now) = (ready_node(1), Instant::now());
        let web = || pod_request("web-0", Request { whole: 1, ..Request::default() });
        let owner = Owner { namespace: "default".into(), pod: "web-0".into(), ..Owner::default() };
        let poll = |node: &mut NodeState, now| {
            node.record_kubelet(vec![(owner.clone(), AdvertisedDevice::whole("GPU-0"))], now);
            hear(node, pod_request("share", shares(&[1])), true);
            node.checkpoint.is_shared("GPU-0")
        };
        // The agent still knows only the earlier pod of that name.
        hear(&mut node, web(), false);
        node.hand_out(WHOLE, &[&["GPU-0".into()]], Path::new("/"), now).unwrap();
        node.replan();
        assert!(!poll(&mut node, now + HAND_OUT_LASTS));
        // An older kubelet goes on listing the new one after it has ended.
        hear(&mut node, web(), true);
        assert!(poll(&mut node, now + HAND_OUT_LASTS));
    }
}
