//! The Node's count of whole cards, by which any scheduler may bind a pod at any time.
//!
//! The kubelet fails a pod for which it has no healthy device. So a share gets an idle card only once
//! the count has been without that card for a while, and a whole-GPU pod that comes first keeps it.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use crate::model::{allocation::Allocation, id::Uuid};

/// The time for a scheduler to see a lowered count, and for the agent to see what it bound before that.
const SETTLE: Duration = Duration::from_millis(400);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct WholeCount {
    current: u32,
    /// Earlier counts that were higher, each with the time until which a scheduler may go by it.
    fading: Vec<(u32, Instant)>,
}

impl WholeCount {
    /// Takes the count as the Node has it now. Tells whether that was news.
    pub fn observe(&mut self, count: u32, now: Instant) -> bool {
        let before = self.believed();
        self.fading.retain(|&(_, until)| until > now);
        self.fading.extend((count < self.current).then_some((self.current, now + SETTLE)));
        self.current = count;
        self.believed() != before
    }

    /// When [`Self::observe`] is next due, though the Node does not change.
    pub fn next_change(&self) -> Option<Instant> {
        self.fading.first().map(|&(_, until)| until)
    }

    /// The most whole-GPU pods that a scheduler may think that the node has room for.
    pub fn believed(&self) -> u32 {
        self.fading.iter().map(|&(count, _)| count).fold(self.current, u32::max)
    }

    /// Keeps of `shares` those that stand and those that leave enough whole cards, pod by pod. Also
    /// gives the cards that the rest wait for. `units` is what the kubelet counts each card as.
    pub(super) fn grant(
        &self,
        units: &[(Uuid, u32)],
        recorded: &[Allocation],
        shares: &[Allocation],
    ) -> (Vec<Allocation>, BTreeSet<Uuid>) {
        let (mut granted, new): (Vec<_>, Vec<_>) =
            shares.iter().cloned().partition(|share| recorded.contains(share));
        let units_beside = |shares: &[Allocation]| -> u32 {
            let shared = BTreeSet::from_iter(shares.iter().map(|share| &share.card));
            units.iter().filter(|(card, _)| !shared.contains(card)).map(|(_, units)| units).sum()
        };
        for pod in new.chunk_by(|a, b| a.source == b.source) {
            let with_it = [&granted, pod].concat();
            if units_beside(&with_it) >= self.believed().min(units_beside(&granted)) {
                granted = with_it;
            }
        }
        let is_in = |all: &[Allocation], card: &Uuid| all.iter().any(|it| it.card == *card);
        let awaited = units
            .iter()
            .filter(|(card, units)| *units > 0 && is_in(shares, card) && !is_in(&granted, card));
        let awaited = awaited.map(|(card, _)| card.clone()).collect();
        (granted, awaited)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{hear, pod_request, ready_node, shares},
        request::Request,
    };

    #[test]
    fn a_share_gets_an_idle_card_once_no_scheduler_counts_on_it() {
        for (has_whole_pod, is_granted) in [(false, true), (true, false)] {
            let (mut node, now) = (ready_node(1), Instant::now());
            let mut pods = vec![pod_request("share", shares(&[1]))];
            node.observed.count.observe(1, now);
            hear(&mut node, &pods);
            assert_eq!(
                (node.plan.awaited_cards.len(), node.plan.advertised[0].is_healthy),
                (1, true)
            );

            node.observed.count.observe(0, now);
            hear(&mut node, &pods);
            assert!(!node.checkpoint.is_shared("GPU-0"));
            let whole = pod_request("whole", Request { whole: 1, ..Request::default() });
            pods.extend(has_whole_pod.then_some(whole));
            hear(&mut node, &pods);
            assert!(node.observed.count.observe(0, now + SETTLE));
            node.replan();
            assert_eq!(
                (node.checkpoint.is_shared("GPU-0"), node.plan.awaited_cards.len()),
                (is_granted, 0)
            );
        }
    }
}
