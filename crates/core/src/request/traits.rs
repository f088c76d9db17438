//! What a pod's spec says about evicting it, and about evicting others for it.

use std::collections::BTreeMap;

use super::placement::Placement;
use crate::model::id::PodUid;

/// The replicas of a workload have the same, and share one copy.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Traits {
    pub placement: Placement,
    /// The UID of its controller.
    pub owner: Option<PodUid>,
    pub grace_seconds: u32,
    pub never_preempts: bool,
    /// A controller will make it again, nothing of it stays on its node, and nobody has said to leave it alone.
    pub is_movable: bool,
    /// It has needs that only kube-scheduler can judge, such as a host port or an affinity to other pods.
    pub has_other_needs: bool,
    /// The names of its PersistentVolumeClaims.
    pub claims: Vec<String>,
}

/// Whether a pod's controller and annotations let it be moved.
pub(super) fn may_move(owner_kind: &str, annotations: &BTreeMap<String, String>) -> bool {
    let is = |key: &str, value: &str| annotations.get(key).map(|it| it.eq_ignore_ascii_case(value));
    let is_marked = is("cluster-autoscaler.kubernetes.io/safe-to-evict", "false") == Some(true)
        || is("karpenter.sh/do-not-disrupt", "false") == Some(false)
        || annotations.contains_key("descheduler.alpha.kubernetes.io/prefer-no-eviction");
    let serves = ["ReplicaSet", "StatefulSet", "ReplicationController"].contains(&owner_kind);
    !is_marked
        && !["DaemonSet", "Node"].contains(&owner_kind)
        && is("gpuyard.io/movable", "true").unwrap_or(serves)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use crate::request::pod::PodSpec;

    fn is_movable(owner: Option<&str>, annotations: Value, mut spec: Value) -> bool {
        spec.as_object_mut().unwrap().entry("schedulerName").or_insert("gpuyard".into());
        from_value::<PodSpec>(spec)
            .unwrap()
            .traits(&from_value(annotations).unwrap(), owner.zip(Some("uid")))
            .is_movable
    }

    #[test]
    fn only_a_pod_that_will_come_back_and_loses_nothing_is_moved() {
        let owners = [None, Some("DaemonSet"), Some("Job"), Some("ReplicaSet")];
        let with = |annotations: Value| {
            owners.map(|owner| is_movable(owner, annotations.clone(), json!({})))
        };
        assert_eq!(with(json!({})), [false, false, false, true]);
        assert_eq!(with(json!({ "gpuyard.io/movable": "true" })), [false, false, true, true]);
        for (key, value) in [
            ("gpuyard.io/movable", "false"),
            ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
            ("karpenter.sh/do-not-disrupt", "30m"),
            ("descheduler.alpha.kubernetes.io/prefer-no-eviction", ""),
        ] {
            assert_eq!(with(json!({ key: value })), [false; 4]);
        }
        let term = [json!({ "topologyKey": "zone" })];
        for (spec, wanted) in [
            (
                json!({ "volumes": [{ "emptyDir": { "medium": "Memory" } }, { "secret": {} }] }),
                true,
            ),
            (
                json!({ "affinity": { "podAntiAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": term } } }),
                true,
            ),
            (
                json!({ "affinity": { "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": term } } }),
                false,
            ),
            (json!({ "volumes": [{ "emptyDir": {} }] }), false),
            (json!({ "volumes": [{ "hostPath": { "path": "/a" } }] }), false),
            (json!({ "containers": [{ "ports": [{ "hostPort": 80 }] }] }), false),
            (json!({ "schedulerName": "default-scheduler" }), false),
        ] {
            assert_eq!(is_movable(Some("ReplicaSet"), json!({}), spec.clone()), wanted, "{spec}");
        }
    }
}
