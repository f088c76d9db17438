//! The mutating admission webhook.

use std::{
    convert::Infallible,
    future, io,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use anyhow::{Context, Result};
use gpuyard_core::{
    model::{cause, resource::GPUSHARE_MEMORY},
    request::{
        admission::{Rules, admit, readmit},
        pod::PodSpec,
    },
};
use gpuyard_http as http;
use gpuyard_http::{Reply, Request};
use kube::core::{
    DynamicObject,
    admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::cluster::Cluster;

pub(crate) async fn serve(
    cluster: Arc<Cluster>,
    port: u16,
    mut identity: watch::Receiver<Option<TlsAcceptor>>,
) -> Result<Infallible> {
    identity.wait_for(Option::is_some).await?;
    cluster.policy.subscribe().wait_for(Option::is_some).await?;
    cluster.constraints.listed().await;
    let open = |socket| {
        let acceptor = identity.borrow().clone();
        async { acceptor.ok_or(io::ErrorKind::NotConnected)?.accept(socket).await }
    };
    let listener = http::listen_everywhere(port).await?;
    cluster.awaits_webhook.store(false, Relaxed);
    let answer = move |Request { body, .. }| future::ready(review(&cluster, &body));
    tracing::info!("serving the webhook");
    Ok(http::serve(listener, http::CALLS, open, answer).await)
}

fn review(cluster: &Cluster, body: &[u8]) -> Reply {
    let review: AdmissionReview<DynamicObject> =
        serde_json::from_slice(body).context("this is no AdmissionReview")?;
    let request: AdmissionRequest<_> = review.try_into()?;
    let policy = cluster.settings();
    let constraints = &cluster.constraints.of(request.namespace.as_deref().unwrap_or_default());
    let rules = Rules {
        unit: policy.nodes.sharing.gpushare_unit,
        scheduling: &policy.scheduling,
        serves_gpushare: cluster.serves_gpushare,
        constraints,
        cards: cluster.card_sizes(),
    };

    let (before, mut response) = (json!(request.object), AdmissionResponse::from(&request));
    let mut after = before.clone();
    let outcome = match (&*request.kind.kind, &request.old_object) {
        ("Pod", Some(stored)) => {
            readmit(&mut after, &json!(stored), rules.unit).map(|()| Vec::new())
        }
        // A wrong unit would be a size that is a thousand times off, in a spec that cannot change.
        ("Pod", None) if cluster.is_policy_unknown() && asks_in_units(&before) => {
            Err(cause::OBJECT_UNREADABLE
                .found(format!(
                    "the GpuPolicy, which has the unit of {GPUSHARE_MEMORY}, cannot be read"
                ))
                .into())
        }
        (kind, _) => admit(kind, &mut after, rules),
    };
    let response = match outcome.map_err(|error| format!("{error:#}")) {
        Ok(warnings) => {
            response.warnings = Some(warnings);
            response.with_patch(json_patch::diff(&before, &after))?
        }
        Err(reason) => {
            tracing::debug!(kind = request.kind.kind, name = request.name, %reason, "refused");
            response.result.code = 400;
            response.deny(reason)
        }
    };
    http::json(&response.into_review())
}

fn asks_in_units(pod: &Value) -> bool {
    PodSpec::deserialize(&pod["spec"])
        .is_ok_and(|spec| spec.resources().any(|name| name == GPUSHARE_MEMORY))
}
