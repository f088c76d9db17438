//! Joins the meters with the allocations as they are now, so that an ended pod's series go at once.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use gpuyard_core::{
    metrics::{CardUse, ContainerUse, ProcessUse, Snapshot},
    model::{allocation::Allocation, device::Offer, gpu::Gpu, id::Uuid, policy::MigStrategy},
    node::state::{NodeState, ProcessOwner},
};

use super::{Meter, Process};
use crate::Node;

const STALE_AFTER: Duration = Duration::from_secs(20);
/// A dashboard that knows nothing of the mark must not show old figures for ever.
const DROPPED_AFTER: Duration = Duration::from_secs(120);
const XID_PASSES_AFTER: Duration = Duration::from_secs(600);

pub(super) fn with<T>(node: &Node, work: impl FnOnce(&Snapshot, &BTreeMap<Uuid, Meter>) -> T) -> T {
    let (meters, unread) = (node.meters.lock(), Meter::default());
    node.shared.read(|state| {
        let cards = state
            .gpus()
            .iter()
            .map(|gpu| card(state, gpu, meters.get(&gpu.uuid).unwrap_or(&unread), &unread));
        let driver_version = state
            .checkpoint
            .inventory
            .as_ref()
            .map(|inventory| inventory.driver_version.to_string());
        let snapshot = Snapshot {
            node: &node.config.node_name,
            driver_version: driver_version.unwrap_or_default(),
            cards: cards.collect(),
        };
        work(&snapshot, &meters)
    })
}

fn is_within(time: Option<SystemTime>, span: Duration) -> bool {
    time.is_some_and(|time| time.elapsed().unwrap_or_default() < span)
}

fn is_of(owner: &ProcessOwner, allocation: &Allocation) -> bool {
    owner.pod.name == allocation.owner.pod
        && owner.pod.namespace == allocation.owner.namespace
        && owner.container.as_ref() == Some(&allocation.owner.container)
}

fn card<'a>(
    state: &'a NodeState,
    gpu: &'a Gpu,
    meter: &'a Meter,
    unread: &'a Meter,
) -> CardUse<'a> {
    let recent = if is_within(meter.read_at, DROPPED_AFTER) { meter } else { unread };
    let is_faulty = state.checkpoint.health.faults.contains_key(&gpu.uuid);
    let grants = state
        .checkpoint
        .allocations
        .iter()
        .filter(|it| it.card == gpu.uuid && !it.owner.pod.is_empty());
    // A container may hold several replicas or MIG instances of one card, and has one series for it.
    let by_container = BTreeMap::from_iter(grants.clone().map(|allocation| {
        (
            (&allocation.owner.namespace, &allocation.owner.pod, &allocation.owner.container),
            allocation,
        )
    }));
    let status = state.plan.status.cards.iter().find(|card| card.uuid == gpu.uuid);
    let container = |allocation: &'a Allocation| {
        let sum = |amount: fn(&Process) -> f64| {
            let own = recent.processes.as_ref()?.iter().filter(|process| {
                process.owner.as_ref().is_some_and(|owner| is_of(owner, allocation))
            });
            Some(own.fold(0.0, |sum, process| sum + amount(process)))
        };
        let counters = meter
            .shares
            .iter()
            .find(|(owner, _)| is_of(owner, allocation))
            .map(|(_, counters)| counters);
        ContainerUse {
            allocation,
            gpus: status
                .map_or(0.0, |card| card.part_of(&state.checkpoint.allocations, &allocation.owner)),
            granted: match (allocation.share(), allocation.instance_on(gpu)) {
                (Some(share), _) => share.memory,
                (_, Some(mig)) => mig.shape.memory,
                _ => gpu.sellable(),
            },
            granted_percent: match allocation.share() {
                Some(share) => Some(share.compute).filter(|&percent| percent > 0),
                None => (allocation.kind() == Offer::Whole).then_some(100),
            },
            used_bytes: sum(|process| process.bytes as f64),
            used_percent: sum(|process| process.percents[0]).filter(|_| recent.has_samples),
            throttled_seconds: counters.map(|counters| counters.waited_nanos as f64 / 1e9),
            refusals: counters.map(|counters| counters.refusals as f64),
        }
    };
    let process =
        |Process { pid, owner, bytes, percents: [kernels, _, encoder, decoder] }: &Process| {
            let [kernels, encoder, decoder] =
                [*kernels, *encoder, *decoder].map(|percent| recent.has_samples.then_some(percent));
            let memory = recent.readings.total_bytes.map(|total| 100.0 * *bytes as f64 / total);
            let allocation = grants
                .clone()
                .find(|allocation| owner.as_ref().is_some_and(|owner| is_of(owner, allocation)));
            ProcessUse { pid: *pid, allocation, percents: [kernels, encoder, decoder, memory] }
        };
    CardUse {
        gpu,
        is_faulty,
        is_offered: status.is_some_and(|card| card.offer.is_some()),
        is_partitioned: !gpu.mig_instances.is_empty()
            && state.checkpoint.policy.offering.mig_strategy != MigStrategy::None,
        readings: &recent.readings,
        read_at: meter
            .read_at
            .and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok())
            .map(|since| since.as_secs() as f64),
        is_stale: !is_within(meter.read_at, STALE_AFTER),
        xids: &meter.xids,
        last_xid: meter
            .last_xid
            .filter(|(_, at)| is_faulty || is_within(Some(*at), XID_PASSES_AFTER))
            .map(|(code, _)| code),
        processes: recent.processes.iter().flatten().map(process).collect(),
        containers: by_container.into_values().map(container).collect(),
    }
}
