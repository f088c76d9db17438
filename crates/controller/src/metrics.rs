//! Serves the controller's metrics, and the kubelet's probes.

use std::{
    convert::Infallible,
    future,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use anyhow::Result;
use gpuyard_api::{HEALTH_PATH, METRICS_PORT, READY_PATH};
use gpuyard_core::metrics::text;
use gpuyard_http as http;
use gpuyard_http::Request;

use crate::cluster::Cluster;

pub(crate) async fn serve(cluster: Arc<Cluster>) -> Result<Infallible> {
    let route = move |Request { path, .. }| {
        future::ready(match &*path {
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
        })
    };
    Ok(http::serve(http::listen_everywhere(METRICS_PORT).await?, http::PAGES, http::plain, route)
        .await)
}
