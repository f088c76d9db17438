//! Finds the processes that hold a card's memory without an allocation.

use std::cmp::Reverse;

use gpuyard_core::{
    health::vitals::foreign_mib,
    model::{
        cause::{self, Finding},
        gpu::Gpu,
        units::Mib,
    },
    sharing::usage::Process,
};
use gpuyard_host::{process, worker::WorkerConnection};

use crate::{Node, owners::Owners};

const MAX_NAMED: usize = 3;

/// Those of the last look. One counts from its second on, since allocations and processes never start or
/// end at quite the same moment.
#[derive(Default)]
pub(super) struct ForeignProcesses {
    pids: Vec<u32>,
    owners: Owners,
}

impl ForeignProcesses {
    /// The MiB that they hold, and who they are.
    pub(super) fn look(
        &mut self,
        node: &Node,
        nvml: &mut WorkerConnection,
        gpu: &Gpu,
    ) -> Option<(Mib, Finding)> {
        let root = &node.config.root;
        let entitled = node.shared.read(|state| state.entitled(gpu))?;
        let mut strangers = Vec::new();
        for process in nvml.processes(&gpu.uuid).unwrap_or_default() {
            let membership = self.owners.membership(root, process.pid);
            if !membership.pod_uid.as_ref().is_some_and(|uid| entitled.contains(uid)) {
                strangers.push((
                    process,
                    node.shared.read(|state| state.owner(membership)).map(|owner| owner.pod),
                ));
            }
        }
        self.owners.age();
        let before = std::mem::replace(
            &mut self.pids,
            strangers.iter().map(|(process, _)| process.pid).collect(),
        );
        strangers.retain(|(process, _)| before.contains(&process.pid));
        strangers.sort_by_key(|(process, _)| Reverse(foreign_mib(process.bytes)));

        let mib = Some(foreign_mib(strangers.iter().map(|(process, _)| process.bytes).sum()))
            .filter(|&mib| mib > 0)?;
        let mut names =
            Vec::from_iter(strangers.iter().take(MAX_NAMED).map(|(Process { pid, .. }, pod)| {
                let name = process::name(root, *pid).unwrap_or_default();
                let pod = pod.as_ref().map(|pod| format!(" of pod {}/{}", pod.namespace, pod.name));
                format!("process {pid} ({name}){}", pod.unwrap_or_default())
            }));
        names.extend((strangers.len() > MAX_NAMED).then(|| "others".into()));
        Some((
            Mib(mib),
            cause::GPU_MEMORY_HELD_OUTSIDE_GRANTS.found(format!(
                "about {mib} MiB are held without a grant, by {}",
                names.join(", ")
            )),
        ))
    }
}
