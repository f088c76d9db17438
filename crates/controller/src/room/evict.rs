//! Evicts a plan's victims, and tells each pod what is being done, and for whom.

use gpuyard_api::{notice::Notice, pod::Pod};
use gpuyard_core::{
    model::id::PodName,
    scheduling::room::plans::{Plan, Pods, Reason},
};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
};
use serde_json::json;

use crate::{cluster::Cluster, operator::Target, warnings::COMPONENT};

/// It stops at the first victim that may not go, since the rest would go in vain.
pub(super) async fn carry_out(cluster: &Cluster, plan: &Plan) -> kube::Result<()> {
    // An event is for those who can read its namespace.
    let story = |reader: &PodName| plan.story(|namespace| namespace == reader.namespace);
    let running =
        Vec::from_iter(plan.victims.iter().filter(|victim| victim.runs(&*cluster.scheduler())));
    for victim in running {
        if plan.pod.as_ref().is_some_and(|pod| !cluster.scheduler().waits(&pod.uid)) {
            return Ok(());
        }
        let (pod, node) = (&victim.pod, &*victim.from);
        let evict =
            async || Notice::Evict(pod.clone()).post(&cluster.client, COMPONENT, node).await;
        let (outcome, reason) = match plan.reason {
            Reason::Idle => (evict().await, "GpuIdleEvicted"),
            Reason::Move => (evict().await, "GpuPodMoved"),
            Reason::Preemption => (preempt(cluster, pod, &story(pod)).await, "Preempted"),
        };
        match outcome {
            Ok(()) => tell(cluster, pod, node, reason, &story(pod)).await,
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
            Err(error) => return Err(error),
        }
    }
    if let Some(pod) = plan.pod.as_ref().filter(|_| !plan.victims.is_empty()) {
        let news = Notice::Event {
            pod: Some(pod.clone()),
            is_warning: false,
            reason: "GpuRoomHeld",
            message: story(pod),
        };
        Target { client: &cluster.client, name: &plan.node }.tell(news).await;
    }
    Ok(())
}

/// As kube-scheduler does it: the condition that a Job's failure policy reads, and a delete that no budget stops.
async fn preempt(
    cluster: &Cluster,
    PodName { namespace, name, uid }: &PodName,
    message: &str,
) -> kube::Result<()> {
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), namespace);
    let condition = json!({
        "type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler", "message": message,
        "lastTransitionTime": format!("{:.0}", Timestamp::now()),
    });
    let patch = json!({ "metadata": { "uid": uid }, "status": { "conditions": [condition] } });
    pods.patch_status(name, &PatchParams::default(), &Patch::Strategic(patch)).await?;
    let preconditions = Some(Preconditions { uid: Some(uid.to_string()), resource_version: None });
    pods.delete(name, &DeleteParams { preconditions, ..DeleteParams::default() }).await.map(drop)
}

pub(super) async fn tell(
    cluster: &Cluster,
    pod: &PodName,
    node: &str,
    reason: &'static str,
    message: &str,
) {
    Target { client: &cluster.client, name: node }
        .tell(Notice::warning(Some(pod), reason, message))
        .await;
}
