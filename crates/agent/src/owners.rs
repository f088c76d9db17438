//! The cgroups of the processes on a card, which tell their pods.

use std::collections::HashMap;

use gpuyard_core::container::cgroup::Membership;
use gpuyard_host::Root;

/// Remembers each process's cgroup for as long as it is asked about.
#[derive(Default)]
pub(crate) struct Owners {
    fresh: HashMap<u32, Membership>,
    stale: HashMap<u32, Membership>,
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
