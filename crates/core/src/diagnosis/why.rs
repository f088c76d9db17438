//! Why a pod gets no node, or not what it has asked for on its node.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{
        allocation::Allocation,
        cause::{self, Finding, Severity},
        device::Offer,
        id::Uuid,
        resource::WHOLE,
    },
    node::{redact::HIDDEN, status::NodeStatus},
    request::{PodRequest, Request, placement::Barrier},
    scheduling::{
        capacity::{FreeCapacity, FreeDevice, holdings},
        scheduler::Gpus,
    },
};

const MAX_NAMED: usize = 5;

/// One GPU node, as it bears on the pod.
#[derive(Debug, Clone, Default)]
pub struct Candidate {
    pub name: String,
    pub barrier: Option<Barrier>,
    pub status: NodeStatus,
}

/// What can be in the way on a node that the pod could use.
#[derive(Clone, Copy, PartialEq)]
enum Obstacle {
    Faults,
    /// Processes with no allocation.
    Strangers,
    Pods,
}

const ALL: &[Obstacle] = &[Obstacle::Faults, Obstacle::Strangers, Obstacle::Pods];
/// What keeps a node from taking shares.
const NO_SHARES: [&cause::Cause; 4] = [
    &cause::SHARING_UNAVAILABLE,
    &cause::SHARING_NOT_SELECTED,
    &cause::LEDGER_NOT_SAVED,
    &cause::KUBELET_UNREACHABLE,
];

impl Obstacle {
    fn remove(self, status: &mut NodeStatus) {
        status.allocations.retain(|_| self != Self::Pods);
        for card in &mut status.cards {
            card.reserved_by.take_if(|_| self == Self::Pods);
            match self {
                Self::Faults => _ = card.offer.get_or_insert(Offer::Whole),
                Self::Strangers => card.foreign = None,
                Self::Pods if card.draining => {
                    (card.draining, card.advertised) = Default::default()
                }
                Self::Pods => {}
            }
        }
    }
}

impl Candidate {
    fn capacity(&self, request: &Request, without: &[Obstacle]) -> FreeCapacity {
        let mut status = self.status.clone();
        without.iter().for_each(|obstacle| obstacle.remove(&mut status));
        // kube-scheduler counts a pod on a withdrawn card against the cards that are left.
        let is_withdrawn = |it: &&Allocation| {
            status.cards.iter().any(|card| card.uuid == it.card && card.offer.is_none())
        };
        let held =
            status.allocations.iter().filter(is_withdrawn).filter_map(Allocation::advertised);
        let held = BTreeSet::from_iter(held.filter(|device| device.resource == WHOLE)).len() as u32;
        let Gpus { devices, allocations, .. } = status.into();
        let pending = if request.whole > 0 { held } else { 0 };
        FreeCapacity { pending, ..FreeCapacity::new(&devices, &allocations) }
    }

    fn fits(&self, request: &Request, without: &[Obstacle]) -> bool {
        self.capacity(request, without).admits(request)
    }

    fn would_fit_without_dra(&self, request: &Request) -> bool {
        let plain =
            || Self { status: NodeStatus { dra: false, ..self.status.clone() }, ..Self::default() };
        self.status.dra && plain().fits(request, ALL)
    }

    fn serves(&self, request: &Request) -> bool {
        request.parts.is_empty() || self.status.sharing.is_some()
    }

    /// Whether its removal makes room alone, or no room can be made without that.
    fn is_blocked_by(&self, request: &Request, obstacle: Obstacle) -> bool {
        let fits = |without: &[Obstacle]| self.fits(request, without);
        let others = Vec::from_iter(ALL.iter().copied().filter(|&other| other != obstacle));
        !fits(&[]) && (fits(&[obstacle]) || (fits(ALL) && !fits(&others)))
    }

    fn blame(&self, is_meant: impl Fn(&Finding) -> bool) -> Option<Finding> {
        let finding = self.status.findings.iter().find(|finding| is_meant(finding))?;
        Some(Finding {
            evidence: format!("{}: {}", self.name, finding.evidence),
            ..finding.clone()
        })
    }

    /// What the node's agent has found that stands between the pod and its cards.
    fn troubles(&self, request: &Request) -> impl Iterator<Item = Finding> {
        let is_one_of = |finding: &Finding, causes: &[&cause::Cause]| {
            causes.iter().any(|it| it.id == finding.cause)
        };
        let withdrawals = [
            &cause::GPU_ISOLATED_BY_ADMIN,
            &cause::GPU_AWAITS_PEER_RESET,
            &cause::MIG_MODE_NOT_OFFERED,
            &cause::MIG_CHANGE_PENDING,
            &cause::DRIVER_BEING_INSTALLED,
            &cause::ANOTHER_DEVICE_PLUGIN,
        ];
        let is_unserved = self.status.cards.iter().all(|card| card.excluded);
        let fault = self.blame(|it| it.severity == Severity::Error || is_one_of(it, &withdrawals));
        let stranger = self.blame(|it| is_one_of(it, &[&cause::GPU_MEMORY_HELD_OUTSIDE_GRANTS]));
        let no_shares = self.blame(|it| is_one_of(it, &NO_SHARES));
        // A `GpuNode` that cannot be read shows no cards.
        let unreadable = self.blame(|it| is_one_of(it, &[&cause::OBJECT_UNREADABLE]));
        [
            unreadable.filter(|_| self.status.cards.is_empty()),
            fault.filter(|_| is_unserved || self.is_blocked_by(request, Obstacle::Faults)),
            stranger.filter(|_| self.is_blocked_by(request, Obstacle::Strangers)),
            no_shares.filter(|_| !self.serves(request) && self.fits(request, ALL)),
        ]
        .into_iter()
        .flatten()
    }
}

/// The nodes that the pod could use come first. Nothing where one has the GPUs for it, so that the cause lies elsewhere.
pub fn unplaced(request: &Request, nodes: &[Candidate]) -> Vec<Finding> {
    if nodes.is_empty() {
        return vec![cause::NO_GPU_NODES.found("no node has a GpuNode")];
    }
    let has_room = |node: &Candidate| node.serves(request) && node.fits(request, &[]);
    let open = Vec::from_iter(nodes.iter().filter(|node| node.barrier.is_none()));
    if open.iter().any(|node| has_room(node)) {
        return Vec::new();
    }
    let mut findings = Vec::<Finding>::new();
    for finding in open.iter().flat_map(|node| node.troubles(request)) {
        if findings.iter().all(|known| known.cause != finding.cause) {
            findings.push(finding);
        }
    }
    let full = Vec::from_iter(
        open.iter().copied().filter(|node| node.is_blocked_by(request, Obstacle::Pods)),
    );
    findings.extend((!full.is_empty()).then(|| crowded(request, &full)));

    findings.extend(open.iter().find(|node| node.would_fit_without_dra(request)).map(|node| {
        let name = &node.name;
        cause::DRA_UNAVAILABLE
            .found(format!("{name} offers its cards through DRA, and the pod has no claim"))
    }));

    let barred = nodes.iter().filter(|node| node.fits(request, ALL));
    let barred =
        barred.filter_map(|node| Some((node.barrier.as_ref()?, has_room(node), &node.name)));
    let is_unwanted = |barrier: &Barrier| matches!(barrier, Barrier::Selector(_));
    let nearest =
        barred.min_by_key(|&(barrier, has_room, _)| (is_unwanted(barrier), !has_room, barrier));
    if let Some((barrier, has_room, name)) = nearest
        && (findings.is_empty() || (has_room && !is_unwanted(barrier)))
    {
        let state = if has_room { "has room" } else { "could hold it" };
        findings.push(cause::GPU_NODE_EXCLUDED.found(format!("{name} {state}, but {barrier}")));
    }
    if findings.is_empty() {
        findings.push(too_large(request, nodes));
    }
    findings
}

/// As [`unplaced`], for a pod with claims. Only the scheduler can judge their selectors, so this goes by its `refusal`.
pub fn unallocated(refusal: &str, nodes: &[Candidate]) -> Vec<Finding> {
    let with_dra = nodes.iter().filter(|node| node.status.dra);
    let open = Vec::from_iter(with_dra.clone().filter(|node| node.barrier.is_none()));
    if open.is_empty() {
        return vec![match with_dra
            .into_iter()
            .find_map(|node| Some((&node.name, node.barrier.as_ref()?)))
        {
            Some((name, barrier)) => {
                cause::GPU_NODE_EXCLUDED.found(format!("{name} has DRA, but {barrier}"))
            }
            None => cause::DRA_UNAVAILABLE
                .found("it has a claim, and no node offers its cards through DRA"),
        }];
    }
    if !refusal.contains("cannot allocate all claims") {
        return Vec::new();
    }
    let fault = open.iter().find_map(|node| node.blame(|it| it.severity == Severity::Error));
    let evidence = match holders(&open) {
        names if names.is_empty() => {
            "no pod holds a card of its nodes, so none that is offered matches its claims".into()
        }
        names => format!("the cards of its nodes do not match its claims, or are held by {names}"),
    };
    let unshared =
        open.iter().find_map(|node| node.blame(|it| it.cause == cause::DRA_SHARES_UNAVAILABLE.id));
    fault.into_iter().chain([cause::CLAIM_NOT_ALLOCATED.found(evidence)]).chain(unshared).collect()
}

fn too_large(request: &Request, nodes: &[Candidate]) -> Finding {
    let emptied = nodes.iter().map(|node| node.capacity(request, ALL));
    cause::REQUEST_FITS_NO_NODE.found(match request.whole {
0 if request.parts.iter().any(|part| part.share.memory.instance().is_some()) => {
let cards = nodes.iter().flat_map(|node| &node.status.cards).filter_map(|card| card.on_demand.as_ref());
let profiles = BTreeMap::from_iter(cards.flat_map(|it| &it.profiles).map(|it| (it.name, it.memory)));
let list = Vec::from_iter(profiles.iter().map(|(name, memory)| format!("{name} ({memory} MiB)")));
match list.is_empty() {
true => "no node makes MIG instances on demand; set the GpuPolicy's migStrategy to on-demand".into(),
false => format!("no node can make all of its MIG instances; the profiles are {}", list.join(", ")),
}
}
        0 => {
            let largest = emptied.map(|it| it.largest_free(&request.selector)).max().unwrap_or_default();
            format!("no node has cards enough for its share(s), and the largest share that one could give it is {largest} MiB")
        }
        whole => {
            let most = emptied.map(|it| it.units()).max().unwrap_or(0);
            format!("it asks for {whole} whole GPU(s) of the kind that it may use, and no node offers more than {most} of any kind")
        }
    })
}

fn holders(nodes: &[&Candidate]) -> String {
    let owners = nodes
        .iter()
        .flat_map(|node| &node.status.allocations)
        .map(|it| &it.owner)
        .filter(|owner| !owner.pod.is_empty());
    let holders = BTreeSet::from_iter(owners.map(|owner| (&owner.namespace, &owner.pod)));
    let named = holders.iter().filter(|(namespace, _)| *namespace != HIDDEN).take(MAX_NAMED);
    let named = Vec::from_iter(named.map(|(namespace, pod)| format!("{namespace}/{pod}")));
    match (named.join(", "), holders.len() - named.len()) {
        (names, 0) => names,
        (names, more) if names.is_empty() => format!("{more} pod(s) of other namespaces"),
        (names, more) => format!("{names} and {more} more"),
    }
}

fn crowded(request: &Request, nodes: &[&Candidate]) -> Finding {
    let names = holders(nodes);
    let capacities = Vec::from_iter(nodes.iter().map(|node| node.capacity(request, &[])));
    let scattered = |what: String| {
        cause::ROOM_ONLY_ACROSS_CARDS.found(format!("{what}. The rest is held by {names}"))
    };
    let in_use = |what: &str| {
        cause::ALL_GPUS_IN_USE
            .found(format!("{what}the cards that it could use are held by {names}"))
    };
    if request.parts.iter().any(|part| part.share.memory.instance().is_some()) {
        return in_use("no card has free slices where its MIG profile can begin; ");
    }
    let (Some(part), 0) = (request.parts.first(), request.whole) else {
        let (whole, free) =
            (request.whole, capacities.iter().map(FreeCapacity::free_milli).sum::<f64>() / 1000.0);
        let idle =
            capacities.iter().map(|it| it.units().saturating_sub(it.pending)).max().unwrap_or(0);
        return if free >= whole.into() && idle < whole {
            scattered(format!(
                "it asks for {whole} whole GPU(s); {free:.1} are free in all, and at most {idle} are idle on one node"
            ))
        } else {
            in_use("")
        };
    };
    let cards =
        capacities.iter().flat_map(|it| &it.devices).filter(|card| card.suits(&request.selector));
    let has_memory = cards.clone().filter(|card| card.needed_by(part).0 <= card.free);
    if let Some(card) = has_memory.max_by_key(|card| card.free_compute)
        && let (_, floor) = card.needed_by(part)
        && (1..floor).contains(&card.free_compute)
    {
        return in_use(&format!(
            "it needs {floor}% of a card's time, and at most {}% is free; ",
            card.free_compute
        ));
    }
    let rooms = cards.clone().map(FreeDevice::largest_share);
    let (free, largest) =
        (rooms.clone().map(u64::from).sum::<u64>(), rooms.max().unwrap_or_default());
    match cards.map(|card| card.needed_by(part).0).min() {
        Some(asked) if largest < asked && asked.0 <= free => scattered(format!(
            "it asks for {asked} MiB; {free} are free in all, and at most {largest} on one card"
        )),
        _ => in_use(""),
    }
}

/// What the node's status shows to be wrong for a pod on it.
pub fn placed(pod: &PodRequest, is_starting: bool, status: &NodeStatus) -> Vec<Finding> {
    if status.dra
        && pod.resources.wants_gpus()
        && !status.allocations.iter().any(|it| pod.holds(it))
    {
        return vec![
            cause::DRA_UNAVAILABLE
                .found("its node offers its cards through DRA, and the pod has no claim"),
        ];
    }
    let lacks_share = is_starting
        && !pod.resources.parts.is_empty()
        && !status.allocations.iter().any(|it| pod.holds(it));
    let waiting =
        lacks_share.then(|| cause::SHARE_NOT_GRANTED.found("its node has given it no card yet"));
    let concerns_it = |finding: &&Finding| {
        let is_on =
            |card: &Uuid| status.allocations.iter().any(|it| it.card == *card && pod.holds(it));
        let keeps_it_waiting = is_starting
            && !pod.resources.parts.is_empty()
            && NO_SHARES.iter().any(|it| it.id == finding.cause);
        keeps_it_waiting
            || finding.severity == Severity::Error && finding.card.as_ref().is_none_or(is_on)
    };
    let starved =
        status.cards.iter().flat_map(|card| card.devices(&status.allocations)).filter_map(|card| {
            let held = holdings(&card, &status.allocations);
            let own = held
                .iter()
                .find(|it| it.allocation.pod_uid() == Some(&pod.uid) && it.compute == 0)?
                .floor;
            let reserved: u32 =
                held.iter().filter(|it| it.allocation.is_share()).map(|it| it.compute).sum();
            let evidence = format!(
                "its floor is {own}% of the time of {}, of which other pods reserve {reserved}%",
                card.uuid
            );
            (own + reserved > 100).then(|| cause::SHARE_STARVED.found(evidence))
        });
    status
        .findings
        .iter()
        .filter(concerns_it)
        .cloned()
        .map(Finding::for_holder)
        .chain(waiting)
        .chain(starved)
        .collect()
}

#[cfg(test)]
mod tests;
