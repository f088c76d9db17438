//! Serves the controller's metrics.

use std::{convert::Infallible, future, sync::Arc};

use anyhow::Result;
use gpuyard_api::METRICS_PORT;
use gpuyard_core::metrics::text;
use gpuyard_http::{self as http, Request};

use crate::cluster::Cluster;

pub(crate) async fn serve(cluster: Arc<Cluster>) -> Result<Infallible> {
    let route = move |Request { path, .. }| {
        future::ready(match &*path {
            "/metrics" => {
                let stranded = cluster.is_complete().then(|| cluster.scheduler().stranded());
                http::page(text::CONTENT_TYPE, cluster.placements().render(stranded))
            }
            _ => Ok(None),
        })
    };
    Ok(http::serve(http::listen_everywhere(METRICS_PORT).await?, http::PAGES, http::plain, route)
        .await)
}
