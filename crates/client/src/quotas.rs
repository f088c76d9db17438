//! What each namespace has used of its quotas, counted as the webhook counts.

use futures::{StreamExt, stream};
use gpuyard_api::{
    dra::ResourceClaim,
    pod::{LIVE, Pod},
};
use gpuyard_core::request::{
    placement::Hosts,
    quota::{Quota, Usage},
};
use k8s_openapi::{api::core::v1::ResourceQuota, jiff::Timestamp};
use kube::{Api, Client, ResourceExt, api::ListParams};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

use crate::scope::Scope;

const AT_ONCE: usize = 8;

/// In cards.
#[derive(Debug, Serialize, Deserialize)]
pub struct QuotaUse {
    pub namespace: String,
    pub name: String,
    pub used: f64,
    pub hard: f64,
}

/// By namespace.
pub(crate) type Quotas = BTreeMap<String, Vec<Quota>>;

/// Leaves out what the caller may not read.
pub(crate) async fn list(client: &Client, scope: &Scope) -> Quotas {
    let mut quotas = Quotas::new();
    for stored in
        scope.api::<ResourceQuota>(client).list(&ListParams::default()).await.into_iter().flatten()
    {
        if let Some(quota) = gpuyard_api::quota::read(&stored) {
            quotas.entry(stored.namespace().unwrap_or_default()).or_default().push(quota);
        }
    }
    quotas
}

/// Leaves out a namespace whose pods the caller may not list.
pub(crate) async fn uses(client: &Client, quotas: Quotas, hosts: &Hosts) -> Vec<QuotaUse> {
    let of_namespace = |(namespace, quotas): (String, Vec<Quota>)| async move {
        let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
        let Ok(pods) = pods.list(&ListParams::default().fields(LIVE)).await else {
            return Vec::new();
        };
        let claims = Api::<ResourceClaim>::namespaced(client.clone(), &namespace);
        let claims = claims.list(&ListParams::default()).await.into_iter().flatten();
        let pods = Vec::from_iter(
            pods.iter().filter_map(Pod::gpu_pod).chain(claims.filter_map(|it| it.gpu_pod())),
        );
        let usage = Usage {
            pods: pods.iter().collect(),
            claims: Vec::new(),
            hosts,
            now: Timestamp::now().as_second(),
        };
        Vec::from_iter(quotas.into_iter().map(|quota| {
            let [used, hard] =
                [usage.used(&quota), quota.hard_milli].map(|milli| milli as f64 / 1000.0);
            QuotaUse { namespace: namespace.clone(), name: quota.name, used, hard }
        }))
    };
    stream::iter(quotas).map(of_namespace).buffered(AT_ONCE).concat().await
}
