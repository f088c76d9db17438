//! A node's status for somebody who may see only one namespace.

use std::collections::BTreeMap;

use super::status::NodeStatus;
use crate::model::{
    allocation::{Owner, Source},
    cause,
};

/// The namespace of the pods that have been hidden. No real one has this name.
pub const HIDDEN: &str = "(other)";

impl NodeStatus {
    /// What is free stays right. Evidence goes, since it can name a pod or a process.
    pub fn redact(&mut self, node: &str, namespace: &str) {
        let mut numbers = BTreeMap::new();
        for owner in self
            .allocations
            .iter_mut()
            .map(|it| &mut it.owner)
            .filter(|it| it.namespace != namespace)
        {
            let (Owner { namespace, pod, .. }, next) = (std::mem::take(owner), numbers.len());
            let number = numbers.entry((namespace, pod)).or_insert(next);
            (owner.namespace, owner.pod) = (HIDDEN.into(), format!("{node}-{number}"));
        }
        for allocation in self.allocations.iter_mut().filter(|it| it.owner.namespace == HIDDEN) {
            if let Source::Claim(claimed) = &mut allocation.source {
                (claimed.name, claimed.requests) = Default::default();
            }
        }
        let meaning = |id: &str| cause::by_id(id).map_or(id, |cause| cause.meaning).to_owned();
        for finding in &mut self.findings {
            finding.evidence = meaning(&finding.cause);
        }
        for fault in self.cards.iter_mut().filter_map(|card| card.fault.as_mut()) {
            fault.evidence = meaning(&fault.cause);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        diagnosis::why::{Candidate, unplaced},
        fixtures::{hear, pod_request, ready_node, shares},
        model::cause,
    };

    #[test]
    fn other_teams_pods_take_their_room_and_have_no_name() {
        let mut node = ready_node(1);
        hear(&mut node, &["secret-a", "secret-b"].map(|name| pod_request(name, shares(&[40_000]))));
        let mut status = node.plan.status;
        status.findings = vec![cause::SHARE_OVERRUN.found("default/secret-a holds too much")];
        status.redact("n", "mine");
        let shown = format!("{:?}", status.findings);
        let why = unplaced(&shares(&[2000]), &[Candidate { status, ..Candidate::default() }]);
        assert!(why[0].evidence.ends_with("held by 2 pod(s) of other namespaces"), "{why:?}");
        assert!(!shown.contains("secret"), "{shown}");
    }
}
