//! The next step for each node on its way to the policy's driver.
//!
//! The controller *orders* a recipe; the agent stops offering and, once its GPU pods are evicted, lets go
//! of the driver; the controller *assigns* the recipe, which swaps the node's driver pod; the agent
//! proves the new driver and offers again. Each step follows from what stands, so any can be repeated.

use std::collections::BTreeMap;

use super::repair::{MaintenanceSlot, Need, PATIENCE};
use crate::driver::installer::{Installation, NONE, Phase};

/// One node. Recipes are named by their ids.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct DriverState {
    pub installation: Installation,
    /// The policy's, where it allows one and has an image.
    pub wanted: Option<String>,
    pub ordered: Option<String>,
    pub assigned: Option<String>,
    pub has_pods: bool,
    /// Ready, and in need of no repair.
    pub is_up: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    /// Disturbs nothing, so it needs no slot.
    Order(Option<String>),
    Assign(Option<String>),
    /// This is the same as `Order`, for a node that works.
    Begin(String),
    Evict,
    /// The operator waits for the agent to hear of its order.
    Listen,
    /// The operator waits for the driver to come up and be proven, or for an admin.
    Wait,
}

#[derive(Debug, Default, PartialEq)]
pub struct Rollout {
    pub steps: BTreeMap<String, Step>,
    /// Nodes that need a change, and may not begin it yet.
    pub behind: Vec<String>,
    /// Nodes on which the policy's driver has failed.
    pub failed: Vec<String>,
}

impl Step {
    pub fn need(&self) -> Need {
        match self {
            Self::Begin(_) | Self::Evict | Self::Listen => Need::Driver,
            Self::Order(_) | Self::Assign(_) | Self::Wait => Need::Outcome,
        }
    }
}

impl DriverState {
    /// Nothing for a node that is none of ours.
    pub fn target(&self) -> Option<&str> {
        let Installation { phase, has_own, .. } = self.installation;
        match self.ordered.as_deref().or(self.assigned.as_deref()) {
            Some(current) if has_own && (self.wanted.is_some() || current == NONE) => Some(NONE),
            Some(current) => self.wanted.as_deref().or(Some(current)),
            None => self.wanted.as_deref().filter(|_| phase == Phase::Missing),
        }
    }

    fn is_on(&self, target: &str, phase: Phase) -> bool {
        self.installation.ordered.as_deref() == Some(target) && self.installation.phase == phase
    }

    fn step(&self, has_slot: bool) -> Option<Step> {
        let (target, Installation { phase, ordered: heard, running, .. }) =
            (self.target()?, &self.installation);
        let Some(ordered) = &self.ordered else {
            // Its GpuNode may have been made anew.
            return Some(Step::Order(self.assigned.clone().or(Some(target.into()))));
        };
        let assignment = Some(ordered.clone()).filter(|ordered| ordered != NONE);
        let is_out_of_service = matches!(phase, Phase::Installing | Phase::Failed)
            && (!self.has_pods || running.is_none());
        let has_let_go = heard.as_ref() == Some(ordered) && *phase != Phase::Draining;
        Some(match phase {
            _ if ordered != target
                && (is_out_of_service || self.assigned.as_deref() == Some(target)) =>
            {
                Step::Order(Some(target.into()))
            }
            _ if ordered != target => Step::Begin(target.into()),
            // Its slot has gone to another, so it serves on.
            _ if !has_let_go
                && !has_slot
                && running.is_some()
                && *running == self.assigned
                && self.assigned != assignment =>
            {
                Step::Order(self.assigned.clone())
            }
            _ if heard.as_ref() != Some(ordered) && running.is_none() => Step::Wait,
            _ if heard.as_ref() != Some(ordered) => {
                if has_slot {
                    Step::Listen
                } else {
                    Step::Wait
                }
            }
            Phase::Draining => Step::Evict,
            _ if self.assigned != assignment => Step::Assign(assignment),
            _ if ordered == NONE && running.is_none() => Step::Order(None),
            Phase::Ready => return None,
            _ => Step::Wait,
        })
    }
}

/// A recipe goes to one node alone until it is proven there, and to no more once it has failed.
pub fn plan(
    drivers: &BTreeMap<String, DriverState>,
    slots: &[MaintenanceSlot],
    now: u64,
) -> Rollout {
    #[derive(Default)]
    struct Record<'a> {
        is_proven: bool,
        has_failed: bool,
        canary: Option<&'a str>,
    }
    let has_slot = |name: &str| slots.iter().any(|slot| slot.node == name);
    let (mut rollout, mut records) = (Rollout::default(), BTreeMap::<&str, Record>::new());
    for (name, driver) in drivers {
        let Some(target) = driver.target() else { continue };
        let record = records.entry(target).or_default();
        record.is_proven |= driver.is_on(target, Phase::Ready);
        if driver.is_on(target, Phase::Failed) {
            record.has_failed = true;
            rollout.failed.push(name.clone());
        }
        // One that cannot be drained has tried nothing, and lets another be first.
        let is_stuck = |slot: &MaintenanceSlot| {
            now > slot.since + PATIENCE
                && driver.step(true).is_some_and(|step| step.need() == Need::Driver)
        };
        if slots.iter().any(|slot| slot.node == *name && !is_stuck(slot))
            && driver.step(true).is_some()
        {
            record.canary.get_or_insert(name);
        }
    }
    let is_halted = rollout.failed.iter().any(|name| has_slot(name));
    for (name, driver) in drivers {
        let Some(step) = driver.step(has_slot(name)) else { continue };
        let phase = driver.installation.phase;
        // One that is out of service in its slot may always go on, or back.
        let is_midway = has_slot(name) && phase != Phase::Ready;
        let may_go = match (&step, driver.target().and_then(|target| records.get_mut(target))) {
            (Step::Begin(_), Some(record)) => {
                let is_next =
                    driver.is_up && (record.is_proven || record.canary.get_or_insert(name) == name);
                is_next && !is_halted && !record.has_failed
            }
            // It may only have rebooted, and its own recipe is known to work.
            (Step::Order(new @ Some(_)), Some(record))
                if driver.assigned.is_some() && *new != driver.assigned =>
            {
                !record.has_failed && (record.is_proven || phase == Phase::Failed)
            }
            _ => true,
        };
        if !(may_go || is_midway) {
            rollout.behind.push(name.clone());
            continue;
        }
        rollout.steps.insert(name.clone(), step);
    }
    rollout
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::maintenance::repair::slots;

    /// A controller, and agents that each take one step a round. The recipe `bad` never comes up.
    #[derive(Default)]
    struct World {
        drivers: BTreeMap<String, DriverState>,
        slots: Vec<MaintenanceSlot>,
        most_out: usize,
        now: u64,
        /// A node whose pods cannot be evicted.
        guarded: &'static str,
    }

    impl World {
        fn bare(count: u32) -> Self {
            let installation = Installation { phase: Phase::Missing, ..Installation::default() };
            let driver = DriverState { installation, is_up: true, ..DriverState::default() };
            Self {
                drivers: (0..count).map(|n| (format!("n{n}"), driver.clone())).collect(),
                ..Self::default()
            }
        }

        /// Returns what each node then runs.
        fn want(&mut self, recipe: &str, budget: usize) -> String {
            self.most_out = 0;
            self.drivers.values_mut().for_each(|driver| driver.wanted = Some(recipe.into()));
            (0..60).for_each(|_| self.round(budget));
            Vec::from_iter(
                self.drivers
                    .values()
                    .map(|driver| driver.installation.running.as_deref().unwrap_or("-")),
            )
            .join(" ")
        }

        fn round(&mut self, budget: usize) {
            let Rollout { steps, .. } = plan(&self.drivers, &self.slots, self.now);
            let needs = steps.iter().map(|(name, step)| (name.clone(), step.need())).collect();
            let before = self.slots.clone();
            self.slots = slots(&before, &needs, budget, self.now);
            for (name, step) in steps {
                let (has_slot, driver) = (
                    before.iter().any(|slot| slot.node == name),
                    self.drivers.get_mut(&name).unwrap(),
                );
                match step {
                    Step::Order(recipe) => driver.ordered = recipe,
                    Step::Assign(recipe) => driver.assigned = recipe,
                    Step::Begin(recipe) if has_slot => driver.ordered = Some(recipe),
                    Step::Evict if has_slot && name != self.guarded => driver.has_pods = false,
                    _ => {}
                }
            }
            self.drivers.values_mut().filter(|driver| driver.is_up).for_each(Self::act);
            let is_out = |driver: &&DriverState| driver.installation.phase != Phase::Ready;
            self.most_out = self.most_out.max(self.drivers.values().filter(is_out).count());
        }

        fn act(
            DriverState { installation: node, ordered, assigned, has_pods, .. }: &mut DriverState,
        ) {
            if node.running != *assigned {
                assert!(!*has_pods, "the driver was swapped under a pod");
                node.running =
                    assigned.clone().filter(|recipe| recipe != "bad" && node.running.is_none());
            }
            node.ordered = ordered.clone();
            node.phase = match ordered.as_deref() {
                None if node.has_own => Phase::Ready,
                None => Phase::Missing,
                _ if node.running == *ordered => Phase::Ready,
                _ if *has_pods => Phase::Draining,
                Some("bad") if assigned == ordered => Phase::Failed,
                _ => Phase::Installing,
            };
            *has_pods |= node.phase == Phase::Ready && !node.has_own;
        }
    }

    #[test]
    fn a_change_stays_within_the_budget() {
        let mut world = World::bare(5);
        assert_eq!(world.want("a", 1), "a a a a a");
        assert_eq!((&*world.want("b", 2), world.most_out), ("b b b b b", 2));
        assert_eq!((&*world.want("c", 1), world.most_out), ("c c c c c", 1));
        assert!(world.slots.is_empty());
    }

    #[test]
    fn a_bad_version_stops_at_the_first_node_whatever_the_budget() {
        let mut world = World::bare(3);
        world.want("a", 3);
        assert_eq!(world.want("bad", 3), "- a a");
        assert_eq!(plan(&world.drivers, &world.slots, 0).failed, ["n0"]);
        let rebooted = world.drivers.get_mut("n1").unwrap();
        (rebooted.installation.running, rebooted.installation.phase, rebooted.has_pods) =
            (None, Phase::Installing, false);
        assert_eq!(world.want("bad", 3), "- a a");
        assert_eq!((&*world.want("a", 3), world.most_out), ("a a a", 1));
    }

    #[test]
    fn a_node_that_is_down_holds_up_no_other() {
        let mut world = World::bare(3);
        world.want("a", 1);
        world.drivers.get_mut("n0").unwrap().is_up = false;
        assert_eq!(world.want("b", 1), "a b b");
    }

    #[test]
    fn a_node_that_cannot_be_drained_serves_on_and_lets_others_go() {
        let mut world = World { guarded: "n0", ..World::bare(3) };
        world.want("a", 1);
        assert_eq!(world.want("b", 1), "a a a");
        world.now += PATIENCE + 1;
        assert_eq!(world.want("b", 1), "a b a");
        world.now += PATIENCE + 1;
        assert_eq!(world.want("b", 1), "a b b");
    }

    #[test]
    fn a_hosts_own_driver_wins() {
        let mut world = World::bare(2);
        let own = &mut world.drivers.get_mut("n0").unwrap().installation;
        (own.has_own, own.phase) = (true, Phase::Failed);
        assert_eq!(world.want("a", 1), "- a");
        world.drivers.get_mut("n1").unwrap().installation.has_own = true;
        assert_eq!(world.want("a", 1), "- -");
        assert_eq!(plan(&world.drivers, &world.slots, 0), Rollout::default());
    }
}
