//! Which nodes a pod may run on, as the scheduler sees it: selectors, affinity, taints and a cordon.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::model::{device::Device, policy::Labels};

pub const CORDON: &str = "node.kubernetes.io/unschedulable";

/// The fields of a pod's spec that rule nodes out, as Kubernetes writes them.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    pub node_selector: Labels,
    pub affinity: Option<Affinity>,
    pub tolerations: Vec<Toleration>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Affinity {
    node_affinity: Option<Box<NodeAffinity>>,
    #[serde(skip_serializing)]
    pod_affinity: Option<PodAffinity>,
    #[serde(skip_serializing)]
    pod_anti_affinity: Option<PodAffinity>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct PodAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution", default)]
    required: Vec<Unread>,
}

/// An object whose fields do not matter.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub(super) struct Unread {}

impl Affinity {
    pub(super) fn depends_on_pods(&self) -> bool {
        self.pod_affinity.iter().chain(&self.pod_anti_affinity).any(|it| !it.required.is_empty())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct NodeSelector {
    node_selector_terms: Option<Vec<Term>>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Term {
    match_expressions: Vec<Requirement>,
    match_fields: Vec<Requirement>,
}

/// A test of a node's label, or of a quota's scope.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Requirement {
    #[serde(alias = "scopeName")]
    pub(super) key: String,
    pub(super) operator: String,
    pub(super) values: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Toleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

/// A GPU node, with what decides whether a pod could land on it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Host {
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// The cards that can take shares, full or not.
    pub cards: Vec<Device>,
}

/// By the nodes' names.
pub type Hosts = BTreeMap<String, Arc<Host>>;

/// What keeps a pod off a node whatever its cards.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Barrier {
    Cordon,
    /// A taint's key and effect.
    Taint(String),
    /// The pod itself rules the node out, by a label of its selector or else by its affinity.
    Selector(Option<String>),
}

impl fmt::Display for Barrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cordon => write!(f, "it is cordoned"),
            Self::Taint(taint) => write!(f, "the pod does not tolerate its taint {taint}"),
            Self::Selector(Some(label)) => {
                write!(f, "it lacks the label {label} of the pod's nodeSelector")
            }
            Self::Selector(None) => write!(f, "it does not meet the pod's node affinity"),
        }
    }
}

impl Placement {
    /// The nodes that a volume with this affinity can be used on.
    pub fn of_volume(required: NodeSelector) -> Self {
        let node_affinity = Some(NodeAffinity { required: Some(required) }.into());
        Self {
            affinity: Some(Affinity { node_affinity, ..Affinity::default() }),
            ..Self::default()
        }
    }

    /// Where there are several, it gives the one that is least likely to go.
    pub fn barrier(&self, name: &str, host: &Host) -> Option<Barrier> {
        let bars = |taint: &&Taint| {
            taint.effect != "PreferNoSchedule"
                && !self.tolerations.iter().any(|it| it.covers(taint))
        };
        let taints = host.taints.iter().filter(bars).map(|Taint { key, effect, .. }| {
            if key == CORDON { Barrier::Cordon } else { Barrier::Taint(format!("{key}:{effect}")) }
        });
        taints.chain(self.rules_out(name, &host.labels)).max()
    }

    pub(crate) fn rules_out(&self, name: &str, labels: &Labels) -> Option<Barrier> {
        let mut wanted = self.node_selector.iter();
        if let Some((key, value)) = wanted.find(|(key, value)| labels.get(*key) != Some(value)) {
            return Some(Barrier::Selector(Some(format!("{key}={value}"))));
        }
        let required = self.affinity.as_ref()?.node_affinity.as_ref()?.required.as_ref()?;
        let is_met = required.node_selector_terms.iter().flatten().any(|term| {
            let label = |key| labels.get(key).map(String::as_str);
            term.match_expressions.iter().all(|rule| rule.is_met_by(label(&rule.key)))
                && term.match_fields.iter().all(|rule| rule.is_met_by(Some(name)))
        });
        (!is_met).then_some(Barrier::Selector(None))
    }
}

impl Toleration {
    fn covers(&self, taint: &Taint) -> bool {
        let allows = |own: &str, other: &str| own.is_empty() || own == other;
        allows(&self.key, &taint.key)
            && allows(&self.effect, &taint.effect)
            && (self.value == taint.value || self.operator == "Exists")
    }
}

impl Requirement {
    pub(super) fn is_met_by(&self, value: Option<&str>) -> bool {
        let number = |text: Option<&str>| text?.parse::<i64>().ok();
        let numbers = number(value).zip(number(self.values.first().map(String::as_str)));
        let is_listed = self.values.iter().any(|listed| Some(&**listed) == value);
        match &*self.operator {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "Gt" => numbers.is_some_and(|(own, bound)| own > bound),
            "Lt" => numbers.is_some_and(|(own, bound)| own < bound),
            _ => value.is_none(),
        }
    }
}
