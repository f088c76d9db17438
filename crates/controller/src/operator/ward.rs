//! What the watches tell of the nodes, so that a cluster at rest costs no request.

use std::collections::{BTreeMap, BTreeSet};

use gpuyard_api::{DRIVER_LABEL, REPAIR_TAINT, gpu_node::GpuNode, gpu_policy::GpuPolicy};
use gpuyard_core::{
    driver::installer::{Installation, Phase, Recipe},
    maintenance::{
        repair::{self, FaultyGpu, Need},
        rollout::{self, DriverState, Rollout},
    },
};
use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use kube::ResourceExt;

use super::{status, turns_of};

#[derive(Debug, Clone, Default)]
pub(crate) struct Ward {
    pub(crate) policy: Option<GpuPolicy>,
    nodes: BTreeMap<String, OfNode>,
    gpu_nodes: BTreeMap<String, OfGpuNode>,
}

#[derive(Debug, Clone, Default, PartialEq)]
struct OfNode {
    is_tainted: bool,
    is_up: bool,
    assigned: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
struct OfGpuNode {
    /// Absent while its agent is of a release that tells none.
    installation: Option<Installation>,
    ordered: Option<String>,
    pool: Option<String>,
    generation: Option<i64>,
    has_pods: bool,
    /// All of it, where it has a fault or an overrun.
    troubled: Option<Box<GpuNode>>,
}

/// All that is to be done, whoever's turn it is.
#[derive(Default)]
pub(super) struct Agenda {
    pub(super) members: BTreeMap<String, DriverState>,
    pub(super) repairs: BTreeMap<String, Need>,
    pub(super) rollout: Rollout,
    /// By id.
    pub(super) recipes: BTreeMap<String, Recipe>,
    /// Nodes whose agents have not applied this generation of the policy.
    pub(super) unaware: BTreeSet<String>,
    /// Why the DaemonSets cannot be made.
    pub(super) obstacle: Option<String>,
    pub(super) tainted: Vec<String>,
    pub(super) overruns: BTreeMap<String, Vec<String>>,
}

/// Tells whether that changed anything.
fn set<T: PartialEq + Clone>(all: &mut BTreeMap<String, T>, name: &str, new: Option<T>) -> bool {
    let old = match new.clone() {
        Some(new) => all.insert(name.into(), new),
        None => all.remove(name),
    };
    old != new
}

impl Ward {
    pub(crate) fn set_node(&mut self, name: &str, node: Option<&Node>) -> bool {
        let summary = |node: &Node| {
            let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
            let mut conditions =
                node.status.iter().flat_map(|status| status.conditions.iter().flatten());
            OfNode {
                is_tainted: taints.any(|taint| taint.key == REPAIR_TAINT),
                is_up: conditions
                    .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
                assigned: node.labels().get(DRIVER_LABEL).cloned(),
            }
        };
        set(&mut self.nodes, name, node.map(summary))
    }

    pub(crate) fn set_gpu_node(&mut self, name: &str, node: Option<&GpuNode>) -> bool {
        let summary = |node: &GpuNode| {
            let status = node.status.as_ref()?;
            let is_troubled = !patients(node).is_empty() || !status.overruns.is_empty();
            Some(OfGpuNode {
                installation: status.installation.clone(),
                ordered: node.spec.driver.clone(),
                pool: status.pool.clone(),
                generation: status.policy_generation,
                has_pods: node.spec.driver.is_some() && !status.grants.is_empty(),
                troubled: is_troubled.then(|| node.clone().into()),
            })
        };
        set(&mut self.gpu_nodes, name, node.and_then(summary))
    }

    pub(super) fn troubled(&self, name: &str) -> Option<&GpuNode> {
        self.gpu_nodes.get(name)?.troubled.as_deref()
    }

    pub(super) fn agenda(&self, policy: &GpuPolicy) -> Agenda {
        let (mut agenda, mut ids) = (Agenda::default(), BTreeMap::new());
        for (name, node) in &self.gpu_nodes {
            let OfNode { is_up, assigned, .. } = self.nodes.get(name).cloned().unwrap_or_default();
            // Until then, its pool may be another.
            let is_aware = node.generation == policy.metadata.generation;
            let wanted = node.installation.as_ref().filter(|_| is_aware).and_then(
                |Installation { platform, .. }| {
                    let id = ids.entry((&node.pool, platform)).or_insert_with(|| {
                        let driver = Some(policy.spec.for_pool(node.pool.as_deref()).driver)
                            .filter(|driver| driver.enabled)?;
                        let recipe = Recipe::new(&driver, platform).ok()?;
                        let id = recipe.id();
                        agenda.recipes.insert(id.clone(), recipe);
                        Some(id)
                    });
                    id.clone()
                },
            );
            let installation = node.installation.clone().unwrap_or_default();
            let member = DriverState {
                installation,
                wanted,
                ordered: node.ordered.clone(),
                assigned,
                has_pods: node.has_pods,
                is_up,
            };
            agenda.members.insert(name.clone(), member);
            agenda.unaware.extend((!is_aware).then(|| name.clone()));
            if let Some(node) = &node.troubled {
                let overruns = node
                    .status
                    .iter()
                    .flat_map(|status| status.overruns.clone())
                    .filter(|_| policy.spec.sharing.evict_overruns);
                agenda.overruns.extend(
                    Some((name.clone(), Vec::from_iter(overruns)))
                        .filter(|(_, uids)| !uids.is_empty()),
                );
                agenda.repairs.extend(
                    repair::need(&patients(node), policy.spec.health.remediation)
                        .map(|need| (name.clone(), need)),
                );
            }
        }
        // A cure needs a driver, so a change that has begun goes first. One that has not, waits.
        agenda.repairs.retain(|name, _| {
            let Some(member) = agenda.members.get_mut(name) else { return true };
            member.is_up = false;
            !matches!(member.installation.phase, Phase::Draining | Phase::Installing)
        });
        agenda.rollout = rollout::plan(
            &agenda.members,
            turns_of(policy),
            Timestamp::now().as_second().unsigned_abs(),
        );
        agenda.tainted = self
            .nodes
            .iter()
            .filter(|(_, node)| node.is_tainted)
            .map(|(name, _)| name.clone())
            .collect();
        agenda
    }
}

impl Agenda {
    pub(super) fn calls_for_a_pass(&self, policy: &GpuPolicy) -> bool {
        let is_at_rest = self.repairs.is_empty()
            && self.rollout.steps.is_empty()
            && self.tainted.is_empty()
            && self.overruns.is_empty();
        !is_at_rest || policy.status.as_ref() != Some(&status::of(policy, self))
    }
}

fn patients(node: &GpuNode) -> Vec<FaultyGpu<'_>> {
    let Some(status) = &node.status else { return Vec::new() };
    let has_pods = |card: &str| status.grants.iter().any(|grant| grant.card == card);
    let patients = status.cards.iter().filter(|card| !card.excluded).filter_map(|card| {
        Some(FaultyGpu {
            card: &card.uuid,
            fault: card.fault.as_ref()?,
            has_pods: has_pods(&card.uuid),
            busy_peers: card
                .reset_with
                .iter()
                .map(String::as_str)
                .filter(|peer| has_pods(peer))
                .collect(),
            order: node.spec.orders.get(&card.uuid),
        })
    });
    patients.collect()
}
