//! What a namespace's LimitRanges and ResourceQuotas mean for a share.

use anyhow::{Result, bail};

use super::{
    ShareRequest,
    dialect::{QUOTA_ONLY, Quantities},
};
use crate::model::resource::{INSTANCE_PREFIX, MIG_PREFIX, WHOLE};

/// What one LimitRange or ResourceQuota says of GPUs.
#[derive(Debug, Clone, PartialEq)]
pub struct Constraint {
    pub name: String,
    pub kind: Kind,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Kind {
    /// A LimitRange's lowest `max` of `nvidia.com/gpu`, in thousandths.
    Max(u64),
    /// A LimitRange gives containers a default `nvidia.com/gpu`, and has no `max`.
    Default,
    /// A ResourceQuota's keys for `nvidia.com/gpu`, for MIG instances, and for other stacks' names.
    Quota(Vec<String>),
}

impl Constraint {
    pub(super) fn counts_whole_cards(&self) -> bool {
        match &self.kind {
            Kind::Max(_) | Kind::Default => true,
            Kind::Quota(keys) => keys.iter().any(|key| key.ends_with(WHOLE)),
        }
    }
}

impl Kind {
    /// Nothing for a quota that has no such key.
    pub fn of_quota<'a>(keys: impl Iterator<Item = &'a String>) -> Option<Self> {
        let is_for_gpus = |key: &&String| {
            key.split_once('.').is_some_and(|it| {
                it.1 == WHOLE
                    || QUOTA_ONLY.contains(&it.1)
                    || [MIG_PREFIX, INSTANCE_PREFIX].iter().any(|start| it.1.starts_with(start))
            })
        };
        let keys = Vec::from_iter(keys.filter(is_for_gpus).cloned());
        (!keys.is_empty()).then_some(Self::Quota(keys))
    }
}

/// The limits that a container with the share must have beside gpuyard's own. `written` are those that it came with.
pub(super) fn extra_limits(
    constraints: &[Constraint],
    share: ShareRequest,
    written: &Quantities,
) -> Result<Quantities> {
    let mut extra = Quantities::new();
    for Constraint { name, kind } in constraints {
        match kind {
            Kind::Max(max) if *max < 1000 * u64::from(share.cards) => bail!(
                "the LimitRange {name} allows at most {} of {WHOLE}, and the share is on {} card(s)",
                max / 1000,
                share.cards
            ),
            // Kubernetes would fill in a default, or refuse a container that has no such limit.
            Kind::Max(_) | Kind::Default => _ = extra.insert(WHOLE.into(), "0".into()),
            Kind::Quota(keys) => {
                for (scope, resource) in keys.iter().filter_map(|key| key.split_once('.')) {
                    let Some(amount) = written.get(resource).filter(|_| resource != WHOLE) else {
                        continue;
                    };
                    let counted = format!("requests.{resource}");
                    if scope != "requests" && !keys.contains(&counted) {
                        bail!(
                            "the ResourceQuota {name} has {scope}.{resource}, which Kubernetes does not count; an admin must rename it to {counted}"
                        );
                    }
                    extra.insert(resource.into(), amount.clone());
                }
            }
        }
    }
    Ok(extra)
}
