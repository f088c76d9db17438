//! What keeps a pod off a node, as the scheduler sees it: taints, a cordon, selectors.

use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement, PodSpec, Taint, Toleration};
use kube::ResourceExt;

pub(super) fn between(pod: &PodSpec, node: &Node) -> Option<String> {
    let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    let tolerates = |taint: &Taint| {
        pod.tolerations.iter().flatten().any(|toleration| covers(toleration, taint))
    };
    if let Some(Taint { key, effect, .. }) =
        taints.filter(|taint| taint.effect != "PreferNoSchedule").find(|taint| !tolerates(taint))
    {
        let is_cordon = key == "node.kubernetes.io/unschedulable";
        return Some(if is_cordon {
            "it is cordoned".into()
        } else {
            format!("the pod does not tolerate its taint {key}:{effect}")
        });
    }
    if let Some((key, value)) = pod
        .node_selector
        .iter()
        .flatten()
        .find(|(key, value)| node.labels().get(*key) != Some(value))
    {
        return Some(format!("it lacks the label {key}={value} of the pod's nodeSelector"));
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
    (!is_met).then(|| "it does not meet the pod's node affinity".into())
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
