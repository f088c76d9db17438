//! The parts of a `GpuPolicy`.

use std::collections::BTreeMap;

use gpuyard_core::model::{policy, resource::WHOLE};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::Convert;

const VERSION: &str = r"^[0-9]{3,4}(\.[0-9]{1,4}){0,2}$";
const REPOSITORY: &str = "^[a-zA-Z0-9.-]+(:[0-9]+)?(/[a-z0-9._-]+)*$";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Sharing {
    /// Only nodes with all these labels share their cards.
    pub node_selector: BTreeMap<String, String>,
    /// The unit of aliyun.com/gpu-mem.
    pub gpushare_unit: Unit,
    /// Evicts a pod that holds more memory than its share, and does not only report it.
    pub evict_overruns: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Unit {
    #[default]
    GiB,
    MiB,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Scheduling {
    pub strategy: Strategy,
    /// Also sends pods with whole GPUs to gpuyard's scheduler.
    pub whole_gpus: bool,
    /// Turns requests for whole cards into shares of all of each card, which outlast a reboot.
    pub whole_gpus_as_shares: bool,
    /// Shares that name one of these schedulers come to gpuyard's.
    pub replaces: Vec<String>,
    /// Shows shares to Cluster Autoscaler and Karpenter, through pods that ask for whole cards.
    pub autoscaler: bool,
    /// Moves running pods, by evicting them, where that lets a waiting pod run.
    pub defragment: bool,
    /// The most pods that are moved in any hour.
    #[schemars(range(max = 200))]
    pub moves_per_hour: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    #[default]
    LeastFragmentation,
    Binpack,
    Spread,
}

/// What becomes of a pod that holds a GPU and runs nothing on it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct IdlePods {
    /// After this long the pod gets a warning event. 0 turns it all off.
    pub warn_after_seconds: u32,
    /// The time from the warning to the earliest eviction.
    pub grace_seconds: u32,
    /// Evicts the pod if that makes room for a waiting one. Otherwise an event only says that it would.
    pub evict: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct HealthRules {
    /// The furthest that gpuyard may go by itself to cure a faulty card.
    pub remediation: Remediation,
    /// Xids and SXids that never isolate a card.
    pub ignored_xids: Vec<u32>,
    /// Further Xids that isolate a card until it is reset.
    pub fatal_xids: Vec<u32>,
    /// A card with more is marked for replacement, unless all were for correctable errors.
    pub max_retired_pages: u64,
    /// Likewise for the single-bit and double-bit errors of its whole life.
    pub max_ecc_errors: u64,
}

// Each includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Remediation {
    Isolate,
    Evict,
    Reset,
    Reboot,
}

// Opt-in, because their mere presence changes which transport NCCL picks.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ExtraDevice {
    Infiniband,
    Gdrcopy,
    Imex,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Offering {
    /// Offers the cards through Dynamic Resource Allocation, and not by the device plugin.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dra: bool,
    pub time_slicing: TimeSlicing,
    /// How the instances of cards in MIG mode are offered.
    pub mig_strategy: MigStrategy,
    #[serde(skip_serializing_if = "super::MigPolicy::is_default")]
    pub mig: super::MigPolicy,
    /// Cards that Kubernetes does not get: all, or by index, UUID, PCI address or part of the model's name.
    pub excluded_cards: Vec<CardName>,
    /// Cards that take neither shares nor replicas, named likewise.
    pub unshared_cards: Vec<CardName>,
}

/// Offers a card several times over, with no limit on any of its pods.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct TimeSlicing {
    /// Adds .shared to the name of the replicas' resource.
    pub rename_by_default: bool,
    /// Fails a container that asks for several replicas, which would not get it more of a card.
    pub fail_requests_greater_than_one: bool,
    /// The first that matches a card counts.
    pub resources: Vec<Replicas>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Replicas {
    /// The resource that the card, or its MIG instance, would be otherwise.
    #[serde(default = "whole")]
    #[schemars(regex(pattern = r"^nvidia\.com/(gpu|mig-[a-z0-9.-]+)$"))]
    pub name: String,
    /// With 1, the cards are left as they are.
    #[schemars(range(min = 1, max = 256))]
    pub replicas: u32,
    /// Named as in excludedCards. Empty means all.
    #[serde(default)]
    pub cards: Vec<CardName>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MigStrategy {
    #[default]
    None,
    Single,
    Mixed,
    #[serde(rename = "on-demand")]
    OnDemand,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum CardName {
    Index(u32),
    Text(String),
}

/// The driver for nodes that have none of their own. Any change rolls over them, node by node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct DriverPolicy {
    /// Off, it installs and changes nothing; the drivers that it has installed stay.
    pub enabled: bool,
    /// Such as 580.95.05. Precompiled images go by the branch alone.
    #[schemars(regex(pattern = VERSION))]
    pub version: String,
    /// The image without its tag.
    #[schemars(regex(pattern = REPOSITORY))]
    pub repository: String,
    /// Takes the image that has modules for the node's very kernel, and builds none.
    pub precompiled: bool,
    pub kernel_module_type: ModuleType,
    /// Names of Secrets in gpuyard's namespace.
    pub image_pull_secrets: Vec<String>,
    /// For the driver's container, such as HTTPS_PROXY.
    pub env: BTreeMap<String, String>,
}

/// What a pool has otherwise than the policy's driver.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DriverChanges {
    pub enabled: Option<bool>,
    #[schemars(regex(pattern = VERSION))]
    pub version: Option<String>,
    #[schemars(regex(pattern = REPOSITORY))]
    pub repository: Option<String>,
    pub precompiled: Option<bool>,
    pub kernel_module_type: Option<ModuleType>,
    pub image_pull_secrets: Option<Vec<String>>,
    pub env: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ModuleType {
    #[default]
    Auto,
    Open,
    Proprietary,
}

/// Each field that a pool has replaces the policy's; its driver and health do so field by field.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pool {
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// Its nodes have all these labels.
    pub node_selector: BTreeMap<String, String>,
    pub driver: Option<DriverChanges>,
    pub health: Option<HealthChanges>,
    pub extra_devices: Option<Vec<ExtraDevice>>,
    pub dra: Option<bool>,
    pub time_slicing: Option<TimeSlicing>,
    pub mig_strategy: Option<MigStrategy>,
    /// Replaces mig.layout.
    pub mig_layout: Option<String>,
    pub excluded_cards: Option<Vec<CardName>>,
    pub unshared_cards: Option<Vec<CardName>>,
}

/// What a pool has otherwise than the policy's health.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HealthChanges {
    pub remediation: Option<Remediation>,
}

fn whole() -> String {
    WHOLE.into()
}

impl JsonSchema for CardName {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "CardName".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "x-kubernetes-int-or-string": true, "minimum": 0, "maximum": 1023, "pattern": r"\S" })
    }
}

impl Default for Scheduling {
    fn default() -> Self {
        policy::Scheduling::default().convert()
    }
}

impl Default for IdlePods {
    fn default() -> Self {
        policy::IdlePods::default().convert()
    }
}

impl Default for HealthRules {
    fn default() -> Self {
        policy::HealthRules::default().convert()
    }
}

impl Default for DriverPolicy {
    fn default() -> Self {
        policy::DriverPolicy::default().convert()
    }
}

convert!(Sharing = policy::Sharing { node_selector, gpushare_unit, evict_overruns });
convert!(enum Unit = policy::Unit { GiB, MiB });
convert!(
    Scheduling = policy::Scheduling {
        strategy,
        whole_gpus,
        whole_gpus_as_shares,
        replaces,
        autoscaler,
        defragment,
        moves_per_hour
    }
);
convert!(IdlePods = policy::IdlePods { warn_after_seconds, grace_seconds, evict });
convert!(enum Strategy = policy::Strategy { LeastFragmentation, Binpack, Spread });
convert!(
    HealthRules = policy::HealthRules {
        remediation,
        ignored_xids,
        fatal_xids,
        max_retired_pages,
        max_ecc_errors
    }
);
convert!(HealthChanges = policy::HealthChanges { remediation });
convert!(enum Remediation = policy::Remediation { Isolate, Evict, Reset, Reboot });
convert!(enum ExtraDevice = policy::ExtraDevice { Infiniband, Gdrcopy, Imex });
convert!(
    Offering =
        policy::Offering { dra, time_slicing, mig_strategy, mig, excluded_cards, unshared_cards }
);
convert!(
    TimeSlicing =
        policy::TimeSlicing { rename_by_default, fail_requests_greater_than_one, resources }
);
convert!(Replicas = policy::Replicas { name, replicas, cards });
convert!(enum MigStrategy = policy::MigStrategy { None, Single, Mixed, OnDemand });
convert!(
    DriverPolicy = policy::DriverPolicy {
        enabled,
        version,
        repository,
        precompiled,
        kernel_module_type,
        image_pull_secrets,
        env
    }
);
convert!(
    DriverChanges = policy::DriverChanges {
        enabled,
        version,
        repository,
        precompiled,
        kernel_module_type,
        image_pull_secrets,
        env
    }
);
convert!(enum ModuleType = policy::ModuleType { Auto, Open, Proprietary });
convert!(
    Pool = policy::Pool {
        name,
        node_selector,
        driver,
        health,
        extra_devices,
        dra,
        time_slicing,
        mig_strategy,
        mig_layout,
        excluded_cards,
        unshared_cards
    }
);

impl Convert<policy::CardName> for CardName {
    fn convert(self) -> policy::CardName {
        match self {
            Self::Index(index) => policy::CardName::Index(index),
            Self::Text(text) => policy::CardName::Text(text),
        }
    }
}

impl Convert<CardName> for policy::CardName {
    fn convert(self) -> CardName {
        match self {
            Self::Index(index) => CardName::Index(index),
            Self::Text(text) => CardName::Text(text),
        }
    }
}
