//! The pods that the controller has announced in the `GpuNode`'s `spec.admitting`.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use gpuyard_core::{
    model::id::PodUid,
    node::{state::NodeState, status::NodeSpec},
};

use crate::state::Shared;

/// A pod that has not come by then is not going to.
const COMES_WITHIN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Admitting {
    /// Absent before the first spec, whose pod was announced to an earlier agent.
    last: Option<Option<PodUid>>,
    expiries: VecDeque<(Instant, PodUid)>,
}

impl Admitting {
    pub(super) fn hear(&mut self, state: &mut NodeState, spec: &NodeSpec) {
        let is_new =
            self.last.replace(spec.admitting.clone()).is_some_and(|it| it != spec.admitting);
        if let Some(uid) = spec.admitting.as_ref().filter(|_| is_new) {
            state.desired.admitting.insert(uid.clone());
            self.expiries.retain(|(_, other)| other != uid);
            self.expiries.push_back((Instant::now() + COMES_WITHIN, uid.clone()));
        }
    }

    pub(super) fn next_expiry(&self) -> Option<Instant> {
        self.expiries.front().map(|(at, _)| *at)
    }

    pub(super) fn expire(&mut self, shared: &Shared) {
        while let Some((_, uid)) = self.expiries.pop_front_if(|(at, _)| *at <= Instant::now()) {
            shared.update_if(|state| state.desired.admitting.remove(&uid));
        }
    }
}
