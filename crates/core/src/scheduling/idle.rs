//! Which idle pods give way to a waiting one.

use std::{cmp::Reverse, collections::BTreeMap};

use super::scheduler::Scheduler;
use crate::{
    model::id::PodUid,
    request::{gpu_pod::GpuPod, placement::Hosts},
};

/// Each is tried on every node, so a long queue is served over several rounds.
const MAX_WAITING: usize = 16;

/// The pods to evict for one waiting pod. `is_overdue` tells the idle ones whose grace has ended.
///
/// Pods that are being deleted count as gone, so asking again, or from another replica, evicts no more.
pub fn victims<'a>(
    scheduler: &Scheduler,
    hosts: &Hosts,
    pods: impl Iterator<Item = &'a GpuPod> + Clone,
    is_overdue: impl Fn(&GpuPod) -> bool,
) -> Vec<&'a GpuPod> {
    let mut by_node = BTreeMap::<&str, Vec<&GpuPod>>::new();
    for pod in pods.clone().filter(|pod| pod.ends_at.is_some() || is_overdue(pod)) {
        by_node.entry(pod.node.as_deref().unwrap_or_default()).or_default().push(pod);
    }
    by_node
        .values_mut()
        .for_each(|pods| pods.sort_by_key(|pod| (Reverse(pod.priority), &pod.request.uid)));
    let mut waiting = Vec::from_iter(pods.filter(|pod| pod.is_waiting));
    waiting.sort_by_key(|pod| (Reverse(pod.priority), &pod.request.uid));
    waiting.dedup_by_key(|pod| (&pod.request.resources, &pod.placement, pod.priority));

    let cheapest = |waiter: &GpuPod| {
        let open =
            hosts.iter().filter(|(name, host)| waiter.placement.barrier(name, host).is_none());
        let ways = open.filter_map(|(name, _)| {
            let own = by_node.get(&**name).into_iter().flatten().copied();
            let uids = |wanted: &dyn Fn(&GpuPod) -> bool| {
                Vec::<PodUid>::from_iter(
                    own.clone().filter(|pod| wanted(pod)).map(|pod| pod.request.uid.clone()),
                )
            };
            let leaving = uids(&|pod| pod.ends_at.is_some());
            let idle = uids(&|pod| pod.ends_at.is_none() && pod.priority <= waiter.priority);
            let victims =
                scheduler.idle_victims(&waiter.request.resources, name, &leaving, &idle)?;
            Some(Vec::from_iter(own.filter(|pod| victims.contains(&pod.request.uid))))
        });
        ways.min_by_key(Vec::len).filter(|victims| !victims.is_empty())
    };
    waiting.into_iter().take(MAX_WAITING).find_map(cheapest).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{gpu_pod, shares, t4s},
        request::{Request, placement::Host},
        scheduling::scheduler::{Gpus, Pod},
    };

    /// One card of 1000 MiB has `busy` of 400, and `idle-a` and `idle-b` of 300.
    fn evicted(mib: u64, change: fn(&mut [GpuPod])) -> usize {
        let placed = |name, request| GpuPod { node: Some("n".into()), ..gpu_pod(name, request) };
        let mut pods = [
            GpuPod { is_waiting: true, ..gpu_pod("waiting", shares(&[mib])) },
            placed("idle-a", shares(&[300])),
            placed("idle-b", shares(&[300])),
            placed("busy", shares(&[400])),
            placed("agent", Request::default()),
        ];
        change(&mut pods);
        let mut scheduler = Scheduler::default();
        scheduler.set_gpus(
            "n",
            Some(Gpus { devices: t4s(&[1000]), agent: Some("agent".into()), ..Gpus::default() }),
        );
        for pod in &pods {
            scheduler.set_pod(
                Pod { request: pod.request.clone(), is_up: true, ..Pod::default() },
                pod.node.as_deref(),
            );
        }
        let hosts = Hosts::from([("n".into(), Host::default())]);
        victims(&scheduler, &hosts, pods.iter(), |pod| pod.request.name.starts_with("idle")).len()
    }

    #[test]
    fn only_as_many_go_as_let_a_waiting_pod_run() {
        assert_eq!([300, 600, 700].map(|mib| evicted(mib, |_| {})), [1, 2, 0]);
        assert_eq!(evicted(300, |pods| pods[0].is_waiting = false), 0);
        assert_eq!(evicted(300, |pods| pods[0].priority = -1), 0);
        assert_eq!(evicted(300, |pods| pods[3].ends_at = Some(1)), 0);
        assert_eq!(
            evicted(300, |pods| pods[0].placement.node_selector =
                [("a".into(), "b".into())].into()),
            0
        );
    }
}
