//! Keeps the reservations and stand-ins of `core::scheduling::autoscaling`. Every replica may do so at once.

mod pods;

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use gpuyard_api::{error_text, gpu_policy::GpuPolicy, pod::Pod};
use gpuyard_core::scheduling::autoscaling::{self, Reservation};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
    runtime::{WatchStreamExt, reflector, watcher},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use self::pods::{Maker, SELECTOR, Wanted};
use crate::{cluster::Cluster, warnings};

const EVERY: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 8;

pub(crate) async fn run(cluster: &Cluster, release: &str) -> Infallible {
    let api = Api::<Pod>::default_namespaced(cluster.client.clone());
    let (store, writer) = reflector::store();
    let follow = async {
        let events = watcher(api.clone(), watcher::Config::default().labels(SELECTOR));
        let mut events = pin!(events.default_backoff().reflect(writer));
        while events.next().await.is_some() {}
        std::future::pending().await
    };
    let keep = async {
        cluster.complete().await;
        cluster.policy.subscribe().wait_for(Option::is_some).await.ok();
        _ = store.wait_until_ready().await;
        // A failure that passes must not use up the event for a refusal that lasts.
        let mut told = BTreeSet::new();
        loop {
            let policy = cluster.active_policy().filter(|policy| policy.spec.scheduling.autoscaler);
            if let Err(error) =
                reconcile(cluster, &api, release, policy.as_ref(), store.state()).await
            {
                let message = failure_text(&error);
                tracing::warn!("{message}");
                if let Some(policy) = policy.filter(|_| told.insert(is_refusal(&error))) {
                    warnings::warn(
                        &cluster.client,
                        &policy.object_ref(&()),
                        "AutoscalerPodsFailed",
                        &message,
                    )
                    .await;
                }
                sleep(AFTER_FAILURE).await;
            }
            sleep(EVERY).await;
        }
    };
    tokio::select! {
        never = follow => never,
        never = keep => never,
    }
}

fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 403)
}

/// The chart gives the rights and the priority classes only when its own values ask for them.
fn failure_text(error: &anyhow::Error) -> String {
    let question = match is_refusal(error) {
        true => "; is policy.scheduling.autoscaler set in the chart's values too?",
        false => ":",
    };
    format!("cannot show shares to autoscalers{question} {}", error_text(&**error))
}

/// The pods to make, and the names of those to delete.
fn plan(
    cluster: &Cluster,
    policy: &GpuPolicy,
    existing: &[Arc<Pod>],
) -> (Vec<(String, Wanted)>, Vec<String>) {
    let (tenants, now) = (cluster.tenants(), Timestamp::now().as_second());
    let mut stand_ins =
        autoscaling::stand_ins(tenants.pods(), &tenants.hosts, &policy.spec.sharing.node_selector);
    let (mut by_node, mut delete) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for pod in existing {
        let name = pod.name_any();
        match &pod.spec.node_name {
            Some(node) => by_node.entry(node).or_default().push(Reservation {
                name,
                age_seconds: pod.creation_timestamp().map_or(0, |time| now - time.0.as_second()),
                is_running: pod.status.phase == "Running",
                is_terminating: pod.metadata.deletion_timestamp.is_some(),
            }),
            None => delete.extend(stand_ins.remove(&name).is_none().then_some(name)),
        }
    }
    let mut create =
        Vec::from_iter(stand_ins.into_iter().map(|(name, it)| (name, Wanted::StandIn(it))));
    for (node, report) in &tenants.reports {
        let Some(host) = tenants.hosts.get(node) else { continue };
        let own = by_node.get(node).map_or(&[][..], Vec::as_slice);
        let changes = autoscaling::reservations(node, host, &report.cards, own);
        let wanted =
            || Wanted::Reservation { node: node.clone(), gpu_node_uid: report.uid.clone() };
        create.extend(changes.create.into_iter().map(|name| (name, wanted())));
        delete.extend(changes.delete);
    }
    (create, delete)
}

async fn reconcile(
    cluster: &Cluster,
    api: &Api<Pod>,
    release: &str,
    policy: Option<&GpuPolicy>,
    existing: Vec<Arc<Pod>>,
) -> Result<()> {
    let (create, delete) = match policy {
        Some(policy) => plan(cluster, policy, &existing),
        None => (Vec::new(), existing.iter().map(|pod| pod.name_any()).collect()),
    };
    let keep = async |pod: &Arc<Pod>| {
        let name = pod.name_any();
        if delete.contains(&name) {
            // Another replica may have made a new pod of that name.
            let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
            api.delete(&name, &DeleteParams { preconditions, ..DeleteParams::default() }).await?;
        } else if pod.spec.node_name.is_none() && pod.refusal().is_none() {
            api.patch_status(&name, &PatchParams::default(), &Patch::Merge(unschedulable()))
                .await?;
        }
        Ok(())
    };
    let living = existing.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
    let mut outcomes: Vec<_> =
        stream::iter(living).map(keep).buffer_unordered(AT_ONCE).collect().await;

    if let Some(policy) = policy.filter(|_| !create.is_empty()) {
        let maker = Maker::new(&cluster.client, release, policy)
            .await
            .context("cannot find the controller's image")?;
        let mut wanted = Vec::new();
        for (name, pod) in &create {
            wanted.push(maker.pod(name, pod)?);
        }
        let full = Api::default_namespaced(cluster.client.clone());
        let make = async |pod| full.create(&PostParams::default(), pod).await.map(drop);
        outcomes.extend(
            stream::iter(&wanted).map(make).buffer_unordered(AT_ONCE).collect::<Vec<_>>().await,
        );
    }
    let is_late = |error: &kube::Error| matches!(error, kube::Error::Api(status) if matches!(status.code, 404 | 409));
    outcomes
        .into_iter()
        .filter_map(Result::err)
        .find(|error| !is_late(error))
        .map_or(Ok(()), |error| Err(error.into()))
}

/// The mark by which both autoscalers know a pod that needs a node.
fn unschedulable() -> Value {
    let condition = json!({
        "type": "PodScheduled", "status": "False", "reason": "Unschedulable",
        "message": "it waits on behalf of shares for which no card has room",
        "lastTransitionTime": format!("{:.0}", Timestamp::now()),
    });
    json!({ "status": { "conditions": [condition] } })
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[test]
    fn only_a_refusal_is_blamed_on_the_charts_values() {
        let is_blamed = |code| {
            let error = kube::Error::Api(Status::failure("no", "").with_code(code).boxed());
            failure_text(&anyhow::Error::from(error).context("in a step")).contains("chart")
        };
        assert_eq!([403, 503].map(is_blamed), [true, false]);
        assert_eq!(
            failure_text(&anyhow::anyhow!("connection refused")),
            "cannot show shares to autoscalers: connection refused"
        );
    }
}
