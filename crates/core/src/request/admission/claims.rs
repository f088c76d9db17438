//! Makes claims of the limits of a pod that can run only on nodes with DRA.
//!
//! The limits stay in gpuyard's own names, so that quotas and queues count the pod as on any node.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{LISTS, all_of, set_limits, tolerate};
use crate::{
    model::{
        mig::InstanceRequest,
        policy::Unit,
        resource::{DRA_DRIVER, GPUSHARE_MEMORY, MIG_CLASS},
        units::Mib,
    },
    request::{
        MARKER, Memory, SCHEDULER, Selector, ShareRequest,
        claim::{COMPUTE, IS_SHAREABLE, MEMORY, compare, selector_for},
        dialect::{self, Ask, Quantities},
        pod::{self, CLAIM_PREFIX, Resources},
        required_plugins,
    },
};

/// The most alternatives of one request.
const MAX_SIZES: usize = 8;

/// What the nodes that a pod may use have, where all of them offer their cards through DRA.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct DraNodes {
    /// The sizes of the cards that take shares.
    pub shared_sizes: BTreeSet<Mib>,
    /// Whether any has listed a card. Until then, nobody knows whether they take shares.
    pub have_cards: bool,
}

/// The ResourceClaimTemplates that a pod names. Each name follows from its spec, so pods share them.
pub type Templates = BTreeMap<String, Value>;

/// Turns the limits of a pod that [`admit`](super::admit) has passed into claims, and leaves it to the stock scheduler.
/// Gives the templates that must exist, and warnings for the user.
pub fn make_claims(pod: &mut Value, nodes: &DraNodes) -> Result<(Templates, Vec<String>)> {
    let (mut claims, mut warnings) =
        (Claims::new(nodes, &pod["metadata"]["annotations"]), Vec::new());
    required_plugins::remove(pod);
    let spec = &mut pod["spec"];
    for list in LISTS {
        for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            let Ok(mut resources) = Resources::deserialize(&container["resources"]) else {
                continue;
            };
            resources.limits.remove(GPUSHARE_MEMORY);
            let share =
                match dialect::read(&resources.limits, &Quantities::new(), Unit::default(), None) {
                    _ if resources.is_claimed() => continue,
                    Ok(Ask::Whole(cards @ 1..)) => all_of(cards),
                    Ok(Ask::Share(share)) => share,
                    _ => continue,
                };
            set_limits(container, share, &Quantities::new());
            if let Some(env) = container.get_mut("env").and_then(Value::as_array_mut) {
                env.retain(|variable| variable["name"] != MARKER);
            }
            let runs_alone = list != "containers" && container["restartPolicy"] != "Always";
            let warning = claims.add(container, share, list == "containers", runs_alone)?;
            let name = container["name"].as_str().unwrap_or_default();
            warnings.extend(warning.map(|warning| format!("container {name}: {warning}")));
        }
    }
    let templates = claims.finish(spec);
    if !templates.is_empty() {
        tolerate(spec);
        if spec["schedulerName"] == SCHEDULER {
            spec["schedulerName"] = "default-scheduler".into();
        }
    }
    Ok((templates, warnings))
}

/// The claims of one pod.
struct Claims<'a> {
    nodes: &'a DraNodes,
    selector: Selector,
    /// The template of each, and what it has for an init container to use.
    made: Vec<(String, Option<ShareRequest>)>,
    templates: Templates,
}

impl<'a> Claims<'a> {
    fn new(nodes: &'a DraNodes, annotations: &Value) -> Self {
        let selector = pod::selector(&BTreeMap::deserialize(annotations).unwrap_or_default());
        Self { nodes, selector, made: Vec::new(), templates: Templates::new() }
    }

    /// Gives the container a claim. One that `runs_alone` takes a main container's where that is large enough, since
    /// a claim holds its card for as long as the pod lives. Returns a warning for the user.
    fn add(
        &mut self,
        container: &mut Value,
        share: ShareRequest,
        is_main: bool,
        runs_alone: bool,
    ) -> Result<Option<String>> {
        let name = |number| json!({ "name": format!("{CLAIM_PREFIX}{number}") });
        let lends = |(_, other): &(String, Option<ShareRequest>)| {
            runs_alone && other.is_some_and(|it| covers(it, share))
        };
        if let Some(number) = self.made.iter().position(lends) {
            push(&mut container["resources"]["claims"], name(number));
            return Ok(None);
        }
        let is_whole = share == all_of(share.cards) || share.memory.instance().is_some();
        ensure!(
            is_whole || self.nodes.have_cards,
            "the nodes that this pod may use have listed no GPU yet, so its share cannot be sized; create it again once `kubectl get gpunodes` shows their cards"
        );
        let is_shared = !is_whole
            && self.nodes.shared_sizes.iter().any(|&size| share.memory.on_card_of(size) <= size);
        let spec = self.spec(share, is_shared);
        let digest = Sha256::digest(spec.to_string());
        let template = digest[..6]
            .iter()
            .fold(CLAIM_PREFIX.to_owned(), |name, byte| format!("{name}{byte:02x}"));
        let adds_up = runs_alone && !self.made.is_empty();
        push(&mut container["resources"]["claims"], name(self.made.len()));
        self.made.push((template.clone(), (is_main || runs_alone).then_some(share)));
        self.templates.insert(template, spec);
        Ok(match !is_whole && !is_shared {
            true => Some("it gets whole cards with no cap, since its nodes offer no such share through DRA [dra-shares-unavailable]".into()),
            false => adds_up.then(|| "with DRA, it holds its GPU beside the other containers' for as long as the pod lives; give it no more than one of them has".into()),
        })
    }

    fn finish(self, spec: &mut Value) -> Templates {
        for (number, (template, _)) in self.made.into_iter().enumerate() {
            push(
                &mut spec["resourceClaims"],
                json!({ "name": format!("{CLAIM_PREFIX}{number}"), "resourceClaimTemplateName": template }),
            );
        }
        self.templates
    }

    fn spec(&self, share: ShareRequest, is_shared: bool) -> Value {
        let ask = |memory: Option<Mib>, test: Option<String>| {
            let class = if share.memory.instance().is_some() { MIG_CLASS } else { DRA_DRIVER };
            let mut ask = json!({ "deviceClassName": class, "count": share.cards });
            for expression in self.tests().chain(test) {
                push(&mut ask["selectors"], json!({ "cel": { "expression": expression } }));
            }
            if let Some(memory) = memory {
                ask["capacity"]["requests"][MEMORY] = format!("{memory}Mi").into();
            }
            if is_shared && share.compute > 0 {
                ask["capacity"]["requests"][COMPUTE] = share.compute.to_string().into();
            }
            ask
        };
        let request = match share.memory {
            Memory::Mib(mib) if is_shared => {
                json!({ "name": "gpu", "exactly": ask(Some(Mib(mib)), Some(IS_SHAREABLE.into())) })
            }
            Memory::Instance(it) => {
                json!({ "name": "gpu", "exactly": ask(None, Some(selector_for(it))) })
            }
            Memory::Mib(mib) => {
                let test = selector_for(InstanceRequest::AtLeast(Mib(mib)));
                json!({ "name": "gpu", "exactly": ask(None, Some(test)) })
            }
            // A fraction is of whichever card the pod lands on.
            Memory::Milli(_) if is_shared => {
                let of = |&size: &Mib| {
                    let test = format!("{IS_SHAREABLE} && {} == 0", compare(size));
                    let mut ask = ask(Some(share.memory.on_card_of(size)), Some(test));
                    ask["name"] = format!("of-{size}").into();
                    ask
                };
                let sizes = self.nodes.shared_sizes.iter().take(MAX_SIZES);
                json!({ "name": "gpu", "firstAvailable": Vec::from_iter(sizes.map(of)) })
            }
            Memory::Milli(_) => json!({ "name": "gpu", "exactly": ask(None, None) }),
        };
        let mut spec = json!({ "devices": { "requests": [request] } });
        // The scheduler would otherwise take several shares of one card.
        if is_shared && share.cards > 1 {
            spec["devices"]["constraints"] =
                json!([{ "distinctAttribute": format!("{DRA_DRIVER}/uuid") }]);
        }
        spec
    }

    /// The pod's selector, in CEL. A JSON list of strings is one of CEL's too.
    fn tests(&self) -> impl Iterator<Item = String> {
        let Selector { models, not_models, uuids, not_uuids } = &self.selector;
        let attribute = |name| format!("device.attributes['{DRA_DRIVER}'].{name}.lowerAscii()");
        let (model, uuid) =
            (attribute("productName") + ".contains(it)", attribute("uuid") + " == it");
        let lists = [
            ("", models, &model),
            ("!", not_models, &model),
            ("", uuids, &uuid),
            ("!", not_uuids, &uuid),
        ];
        let test = |(not, list, test): (_, &Vec<_>, _)| {
            (!list.is_empty()).then(|| format!("{not}{}.exists(it, {test})", json!(list)))
        };
        lists.map(test).into_iter().flatten()
    }
}

fn covers(large: ShareRequest, small: ShareRequest) -> bool {
    let has_memory = match (large.memory, small.memory) {
        (Memory::Milli(a), Memory::Milli(b)) | (Memory::Mib(a), Memory::Mib(b)) => a >= b,
        (a, b) => a == b,
    };
    large.cards == small.cards
        && (large == all_of(large.cards) || (has_memory && large.compute >= small.compute))
}

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(list) => list.push(item),
        None => *list = json!([item]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::pod::PodSpec;

    #[test]
    fn limits_become_claims_once_and_still_count_for_quotas() {
        let container = |name, limits| json!({ "name": name, "resources": { "limits": limits } });
        let (whole, half) =
            (json!({ "nvidia.com/gpu": "1" }), json!({ "gpuyard.io/gpu-milli": "500" }));
        let small = json!({ "gpuyard.io/gpu-memory": "1000" });
        let mut pod = json!({ "metadata": {}, "spec": {
            "schedulerName": SCHEDULER,
            "initContainers": [container("first", &small)],
            "containers": [container("whole", &whole), container("half", &half), container("plain", &json!({}))],
        } });
        let refusal = make_claims(&mut pod.clone(), &DraNodes::default()).unwrap_err();
        assert!(refusal.to_string().contains("listed no GPU yet"));

        let nodes = DraNodes { shared_sizes: [Mib(14912)].into(), have_cards: true };
        let (templates, warnings) = make_claims(&mut pod, &nodes).unwrap();
        assert_eq!((templates.len(), warnings.len()), (2, 0));
        assert!(json!(templates).to_string().contains(r#""memory":"7456Mi""#));
        // The init container takes the card of one that follows it.
        assert_eq!(pod["spec"]["resourceClaims"].as_array().unwrap().len(), 2);
        assert_eq!(pod["spec"]["schedulerName"], "default-scheduler");

        let (spec, annotations) = (PodSpec::deserialize(&pod["spec"]).unwrap(), BTreeMap::new());
        assert!(!spec.request(&annotations).0.wants_gpus());
        assert_eq!(spec.charge(&annotations).parts.len(), 3);
        let before = pod.clone();
        assert!(make_claims(&mut pod, &nodes).unwrap().0.is_empty());
        assert_eq!(pod, before);
    }
}
