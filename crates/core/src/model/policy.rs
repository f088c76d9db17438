//! What the admin wants.

mod driver;
mod offering;
mod pool;

use std::collections::BTreeMap;

pub use self::{
    driver::{DriverChanges, DriverPolicy, ModuleType, NVIDIAS_IMAGES},
    offering::{CardName, LayoutRule, MigPolicy, MigStrategy, Offering, Replicas, TimeSlicing},
    pool::{HealthChanges, Pool},
};

pub type Labels = BTreeMap<String, String>;

/// The cluster's one policy.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Policy {
    /// For the nodes that are in no pool.
    pub nodes: NodePolicy,
    pub pools: Vec<Pool>,
    pub scheduling: Scheduling,
    pub idle_pods: IdlePods,
    /// A number of nodes, or a percentage of them.
    pub max_unavailable: Option<String>,
}

impl Policy {
    pub fn uses_dra(&self) -> bool {
        self.nodes.offering.dra || self.pools.iter().any(|pool| pool.dra == Some(true))
    }

    pub fn makes_instances(&self) -> bool {
        let mut all = self
            .pools
            .iter()
            .filter_map(|pool| pool.mig_strategy)
            .chain([self.nodes.offering.mig_strategy]);
        all.any(|strategy| strategy == MigStrategy::OnDemand)
    }

    fn pool_with(&self, labels: &Labels) -> Option<&Pool> {
        let has = |(key, value)| labels.get(key) == Some(value);
        self.pools.iter().find(|pool| pool.node_selector.iter().all(has))
    }

    pub fn uses_dra_for(&self, labels: &Labels) -> bool {
        self.pool_with(labels).and_then(|pool| pool.dra).unwrap_or(self.nodes.offering.dra)
    }

    /// As [`Self::uses_dra_for`], for nodes of whose labels only these are known.
    pub fn surely_uses_dra_for(&self, labels: &Labels) -> bool {
        let has_exception = self.pools.iter().any(|pool| pool.dra == Some(false));
        self.uses_dra_for(labels) && (self.pool_with(labels).is_some() || !has_exception)
    }

    pub fn mig_strategy_for(&self, labels: &Labels) -> MigStrategy {
        let own = self.pool_with(labels).and_then(|pool| pool.mig_strategy);
        own.unwrap_or(self.nodes.offering.mig_strategy)
    }

    pub fn for_pool(&self, name: Option<&str>) -> NodePolicy {
        let pool = self.pools.iter().find(|pool| Some(&*pool.name) == name);
        self.nodes.clone().with(pool.cloned().unwrap_or_default())
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodePolicy {
    pub extra_devices: Vec<ExtraDevice>,
    pub sharing: Sharing,
    pub health: HealthRules,
    pub offering: Offering,
    pub driver: DriverPolicy,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sharing {
    /// Only nodes with all these labels share their cards.
    pub node_selector: BTreeMap<String, String>,
    /// The unit of aliyun.com/gpu-mem.
    pub gpushare_unit: Unit,
    /// Evicts a pod that holds more memory than its share, and does not only report it.
    pub evict_overruns: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Unit {
    #[default]
    GiB,
    MiB,
}

impl Unit {
    pub fn in_mib(self) -> u64 {
        if self == Self::GiB { 1024 } else { 1 }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Scheduling {
    pub strategy: Strategy,
    /// Also sends pods with whole GPUs to gpuyard's scheduler.
    pub whole_gpus: bool,
    /// Turns requests for whole cards into shares of all of each card.
    pub whole_gpus_as_shares: bool,
    /// Shares that name one of these schedulers come to gpuyard's.
    pub replaces: Vec<String>,
    /// Shows shares to Cluster Autoscaler and Karpenter, through pods that ask for whole cards.
    pub autoscaler: bool,
    /// Moves running pods, by evicting them, where that lets a waiting pod run.
    pub defragment: bool,
    /// The most pods that are moved in any hour.
    pub moves_per_hour: u32,
}

impl Default for Scheduling {
    fn default() -> Self {
        Self {
            strategy: Strategy::default(),
            whole_gpus: false,
            whole_gpus_as_shares: false,
            replaces: vec!["volcano".into(), "hami-scheduler".into()],
            autoscaler: false,
            defragment: false,
            moves_per_hour: 20,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Strategy {
    #[default]
    LeastFragmentation,
    Binpack,
    Spread,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct IdlePods {
    /// 0 turns it all off.
    pub warn_after_seconds: u32,
    /// From the warning to the earliest eviction.
    pub grace_seconds: u32,
    pub evict: bool,
}

impl IdlePods {
    pub fn warning(self) -> String {
        let Self { warn_after_seconds, grace_seconds, evict } = self;
        let outlook = if evict {
            format!(
                "if it stays idle for {grace_seconds} s more, it will be evicted as soon as another pod needs its room"
            )
        } else {
            "end it, or ask for less; `kubectl gpuyard top` says how much would do".into()
        };
        format!("the pod has run nothing on its GPU for {warn_after_seconds} s; {outlook}")
    }
}

impl Default for IdlePods {
    fn default() -> Self {
        Self { warn_after_seconds: 0, grace_seconds: 600, evict: false }
    }
}

#[derive(Debug, Clone, PartialEq)]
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

impl Default for HealthRules {
    fn default() -> Self {
        Self {
            remediation: Remediation::Isolate,
            ignored_xids: Vec::new(),
            fatal_xids: Vec::new(),
            max_retired_pages: 60,
            max_ecc_errors: 10_000,
        }
    }
}

// Each includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Remediation {
    Isolate,
    Evict,
    Reset,
    Reboot,
}

// Opt-in, because their mere presence changes which transport NCCL picks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExtraDevice {
    Infiniband,
    Gdrcopy,
    Imex,
}
