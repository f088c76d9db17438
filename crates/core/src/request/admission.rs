//! What the webhook makes of a Pod, or of a workload with a pod template.

mod claims;
mod instances;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    MARKER, Memory, REQUESTED, ShareRequest,
    dialect::{self, Ask, CCE_CARDS, ENCODED, HAMI_PRIORITY, Quantities},
    gangs,
    kueue::{self, Counting},
    manifest::{LISTS, containers, quantities},
    namespace::{self, Constraint},
    pod::Resources,
    quota::{self, Quota},
    required_plugins, warnings,
};
use crate::model::{
    policy::{Scheduling, Unit},
    resource::{GPUSHARE_MEMORY, WHOLE},
    units::Mib,
};

pub use self::claims::{DraNodes, Templates, make_claims};
pub use self::instances::ask_for_instances;
pub use super::SCHEDULER;

/// The most cards on which the limiter holds a container.
const MAX_SHARED_CARDS: u32 = 16;
/// Kubernetes notes here which limits a LimitRange has filled in.
const DEFAULTS_ANNOTATION: &str = "kubernetes.io/limit-ranger";

#[derive(Debug, Clone, Copy)]
pub struct Rules<'a> {
    pub unit: Unit,
    pub scheduling: &'a Scheduling,
    /// The admin's own scheduler calls us for gpushare's pods.
    pub serves_gpushare: bool,
    /// Those of the object's namespace.
    pub constraints: &'a [Constraint],
    pub quotas: &'a [Quota],
    /// How the object's queue in Kueue counts, if it is in one.
    pub queue: Option<Counting>,
    /// The sizes of the cluster's smallest and largest cards.
    pub cards: Option<(Mib, Mib)>,
}

/// Rewrites `object` in place; doing so twice changes nothing more. The warnings that it returns, and an
/// error, are for the user to read.
pub fn admit(kind: &str, object: &mut Value, rules: Rules<'_>) -> Result<Vec<String>> {
    let template = match kind {
        "Pod" => "",
        "PodTemplate" => "/template",
        "CronJob" => "/spec/jobTemplate/spec/template",
        _ => "/spec/template",
    };
    let Some(pod) = object.pointer_mut(template) else { return Ok(Vec::new()) };
    if ["Pod", "Job"].contains(&kind) {
        kueue::restore(pod);
    }
    let metadata = pod["metadata"].clone();
    let Some(spec) = pod.get_mut("spec").filter(|spec| spec.is_object()) else {
        return Ok(Vec::new());
    };

    let named_scheduler = spec["schedulerName"]
        .as_str()
        .filter(|name| !["", "default-scheduler"].contains(name))
        .map(String::from);
    let promise = gangs::promise(&metadata, named_scheduler.is_some());
    // A quota or a LimitRange would no longer see the cards, and only gpuyard's scheduler finds a node that shares.
    let shares_whole_cards = kind == "Pod"
        && rules.scheduling.whole_gpus_as_shares
        && spec["nodeName"].is_null()
        && promise.is_none()
        && named_scheduler.as_ref().is_none_or(|name| name == SCHEDULER)
        && !rules.constraints.iter().any(Constraint::counts_whole_cards);

    let (mut has_share, mut has_whole, mut is_gpushare) = (false, false, false);
    let mut warnings = Vec::from_iter(warnings::of_annotations(&metadata["annotations"]));
    for container in containers(spec) {
        let name = format!("container {}", container["name"].as_str().unwrap_or_default());
        let Some((ask, limits)) = read(container, &metadata, rules.unit).context(name.clone())?
        else {
            continue;
        };
        let mut own = Vec::from_iter(warnings::of_names(&limits));
        match ask {
            Ask::Whole(cards @ 1..=MAX_SHARED_CARDS) if shares_whole_cards => {
                rewrite(container, all_of(cards), &Quantities::new());
                has_share = true;
            }
            Ask::Whole(count) => has_whole |= count > 0,
            Ask::Share(share) => {
                own.extend(warnings::of_size(share, rules.cards));
                if kind == "Pod" {
                    let extra = namespace::extra_limits(rules.constraints, share, &limits);
                    rewrite(container, share, &extra.context(name.clone())?);
                } else {
                    encode_fraction(container);
                }
                (has_share, is_gpushare) =
                    (true, is_gpushare || limits.contains_key(GPUSHARE_MEMORY));
            }
        }
        if kind == "Pod" {
            quantities(container).for_each(|map| _ = map.remove(HAMI_PRIORITY));
        }
        warnings.extend(own.iter().map(|warning| format!("{name}: {warning}")));
    }

    let is_ours = match &named_scheduler {
        Some(name) => has_share && rules.scheduling.replaces.contains(name),
        None if has_share => !(is_gpushare && rules.serves_gpushare),
        None => has_whole && rules.scheduling.whole_gpus,
    };
    warnings.extend(match (named_scheduler.as_deref(), promise) {
        _ if !(is_ours && has_share) => None,
        (name, Some(key)) => Some(gangs::left_to(name.unwrap_or("default-scheduler"), key)),
        // HAMi's scheduler promises nothing that gpuyard's does not.
        (name, None) => name.filter(|&name| name != "hami-scheduler").map(gangs::taken_from),
    });
    match rules.queue {
        Some(counting) if kind == "Job" => kueue::store(pod, counting),
        Some(Counting::Cards) if has_share && kind != "CronJob" => warnings.push(kueue::warning()),
        _ => {}
    }
    if kind != "Pod" {
        return Ok(warnings);
    }

    let spec = &mut pod["spec"];
    if is_ours && promise.is_none() {
        spec["schedulerName"] = SCHEDULER.into();
    }
    if has_share {
        tolerate(spec);
        required_plugins::add(pod);
    }
    if (has_share || has_whole) && rules.quotas.iter().any(|quota| quota.counts_shares) {
        pod["metadata"]["annotations"][quota::ANNOTATION] = "counted".into();
    }
    Ok(warnings)
}

fn all_of(cards: u32) -> ShareRequest {
    ShareRequest { cards, memory: Memory::Milli(1000), compute: 0 }
}

/// An update from the pod's own manifest brings back what [`admit`] has replaced, and a Pod's spec cannot
/// change. So this puts `stored`'s form in again, wherever the two mean the same.
pub fn readmit(pod: &mut Value, stored: &Value, unit: Unit) -> Result<()> {
    let (metadata, stored) = (pod["metadata"].clone(), &stored["spec"]);
    let Some(spec) = pod.get_mut("spec").filter(|spec| spec.is_object()) else { return Ok(()) };
    let (mut has_share, mut has_claim) = (false, false);
    for container in containers(spec) {
        let mut before = LISTS.iter().filter_map(|list| stored[list].as_array()).flatten();
        let Some(before) = before.find(|it| it["name"] == container["name"]) else { continue };
        instances::rename(container, |_, own| !before["resources"]["limits"][own].is_null());
        // A patch of the limits leaves the stored requests as they were.
        let ask = |container: &Value| {
            let limits = Quantities::deserialize(&container["resources"]["limits"]).ok()?;
            dialect::read(&limits, &Quantities::new(), unit, metadata["labels"][CCE_CARDS].as_str())
                .ok()
        };
        // A pod from before gpuyard has the dialect itself, and must keep it.
        let was_rewritten =
            before["env"].as_array().into_iter().flatten().any(|it| it["name"] == MARKER);
        let was_claimed =
            Resources::deserialize(&before["resources"]).is_ok_and(|it| it.is_claimed());
        if let Some(Ask::Share(share)) = ask(before).filter(|_| was_rewritten || was_claimed) {
            let whole =
                container["resources"]["limits"][WHOLE].as_str().and_then(|it| it.parse().ok());
            ensure!(
                ask(container) == Some(Ask::Share(share)) || whole.map(all_of) == Some(share),
                "a pod's GPUs cannot change; delete the pod and create it again"
            );
            if was_claimed {
                set_limits(container, share, &Quantities::new());
                (container["resources"]["claims"], has_claim) =
                    (before["resources"]["claims"].clone(), true);
            }
        }
        if let Some(Ask::Share(share)) = ask(before).filter(|_| was_rewritten) {
            let limits = Quantities::deserialize(&before["resources"]["limits"])?;
            let extra =
                limits.into_iter().filter(|(name, _)| dialect::RESOURCES.contains(&&**name));
            let env = container["env"].clone();
            rewrite(container, share, &extra.collect());
            // Another webhook may have added variables after ours, and their order cannot change either.
            if env == before["env"] {
                container["env"] = env;
            }
            has_share = true;
        }
        if before["resources"]["limits"][HAMI_PRIORITY].is_null() {
            quantities(container).for_each(|map| _ = map.remove(HAMI_PRIORITY));
        }
    }
    if stored["schedulerName"] == SCHEDULER {
        spec["schedulerName"] = SCHEDULER.into();
    }
    if has_claim {
        (spec["resourceClaims"], spec["schedulerName"]) =
            (stored["resourceClaims"].clone(), stored["schedulerName"].clone());
    }
    if has_share || has_claim {
        tolerate(spec);
        // Their order does not matter to Kubernetes, but a diff would show it.
        let list = |spec: &Value| spec["tolerations"].as_array().cloned().unwrap_or_default();
        let (new, old) = (list(spec), list(stored));
        if new.len() == old.len() && new.iter().all(|it| old.contains(it)) {
            spec["tolerations"] = old.into();
        }
    }
    if has_share {
        required_plugins::add(pod);
    }
    Ok(())
}

/// What the container asks for, and its limits. Nothing where the API server will refuse them anyway.
fn read(container: &Value, metadata: &Value, unit: Unit) -> Result<Option<(Ask, Quantities)>> {
    let resources = Resources::deserialize(&container["resources"]).ok();
    let Some(Resources { mut limits, mut requests, .. }) = resources.filter(|it| !it.is_claimed())
    else {
        return Ok(None);
    };
    // Beside a share, a LimitRange's default is no request for whole cards.
    let note = format!("container {}", container["name"].as_str().unwrap_or_default());
    let notes =
        metadata["annotations"][DEFAULTS_ANNOTATION].as_str().unwrap_or_default().split("; ");
    let is_default = notes
        .filter(|it| it.ends_with(&note) && it.contains(" limit for "))
        .any(|it| it.split([' ', ',']).any(|word| word == WHOLE));
    let has_share = limits.keys().any(|name| {
        name != WHOLE && (dialect::RESOURCES.contains(&&**name) || dialect::is_instance(name))
    });
    if is_default && has_share {
        limits.remove(WHOLE);
        requests.remove(WHOLE);
    }
    let ask = dialect::read(&limits, &requests, unit, metadata["labels"][CCE_CARDS].as_str())?;
    Ok(Some((ask, limits)))
}

fn tolerate(spec: &mut Value) {
    let toleration = json!({ "key": WHOLE, "operator": "Exists", "effect": "NoSchedule" });
    let mut tolerations = spec["tolerations"].as_array().cloned().unwrap_or_default();
    if !tolerations.contains(&toleration) {
        tolerations.push(toleration);
    }
    spec["tolerations"] = tolerations.into();
}

/// The same key, so that every later edit of the manifest, and its removal, still reaches it.
fn encode_fraction(container: &mut Value) {
    for quantity in quantities(container).filter_map(|map| map.get_mut(WHOLE)) {
        if let Some(milli @ 1..1000) = quantity.as_str().and_then(dialect::whole_milli) {
            *quantity = (ENCODED + milli).to_string().into();
        }
    }
}

fn set_limits(container: &mut Value, share: ShareRequest, extra: &Quantities) {
    for map in quantities(container) {
        // gpushare's stays, for schedulers that pick their extender by it. `nvidia.com/gpu: 0` goes
        // where it can, since the kubelet admits it only while it has a healthy device.
        map.retain(|name, _| {
            name == GPUSHARE_MEMORY || !dialect::RESOURCES.contains(&name.as_str())
        });
        map.extend(
            share.resources().into_iter().map(|(name, amount)| (name, amount.to_string().into())),
        );
        map.extend(extra.iter().map(|(name, amount)| (name.clone(), amount.as_str().into())));
    }
}

fn rewrite(container: &mut Value, share: ShareRequest, extra: &Quantities) {
    set_limits(container, share, extra);
    let mut env = container["env"].as_array().cloned().unwrap_or_default();
    env.retain(|variable| variable["name"] != MARKER);
    env.push(json!({ "name": MARKER, "value": REQUESTED }));
    container["env"] = env.into();
}

#[cfg(test)]
mod tests;
