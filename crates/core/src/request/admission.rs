//! What the webhook makes of a Pod, or of a workload with a pod template.

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    MARKER, REQUESTED, ShareRequest,
    dialect::{self, Ask, CCE_CARDS, ENCODED},
    pod::Resources,
};
use crate::model::{
    policy::{Scheduling, Unit},
    resource::{GPUSHARE_MEMORY, WHOLE},
};

pub const SCHEDULER: &str = "gpuyard";

#[derive(Debug, Clone, Copy)]
pub struct Rules<'a> {
    pub unit: Unit,
    pub scheduling: &'a Scheduling,
    /// The admin's own scheduler calls us for gpushare's pods.
    pub serves_gpushare: bool,
}

/// Rewrites `object` in place; doing so twice changes nothing more. An error is for the user to read.
pub fn admit(kind: &str, object: &mut Value, rules: Rules<'_>) -> Result<()> {
    let template = match kind {
        "Pod" => "",
        "PodTemplate" => "/template",
        "CronJob" => "/spec/jobTemplate/spec/template",
        _ => "/spec/template",
    };
    let Some(pod) = object.pointer_mut(template) else { return Ok(()) };
    let cce_cards = pod["metadata"]["labels"][CCE_CARDS].as_str().map(String::from);
    let Some(spec) = pod.get_mut("spec").and_then(Value::as_object_mut) else { return Ok(()) };

    let (mut has_share, mut has_whole, mut is_gpushare) = (false, false, false);
    let lists =
        spec.iter_mut().filter(|(key, _)| ["containers", "initContainers"].contains(&key.as_str()));
    for container in lists.filter_map(|(_, list)| list.as_array_mut()).flatten() {
        let Ok(Resources { limits, requests }) = Resources::deserialize(&container["resources"])
        else {
            continue;
        };
        let ask = dialect::read(&limits, &requests, rules.unit, cce_cards.as_deref());
        match ask.map_err(|reason| {
            anyhow!("container {}: {reason}", container["name"].as_str().unwrap_or_default())
        })? {
            Ask::Whole(count) => has_whole |= count > 0,
            Ask::Share(share) if kind == "Pod" => {
                rewrite(container, share);
                (has_share, is_gpushare) =
                    (true, is_gpushare || limits.contains_key(GPUSHARE_MEMORY));
            }
            Ask::Share(_) => encode_fraction(container),
        }
    }
    if kind != "Pod" {
        return Ok(());
    }

    let named = spec
        .get("schedulerName")
        .and_then(Value::as_str)
        .filter(|name| !["", "default-scheduler"].contains(name));
    let is_ours = match named {
        Some(name) => {
            has_share && rules.scheduling.replaces.iter().any(|replaced| replaced == name)
        }
        None if has_share => !(is_gpushare && rules.serves_gpushare),
        None => has_whole && rules.scheduling.whole_gpus,
    };
    if is_ours {
        spec.insert("schedulerName".into(), SCHEDULER.into());
    }
    if has_share {
        let toleration = json!({ "key": WHOLE, "operator": "Exists", "effect": "NoSchedule" });
        if let Value::Array(tolerations) = spec.entry("tolerations").or_insert(json!([]))
            && !tolerations.contains(&toleration)
        {
            tolerations.push(toleration);
        }
    }
    Ok(())
}

fn quantities(container: &mut Value) -> impl Iterator<Item = &mut serde_json::Map<String, Value>> {
    container["resources"]
        .as_object_mut()
        .into_iter()
        .flat_map(|resources| resources.values_mut())
        .filter_map(Value::as_object_mut)
}

/// The same key, so that every later edit of the manifest, and its removal, still reaches it.
fn encode_fraction(container: &mut Value) {
    for quantity in quantities(container).filter_map(|map| map.get_mut(WHOLE)) {
        if let Some(milli @ 1..1000) = quantity.as_str().and_then(dialect::whole_milli) {
            *quantity = (ENCODED + milli).to_string().into();
        }
    }
}

fn rewrite(container: &mut Value, share: ShareRequest) {
    for map in quantities(container) {
        // gpushare's stays, for schedulers that pick their extender by it. Even `nvidia.com/gpu: 0`
        // must go: the kubelet fails it on a node whose cards are all shared.
        map.retain(|name, _| {
            name == GPUSHARE_MEMORY || !dialect::RESOURCES.contains(&name.as_str())
        });
        map.extend(
            share
                .resources()
                .into_iter()
                .map(|(name, amount)| (name.into(), amount.to_string().into())),
        );
    }
    let mut env = container["env"].as_array().cloned().unwrap_or_default();
    env.retain(|variable| variable["name"] != MARKER);
    env.push(json!({ "name": MARKER, "value": REQUESTED }));
    container["env"] = env.into();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::quantities;

    fn pod(limits: &str, scheduler: &str) -> Value {
        let resources = json!({ "limits": quantities(limits), "requests": quantities(limits) });
        json!({ "spec": { "schedulerName": scheduler, "containers": [{ "name": "main", "resources": resources }] } })
    }

    fn admitted(kind: &str, mut object: Value, scheduling: &Scheduling) -> Value {
        let rules = Rules { unit: Unit::GiB, scheduling, serves_gpushare: true };
        admit(kind, &mut object, rules).unwrap();
        let once = object.clone();
        admit(kind, &mut object, rules).unwrap();
        assert_eq!(object, once);
        object
    }

    #[test]
    fn a_pod_gets_plain_resources_a_marker_and_a_toleration() {
        let mut expected = pod("cpu=1 gpuyard.io/gpu-milli=500", "gpuyard");
        expected["spec"]["containers"][0]["env"] =
            json!([{ "name": "GPUYARD_SHARE", "value": "requested" }]);
        expected["spec"]["tolerations"] =
            json!([{ "key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule" }]);
        assert_eq!(
            admitted(
                "Pod",
                pod("cpu=1 nvidia.com/gpu=1000000500", "default-scheduler"),
                &Scheduling::default()
            ),
            expected
        );
    }

    #[test]
    fn a_template_changes_only_in_its_fraction() {
        let job = |limits| json!({ "spec": { "jobTemplate": { "spec": { "template": pod(limits, "volcano") } } } });
        for (before, after) in [
            ("nvidia.com/gpu=500m", "nvidia.com/gpu=1000000500"),
            ("aliyun.com/gpu-mem=3", "aliyun.com/gpu-mem=3"),
        ] {
            assert_eq!(admitted("CronJob", job(before), &Scheduling::default()), job(after));
        }
    }

    #[test]
    fn the_policy_says_which_pods_come_to_our_scheduler() {
        let (usual, switched) = (
            Scheduling::default(),
            Scheduling { whole_gpus: true, replaces: Vec::new(), ..Scheduling::default() },
        );
        let cases = [
            ("nvidia.com/gpumem=1", "hami-scheduler", ["gpuyard", "hami-scheduler"]),
            ("nvidia.com/gpumem=1", "own", ["own", "own"]),
            ("nvidia.com/gpu=1", "", ["", "gpuyard"]),
            ("nvidia.com/gpu=1", "volcano", ["volcano", "volcano"]),
            ("aliyun.com/gpu-mem=1", "", ["", ""]),
        ];
        for (limits, named, expected) in cases {
            assert_eq!(
                [&usual, &switched].map(|policy| {
                    admitted("Pod", pod(limits, named), policy)["spec"]["schedulerName"].clone()
                }),
                expected
            );
        }
    }
}
