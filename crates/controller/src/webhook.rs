//! The mutating admission webhook.

use std::{convert::Infallible, future, io, sync::Arc};

use anyhow::{Context, Result};
use gpuyard_core::request::admission::{Rules, admit};
use gpuyard_http as http;
use gpuyard_http::{Reply, Request};
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::{WEBHOOK_PORT, cluster::Cluster};

/// The port opens only once it can answer, which is what makes the pod ready.
pub(crate) async fn serve(
    cluster: Arc<Cluster>,
    mut identity: watch::Receiver<Option<TlsAcceptor>>,
) -> Result<Infallible> {
    identity.wait_for(Option::is_some).await?;
    cluster.policy.subscribe().wait_for(Option::is_some).await?;
    let open = |socket| {
        let acceptor = identity.borrow().clone();
        async { acceptor.ok_or(io::ErrorKind::NotConnected)?.accept(socket).await }
    };
    let answer = move |Request { body, .. }| future::ready(review(&cluster, &body));
    tracing::info!("serving the webhook");
    Ok(http::serve(http::listen_everywhere(WEBHOOK_PORT).await?, http::CALLS, open, answer).await)
}

fn review(cluster: &Cluster, body: &[u8]) -> Reply {
    let review: Value = serde_json::from_slice(body)?;
    let (request, policy) =
        (&review["request"], cluster.policy.borrow().clone().unwrap_or_default());
    let rules = Rules {
        unit: policy.sharing.gpushare_unit,
        scheduling: &policy.scheduling,
        serves_gpushare: cluster.serves_gpushare,
    };

    let mut object = request["object"].clone();
    let mut response = match admit(
        request["kind"]["kind"].as_str().context("this is no AdmissionReview")?,
        &mut object,
        rules,
    ) {
        Ok(()) => {
            let patch =
                ByteString(serde_json::to_vec(&json_patch::diff(&request["object"], &object))?);
            json!({ "allowed": true, "patchType": "JSONPatch", "patch": patch })
        }
        Err(reason) => json!({ "allowed": false, "status": { "code": 400, "message": reason } }),
    };
    response["uid"] = request["uid"].clone();
    http::json(
        &json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response }),
    )
}
