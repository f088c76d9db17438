//! The little of a pod's spec that placement reads.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};

use super::{
    Part, Request, SCHEDULER, Selector,
    claim::ClaimUse,
    dialect::{self, Ask, Quantities},
    gpu_pod::Class,
    placement::{Affinity, Placement, Toleration},
    quantity,
    traits::{self, Traits},
};
use crate::model::{
    allocation::Steps,
    policy::Unit,
    resource::{CARDS, COMPUTE, MEMORY, MILLI, RESERVATION, WHOLE},
};

/// The claims and templates that the webhook makes have names that start with this.
pub const CLAIM_PREFIX: &str = "gpuyard-made-";
/// Stand-ins name this scheduler, which does not exist.
pub const NO_SCHEDULER: &str = "gpuyard-stand-in";

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PodSpec {
    pub node_name: Option<String>,
    pub scheduler_name: String,
    pub priority: i32,
    priority_class_name: Option<String>,
    active_deadline_seconds: Option<IgnoredAny>,
    node_selector: BTreeMap<String, String>,
    affinity: Option<Affinity>,
    tolerations: Vec<Toleration>,
    scheduling_gates: Vec<IgnoredAny>,
    topology_spread_constraints: Option<Vec<Spread>>,
    preemption_policy: String,
    termination_grace_period_seconds: u64,
    resource_claims: Vec<PodClaim>,
    volumes: Vec<Volume>,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Container {
    name: String,
    resources: Resources,
    restart_policy: String,
    ports: Vec<Port>,
}

/// One of a pod's claims, in its spec or in its status.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PodClaim {
    name: String,
    resource_claim_name: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct ContainerClaim {
    name: String,
    request: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Port {
    host_port: u32,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Spread {
    when_unsatisfiable: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Volume {
    host_path: Option<IgnoredAny>,
    ephemeral: Option<IgnoredAny>,
    empty_dir: Option<VolumeSource>,
    persistent_volume_claim: Option<VolumeSource>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct VolumeSource {
    medium: String,
    claim_name: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Resources {
    pub(super) limits: Quantities,
    pub(super) requests: Quantities,
    pub(super) claims: Vec<ContainerClaim>,
}

impl Resources {
    /// Whether the webhook has made a claim of the limits, which then only count for quotas.
    pub(super) fn is_claimed(&self) -> bool {
        self.claims.iter().any(|claim| claim.name.starts_with(CLAIM_PREFIX))
    }
}

impl PodSpec {
    /// Whether it may prefer some nodes to others.
    pub fn has_preferences(&self) -> bool {
        self.affinity.is_some() || self.topology_spread_constraints.is_some()
    }

    pub fn placement(&self) -> Placement {
        let Self { node_selector, affinity, tolerations, .. } = self;
        Placement {
            node_selector: node_selector.clone(),
            affinity: affinity.clone(),
            tolerations: tolerations.clone(),
        }
    }

    /// `owner` has the kind and the UID of its controller.
    pub fn traits(
        &self,
        annotations: &BTreeMap<String, String>,
        owner: Option<(&str, &str)>,
    ) -> Traits {
        let stays = |volume: &Volume| {
            volume.host_path.is_some()
                || volume.ephemeral.is_some()
                || volume.persistent_volume_claim.is_some()
                || volume.empty_dir.as_ref().is_some_and(|it| it.medium != "Memory")
        };
        let (is_ours, has_other_needs) = (self.scheduler_name == SCHEDULER, self.has_other_needs());
        let may_move = owner.is_some_and(|(kind, _)| traits::may_move(kind, annotations));
        Traits {
            placement: self.placement(),
            owner: owner.map(|(_, uid)| uid.into()),
            grace_seconds: self.termination_grace_period_seconds.try_into().unwrap_or(u32::MAX),
            never_preempts: self.preemption_policy == "Never",
            is_movable: may_move && is_ours && !has_other_needs && !self.volumes.iter().any(stays),
            has_other_needs,
            claims: self
                .volumes
                .iter()
                .filter_map(|it| Some(it.persistent_volume_claim.as_ref()?.claim_name.clone()))
                .collect(),
        }
    }

    fn has_other_needs(&self) -> bool {
        let is_known = |name: &str| {
            ["cpu", "memory"].contains(&name)
                || dialect::RESOURCES.contains(&name)
                || dialect::is_instance(name)
        };
        // The default scheduler takes a whole card as soon as there is one. What others wait for is their secret.
        let is_placed_plainly = self.scheduler_name == SCHEDULER
            || (self.scheduler_name == "default-scheduler"
                && !self.resources().any(|name| name == MILLI || name == MEMORY));
        !is_placed_plainly
            || !self
                .lifetimes()
                .flat_map(|(it, _)| it.resources.requests.keys())
                .all(|name| is_known(name))
            || self.has_claims()
            || self.affinity.as_ref().is_some_and(Affinity::depends_on_pods)
            || self
                .topology_spread_constraints
                .iter()
                .flatten()
                .any(|it| it.when_unsatisfiable == "DoNotSchedule")
            || self.lifetimes().any(|(it, _)| it.ports.iter().any(|port| port.host_port > 0))
    }

    pub fn class(&self) -> Class {
        let mut names = self.lifetimes().flat_map(|(it, _)| it.resources.requests.keys());
        Class {
            priority_class: self.priority_class_name.clone(),
            has_deadline: self.active_deadline_seconds.is_some(),
            is_best_effort: !names.any(|name| name == "cpu" || name == "memory"),
        }
    }

    /// Whether it only makes a shared card count as taken, and uses no GPU.
    pub fn is_reservation(&self) -> bool {
        self.resources().any(|name| name == RESERVATION)
    }

    fn is_stand_in(&self) -> bool {
        self.scheduler_name == NO_SCHEDULER && self.node_name.is_none()
    }

    /// Whether something such as a queue holds it back, so that no scheduler looks at it.
    pub fn is_gated(&self) -> bool {
        !self.scheduling_gates.is_empty()
    }

    /// Whether a container has `nvidia.com/gpu: 0`, which makes the kubelet look for a healthy device.
    pub fn has_zero_limit(&self) -> bool {
        let mut limits = self.lifetimes().filter_map(|(it, _)| it.resources.limits.get(WHOLE));
        limits.any(|limit| quantity::milli(limit) == Some(0))
    }

    /// The names of the resources in its containers' limits.
    pub fn resources(&self) -> impl Iterator<Item = &str> {
        self.lifetimes().flat_map(|(it, _)| it.resources.limits.keys().map(String::as_str))
    }

    /// An init container runs in its own step, a sidecar from its step on, and the rest in the last.
    fn lifetimes(&self) -> impl Iterator<Item = (&Container, Steps)> + Clone {
        let last = self.init_containers.len() as u32;
        let early = (0..).zip(&self.init_containers).map(move |(first, container)| {
            (
                container,
                Steps {
                    first,
                    last: if container.restart_policy == "Always" { last } else { first },
                },
            )
        });
        early.chain(
            self.containers.iter().map(move |container| (container, Steps { first: last, last })),
        )
    }

    /// The pod's request, by the limits that admission left, which nobody can change afterwards. Also gives the name of
    /// each part's container.
    pub fn request(&self, annotations: &BTreeMap<String, String>) -> (Request, Vec<String>) {
        self.request_of(annotations, |container| !container.resources.is_claimed())
    }

    /// What the pod's quota is charged: also the limits that have become claims.
    pub fn charge(&self, annotations: &BTreeMap<String, String>) -> Request {
        self.request_of(annotations, |_| true).0
    }

    pub fn has_claims(&self) -> bool {
        !self.resource_claims.is_empty()
    }

    /// `made` is the pod's status, which names the claims that have been made from templates.
    pub fn claim_uses(&self, made: &[PodClaim]) -> Vec<ClaimUse> {
        let mut uses = Vec::new();
        for PodClaim { name, resource_claim_name } in self.resource_claims.iter().chain(made) {
            let (Some(claim), before) = (resource_claim_name, uses.len()) else { continue };
            for (container, _) in self.lifetimes() {
                let own = container.resources.claims.iter().filter(|it| it.name == *name);
                uses.extend(own.map(|it| ClaimUse {
                    claim: claim.clone(),
                    container: container.name.clone(),
                    request: it.request.clone().filter(|request| !request.is_empty()),
                }));
            }
            if uses.len() == before {
                uses.push(ClaimUse { claim: claim.clone(), ..ClaimUse::default() });
            }
        }
        uses
    }

    fn request_of(
        &self,
        annotations: &BTreeMap<String, String>,
        counts: fn(&Container) -> bool,
    ) -> (Request, Vec<String>) {
        let (mut parts, mut names, mut wholes) = (Vec::new(), Vec::new(), Vec::new());
        for (container, steps) in self.lifetimes().filter(|(container, _)| counts(container)) {
            let mut limits = container.resources.limits.clone();
            limits.retain(|name, _| {
                [WHOLE, MILLI, MEMORY, COMPUTE, CARDS].contains(&&**name)
                    || dialect::is_instance(name)
            });
            match dialect::read(&limits, &Quantities::new(), Unit::default(), None) {
                Ok(Ask::Whole(_)) if self.is_reservation() || self.is_stand_in() => {}
                Ok(Ask::Whole(count)) => wholes.push((steps, count.into())),
                Ok(Ask::Share(share)) => {
                    parts.push(Part { share, steps });
                    names.push(container.name.clone());
                }
                // It cannot have passed the webhook, and gets nothing.
                Err(_) => {}
            }
        }
        let requested = |name| {
            let amount =
                |container: &Container| quantity::milli(container.resources.requests.get(name)?);
            Steps::peak(
                self.lifetimes().map(|(container, steps)| (steps, amount(container).unwrap_or(0))),
            )
        };
        // The controller keeps them for every pod.
        parts.shrink_to_fit();
        names.shrink_to_fit();
        let request = Request {
            cpu_milli: requested("cpu"),
            ram_mib: (requested("memory") / 1000).div_ceil(1 << 20),
            whole: Steps::peak(wholes.iter().copied()).try_into().unwrap_or(u32::MAX),
            parts,
            selector: selector(annotations),
        };
        (request, names)
    }
}

/// HAMi's annotations.
pub(super) fn selector(annotations: &BTreeMap<String, String>) -> Selector {
    let list = |name| {
        let items = annotations
            .get(&format!("nvidia.com/{name}"))
            .into_iter()
            .flat_map(|text| text.split(','));
        items.map(|item| item.trim().to_lowercase()).filter(|item| !item.is_empty()).collect()
    };
    Selector {
        models: list("use-gputype"),
        not_models: list("nouse-gputype"),
        uuids: list("use-gpuuuid"),
        not_uuids: list("nouse-gpuuuid"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn containers_are_counted_as_kubernetes_counts_them() {
        let container = |gpus: &str, cpu: &str| json!({ "resources": { "limits": { WHOLE: gpus }, "requests": { "cpu": cpu } } });
        let mut sidecar = container("1", "1");
        sidecar["restartPolicy"] = "Always".into();
        let spec = json!({ "initContainers": [container("3", "1"), sidecar, container("1", "4")], "containers": [container("1", "500m"), container("0", "1")] });
        let (request, _) = PodSpec::deserialize(spec).unwrap().request(&BTreeMap::new());
        assert_eq!((request.whole, request.cpu_milli), (3, 5000));
    }
}
