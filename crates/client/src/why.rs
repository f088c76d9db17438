//! Explains one pod from the live cluster, with the caller's kubeconfig.

mod barrier;

use std::collections::HashMap;

use anyhow::{Context, Result};
use gpuyard_api::GPU_RESOURCE;
use gpuyard_core::{
    diagnosis::{
        explain::{Explanation, Suspect, explain},
        why::{self, Candidate},
    },
    model::{
        cause::{self, Finding, Severity},
        resource,
    },
    request::Request,
};
use k8s_openapi::api::core::v1::{Event, Node, Pod, PodSpec};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, LogParams},
};
use serde_json::json;

use crate::overview;

/// The findings, with a line on how the pod stands. `name` may be that of a workload that could not make its pod.
pub fn ask(namespace: Option<&str>, name: &str) -> Result<(String, Explanation)> {
    crate::block_on(async {
        let client = crate::connect().await?;
        let namespace = namespace.unwrap_or(client.default_namespace()).to_owned();
        let name = name.rsplit('/').next().unwrap_or(name);
        let pod = Api::<Pod>::namespaced(client.clone(), &namespace)
            .get_opt(name)
            .await
            .context("cannot read the pod")?;
        let Some(pod) = pod else {
            let is_its = |event: &Event| {
                event.involved_object.name.as_ref().is_some_and(|own| {
                    own == name || own.rsplit_once('-').is_some_and(|(base, _)| base == name)
                })
            };
            let refusals = events(&client, &namespace, "reason=FailedCreate").await;
            let refusal = refusals.into_iter().rfind(is_its).and_then(|event| event.message);
            let refusal = refusal.with_context(|| {
                format!("there is no pod {name} in the namespace {namespace}; name another with -n")
            })?;
            return Ok((
                format!("{namespace}/{name} cannot make its pod: {refusal}"),
                explain(&refusal),
            ));
        };
        let (standing, explanation) = about(&client, &pod).await?;
        Ok((format!("{namespace}/{name} {standing}"), explanation))
    })
}

/// The caller may not be allowed to read them.
async fn events(client: &Client, namespace: &str, fields: &str) -> Vec<Event> {
    let list = Api::namespaced(client.clone(), namespace)
        .list(&ListParams::default().fields(fields))
        .await;
    list.map(|list| list.items).unwrap_or_default()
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
    let (spec, request) = (pod.spec.clone().unwrap_or_default(), brief.request().resources);
    let standing = match &spec.node_name {
        Some(node) => format!("is {} on {node}", brief.status.phase),
        None => {
            format!("has no node: {}", brief.refusal().unwrap_or("no scheduler has looked at it"))
        }
    };
    if !request.wants_gpus() {
        let limits = spec
            .containers
            .iter()
            .filter_map(|container| container.resources.as_ref()?.limits.as_ref())
            .flatten();
        let is_ours = |name: &&String| {
            ["nvidia.com/", "aliyun.com/gpu", "volcano.sh/gpu"]
                .iter()
                .any(|start| name.starts_with(start))
        };
        let finding = match limits.map(|(name, _)| name).find(is_ours) {
            _ if spec.resource_claims.is_some() => {
                return Ok((standing, placed(client, pod, &spec, None).await));
            }
            Some(name) if resource::is_advertised(name) && name != GPU_RESOURCE => {
                return Ok((standing, placed(client, pod, &spec, None).await));
            }
            Some(name) => cause::SHARING_UNAVAILABLE.found(format!(
                "gpuyard's webhook has not seen its limit {name}; is the controller on?"
            )),
            None => {
                cause::GPU_NOT_REQUESTED.found("no container of it has an NVIDIA GPU in its limits")
            }
        };
        return Ok((standing, settled(vec![finding])));
    }
    let gpu_nodes = overview::nodes(client).await?;
    let explanation =
        match gpu_nodes.iter().find(|node| Some(&node.name) == spec.node_name.as_ref()) {
            _ if spec.node_name.is_none() => unplaced(client, &spec, &request, gpu_nodes).await?,
            node => placed(client, pod, &spec, node).await,
        };
    Ok((standing, explanation))
}

async fn unplaced(
    client: &Client,
    spec: &PodSpec,
    request: &Request,
    gpu_nodes: Vec<overview::Node>,
) -> Result<Explanation> {
    let nodes = Api::<Node>::all(client.clone())
        .list(&ListParams::default().labels("nvidia.com/gpu.present"))
        .await;
    let nodes = HashMap::<_, _>::from_iter(
        nodes.context("cannot list the nodes")?.into_iter().map(|node| (node.name_any(), node)),
    );
    if let Some(name) = nodes.keys().min().filter(|_| gpu_nodes.is_empty()) {
        return Ok(settled(vec![cause::DEVICE_PLUGIN_NOT_RUNNING.found(format!(
            "{name} is labelled as having a GPU, but no gpuyard agent has reported on it"
        ))]));
    }
    let candidate = |node: overview::Node| Candidate {
        barrier: nodes.get(&node.name).and_then(|own| barrier::between(spec, own)),
        devices: node.cards.into_iter().flat_map(|card| card.devices).collect(),
        allocations: node.allocations,
        takes_shares: node.sharing.is_some(),
        findings: node.findings,
        name: node.name,
    };
    Ok(settled(why::unplaced(request, &Vec::from_iter(gpu_nodes.into_iter().map(candidate)))))
}

async fn placed(
    client: &Client,
    pod: &Pod,
    spec: &PodSpec,
    node: Option<&overview::Node>,
) -> Explanation {
    let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
    let cards =
        Vec::from_iter(node.iter().flat_map(|node| &node.cards).filter(|card| {
            card.pods.iter().any(|own| own.name == name && own.namespace == namespace)
        }));
    let concerns_it = |finding: &&Finding| {
        finding.severity == Severity::Error
            && finding.card.as_ref().is_none_or(|uuid| cards.iter().any(|card| card.uuid == *uuid))
    };
    let mut findings =
        Vec::from_iter(node.iter().flat_map(|node| &node.findings).filter(concerns_it).cloned());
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
    let own_events = events(
        client,
        &namespace,
        &format!("involvedObject.uid={},type=Warning", pod.uid().unwrap_or_default()),
    )
    .await;
    // It has a node, so what once kept it from one is past.
    text.extend(
        own_events
            .into_iter()
            .filter(|event| event.reason.as_deref() != Some("FailedScheduling"))
            .filter_map(|event| event.message),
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
    if node.is_some() && !explanation.decided {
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
    if findings.is_empty() { explanation } else { settled(findings) }
}
