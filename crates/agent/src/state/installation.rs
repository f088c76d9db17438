//! How the node stands with its driver. `core::rollout` has the controller's side.

use gpuyard_api::DRIVER_LABEL;
use gpuyard_core::{
    diagnosis::module,
    driver::installer::{self, Installation, Phase},
    health::RepairAction,
    model::{
        cause::{self, Finding},
        gpu::Gpu,
        pci::PciCard,
    },
};
use gpuyard_host::installer::Survey;

use super::State;

const OPERATORS_LABEL: &str = "nvidia.com/gpu.deploy.driver";

impl State {
    fn label(&self, name: &str) -> Option<&str> {
        self.briefing.as_ref()?.labels.get(name).map(String::as_str)
    }

    /// What a proof holds for.
    pub(crate) fn driver_name(&self) -> Option<String> {
        let version = &self.supply.as_ref()?.as_ref().ok()?.driver.version;
        Some(
            self.survey
                .running
                .as_ref()
                .map_or(version.to_string(), |recipe| format!("{version} {recipe}")),
        )
    }

    pub(crate) fn is_tried(&self, gpu: &Gpu) -> bool {
        self.driver_name().is_some_and(|driver| self.ledger.health.is_tried(&gpu.uuid, &driver))
    }

    /// Also while the ordered driver's container is merely away, since its successor will unload it.
    pub(crate) fn is_changing_driver(&self) -> bool {
        self.ledger.driver_order.is_some() && self.ledger.driver_order != self.survey.running
    }

    /// Whether no pod has a GPU here, or is about to.
    pub(crate) fn is_vacant(&self) -> bool {
        let is_known = self.residents.is_some() && self.knows_whole_grants;
        let is_awaited = self.tenants().any(|tenant| tenant.demand.wants_gpus());
        is_known && !is_awaited && self.ledger.grants.is_empty() && self.just_allocated.is_empty()
    }

    /// Why the agent must keep off the driver that `survey` shows, if it must.
    pub(crate) fn reason_to_let_go(
        &self,
        survey: &Survey,
        is_usable: bool,
        boot_id: Option<&String>,
    ) -> Option<Finding> {
        // After a reboot, pods wait for the driver. Otherwise they may hold its modules, whatever became of its files.
        let is_held =
            !self.is_vacant() && (is_usable || self.ledger.served_in_boot.as_ref() == boot_id);
        match &self.ledger.driver_order {
            order @ Some(_) if *order != survey.running && !is_held => {
                Some(self.failure().map_or_else(
                    || {
                        cause::DRIVER_BEING_INSTALLED
                            .found("this node is waiting for its driver's container")
                    },
                    module::container_failure,
                ))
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

    fn failure(&self) -> Option<&str> {
        let (recipe, text) = self.driver_failure.as_ref()?;
        (Some(recipe) == self.ledger.driver_order.as_ref()).then_some(text)
    }

    fn has_let_go(&self) -> bool {
        let stand_ins = [cause::DRIVER_BEING_INSTALLED.id, cause::DRIVER_CONTAINER_FAILED.id];
        matches!(&self.supply, Some(Err(finding)) if stand_ins.contains(&&*finding.cause))
    }

    fn has_own_driver(&self) -> bool {
        let is_ours = self.ledger.driver_order.is_some() || self.label(DRIVER_LABEL).is_some();
        if is_ours { self.survey.has_module } else { self.survey.has_own || self.survey.is_taken }
    }

    fn lacks_driver(&self) -> bool {
        let is_bare =
            self.ledger.driver_order.is_none() && !self.has_own_driver() && !self.cards.is_empty();
        is_bare && matches!(self.supply, Some(Err(_)))
    }

    /// Whether nouveau alone keeps our driver's container off the cards. It returns with each boot.
    pub(crate) fn is_blocked_by_nouveau(&self) -> bool {
        let is_nouveaus = |card: &PciCard| card.driver.as_deref() == Some("nouveau");
        let freed = |card: &PciCard| PciCard {
            driver: card.driver.clone().filter(|_| !is_nouveaus(card)),
            ..card.clone()
        };
        let policy = &self.ledger.policy.driver;
        let is_due = || {
            let cards = Vec::from_iter(self.cards.iter().map(freed));
            self.briefing.is_some()
                && policy.enabled
                && self.lacks_driver()
                && self.label(OPERATORS_LABEL) != Some("true")
                && installer::obstacle(policy, &self.survey.platform, &cards).is_none()
        };
        let is_awaited = self.is_changing_driver()
            && self.ledger.driver_order.as_deref() != Some(installer::NONE);
        self.cards.iter().any(is_nouveaus) && !self.stands_back() && (is_awaited || is_due())
    }

    /// Why a node is being drained, or gets no driver.
    pub(super) fn installation_finding(&self) -> Option<Finding> {
        let policy = &self.ledger.policy.driver;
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
            installer::obstacle(policy, &self.survey.platform, &self.cards)
        }
    }

    pub(crate) fn installation(&self) -> Installation {
        Installation {
            phase: self.phase(),
            platform: self.survey.platform.clone(),
            has_own: self.has_own_driver(),
            ordered: self.ledger.driver_order.clone(),
            running: self.survey.running.clone(),
        }
    }

    fn phase(&self) -> Phase {
        let health = &self.ledger.health;
        // A card that is out for a reason of its own says nothing of the driver.
        let counts = |gpu: &&Gpu| {
            let may_return =
                health.faults.get(&gpu.uuid).is_none_or(|fault| fault.cure == RepairAction::Wait);
            self.is_wanted(gpu) && may_return && !health.isolated.contains_key(&gpu.uuid)
        };
        let mut cards = self.gpus().iter().filter(counts);
        match &self.supply {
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
