//! The routes of gpushare's extender, for admins whose own scheduler calls them.

use std::{convert::Infallible, sync::Arc};

use anyhow::Result;
use gpuyard_client::overview::{self, Overview};
use gpuyard_http as http;
use gpuyard_http::{Reply, Request};
use serde_json::{Value, json};

use crate::{GPUSHARE_PORT, cluster::Cluster, extender};

pub(crate) async fn serve(cluster: Arc<Cluster>) -> Result<Infallible> {
    let route = move |Request { path, body, .. }| {
        let cluster = cluster.clone();
        async move { answer(&cluster, &path, &body).await }
    };
    Ok(http::serve(http::listen_everywhere(GPUSHARE_PORT).await?, http::CALLS, http::plain, route)
        .await)
}

async fn answer(cluster: &Cluster, path: &str, body: &[u8]) -> Reply {
    match Vec::from_iter(path.split('/').filter(|part| !part.is_empty()))[..] {
        ["version"] => http::page("text/plain", env!("CARGO_PKG_VERSION")),
        ["gpushare-scheduler", verb @ ("filter" | "bind")] => {
            extender::answer(cluster, verb, body).await
        }
        ["gpushare-scheduler", "inspect", ref name @ ..] => http::json(&inspect(
            &overview::fetch_for_gpushare(&cluster.client).await?,
            name.first().copied(),
        )),
        _ => Ok(None),
    }
}

fn inspect(overview: &Overview, only: Option<&str>) -> Value {
    let nodes = overview.nodes.iter().filter(|node| only.is_none_or(|name| name == node.name)).map(|node| {
        let (cards, (used, total)) = (node.cards.iter(), overview.units_of(&node.cards));
        let cards = cards.map(|card| {
            let pods = card.pods.iter().map(|pod| json!({ "name": pod.name, "namespace": pod.namespace, "usedGPU": overview.units(pod.memory_mib) }));
            let (used, total) = overview.units_of([card]);
            json!({ "id": card.index, "totalGPU": total, "usedGPU": used, "pods": Vec::from_iter(pods) })
        });
        json!({ "name": node.name, "totalGPU": total, "usedGPU": used, "devs": Vec::from_iter(cards) })
    });
    match (Vec::from_iter(nodes), only) {
        (nodes, Some(name)) if nodes.is_empty() => {
            json!({ "nodes": nodes, "error": format!("{name} is no GPU node") })
        }
        (nodes, _) => json!({ "nodes": nodes }),
    }
}
