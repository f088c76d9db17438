//! Evicts pods that have been warned of being idle, where that lets a waiting pod run.

use std::{
    collections::HashMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use gpuyard_api::notice::Notice;
use gpuyard_core::{
    model::{id::PodUid, policy::IdlePods},
    request::gpu_pod::GpuPod,
    scheduling::idle,
};
use gpuyard_formats::Convert;
use k8s_openapi::jiff::Timestamp;
use tokio::time::sleep;

use crate::{cluster::Cluster, operator::Target, warnings::COMPONENT};

const EVERY: Duration = Duration::from_secs(2);
/// A pod that could not be evicted is passed over for this long, so that another can go in its place.
const SPARED_FOR: Duration = Duration::from_secs(60);
/// As long as Kubernetes keeps an event.
const RETOLD_AFTER: Duration = Duration::from_secs(3600);

pub(crate) async fn run(cluster: &Cluster) -> Infallible {
    cluster.complete().await;
    let (mut spared, mut told) =
        (HashMap::<PodUid, Instant>::new(), HashMap::<PodUid, Instant>::new());
    loop {
        sleep(EVERY).await;
        let policy: Option<IdlePods> =
            cluster.active_policy().map(|policy| policy.spec.idle_pods.convert());
        let Some(policy) = policy.filter(|policy| policy.warn_after_seconds > 0) else { continue };
        spared.retain(|_, since| since.elapsed() < SPARED_FOR);
        told.retain(|_, since| since.elapsed() < RETOLD_AFTER);
        for pod in victims(cluster, policy, &spared) {
            let (name, node) = (pod.request.pod_name(), pod.node.as_deref().unwrap_or_default());
            let tell = async |reason, message| {
                Target { client: &cluster.client, name: node }
                    .tell(Notice::warning(Some(&name), reason, message))
                    .await
            };
            if !policy.evict {
                if told.insert(name.uid.clone(), Instant::now()).is_none() {
                    tell(
                        "GpuIdleWouldEvict",
                        "with idlePods.evict, this idle pod would now be evicted for a waiting one",
                    )
                    .await;
                }
                continue;
            }
            match Notice::Evict(name.clone()).post(&cluster.client, COMPONENT, node).await {
                Ok(()) => {
                    tell(
                        "GpuIdleEvicted",
                        "evicted, since its GPU was idle and another pod waits for the room",
                    )
                    .await
                }
                // The other replica was quicker.
                Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
                Err(error) => {
                    tracing::info!(
                        "cannot evict the idle {}/{}: {error}",
                        name.namespace,
                        name.name
                    );
                    spared.insert(name.uid, Instant::now());
                    // The rest alone would not make the room.
                    break;
                }
            }
        }
    }
}

fn victims(cluster: &Cluster, policy: IdlePods, spared: &HashMap<PodUid, Instant>) -> Vec<GpuPod> {
    let (tenants, now) = (cluster.tenants(), Timestamp::now().as_second().unsigned_abs());
    let is_overdue = |pod: &GpuPod| {
        let has_had_its_grace = |at: u64| at.saturating_add(policy.grace_seconds.into()) <= now;
        tenants.warned_at(pod).is_some_and(has_had_its_grace)
            && !spared.contains_key(&pod.request.uid)
    };
    if !tenants.pods().any(is_overdue) {
        return Vec::new();
    }
    idle::victims(&cluster.scheduler(), &tenants.hosts, tenants.pods(), is_overdue)
        .into_iter()
        .cloned()
        .collect()
}
