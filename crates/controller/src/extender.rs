//! The scheduler's extender: filter, prioritize, preempt and bind.

use std::{
    convert::Infallible,
    net::Ipv4Addr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use gpuyard_api::{
    GPU_RESOURCE, PLAN_ANNOTATION, WAKE_ANNOTATION, error_text, extender as wire,
    gpu_node::GpuNode, node::Node, pod::Pod,
};
use gpuyard_core::{
    request::admission::SCHEDULER,
    scheduling::scheduler::{Filtered, Refusal},
};
use gpuyard_http as http;
use gpuyard_http::{Reply, Request};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::{Value, from_slice, json};
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};

use crate::cluster::Cluster;

const WAKE_EVERY: Duration = Duration::from_millis(100);
/// The time for another scheduler to see a lowered count, and for us to see what it bound before that.
const SETTLE: Duration = Duration::from_millis(300);
const AGENT_PATIENCE: Duration = Duration::from_secs(5);
const AGENT_POLL: Duration = Duration::from_millis(20);

pub(crate) async fn serve(cluster: Arc<Cluster>, port: u16) -> Result<Infallible> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .await
        .with_context(|| format!("cannot listen on port {port}"))?;
    let route = move |Request { path, body, .. }| {
        let cluster = cluster.clone();
        async move { answer(&cluster, path.trim_start_matches('/'), &body).await }
    };
    Ok(http::serve(listener, http::CALLS, http::plain, route).await)
}

pub(crate) async fn answer(cluster: &Cluster, verb: &str, body: &[u8]) -> Reply {
    cluster.complete().await;
    let start = Instant::now();
    let reply = take_step(cluster, verb, body).await;
    cluster.placements().took(verb, start.elapsed());
    reply
}

async fn take_step(cluster: &Cluster, verb: &str, body: &[u8]) -> Reply {
    let candidates = || {
        from_slice::<wire::Candidates>(body)
            .context("the extender must be configured with nodeCacheCapable: true")
    };
    match verb {
        "filter" => {
            let wire::Candidates { pod, node_names } = candidates()?;
            // An admin's own scheduler has scoring of its own.
            let may_choose = pod.spec.scheduler_name == SCHEDULER && !pod.spec.has_preferences();
            let (pod, mut scheduler) = (pod.summary(), cluster.scheduler());
            let chosen =
                may_choose.then(|| scheduler.choose(&pod, &node_names, Instant::now())).flatten();
            let filtered = match chosen {
                Some(name) => Filtered { fitting: vec![name], ..Filtered::default() },
                None => scheduler.filter(pod, &node_names, Instant::now()),
            };
            filtered.refusal.inspect(|&reason| cluster.placements().refused(reason));
            http::json(&wire::Filtered {
                node_names: &filtered.fitting,
                failed_nodes: &filtered.refused,
            })
        }
        "prioritize" => {
            let wire::Candidates { pod, node_names } = candidates()?;
            let scores = cluster.scheduler().prioritize(&pod.summary(), &node_names);
            http::json(&Vec::from_iter(
                node_names
                    .into_iter()
                    .zip(scores)
                    .map(|(host, score)| wire::Priority { host, score }),
            ))
        }
        "preempt" => http::json(&preempt(cluster, from_slice(body)?)),
        "bind" => {
            let binding: wire::Binding = from_slice(body)?;
            let failure = bind(cluster, &binding)
                .await
                .err()
                .inspect(|_| cluster.scheduler().unclaim(&binding.pod_uid));
            http::json(&wire::Outcome {
                error: failure.map(|error| error_text(&*error)).unwrap_or_default(),
            })
        }
        _ => Ok(None),
    }
}

fn preempt(cluster: &Cluster, mut preemption: wire::Preemption) -> wire::Preemption {
    let (pod, scheduler) = (preemption.pod.summary(), cluster.scheduler());
    let is_planned = scheduler.is_planned(&pod);
    preemption.node_name_to_meta_victims.retain(|node, victims| {
        let proposed: Vec<_> =
            victims.pods.take().into_iter().flatten().map(|victim| victim.uid).collect();
        victims.pods = scheduler
            .victims(&pod, node, &proposed, is_planned)
            .map(|uids| uids.into_iter().map(|uid| wire::Victim { uid }).collect());
        victims.pods.is_some()
    });
    preemption
}

/// One write names both the node and the cards, so no lock is needed.
#[tracing::instrument(skip_all, fields(pod = %format_args!("{pod_namespace}/{pod_name}"), %node))]
async fn bind(
    cluster: &Cluster,
    wire::Binding { pod_name, pod_namespace, pod_uid, node }: &wire::Binding,
) -> Result<()> {
    let claim = || {
        let claimed = cluster.scheduler().claim(pod_uid, node, Instant::now());
        claimed.inspect_err(|_| cluster.placements().refused(Refusal::RoomGone))
    };
    let mut claimed = claim()?;
    if let Some(left) = claimed.whole_cards_left
        && cluster.scheduler().has_foreign_whole_pods()
    {
        // Another scheduler may be giving the idle card away. Its pod would keep it, and this one wait on the node.
        lower_whole_cards(cluster, node, left).await?;
        sleep(SETTLE).await;
        claimed = claim()?;
    }
    if cluster.scheduler().needs_placeholder(pod_uid) {
        let announced = timeout(AGENT_PATIENCE, announce(cluster, node, pod_uid)).await;
        announced.with_context(|| format!("the gpuyard agent of {node} does not answer"))??;
    }

    let mut binding = json!({ "apiVersion": "v1", "kind": "Binding", "metadata": { "name": pod_name, "uid": pod_uid }, "target": { "kind": "Node", "name": node } });
    if !claimed.plan.is_empty() {
        binding["metadata"]["annotations"][PLAN_ANNOTATION] =
            serde_json::to_string(&claimed.plan)?.into();
    }
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), pod_namespace);
    let _: Value =
        pods.create_subresource("binding", pod_name, &PostParams::default(), &binding).await?;
    tracing::debug!(plan = ?claimed.plan, "bound");
    Ok(())
}

/// Returns once the agent has prepared the kubelet for a pod with `nvidia.com/gpu: 0`.
async fn announce(cluster: &Cluster, node: &str, pod: &str) -> kube::Result<()> {
    let nodes = Api::<GpuNode>::all(cluster.client.clone());
    let set = async |pod: Option<&str>| {
        let patch = Patch::Merge(json!({ "spec": { "admitting": pod } }));
        nodes.patch(node, &PatchParams::default(), &patch).await
    };
    // A second try at the same pod must be a change too.
    set(None).await?;
    let generation = set(Some(pod)).await?.metadata.generation;
    while nodes.get(node).await?.status.and_then(|status| status.observed_generation) < generation {
        sleep(AGENT_POLL).await;
    }
    Ok(())
}

/// Should the share not come after all, the kubelet puts the count right within 10 s.
async fn lower_whole_cards(cluster: &Cluster, name: &str, left: u32) -> kube::Result<()> {
    let nodes = Api::<Node>::all(cluster.client.clone());
    loop {
        let node = nodes.get(name).await?;
        if node.allocatable_milli(GPU_RESOURCE).is_none_or(|milli| milli / 1000 <= left.into()) {
            return Ok(());
        }
        // The patch applies on that version only, or two bindings could raise each other's count.
        let patch = json!({ "metadata": { "resourceVersion": node.resource_version() }, "status": { "allocatable": { GPU_RESOURCE: left.to_string() } } });
        match nodes.patch_status(name, &PatchParams::default(), &Patch::Merge(patch)).await {
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            outcome => return outcome.map(drop),
        }
    }
}

/// Left alone, the scheduler would look at a refused pod again only after five minutes.
pub(crate) async fn wake_pods(cluster: &Cluster) -> Infallible {
    cluster.complete().await;
    let wake = async |(namespace, name): (String, String)| {
        let patch = Patch::Merge(
            json!({ "metadata": { "annotations": { WAKE_ANNOTATION: Timestamp::now().to_string() } } }),
        );
        // The patch goes through the status, which the scheduler may write anyway, and which cannot change a pod's spec.
        if let Err(error) = Api::<Pod>::namespaced(cluster.client.clone(), &namespace)
            .patch_status(&name, &PatchParams::default(), &patch)
            .await
        {
            tracing::info!("cannot wake {namespace}/{name}: {}", error_text(&error));
        }
    };
    loop {
        let pods = cluster.scheduler().pods_to_wake(Instant::now());
        stream::iter(pods).for_each_concurrent(8, wake).await;
        sleep(WAKE_EVERY).await;
    }
}
