//! The admission webhook: it rewrites requests, and then holds pods to their quotas.

use std::{
    convert::Infallible,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use anyhow::{Context, Result, anyhow};
use gpuyard_api::{dra::ResourceClaim, pod::Pod};
use gpuyard_core::model::policy::Policy;
use gpuyard_core::{
    model::{
        cause,
        resource::{GPUSHARE_MEMORY, RESERVATION},
    },
    request::{
        admission::{Rules, admit, ask_for_instances, make_claims, readmit},
        kueue::{Counting, QUEUE_LABEL},
        pod::PodSpec,
    },
};
use gpuyard_http as http;
use gpuyard_http::{Reply, Request};
use kube::{
    ResourceExt,
    core::{
        DynamicObject,
        admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
    },
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::{cluster::Cluster, dra, kueue, quota::Reviews};

const QUOTA_PATH: &str = "/quota";

pub(crate) async fn serve(
    cluster: Arc<Cluster>,
    reviews: Reviews,
    port: u16,
    mut identity: watch::Receiver<Option<TlsAcceptor>>,
) -> Result<Infallible> {
    identity.wait_for(Option::is_some).await?;
    cluster.policy.subscribe().wait_for(Option::is_some).await?;
    cluster.constraints.listed().await;
    // A pod keeps the form that it gets here, which depends on its nodes. With the wrong one, none of them takes it.
    cluster.nodes_listed().await;
    let open = |socket| {
        let acceptor = identity.borrow().clone();
        async { acceptor.ok_or(io::ErrorKind::NotConnected)?.accept(socket).await }
    };
    let listener = http::listen_everywhere(port).await?;
    cluster.awaits_webhook.store(false, Relaxed);
    let answer = move |request| {
        let (cluster, reviews) = (cluster.clone(), reviews.clone());
        async move { review(&cluster, &reviews, request).await }
    };
    tracing::info!("serving the webhook");
    Ok(http::serve(listener, http::CALLS, open, answer).await)
}

async fn review(
    cluster: &Cluster,
    reviews: &Reviews,
    Request { path, body, .. }: Request,
) -> Reply {
    let review: AdmissionReview<DynamicObject> =
        serde_json::from_slice(&body).context("this is no AdmissionReview")?;
    let request = review.try_into()?;
    let response = match &*path {
        QUOTA_PATH => check_quota(cluster, reviews, &request).await?,
        _ => rewrite(cluster, &request, queue_of(cluster, &request).await).await?,
    };
    http::json(&response.into_review())
}

async fn check_quota(
    cluster: &Cluster,
    reviews: &Reviews,
    request: &AdmissionRequest<DynamicObject>,
) -> Result<AdmissionResponse> {
    let mut response = AdmissionResponse::from(request);
    let quotas = cluster.constraints.quotas_of(request.namespace.as_deref().unwrap_or_default());
    if quotas.iter().any(|quota| quota.counts_shares)
        && let Some(pod) = match &*request.kind.kind {
            "ResourceClaim" => ResourceClaim::deserialize(json!(request.object))?.gpu_pod(),
            _ => Pod::deserialize(json!(request.object))?.gpu_pod(),
        }
        && let Err(refusal) = reviews.ask(pod, request.dry_run).await?
    {
        (response.result.code, response.result.reason) = (403, "Forbidden".into());
        return Ok(response.deny(refusal));
    }
    Ok(response)
}

async fn queue_of(
    cluster: &Cluster,
    request: &AdmissionRequest<DynamicObject>,
) -> Option<Counting> {
    match &request.old_object {
        Some(stored) if request.kind.kind == "Job" => Counting::of_stored(&json!(stored)),
        Some(_) => None,
        None => {
            let queue = request.object.as_ref()?.labels().get(QUEUE_LABEL)?;
            Some(kueue::counting(&cluster.client, request.namespace.as_ref()?, queue).await)
        }
    }
}

async fn rewrite(
    cluster: &Cluster,
    request: &AdmissionRequest<DynamicObject>,
    queue: Option<Counting>,
) -> Result<AdmissionResponse> {
    let (policy, namespace) =
        (cluster.settings(), request.namespace.as_deref().unwrap_or_default());
    let rules = Rules {
        unit: policy.nodes.sharing.gpushare_unit,
        scheduling: &policy.scheduling,
        serves_gpushare: cluster.serves_gpushare,
        constraints: &cluster.constraints.of(namespace),
        quotas: &cluster.constraints.quotas_of(namespace),
        queue,
        cards: cluster.card_sizes(),
    };

    let (before, mut response) = (json!(request.object), AdmissionResponse::from(request));
    let mut after = before.clone();
    let outcome = match (&*request.kind.kind, &request.old_object) {
        ("Pod", _) if asks_for(&before, RESERVATION) => {
            match namespace == cluster.client.default_namespace() {
                true => Ok(Vec::new()),
                false => Err(anyhow!(
                    "{RESERVATION} is for gpuyard's own pods; take it out of the limits"
                )),
            }
        }
        ("Pod", Some(stored)) => {
            readmit(&mut after, &json!(stored), rules.unit).map(|()| Vec::new())
        }
        // A wrong unit would be a size that is a thousand times off, in a spec that cannot change.
        ("Pod", None) if cluster.is_policy_unknown() && asks_for(&before, GPUSHARE_MEMORY) => {
            Err(cause::OBJECT_UNREADABLE
                .found(format!(
                    "the GpuPolicy, which has the unit of {GPUSHARE_MEMORY}, cannot be read"
                ))
                .into())
        }
        ("Pod", None)
            if policy.uses_dra() || policy.makes_instances() || cluster.is_policy_unknown() =>
        {
            admit_pod(cluster, request, &mut after, rules, &policy).await
        }
        (kind, _) => admit(kind, &mut after, rules),
    };
    Ok(match outcome.map_err(|error| format!("{error:#}")) {
        Ok(warnings) => {
            response.warnings = Some(warnings);
            response.with_patch(json_patch::diff(&before, &after))?
        }
        Err(reason) => {
            tracing::debug!(kind = request.kind.kind, name = request.name, %reason, "refused");
            response.result.code = 400;
            response.deny(reason)
        }
    })
}

/// As [`admit`], with what depends on the nodes that the pod may use: whether they make MIG instances, and whether all have DRA.
async fn admit_pod(
    cluster: &Cluster,
    request: &AdmissionRequest<DynamicObject>,
    pod: &mut Value,
    rules: Rules<'_>,
    policy: &Policy,
) -> Result<Vec<String>> {
    let Ok(spec) = PodSpec::deserialize(&pod["spec"]) else { return admit("Pod", pod, rules) };
    let placement = spec.placement();
    // Only a scheduler allocates claims.
    let dra_nodes =
        cluster.tenants().dra_nodes(&placement, policy).filter(|_| spec.node_name.is_none());
    if policy.makes_instances() || dra_nodes.is_some() {
        ask_for_instances(pod, rules.constraints, |name| {
            cluster.tenants().makes(name, &placement, policy)
        })?;
    }
    let admitted = admit("Pod", pod, rules)?;
    if cluster.is_policy_unknown()
        && spec.node_name.is_none()
        && cluster.tenants().lacks_reports(&placement)
        && Pod::deserialize(&*pod)?.gpu_pod().is_some()
    {
        let evidence = "neither the GpuPolicy nor a GpuNode says whether the pod's nodes have DRA";
        return Err(cause::OBJECT_UNREADABLE.found(evidence).into());
    }
    let Some(nodes) = dra_nodes else { return Ok(admitted) };
    let (templates, warnings) = make_claims(pod, &nodes)?;
    if !request.dry_run {
        dra::make_templates(cluster, request.namespace.as_deref().unwrap_or_default(), templates)
            .await?;
    }
    Ok([admitted, warnings].concat())
}

fn asks_for(pod: &Value, resource: &str) -> bool {
    PodSpec::deserialize(&pod["spec"])
        .is_ok_and(|spec| spec.resources().any(|name| name == resource))
}
