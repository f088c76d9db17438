//! What keeps a pod off a node, as the scheduler sees it: taints, a cordon, selectors.

use gpuyard_core::diagnosis::why::Barrier;
use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement, PodSpec, Taint, Toleration};
use kube::ResourceExt;

const CORDON: &str = "node.kubernetes.io/unschedulable";

/// Where there are several, it gives the one that is least likely to go.
pub(super) fn between(pod: &PodSpec, node: &Node) -> Option<Barrier> {
    let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    let bars = |taint: &&Taint| {
        taint.effect != "PreferNoSchedule"
            && !pod.tolerations.iter().flatten().any(|it| covers(it, taint))
    };
    let taints = taints.filter(bars).map(|Taint { key, effect, .. }| {
        if key == CORDON { Barrier::Cordon } else { Barrier::Taint(format!("{key}:{effect}")) }
    });
    taints.chain(selector(pod, node)).max()
}

fn selector(pod: &PodSpec, node: &Node) -> Option<Barrier> {
    let mut labels = pod.node_selector.iter().flatten();
    if let Some((key, value)) = labels.find(|(key, value)| node.labels().get(*key) != Some(value)) {
        return Some(Barrier::Selector(Some(format!("{key}={value}"))));
    }
    let required = pod
        .affinity
        .as_ref()?
        .node_affinity
        .as_ref()?
        .required_during_scheduling_ignored_during_execution
        .as_ref()?;
    let is_met = required.node_selector_terms.iter().any(|term| {
        term.match_expressions
            .iter()
            .flatten()
            .all(|rule| meets(node.labels().get(&rule.key), rule))
            && term
                .match_fields
                .iter()
                .flatten()
                .all(|rule| meets(node.metadata.name.as_ref(), rule))
    });
    (!is_met).then_some(Barrier::Selector(None))
}

fn covers(toleration: &Toleration, taint: &Taint) -> bool {
    let allows = |own: &Option<String>, other: &str| {
        own.as_deref().is_none_or(|own| own.is_empty() || own == other)
    };
    let has_value = toleration.value.as_deref().unwrap_or_default()
        == taint.value.as_deref().unwrap_or_default();
    allows(&toleration.key, &taint.key)
        && allows(&toleration.effect, &taint.effect)
        && (has_value || toleration.operator.as_deref() == Some("Exists"))
}

fn meets(value: Option<&String>, rule: &NodeSelectorRequirement) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values.first()));
    match &*rule.operator {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "Gt" => numbers.is_some_and(|(own, bound)| own > bound),
        "Lt" => numbers.is_some_and(|(own, bound)| own < bound),
        _ => value.is_none(),
    }
}
