//! Plans what the operator does next, from how the nodes stand and within the budget.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    repair::{self, FaultyGpu, MaintenanceSlot, Need},
    rollout::{self, DriverState, Rollout, Step},
};
use crate::{
    driver::installer::{Installation, Phase, Recipe},
    model::{
        id::{PodUid, Uuid},
        policy::Policy,
    },
    node::status::{NodeSpec, NodeStatus},
};

/// What the watches tell of the nodes, so that a cluster at rest costs no request.
#[derive(Debug, Clone, Default)]
pub struct ClusterState {
    nodes: BTreeMap<String, NodeSummary>,
    gpu_nodes: BTreeMap<String, GpuNodeSummary>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeSummary {
    pub is_tainted: bool,
    pub is_up: bool,
    /// The recipe in its driver label.
    pub assigned: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
struct GpuNodeSummary {
    /// Absent while its agent is of a release that tells none.
    installation: Option<Installation>,
    ordered: Option<String>,
    pool: Option<String>,
    generation: Option<i64>,
    has_pods: bool,
    /// Kept only where it has a fault, an overrun, or a MIG layout to come.
    troubled: Option<Box<TroubledNode>>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct TroubledNode {
    pub spec: NodeSpec,
    pub status: NodeStatus,
    /// Orders are written only over this version of the `GpuNode`.
    pub resource_version: Option<String>,
}

/// The policy as it was read, with the slots in its status.
pub struct Rules<'a> {
    pub policy: &'a Policy,
    pub generation: Option<i64>,
    pub slots: &'a [MaintenanceSlot],
    /// False while the drivers' DaemonSets cannot be made.
    pub may_change_drivers: bool,
}

/// It is carried out in the order of its fields.
#[derive(Debug, Default)]
pub struct Plan {
    /// The recipes that need a DaemonSet, by id.
    pub recipes: BTreeMap<String, Recipe>,
    /// Nodes whose taints and orders are taken back, before their slots are.
    pub restored: Vec<String>,
    /// A node is disturbed only once its slot has been stored, and so in a later plan.
    pub slots: Vec<MaintenanceSlot>,
    /// The nodes whose slots are new, and what for.
    pub started: Vec<(String, Need)>,
    pub actions: Vec<(String, NodeAction)>,
    pub progress: Progress,
}

#[derive(Debug, PartialEq)]
pub enum NodeAction {
    Repair(Need, MaintenanceSlot),
    EvictOverruns(Vec<PodUid>),
    /// Their owners have asked for it, so it needs no slot.
    EvictFromFaultyCards(Vec<PodUid>),
    Driver(Step),
}

/// What the policy's conditions are made from.
#[derive(Debug, Default)]
pub struct Progress {
    pub drivers: BTreeMap<String, DriverState>,
    pub rollout: Rollout,
    /// Nodes whose agents have not applied this generation of the policy.
    pub unaware: BTreeSet<String>,
    pub is_at_rest: bool,
}

/// Tells whether that changed anything.
fn set<T: PartialEq>(all: &mut BTreeMap<String, T>, name: &str, new: Option<T>) -> bool {
    let old = match new {
        Some(new) => all.insert(name.into(), new),
        None => all.remove(name),
    };
    old.as_ref() != all.get(name)
}

impl ClusterState {
    pub fn set_node(&mut self, name: &str, node: Option<NodeSummary>) -> bool {
        set(&mut self.nodes, name, node)
    }

    pub fn set_gpu_node(
        &mut self,
        name: &str,
        node: Option<(&NodeSpec, &NodeStatus, Option<String>)>,
    ) -> bool {
        let summary = node.map(|(spec, status, resource_version)| {
            let is_troubled = !faulty_gpus(spec, status).is_empty()
                || !status.overruns.is_empty()
                || status.cards.iter().any(|card| card.reshaping);
            let whole =
                || TroubledNode { spec: spec.clone(), status: status.clone(), resource_version };
            GpuNodeSummary {
                installation: status.installation.clone(),
                ordered: spec.driver.clone(),
                pool: status.pool.clone(),
                generation: status.policy_generation,
                has_pods: spec.driver.is_some() && !status.allocations.is_empty(),
                troubled: is_troubled.then(whole).map(Box::new),
            }
        });
        set(&mut self.gpu_nodes, name, summary)
    }

    pub fn troubled(&self, name: &str) -> Option<&TroubledNode> {
        self.gpu_nodes.get(name)?.troubled.as_deref()
    }

    /// `now` is in seconds since 1970.
    pub fn plan(&self, rules: &Rules<'_>, now: u64) -> Plan {
        let (before, settings) = (rules.slots, &rules.policy.nodes);
        let (mut progress, recipes) = self.drivers(rules);
        let troubled = self
            .gpu_nodes
            .iter()
            .filter_map(|(name, node)| Some((name, node.troubled.as_deref()?)));
        let mut repairs = BTreeMap::from_iter(troubled.clone().filter_map(|(name, node)| {
            let allowed = rules.policy.for_pool(node.status.pool.as_deref()).health.remediation;
            Some((name.clone(), repair::need(&faulty_gpus(&node.spec, &node.status), allowed)?))
        }));
        // A layout that cannot be made would keep its slot for ever, so layouts give way to repairs.
        let has_slot = |name: &String| rules.slots.iter().any(|slot| slot.node == *name);
        let is_repair_waiting =
            repairs.iter().any(|(name, need)| *need != Need::Outcome && !has_slot(name));
        for (name, node) in troubled.clone() {
            let may_drain =
                rules.policy.for_pool(node.status.pool.as_deref()).offering.mig.may_drain();
            let may_go_on =
                |need: &Need| !is_repair_waiting || (has_slot(name) && *need != Need::Outcome);
            if let Some(need) = reshaping(&node.status).filter(|need| may_drain && may_go_on(need))
            {
                repairs.entry(name.clone()).or_insert(need);
            }
        }
        // A repair needs a driver, so a change that has begun goes first. One that has not, waits.
        for (name, driver) in progress.drivers.iter_mut() {
            driver.is_up &= !repairs.contains_key(name);
            if matches!(driver.installation.phase, Phase::Draining | Phase::Installing) {
                repairs.remove(name);
            }
        }
        progress.rollout = rollout::plan(&progress.drivers, before, now);
        let steps = &mut progress.rollout.steps;
        steps.retain(|_, step| rules.may_change_drivers || *step == Step::Wait);

        let needs = steps.iter().map(|(name, step)| (name.clone(), step.need()));
        let needs = BTreeMap::from_iter(needs.chain(repairs.clone()));
        let limit = rules.policy.max_unavailable.as_deref().unwrap_or("10%");
        let slots = repair::slots(before, &needs, repair::budget(limit, self.gpu_nodes.len()), now);
        let has =
            |slots: &[MaintenanceSlot], node: &str| slots.iter().any(|slot| slot.node == node);
        let (held, new): (Vec<_>, Vec<_>) =
            slots.iter().cloned().partition(|slot| has(before, &slot.node));

        let tainted = self.nodes.iter().filter(|(_, node)| node.is_tainted).map(|(name, _)| name);
        let restored = before.iter().map(|slot| &slot.node).chain(tainted.clone());
        let restored = restored
            .filter(|name| !(has(&slots, name) && repairs.contains_key(*name)))
            .cloned()
            .collect();
        let repairing = held.iter().filter_map(|slot| {
            Some((
                slot.node.clone(),
                NodeAction::Repair(repairs.get(&slot.node)?.clone(), slot.clone()),
            ))
        });
        let willing = troubled.clone().filter(|(_, node)| !node.status.fault_evictions.is_empty());
        let willing = willing.map(|(name, node)| {
            (name.clone(), NodeAction::EvictFromFaultyCards(node.status.fault_evictions.clone()))
        });
        let evicting = troubled
            .filter(|(_, node)| settings.sharing.evict_overruns && !node.status.overruns.is_empty())
            .map(|(name, node)| {
                (name.clone(), NodeAction::EvictOverruns(node.status.overruns.clone()))
            });
        let changing =
            steps.iter().filter(|(name, step)| step.need() != Need::Driver || has(&held, name));
        let changing =
            changing.map(|(name, step)| (name.clone(), NodeAction::Driver(step.clone())));
        let actions = Vec::from_iter(repairing.chain(willing).chain(evicting).chain(changing));

        progress.is_at_rest = needs.is_empty() && actions.is_empty() && tainted.count() == 0;
        let started =
            new.into_iter().map(|slot| (slot.node.clone(), needs[&slot.node].clone())).collect();
        Plan { recipes, restored, slots, started, actions, progress }
    }

    fn drivers(&self, rules: &Rules<'_>) -> (Progress, BTreeMap<String, Recipe>) {
        let (mut progress, mut recipes, mut ids) =
            (Progress::default(), BTreeMap::new(), BTreeMap::new());
        for (name, node) in &self.gpu_nodes {
            let NodeSummary { is_up, assigned, .. } =
                self.nodes.get(name).cloned().unwrap_or_default();
            // Until its agent has applied the policy, the node's pool may be another.
            let is_aware = node.generation == rules.generation;
            let wanted = node.installation.as_ref().filter(|_| is_aware).and_then(
                |Installation { platform, .. }| {
                    let id = ids.entry((&node.pool, platform)).or_insert_with(|| {
                        let driver = rules.policy.for_pool(node.pool.as_deref()).driver;
                        let recipe =
                            Recipe::new(&driver, platform).ok().filter(|_| driver.enabled)?;
                        let id = recipe.id();
                        recipes.insert(id.clone(), recipe);
                        Some(id)
                    });
                    id.clone()
                },
            );
            let GpuNodeSummary { has_pods, .. } = *node;
            let (installation, ordered) =
                (node.installation.clone().unwrap_or_default(), node.ordered.clone());
            let driver = DriverState { installation, wanted, ordered, assigned, has_pods, is_up };
            progress.drivers.insert(name.clone(), driver);
            progress.unaware.extend((!is_aware).then(|| name.clone()));
        }
        (progress, recipes)
    }
}

/// The agent reshapes an idle card by itself. A node keeps its slot until that is done, so a layout that fails stops the rest.
fn reshaping(status: &NodeStatus) -> Option<Need> {
    let mut cards = status
        .cards
        .iter()
        .filter(|card| card.reshaping && card.fault.is_none())
        .map(|card| &card.uuid)
        .peekable();
    cards.peek()?;
    let held = Vec::from_iter(
        cards.filter(|card| status.allocations.iter().any(|it| it.card == **card)).cloned(),
    );
    Some(if held.is_empty() { Need::Outcome } else { Need::Evict(held) })
}

fn faulty_gpus<'a>(spec: &'a NodeSpec, status: &'a NodeStatus) -> Vec<FaultyGpu<'a>> {
    let has_pods = |card: &Uuid| status.allocations.iter().any(|it| it.card == *card);
    let faulty = status.cards.iter().filter(|card| !card.excluded).filter_map(|card| {
        Some(FaultyGpu {
            card: &card.uuid,
            fault: card.fault.as_ref()?,
            has_pods: has_pods(&card.uuid),
            busy_peers: card.reset_with.iter().filter(|peer| has_pods(peer)).collect(),
            order: spec.orders.get(&card.uuid),
        })
    });
    faulty.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::ready_node,
        health::{RepairAction, Symptom},
        model::{cause, policy::Remediation},
    };

    fn two_faulty_nodes() -> ClusterState {
        let (mut cluster, mut node) = (ClusterState::default(), ready_node(1));
        let symptom = Symptom::new(cause::GPU_FALLEN_OFF_BUS.found("seen"), RepairAction::Reboot);
        node.checkpoint.health.suffer(&"GPU-0".into(), symptom, 0);
        node.replan();
        for name in ["a", "b"] {
            cluster.set_gpu_node(name, Some((&NodeSpec::default(), &node.plan.status, None)));
        }
        cluster
    }

    fn plan(cluster: &ClusterState, remediation: Remediation, slots: &[MaintenanceSlot]) -> Plan {
        let mut policy = Policy::default();
        policy.nodes.health.remediation = remediation;
        cluster
            .plan(&Rules { policy: &policy, generation: None, slots, may_change_drivers: true }, 0)
    }

    #[test]
    fn a_node_is_disturbed_only_once_its_slot_is_stored() {
        let cluster = two_faulty_nodes();
        assert!(plan(&cluster, Remediation::Isolate, &[]).progress.is_at_rest);
        let first = plan(&cluster, Remediation::Reboot, &[]);
        assert_eq!((first.slots.len(), first.started.len(), first.actions.len()), (1, 1, 0));
        let second = plan(&cluster, Remediation::Reboot, &first.slots);
        assert!(
            matches!(&second.actions[..], [(node, NodeAction::Repair(Need::Reboot(..), _))] if node == "a")
        );
    }

    #[test]
    fn a_node_is_restored_when_its_slot_ends() {
        let mut cluster = two_faulty_nodes();
        let slots = plan(&cluster, Remediation::Reboot, &[]).slots;
        cluster.set_gpu_node("a", Some((&NodeSpec::default(), &ready_node(1).plan.status, None)));
        let next = plan(&cluster, Remediation::Reboot, &slots);
        assert_eq!((next.restored, &*next.slots[0].node), (vec!["a".to_owned()], "b"));
    }

    #[test]
    fn a_layout_that_is_stuck_gives_its_slot_to_a_repair() {
        let (mut cluster, mut status) = (two_faulty_nodes(), ready_node(1).plan.status);
        status.cards[0].reshaping = true;
        cluster.set_gpu_node("a", Some((&NodeSpec::default(), &status, None)));
        let slots = [MaintenanceSlot { node: "a".into(), since: 0 }];
        let holder = |remediation| {
            let mut policy = Policy::default();
            (policy.nodes.health.remediation, policy.nodes.offering.mig.follow_label) =
                (remediation, true);
            let rules = Rules {
                policy: &policy,
                generation: None,
                slots: &slots,
                may_change_drivers: true,
            };
            cluster.plan(&rules, 0).slots.remove(0).node
        };
        assert_eq!([Remediation::Isolate, Remediation::Reboot].map(holder), ["a", "b"]);
    }
}
