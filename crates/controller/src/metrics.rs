//! Serves the controller's metrics, and the kubelet's probes.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use anyhow::Result;
use gpuyard_api::access;
use gpuyard_core::metrics::text;
use gpuyard_http as http;
use gpuyard_http::monitoring::{self, Endpoint, HEALTH_PATH, READY_PATH};

use crate::cluster::Cluster;

pub(crate) async fn serve(cluster: Arc<Cluster>, endpoint: Endpoint) -> Result<Infallible> {
    let route = move |path: &str| match path {
        "/metrics" => {
            let stranded = cluster.is_complete().then(|| cluster.scheduler().stranded());
            http::page(text::CONTENT_TYPE, cluster.placements().render(stranded))
        }
        HEALTH_PATH => http::probe(None),
        READY_PATH => http::probe(
            cluster
                .awaits_webhook
                .load(Relaxed)
                .then_some("the webhook's certificate and the policy"),
        ),
        _ => Ok(None),
    };
    monitoring::serve(endpoint, access::may_get, route).await
}
