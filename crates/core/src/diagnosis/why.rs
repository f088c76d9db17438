//! Why a pod that has no node gets none.

use std::collections::BTreeSet;

use crate::{
    model::{
        allocation::Allocation,
        cause::{self, Finding, Severity},
        device::Device,
        units::Mib,
    },
    request::Request,
    scheduling::capacity::FreeCapacity,
};

const MAX_NAMED: usize = 5;

/// One GPU node, as it bears on the pod.
#[derive(Debug, Clone, Default)]
pub struct Candidate {
    pub name: String,
    /// What keeps the pod off it whatever its cards: a taint, a cordon or a selector.
    pub barrier: Option<String>,
    pub devices: Vec<Device>,
    pub allocations: Vec<Allocation>,
    pub takes_shares: bool,
    pub findings: Vec<Finding>,
}

impl Candidate {
    fn as_offered(&self) -> FreeCapacity {
        FreeCapacity::new(&self.devices, &self.allocations)
    }

    fn if_all_were_offered(&self) -> FreeCapacity {
        let offered = |device: &Device| Device { is_offered: true, ..device.clone() };
        FreeCapacity::new(&Vec::from_iter(self.devices.iter().map(offered)), &self.allocations)
    }

    fn if_emptied(&self) -> FreeCapacity {
        let emptied =
            |device: &Device| Device { is_offered: true, foreign: Mib::ZERO, ..device.clone() };
        FreeCapacity::new(&Vec::from_iter(self.devices.iter().map(emptied)), &[])
    }

    fn blame(&self, is_meant: impl Fn(&Finding) -> bool) -> Option<Finding> {
        let finding = self.findings.iter().find(|finding| is_meant(finding))?;
        Some(Finding {
            evidence: format!("{}: {}", self.name, finding.evidence),
            ..finding.clone()
        })
    }

    /// What stands between the pod and room that this node has.
    fn hindrance(&self, request: &Request) -> Option<Finding> {
        let fits = |capacity: FreeCapacity| !capacity.fits(request).is_empty();
        let is_grave = |finding: &Finding| {
            finding.severity == Severity::Error
                || [
                    cause::GPU_ISOLATED_BY_ADMIN.id,
                    cause::MIG_MODE_NOT_OFFERED.id,
                    cause::DRIVER_BEING_INSTALLED.id,
                    cause::ANOTHER_DEVICE_PLUGIN.id,
                ]
                .contains(&&*finding.cause)
        };
        match &self.barrier {
            Some(barrier) => fits(self.as_offered()).then(|| {
                cause::GPU_NODE_EXCLUDED.found(format!("{} has room, but {barrier}", self.name))
            }),
            None if !fits(self.as_offered()) => self
                .blame(is_grave)
                .filter(|_| self.devices.is_empty() || fits(self.if_all_were_offered())),
            None if !request.parts.is_empty() && !self.takes_shares => {
                let causes = [cause::SHARING_UNAVAILABLE.id, cause::SHARING_NOT_SELECTED.id];
                self.blame(|finding| causes.contains(&&*finding.cause))
            }
            None => None,
        }
    }
}

/// Nothing where a node has the GPUs for it, so that the cause lies elsewhere.
pub fn unplaced(request: &Request, nodes: &[Candidate]) -> Vec<Finding> {
    if nodes.is_empty() {
        return vec![cause::NO_GPU_NODES.found("no node has a GpuNode")];
    }
    let fits = |capacity: FreeCapacity| !capacity.fits(request).is_empty();
    let open = Vec::from_iter(nodes.iter().filter(|node| node.barrier.is_none()));
    if open
        .iter()
        .any(|node| fits(node.as_offered()) && (node.takes_shares || request.parts.is_empty()))
    {
        return Vec::new();
    }
    let mut findings = Vec::new();
    for finding in nodes.iter().filter_map(|node| node.hindrance(request)) {
        if findings.iter().all(|known: &Finding| known.cause != finding.cause) {
            findings.push(finding);
        }
    }
    // A node that is meant for others is the weaker reason.
    findings.sort_by_key(|finding| finding.cause == cause::GPU_NODE_EXCLUDED.id);
    let full = Vec::from_iter(
        open.iter()
            .copied()
            .filter(|node| fits(node.if_emptied()) && !fits(node.if_all_were_offered())),
    );
    if !full.is_empty() {
        findings.push(crowded(request, &full));
    }
    if findings.is_empty() {
        findings.push(
            match nodes.iter().find_map(|node| {
                Some((node, node.barrier.as_ref().filter(|_| fits(node.if_emptied()))?))
            }) {
                Some((node, barrier)) => cause::GPU_NODE_EXCLUDED
                    .found(format!("{} could hold it, but {barrier}", node.name)),
                None => cause::REQUEST_FITS_NO_NODE.found(format!(
                    "none of the {} GPU node(s) has cards that could hold it",
                    nodes.len()
                )),
            },
        );
    }
    findings
}

fn crowded(request: &Request, nodes: &[&Candidate]) -> Finding {
    let owners = nodes.iter().flat_map(|node| &node.allocations).map(|it| &it.owner);
    let holders = Vec::from_iter(BTreeSet::from_iter(
        owners.map(|owner| format!("{}/{}", owner.namespace, owner.pod)),
    ));
    let more = holders.len().saturating_sub(MAX_NAMED);
    let mut names = holders[..holders.len() - more].join(", ");
    names.extend((more > 0).then(|| format!(" and {more} more")));
    let capacities = Vec::from_iter(nodes.iter().map(|node| node.as_offered()));
    let cards = capacities.iter().flat_map(|capacity| &capacity.devices);
    // Memory that only replicas or MIG instances could use is no room for a share.
    let cards = cards.filter(|card| request.whole > 0 || card.free_compute > 0);
    let (free, largest) = (
        cards.clone().map(|card| card.free.0).sum::<u64>(),
        cards.clone().map(|card| card.free.0).max().unwrap_or(0),
    );
    let size = cards.map(|card| card.size).min().unwrap_or_default();
    let asked = request
        .parts
        .iter()
        .map(|part| part.share.memory.on_card_of(size).0 * u64::from(part.share.cards))
        .sum::<u64>()
        + u64::from(request.whole) * size.0;
    if free > 0 && free >= asked && (request.whole > 0 || largest < asked) {
        cause::ROOM_ONLY_ACROSS_CARDS.found(format!("it asks for {asked} MiB; {free} are free in all, and at most {largest} on one card. The rest is held by {names}"))
    } else {
        cause::ALL_GPUS_IN_USE.found(format!("the cards that it could use are held by {names}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{shares, t4s};

    fn node(free: &[u64]) -> Candidate {
        let cards = t4s(&vec![1000; free.len()]).into_iter().zip(free);
        Candidate {
            devices: cards
                .map(|(card, free)| Device { foreign: Mib(1000 - free), ..card })
                .collect(),
            takes_shares: true,
            ..Candidate::default()
        }
    }

    #[test]
    fn tells_the_reasons_apart() {
        let tainted = Candidate { barrier: Some("a taint".into()), ..node(&[1000]) };
        let broken =
            Candidate { findings: vec![cause::DRIVER_NOT_INSTALLED.found("")], ..node(&[]) };
        let mut isolated =
            Candidate { findings: vec![cause::UNCORRECTABLE_ECC.found("")], ..node(&[1000, 0]) };
        isolated.devices[0].is_offered = false;
        for (nodes, mib, wanted) in [
            (vec![], 600, "no-gpu-nodes"),
            (vec![node(&[100, 0])], 600, "all-gpus-in-use"),
            (vec![node(&[400, 400])], 600, "room-only-across-cards"),
            (vec![node(&[1000, 1000])], 1001, "request-fits-no-node"),
            (vec![tainted.clone(), node(&[0])], 600, "gpu-node-excluded all-gpus-in-use"),
            (vec![tainted.clone(), broken], 600, "driver-not-installed gpu-node-excluded"),
            (vec![isolated], 600, "uncorrectable-ecc"),
            (vec![tainted, node(&[600])], 600, ""),
        ] {
            assert_eq!(
                Vec::from_iter(
                    unplaced(&shares(&[mib]), &nodes).into_iter().map(|finding| finding.cause)
                )
                .join(" "),
                wanted
            );
        }
    }
}
