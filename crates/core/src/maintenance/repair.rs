//! What a node with faults needs next, and which nodes get the maintenance slots.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use crate::{
    health::{Action, Fault, Order, RepairAction, Stage},
    model::{id::Uuid, policy::Remediation},
};

/// After this many seconds, a repair that makes no progress gives way to the next node.
pub(crate) const PATIENCE: u64 = 900;

/// Cards are named by UUID.
#[derive(Debug, Clone, PartialEq)]
pub enum Need {
    Evict(Vec<Uuid>),
    Reset(Uuid, Order),
    /// The node is rebooted once it is tainted and drained.
    Reboot(Uuid, Order),
    /// It has been told to reboot, and is not back.
    Down,
    /// It is to let go of its driver, for another.
    Driver,
    /// A repair or a new driver is under way, or being proven.
    Outcome,
}

/// One node's part of the budget.
#[derive(Debug, Clone, PartialEq)]
pub struct MaintenanceSlot {
    pub node: String,
    /// The slot's start, in seconds since 1970.
    pub since: u64,
}

pub struct FaultyGpu<'a> {
    pub card: &'a Uuid,
    pub fault: &'a Fault,
    pub has_pods: bool,
    /// The cards that its reset would take along, and that have pods.
    pub busy_peers: Vec<&'a Uuid>,
    pub order: Option<&'a Order>,
}

impl FaultyGpu<'_> {
    /// The cards whose pods must go before its repair.
    fn occupied(&self, allowed: Remediation) -> Vec<Uuid> {
        let is_reset = self.fault.action(allowed) == Some(Action::Reset);
        let peers = self.busy_peers.iter().copied().filter(|_| is_reset);
        self.has_pods.then_some(self.card).into_iter().chain(peers).cloned().collect()
    }

    fn is_going_down(&self) -> bool {
        let is_told = |order: &Order| order.action == Action::Reboot && self.fault.is_due(order);
        self.fault.stage == Stage::Rebooting || self.order.is_some_and(is_told)
    }
}

impl Need {
    pub fn wants_taint(&self) -> bool {
        matches!(self, Self::Reboot(..) | Self::Down)
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Evict(cards) => write!(
                f,
                "evicting the pods of {}, as their disruption budgets allow",
                cards.join(", ")
            ),
            Self::Reset(card, _) => write!(f, "{card} is free to be reset"),
            Self::Reboot(card, _) => write!(
                f,
                "draining the node, as disruption budgets allow, since {card} needs a reboot"
            ),
            Self::Driver => write!(
                f,
                "evicting its GPU pods, as their disruption budgets allow, to change its driver"
            ),
            Self::Down | Self::Outcome => write!(f, "waiting for a cure to be proven"),
        }
    }
}

pub fn need(faulty: &[FaultyGpu], allowed: Remediation) -> Option<Need> {
    if allowed == Remediation::Isolate {
        return None;
    }
    if allowed == Remediation::Reboot && faulty.iter().any(FaultyGpu::is_going_down) {
        return Some(Need::Down);
    }
    let untreated = faulty
        .iter()
        .filter(|gpu| gpu.fault.stage == Stage::Isolated && gpu.fault.repair != RepairAction::Wait);
    let due = |action| {
        let mut due = untreated.clone().filter(|gpu| gpu.fault.action(allowed) == Some(action));
        let gpu = due.find(|gpu| action == Action::Reboot || gpu.occupied(allowed).is_empty())?;
        Some((gpu.card.clone(), gpu.fault.order(action)))
    };
    let occupied = BTreeSet::from_iter(untreated.clone().flat_map(|gpu| gpu.occupied(allowed)));
    if let Some((card, order)) = due(Action::Reboot) {
        Some(Need::Reboot(card, order))
    } else if let Some((card, order)) = due(Action::Reset) {
        Some(Need::Reset(card, order))
    } else if !occupied.is_empty() {
        Some(Need::Evict(occupied.into_iter().collect()))
    } else {
        faulty.iter().any(|gpu| gpu.fault.stage != Stage::Isolated).then_some(Need::Outcome)
    }
}

/// Never less than one, or a small cluster could not heal.
pub fn budget(max_unavailable: &str, nodes: usize) -> usize {
    let count = match max_unavailable.strip_suffix('%') {
        Some(percent) => percent.parse().map(|percent: usize| nodes.saturating_mul(percent) / 100),
        None => max_unavailable.parse(),
    };
    count.unwrap_or(1).max(1)
}

/// A slot ends with its node's need, whatever the budget. A node that is down, or not yet proven,
/// keeps it however long that takes, so that reboots which break nodes stop after the first few.
pub fn slots(
    current: &[MaintenanceSlot],
    needs: &BTreeMap<String, Need>,
    budget: usize,
    now: u64,
) -> Vec<MaintenanceSlot> {
    let mut slots = current.to_vec();
    slots.retain(|slot| needs.contains_key(&slot.node));
    let is_waiting = |(node, need): &(&String, &Need)| {
        **need != Need::Outcome && current.iter().all(|slot| slot.node != **node)
    };
    let mut waiting = Vec::from_iter(needs.iter().filter(is_waiting).map(|(node, _)| node.clone()));
    let capacity = budget.saturating_sub(slots.len()).min(waiting.len());
    let admitted = Vec::from_iter(waiting.drain(..capacity));
    for slot in &mut slots {
        if now > slot.since + PATIENCE
            && !matches!(needs[&slot.node], Need::Down | Need::Outcome)
            && !waiting.is_empty()
        {
            // Round and round by name, so that each gets its chance.
            let next = waiting.iter().position(|node| *node > slot.node).unwrap_or(0);
            *slot = MaintenanceSlot { node: waiting.remove(next), since: now };
        }
    }
    slots.extend(admitted.into_iter().map(|node| MaintenanceSlot { node, since: now }));
    slots
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    fn need_of(
        repair: RepairAction,
        failed_tries: u32,
        has_pods: bool,
        allowed: Remediation,
    ) -> String {
        let (cause, evidence, stage) = (String::new(), String::new(), Stage::Isolated);
        let fault = Fault {
            id: 1,
            cause,
            evidence,
            repair,
            by_driver: false,
            stage,
            failed_tries,
            hindered_tries: 0,
        };
        let need = need(
            &[FaultyGpu {
                card: &Uuid::from("a"),
                fault: &fault,
                has_pods,
                busy_peers: Vec::new(),
                order: None,
            }],
            allowed,
        );
        need.map_or("nothing".into(), |need| format!("{need:?}").split('(').take(1).collect())
    }

    #[test]
    fn goes_no_further_than_the_policy_allows() {
        let levels =
            [Remediation::Isolate, Remediation::Evict, Remediation::Reset, Remediation::Reboot];
        for (repair, tries, has_pods, wanted) in [
            (RepairAction::Wait, 0, true, "nothing nothing nothing nothing"),
            (RepairAction::Reset, 0, true, "nothing Evict Evict Evict"),
            (RepairAction::Reset, 0, false, "nothing nothing Reset Reset"),
            (RepairAction::Reset, 1, false, "nothing nothing Reset Reboot"),
            (RepairAction::Reboot, 0, true, "nothing Evict Evict Reboot"),
            (RepairAction::Replace, 2, true, "nothing Evict Evict Evict"),
            (RepairAction::Replace, 2, false, "nothing nothing nothing nothing"),
        ] {
            assert_eq!(
                levels.map(|level| need_of(repair, tries, has_pods, level)).join(" "),
                wanted
            );
        }
    }

    #[test]
    fn one_node_is_always_within_the_budget() {
        assert_eq!(
            [budget("10%", 1), budget("10%", 29), budget("0", 9), budget("3", 9)],
            [1, 2, 1, 3]
        );
    }

    #[test]
    fn a_stuck_drain_makes_way_and_a_node_that_is_down_does_not() {
        let after = |need: Need| {
            let others = ["a", "c"].map(|node| (node.to_owned(), Need::Evict(Vec::new())));
            let needs = others.into_iter().chain([("b".into(), need)]).collect();
            slots(&[MaintenanceSlot { node: "b".into(), since: 0 }], &needs, 1, PATIENCE + 1)
                .remove(0)
                .node
        };
        assert_eq!([after(Need::Evict(Vec::new())), after(Need::Down)], ["c", "b"]);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn turns_fill_the_budget_and_never_exceed_it(rounds: Vec<(u8, u16)>, budget in 1..4_usize) {
            let (mut current, mut now) = (Vec::new(), 0);
            for (needy, seconds) in rounds {
                let nodes = (0..8).filter(|node| needy >> node & 1 == 1);
                let needs = BTreeMap::from_iter(nodes.map(|node| (node.to_string(), Need::Evict(Vec::new()))));
                now += u64::from(seconds % 2000);
                current = slots(&current, &needs, budget, now);
                let holders = BTreeSet::from_iter(current.iter().map(|slot| &slot.node));
                prop_assert_eq!([holders.len(), current.len()], [budget.min(needs.len()); 2]);
            }
        }
    }
}
