//! Explains one pod from the live cluster, with the caller's kubeconfig.

mod subject;

use anyhow::{Context, Result};
use gpuyard_api::{GPU_RESOURCE, gpu_view::Command};
use gpuyard_core::{
    diagnosis::{
        explain::{Explanation, Suspect, explain},
        why,
    },
    model::{
        cause::{self, Finding, Severity},
        resource,
    },
    request::{admission::SCHEDULER, dialect},
};
use k8s_openapi::api::core::v1::{Event, Pod, PodSpec};
use kube::{Api, Client, ResourceExt, api::LogParams};
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::subject::{Subject, events};
use crate::{
    Target,
    claims::GpuClaims,
    control_plane, room,
    scope::Scope,
    survey::{self, Survey},
    views,
};

/// What the nodes' statuses show of a pod. Absent for one that is on a node with no GPU.
#[derive(Debug, Serialize, Deserialize)]
pub struct OnNodes {
    findings: Option<Vec<Finding>>,
    /// What has been done to make room for it, or to its predecessor.
    story: Option<String>,
}

/// The findings, with a line on how the pod stands. `name` may be a workload's.
pub fn ask(target: &Target, namespace: Option<&str>, name: &str) -> Result<(String, Explanation)> {
    crate::block_on(async {
        let client = target.connect().await?;
        let namespace = namespace.unwrap_or(client.default_namespace());
        Ok(match subject::find(&client, namespace, name).await? {
            Subject::Evicted(story) => {
                (format!("{namespace}/{name} is gone: {story}"), settled(Vec::new()))
            }
            Subject::Refused(refusal) => {
                let name = name.rsplit('/').next().unwrap_or(name);
                (format!("{namespace}/{name} cannot make its pod: {refusal}"), explain(&refusal))
            }
            Subject::Pod(pod) => {
                let (standing, explanation) = about(&client, &pod).await?;
                (format!("{namespace}/{} {standing}", pod.name_any()), explanation)
            }
        })
    })
}

fn settled(findings: Vec<Finding>) -> Explanation {
    let suspect = |Finding { cause, evidence, fix, .. }| {
        Some(Suspect { evidence: Some(evidence), fix, ..cause::by_id(&cause)?.into() })
    };
    let causes = Vec::from_iter(findings.into_iter().filter_map(suspect).take(5));
    Explanation { decided: !causes.is_empty(), causes, xids: Vec::new() }
}

async fn about(client: &Client, pod: &Pod) -> Result<(String, Explanation)> {
    let brief: gpuyard_api::pod::Pod = serde_json::from_value(json!(pod))?;
    let (spec, request) = (pod.spec.clone().unwrap_or_default(), brief.request());
    let standing = match &spec.node_name {
        Some(node) => format!("is {} on {node}", brief.status.phase),
        None => {
            format!("has no node: {}", brief.refusal().unwrap_or("no scheduler has looked at it"))
        }
    };
    let (names, is_placed) = (Vec::from_iter(brief.spec.resources()), spec.node_name.is_some());
    let unknown = names.iter().find(|name| dialect::is_unknown(name));
    let is_served_elsewhere = |name: &&str| resource::is_advertised(name) && *name != GPU_RESOURCE;
    let is_unread =
        |name: &&&str| dialect::RESOURCES[1..].contains(name) || **name == dialect::HAMI_PRIORITY;
    let claims = GpuClaims::of(
        std::slice::from_ref(&brief),
        Api::namespaced(client.clone(), &request.namespace),
    )
    .await;
    let finding = match unknown {
        Some(name) if !is_placed => {
            Some(cause::GPU_RESOURCE_UNKNOWN.found(format!("it asks for {name}")))
        }
        _ if request.resources.wants_gpus() || claims.has_one_for(&brief) => None,
        _ if unknown.is_some()
            || spec.resource_claims.is_some()
            || names.iter().any(is_served_elsewhere) =>
        {
            return Ok((standing, placed(client, pod, &spec, None).await));
        }
        _ => Some(match names.iter().find(is_unread) {
            Some(name) => cause::SHARING_UNAVAILABLE.found(format!(
                "gpuyard's webhook has not seen its limit {name}; is the controller on?"
            )),
            None => {
                cause::GPU_NOT_REQUESTED.found("no container of it has an NVIDIA GPU in its limits")
            }
        }),
    };
    if let Some(finding) = finding {
        return Ok((standing, settled(vec![finding])));
    }
    if brief.spec.is_gated() {
        let gates = Vec::from_iter(spec.scheduling_gates.iter().flatten().map(|gate| &*gate.name));
        return Ok((
            format!("is held back by its scheduling gates: {}", gates.join(", ")),
            settled(Vec::new()),
        ));
    }
    let scope = Scope::confined(&request.namespace, Some(request.name.clone()));
    let direct = on_nodes(client, &brief, None).await;
    let OnNodes { findings: on_nodes, story } =
        views::or_ask(direct, client, Command::Why, &scope).await?;
    let standing = standing + &story.map(|story| format!(" ({story})")).unwrap_or_default();
    if is_placed {
        return Ok((standing, placed(client, pod, &spec, on_nodes).await));
    }

    let mut findings = Vec::new();
    if brief.spec.scheduler_name == SCHEDULER {
        findings = control_plane::check(client, &request.namespace).await?;
        findings.retain(|finding| finding.severity == Severity::Error);
        if findings.is_empty() && brief.condition("PodScheduled").is_none() {
            findings.push(
                cause::CONTROLLER_UNAVAILABLE
                    .found("gpuyard's scheduler has not looked at the pod yet"),
            );
        }
    }
    findings.extend(on_nodes.into_iter().flatten());
    // The statuses show room, so the scheduler knows of something that they do not.
    let explanation = if findings.is_empty() {
        explain(brief.refusal().unwrap_or_default())
    } else {
        settled(findings)
    };
    Ok((standing, explanation))
}

/// With `confinement`, the findings name no pod of another namespace.
pub async fn on_nodes(
    client: &Client,
    pod: &gpuyard_api::pod::Pod,
    confinement: Option<&str>,
) -> Result<OnNodes> {
    let mut survey = Survey::take(client, confinement).await?;
    let findings = match &pod.spec.node_name {
        Some(node) => survey
            .statuses
            .get(node)
            .map(|status| why::placed(&pod.request(), pod.status.phase == "Pending", status)),
        None => {
            survey
                .list_nodes(client, &survey::gpu_nodes())
                .await
                .context("cannot list the nodes")?;
            Some(survey.unplaced(pod))
        }
    };
    let (plans, summary) = (room::plans(client).await, pod.summary());
    let plan = plans.concerning(
        &summary.request.uid,
        summary.traits.owner.as_ref(),
        pod.spec.node_name.as_deref(),
    );
    let story =
        plan.map(|plan| plan.story(|namespace| confinement.is_none_or(|own| own == namespace)));
    Ok(OnNodes { findings, story })
}

/// The finding about a share's memory or a claim that an agent has put in the event.
fn told(event: &Event, is_starting: bool) -> Option<Finding> {
    let message = event.message.as_deref()?;
    let cause = match event.reason.as_deref()? {
        "GpuAllocationRefused" => &cause::SHARE_EXHAUSTED,
        "GpuShareOverrun" => &cause::SHARE_OVERRUN,
        "FailedPrepareDynamicResources"
            if is_starting
                && [cause::CLAIM_NOT_PREPARED.id, resource::DRA_DRIVER]
                    .iter()
                    .any(|it| message.contains(it)) =>
        {
            &cause::CLAIM_NOT_PREPARED
        }
        _ => return None,
    };
    // The kubelet puts its own words in front.
    let own = message.split_once("for ResourceClaim ").and_then(|(_, rest)| rest.split_once(": "));
    let message = own.map_or(message, |(_, own)| own);
    Some(cause.found(message.strip_suffix(&cause.found("").to_string()).unwrap_or(message)))
}

async fn placed(
    client: &Client,
    pod: &Pod,
    spec: &PodSpec,
    on_node: Option<Vec<Finding>>,
) -> Explanation {
    let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
    let fields = format!("involvedObject.uid={},type=Warning", pod.uid().unwrap_or_default());
    let mut own_events = events(client, &namespace, &fields).await;
    own_events.sort_by_key(|event| event.metadata.creation_timestamp.clone());
    let is_starting = pod.status.as_ref().is_some_and(|it| it.phase.as_deref() == Some("Pending"));
    let (has_gpu_node, mut findings) = (on_node.is_some(), on_node.unwrap_or_default());
    let told = own_events.iter().rev().find_map(|event| told(event, is_starting));
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let paths = containers
        .clone()
        .flat_map(|container| container.env.iter().flatten())
        .filter(|variable| variable.name == "LD_LIBRARY_PATH");
    let compat = paths
        .filter_map(|variable| variable.value.as_deref())
        .find(|path| path.contains("/compat"));
    if !findings.is_empty() {
        return settled(findings);
    }

    let mut text = json!(pod.status).to_string();
    // What once kept it from a node, or its containers from being made, is past.
    let is_past = |event: &Event| match event.reason.as_deref() {
        Some("FailedScheduling") => true,
        reason => {
            matches!(reason, Some("Failed" | "FailedPrepareDynamicResources")) && !is_starting
        }
    };
    text.extend(
        own_events.into_iter().filter(|event| !is_past(event)).filter_map(|event| event.message),
    );
    for (container, previous) in
        containers.flat_map(|container| [(container, false), (container, true)])
    {
        let tail = LogParams {
            container: Some(container.name.clone()),
            previous,
            tail_lines: Some(500),
            limit_bytes: Some(1 << 20),
            ..LogParams::default()
        };
        text.extend(Api::<Pod>::namespaced(client.clone(), &namespace).logs(&name, &tail).await);
    }
    let mut explanation = explain(&text);
    // The node's driver works and the pod has asked for a GPU, whatever the text suggests.
    if has_gpu_node && !explanation.decided {
        let is_ruled_out = |suspect: &Suspect| {
            let areas = [cause::DRIVER_NOT_INSTALLED.area, cause::TOOLKIT_NOT_INSTALLED.area];
            suspect.id == cause::GPU_NOT_REQUESTED.id
                || cause::by_id(suspect.id).is_some_and(|cause| areas.contains(&cause.area))
        };
        explanation.causes.retain(|suspect| !is_ruled_out(suspect));
    }
    let suspects_compat = explanation
        .causes
        .iter()
        .any(|suspect| suspect.id == cause::CUDA_COMPAT_SHADOWS_HOST_DRIVER.id);
    findings.extend(compat.filter(|_| suspects_compat).map(|path| {
        cause::CUDA_COMPAT_SHADOWS_HOST_DRIVER.found(format!("its LD_LIBRARY_PATH is {path}"))
    }));
    let mut explanation = if findings.is_empty() { explanation } else { settled(findings) };
    // The event has the figures. The program may have got over it, so what else is certain stays.
    if let Some(told) = told {
        explanation.causes.retain(|suspect| explanation.decided && suspect.id != told.cause);
        explanation.causes.extend(settled(vec![told]).causes);
        explanation.decided = true;
    }
    explanation
}
