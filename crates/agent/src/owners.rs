//! From a process on a card to its pod and container.

use std::collections::HashMap;

use gpuyard_api::notice::PodName;
use gpuyard_core::{container::cgroup::Membership, request::PodRequest};
use gpuyard_host::Root;

use crate::state::State;

/// Remembers each process's cgroup for as long as it is asked about.
#[derive(Default)]
pub(crate) struct Owners {
    fresh: HashMap<u32, Membership>,
    stale: HashMap<u32, Membership>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Owner {
    pub(crate) pod: PodName,
    /// Absent for the moment until the pod's status names it.
    pub(crate) container: Option<String>,
}

impl Owners {
    pub(crate) fn membership(&mut self, root: &Root, pid: u32) -> &Membership {
        self.fresh.entry(pid).or_insert_with(|| {
            let read =
                || Membership::parse(&root.read(format!("/proc/{pid}/cgroup")).unwrap_or_default());
            self.stale.remove(&pid).unwrap_or_else(read)
        })
    }

    /// Forgets those that nobody has asked about since the last time, before their PIDs are reused.
    pub(crate) fn age(&mut self) {
        self.stale = std::mem::take(&mut self.fresh);
    }
}

impl State {
    pub(crate) fn owner(&self, membership: &Membership) -> Option<Owner> {
        let uid = membership.pod_uid.as_ref()?;
        let resident =
            self.residents.iter().flatten().find(|resident| resident.tenant.uid == *uid)?;
        let tenant = &resident.tenant;
        let named = membership.container_id.as_ref().and_then(|id| resident.names.get(id));
        let only_share = tenant.containers.first().filter(|_| tenant.containers.len() == 1);
        Some(Owner { pod: pod_name(tenant), container: named.or(only_share).cloned() })
    }

    /// The pods that are granted the card, or a share of it.
    pub(crate) fn holders(&self, card: &str) -> Vec<PodName> {
        let grants = Vec::from_iter(self.ledger.grants.iter().filter(|grant| grant.card == card));
        self.tenants()
            .filter(|tenant| grants.iter().any(|grant| tenant.holds(grant)))
            .map(pod_name)
            .collect()
    }
}

fn pod_name(PodRequest { namespace, name, uid, .. }: &PodRequest) -> PodName {
    PodName { namespace: namespace.clone(), name: name.clone(), uid: uid.clone() }
}
