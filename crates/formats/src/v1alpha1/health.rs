//! Findings, faults and their repair.

use gpuyard_core::{health, maintenance::repair, model::cause};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A cause that was seen on a machine.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// The cause's id.
    pub cause: String,
    pub severity: Severity,
    /// What was seen.
    pub evidence: String,
    /// What to do about it.
    pub fix: String,
    /// The UUID of the card, where only that one is concerned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub card: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
    Info,
}

/// Why one card is not offered.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Fault {
    /// When it was found, in milliseconds since 1970.
    pub id: u64,
    pub cause: String,
    pub evidence: String,
    pub cure: Cure,
    /// Whether the driver itself has named the cure.
    pub by_driver: bool,
    pub stage: Stage,
    /// Cures that were carried out, and did not help.
    pub failed_tries: u32,
    /// Cures that could not be carried out, which says nothing against the card.
    pub hindered_tries: u32,
}

/// From mild to grave.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Cure {
    // The fault goes when its symptom does.
    Wait,
    Reset,
    Reboot,
    Replace,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Stage {
    Isolated,
    Resetting,
    Rebooting,
    // It has had its cure, and no reading since.
    Treated,
    Testing,
}

/// What the controller or an admin wants done about one fault. It counts for one try, so it can be
/// read any number of times.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    pub action: Action,
    /// The fault's id.
    pub fault: u64,
    /// Failed and hindered, as the fault had them when the order was given.
    pub tries: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Action {
    Release,
    Reset,
    Reboot,
}

/// One node's part of the budget.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Turn {
    pub node: String,
    /// In seconds since 1970.
    pub since: u64,
}

convert!(Finding = cause::Finding { cause, severity, evidence, fix, card });
convert!(enum Severity = cause::Severity { Error, Warning, Info });
convert!(
    Fault = health::Fault {
        id,
        cause,
        evidence,
        cure: repair,
        by_driver,
        stage,
        failed_tries,
        hindered_tries
    }
);
convert!(enum Cure = health::RepairAction { Wait, Reset, Reboot, Replace });
convert!(enum Stage = health::Stage { Isolated, Resetting, Rebooting, Treated, Testing });
convert!(Order = health::Order { action, fault, tries });
convert!(enum Action = health::Action { Release, Reset, Reboot });
convert!(Turn = repair::MaintenanceSlot { node, since });
