//! How the node stands with its driver. `maintenance::rollout` has the controller's side.

use super::NodeState;
use crate::{
    driver::installer::{self, Installation, Phase, Survey},
    health::RepairAction,
    model::{
        cause::{self, Finding},
        gpu::Gpu,
        pci::PciCard,
    },
};

const OPERATORS_LABEL: &str = "nvidia.com/gpu.deploy.driver";

impl NodeState {
    fn label(&self, name: &str) -> Option<&str> {
        self.desired.settings.as_ref()?.labels.get(name).map(String::as_str)
    }

    /// What a proof holds for.
    pub fn driver_name(&self) -> Option<String> {
        let version = &self.resources()?.driver.version;
        Some(
            self.observed
                .machine
                .survey
                .running
                .as_ref()
                .map_or(version.to_string(), |recipe| format!("{version} {recipe}")),
        )
    }

    pub fn is_tried(&self, gpu: &Gpu) -> bool {
        self.driver_name().is_some_and(|driver| self.checkpoint.health.is_tried(&gpu.uuid, &driver))
    }

    /// This holds also while the ordered driver's container is merely away, since its successor will unload it.
    pub fn is_changing_driver(&self) -> bool {
        self.checkpoint.driver_order.is_some()
            && self.checkpoint.driver_order != self.observed.machine.survey.running
    }

    /// Whether no pod has a GPU here, or is about to.
    pub fn is_vacant(&self) -> bool {
        let is_known = self.observed.pods.is_some() && self.observed.kubelet.has_listed;
        let is_awaited = self.pods().any(|pod| pod.resources.wants_gpus())
            || (self.checkpoint.has_slice && self.awaits_a_claim());
        is_known
            && !is_awaited
            && self.checkpoint.allocations.is_empty()
            && self.observed.kubelet.handed_out.is_empty()
    }

    /// Why the agent must keep off the driver that `survey` shows, if it must.
    pub fn reason_to_let_go(
        &self,
        survey: &Survey,
        is_usable: bool,
        boot_id: Option<&String>,
    ) -> Option<Finding> {
        // After a reboot, pods wait for the driver. Otherwise they may hold its modules, whatever became of its files.
        let is_held =
            !self.is_vacant() && (is_usable || self.checkpoint.served_in_boot.as_ref() == boot_id);
        match &self.checkpoint.driver_order {
            order @ Some(_) if *order != survey.running && !is_held => {
                Some(self.failure().cloned().unwrap_or_else(|| {
                    cause::DRIVER_BEING_INSTALLED
                        .found("this node is waiting for its driver's container")
                }))
            }
            Some(_) => None,
            // Our handles would block another operator's upgrade.
            None if survey.is_abandoned && is_usable && self.is_vacant() => Some(
                cause::DRIVER_NOT_INSTALLED
                    .found("the container that brought this node's driver has gone"),
            ),
            None => None,
        }
    }

    fn failure(&self) -> Option<&Finding> {
        let (recipe, finding) = self.observed.driver_failure.as_ref()?;
        (Some(recipe) == self.checkpoint.driver_order.as_ref()).then_some(finding)
    }

    fn has_let_go(&self) -> bool {
        let stand_ins = [cause::DRIVER_BEING_INSTALLED.id, cause::DRIVER_CONTAINER_FAILED.id];
        matches!(&self.observed.driver, Some(Err(finding)) if stand_ins.contains(&&*finding.cause))
    }

    fn has_own_driver(&self) -> bool {
        let is_ours =
            self.checkpoint.driver_order.is_some() || self.label(installer::LABEL).is_some();
        if is_ours {
            self.observed.machine.survey.has_module
        } else {
            self.observed.machine.survey.has_own || self.observed.machine.survey.is_taken
        }
    }

    fn lacks_driver(&self) -> bool {
        let is_bare = self.checkpoint.driver_order.is_none()
            && !self.has_own_driver()
            && !self.observed.machine.cards.is_empty();
        is_bare && matches!(self.observed.driver, Some(Err(_)))
    }

    /// Whether nouveau alone keeps our driver's container off the cards. It returns with each boot.
    pub fn is_blocked_by_nouveau(&self) -> bool {
        let is_nouveaus = |card: &PciCard| card.driver.as_deref() == Some("nouveau");
        let freed = |card: &PciCard| PciCard {
            driver: card.driver.clone().filter(|_| !is_nouveaus(card)),
            ..card.clone()
        };
        let policy = &self.checkpoint.policy.driver;
        let is_due = || {
            let cards = Vec::from_iter(self.observed.machine.cards.iter().map(freed));
            self.desired.settings.is_some()
                && policy.enabled
                && self.lacks_driver()
                && self.label(OPERATORS_LABEL) != Some("true")
                && installer::obstacle(policy, &self.observed.machine.survey.platform, &cards)
                    .is_none()
        };
        let is_awaited = self.is_changing_driver()
            && self.checkpoint.driver_order.as_deref() != Some(installer::NONE);
        self.observed.machine.cards.iter().any(is_nouveaus)
            && !self.stands_back()
            && (is_awaited || is_due())
    }

    /// Why a node is being drained, or gets no driver.
    pub(super) fn installation_finding(&self) -> Option<Finding> {
        let policy = &self.checkpoint.policy.driver;
        if self.is_changing_driver() && !self.has_let_go() {
            Some(cause::DRIVER_BEING_INSTALLED.found(
                "this node offers no GPU until its GPU pods have gone and its driver is changed",
            ))
        } else if !(policy.enabled && self.lacks_driver()) {
            None
        } else if self.label(OPERATORS_LABEL) == Some("true") {
            Some(
                cause::DRIVER_LEFT_TO_GPU_OPERATOR
                    .found(format!("this node has the label {OPERATORS_LABEL}=true")),
            )
        } else {
            installer::obstacle(
                policy,
                &self.observed.machine.survey.platform,
                &self.observed.machine.cards,
            )
        }
    }

    pub(super) fn installation(&self) -> Installation {
        Installation {
            phase: self.phase(),
            platform: self.observed.machine.survey.platform.clone(),
            has_own: self.has_own_driver(),
            ordered: self.checkpoint.driver_order.clone(),
            running: self.observed.machine.survey.running.clone(),
        }
    }

    pub fn phase(&self) -> Phase {
        let health = &self.checkpoint.health;
        // A card that is out for a reason of its own says nothing of the driver.
        let counts = |gpu: &&Gpu| {
            let may_return =
                health.faults.get(&gpu.uuid).is_none_or(|fault| fault.repair == RepairAction::Wait);
            self.is_wanted(gpu) && may_return && !health.isolated.contains_key(&gpu.uuid)
        };
        let mut cards = self.gpus().iter().filter(counts);
        match &self.observed.driver {
            _ if self.is_changing_driver() && !self.has_let_go() => Phase::Draining,
            _ if self.is_changing_driver() && self.failure().is_some() => Phase::Failed,
            _ if self.has_let_go() => Phase::Installing,
            _ if self.stands_back() => Phase::Failed,
            _ if self.lacks_driver() && self.installation_finding().is_none() => Phase::Missing,
            Some(Err(_)) => Phase::Failed,
            _ if !self.is_examined() || cards.clone().any(|gpu| !self.is_tried(gpu)) => {
                Phase::Validating
            }
            _ if cards.any(|gpu| health.has_failed_proof(&gpu.uuid)) => Phase::Failed,
            _ => Phase::Ready,
        }
    }
}
