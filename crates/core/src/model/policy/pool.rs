//! Nodes that differ from the rest.

use super::{
    CardName, DriverChanges, ExtraDevice, HealthRules, Labels, MigStrategy, NodePolicy, Offering,
    Remediation, TimeSlicing,
};

/// Each field that a pool has replaces the policy's; its driver and health do so field by field.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pool {
    pub name: String,
    /// Its nodes have all these labels.
    pub node_selector: Labels,
    pub driver: Option<DriverChanges>,
    pub health: Option<HealthChanges>,
    pub extra_devices: Option<Vec<ExtraDevice>>,
    pub dra: Option<bool>,
    pub time_slicing: Option<TimeSlicing>,
    pub mig_strategy: Option<MigStrategy>,
    pub mig_layout: Option<String>,
    pub excluded_cards: Option<Vec<CardName>>,
    pub unshared_cards: Option<Vec<CardName>>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct HealthChanges {
    pub remediation: Option<Remediation>,
}

impl NodePolicy {
    pub(super) fn with(self, pool: Pool) -> Self {
        let Offering { dra, time_slicing, mig_strategy, mut mig, excluded_cards, unshared_cards } =
            self.offering;
        mig.layout = pool.mig_layout.unwrap_or(mig.layout);
        let remediation =
            pool.health.and_then(|it| it.remediation).unwrap_or(self.health.remediation);
        Self {
            health: HealthRules { remediation, ..self.health },
            driver: self.driver.with(pool.driver.unwrap_or_default()),
            extra_devices: pool.extra_devices.unwrap_or(self.extra_devices),
            offering: Offering {
                dra: pool.dra.unwrap_or(dra),
                time_slicing: pool.time_slicing.unwrap_or(time_slicing),
                mig_strategy: pool.mig_strategy.unwrap_or(mig_strategy),
                mig,
                excluded_cards: pool.excluded_cards.unwrap_or(excluded_cards),
                unshared_cards: pool.unshared_cards.unwrap_or(unshared_cards),
            },
            ..self
        }
    }
}
