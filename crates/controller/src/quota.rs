//! Holds pods to their namespace's quota, whichever replica is asked.
//!
//! No replica's watch has a pod that is still being admitted. So each admitted pod leaves a claim on one
//! Lease, which is written only over the version that was read. One write serves all the pods that wait.

use std::convert::Infallible;

use anyhow::{Result, ensure};
use gpuyard_api::error_text;
use gpuyard_core::request::{gpu_pod::GpuPod, quota::Claim};
use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};
use kube::{Api, ResourceExt, api::PostParams};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::cluster::Cluster;

const ANNOTATION: &str = "gpuyard.io/claims";
const FORMAT: u32 = 1;
const BATCH: usize = 256;

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    #[serde(default)]
    claims: Vec<Claim>,
}

/// An error is the refusal, for the user to read.
type Verdict = Result<(), String>;

pub(crate) struct Review {
    pod: GpuPod,
    is_dry_run: bool,
    verdict: oneshot::Sender<Verdict>,
}

#[derive(Clone)]
pub(crate) struct Reviews(mpsc::Sender<Review>);

pub(crate) fn channel() -> (Reviews, mpsc::Receiver<Review>) {
    let (sender, inbox) = mpsc::channel(BATCH);
    (Reviews(sender), inbox)
}

impl Reviews {
    pub(crate) async fn ask(&self, pod: GpuPod, is_dry_run: bool) -> Result<Verdict> {
        let (verdict, reply) = oneshot::channel();
        _ = self.0.send(Review { pod, is_dry_run, verdict }).await;
        Ok(reply.await?)
    }
}

pub(crate) async fn review(
    cluster: &Cluster,
    name: &str,
    mut inbox: mpsc::Receiver<Review>,
) -> Infallible {
    cluster.complete().await;
    let (name, mut batch) = (format!("{name}-quota"), Vec::new());
    loop {
        inbox.recv_many(&mut batch, BATCH).await;
        let verdicts = loop {
            // The API server has given up on these, and a claim would only be in the way.
            batch.retain(|review| !review.verdict.is_closed());
            match settle(cluster, &name, &batch).await {
                Ok(Some(verdicts)) => break verdicts,
                Ok(None) => {}
                Err(error) => {
                    let refusal = format!(
                        "the quota cannot be checked, so try again: the Lease {name}: {}",
                        error_text(&*error)
                    );
                    tracing::warn!("{refusal}");
                    break vec![Err(refusal); batch.len()];
                }
            }
        };
        for (review, verdict) in batch.drain(..).zip(verdicts) {
            _ = review.verdict.send(verdict);
        }
    }
}

/// Nothing if another replica has written meanwhile.
async fn settle(cluster: &Cluster, name: &str, batch: &[Review]) -> Result<Option<Vec<Verdict>>> {
    let leases = Api::<Lease>::default_namespaced(cluster.client.clone());
    let mut lease = leases.get_opt(name).await?.unwrap_or_default();
    let stored =
        lease.annotations().get(ANNOTATION).and_then(|text| serde_json::from_str(text).ok());
    let Stored { version, mut claims } = stored.unwrap_or_default();
    ensure!(version <= FORMAT, "a newer gpuyard has written it; delete it after a downgrade");

    let now = Timestamp::now().as_second();
    claims.retain(|claim| cluster.tenants().stands(claim, now));
    let standing = claims.len();
    let verdicts = Vec::from_iter(batch.iter().map(|Review { pod, is_dry_run, .. }| {
        let namespace = &pod.request.namespace;
        let quotas = cluster.constraints.quotas_of(namespace);
        let claim = cluster.tenants().usage(namespace, &claims, now).admit(pod, &quotas)?;
        claims.extend((!is_dry_run).then_some(claim));
        Ok(())
    }));
    if claims.len() == standing {
        return Ok(Some(verdicts));
    }

    let text = serde_json::to_string(&Stored { version: FORMAT, claims })?;
    lease.annotations_mut().insert(ANNOTATION.into(), text);
    let written = match lease.metadata.name.replace(name.into()) {
        Some(_) => leases.replace(name, &PostParams::default(), &lease).await,
        None => leases.create(&PostParams::default(), &lease).await,
    };
    match written {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(None),
        written => Ok(written.map(|_| Some(verdicts))?),
    }
}
