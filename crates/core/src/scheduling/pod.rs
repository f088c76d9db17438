//! A pod, as the extender and the planner see it.

use std::sync::Arc;

use crate::{
    model::id::PodUid,
    request::{PodRequest, traits::Traits},
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pod {
    pub request: PodRequest,
    pub priority: i32,
    pub is_bound: bool,
    /// Ready, and not being deleted.
    pub is_up: bool,
    /// A scheduler has found no node for it.
    pub is_waiting: bool,
    /// Another scheduler places it.
    pub is_foreign: bool,
    /// A container of it has `nvidia.com/gpu: 0`.
    pub has_zero_limit: bool,
    /// Set once it is being deleted: when its grace ends, in seconds since 1970.
    pub ends_at: Option<i64>,
    /// In seconds since 1970.
    pub created: i64,
    /// The node on which kube-scheduler is making room for it.
    pub nominated: Option<Box<str>>,
    pub traits: Arc<Traits>,
}

impl Pod {
    /// Whether that is its own UID or its controller's.
    pub(super) fn answers_to(&self, uid: &PodUid) -> bool {
        self.request.uid == *uid || self.traits.owner.as_ref() == Some(uid)
    }
}
