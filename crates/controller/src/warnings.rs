//! Tells the admin, on the object itself, of one that cannot be read, and of a scheduler that is too new.

use std::{collections::HashSet, convert::Infallible, future};

use gpuyard_api::{
    error_text,
    gpu_policy::{Condition, GpuPolicy},
    notice,
};
use gpuyard_client::control_plane;
use gpuyard_core::model::cause;
use k8s_openapi::{api::core::v1::ObjectReference, jiff::Timestamp};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    core::DeserializeGuard,
};
use serde_json::json;
use tokio::sync::mpsc;

pub(crate) const COMPONENT: &str = "gpuyard-controller";

/// Any more at once are only logged.
const BACKLOG: usize = 256;

pub(crate) struct Unreadable(mpsc::Sender<Report>);

pub(crate) struct Report {
    about: ObjectReference,
    generation: i64,
    message: String,
}

pub(crate) fn channel() -> (Unreadable, mpsc::Receiver<Report>) {
    let (sender, inbox) = mpsc::channel(BACKLOG);
    (Unreadable(sender), inbox)
}

impl Unreadable {
    /// Gives the object, or reports it.
    pub(crate) fn check<K: Resource<DynamicType = ()>>(
        &self,
        object: DeserializeGuard<K>,
    ) -> Option<K> {
        if let Err(invalid) = &object.0 {
            let evidence = format!(
                "the {} {} cannot be read: {}",
                K::kind(&()),
                object.name_any(),
                invalid.error
            );
            let message = cause::OBJECT_UNREADABLE.found(evidence).to_string();
            tracing::warn!("{message}");
            let (about, generation) =
                (object.object_ref(&()), object.meta().generation.unwrap_or(0));
            _ = self.0.try_send(Report { about, generation, message });
        }
        object.0.ok()
    }
}

pub(crate) async fn post(client: &Client, mut inbox: mpsc::Receiver<Report>) -> Infallible {
    for (pod, finding) in
        control_plane::too_new_schedulers(client, client.default_namespace()).await
    {
        tracing::warn!("{finding}");
        warn(client, &pod.object_ref(&()), "SchedulerTooNew", &finding.to_string()).await;
    }
    let mut told = HashSet::new();
    while let Some(Report { about, generation, message }) = inbox.recv().await {
        if told.insert((about.uid.clone(), generation)) {
            warn(client, &about, "Unreadable", &message).await;
            if about.kind.as_deref() == Some(&GpuPolicy::kind(&())) {
                mark_policy(client, &about, generation, message).await;
            }
        }
    }
    future::pending().await
}

pub(crate) async fn warn(client: &Client, about: &ObjectReference, reason: &str, message: &str) {
    if let Err(error) =
        notice::record(client, (COMPONENT, COMPONENT), about, true, reason, message).await
    {
        tracing::warn!("the API server has not taken an event: {}", error_text(&error));
    }
}

/// Otherwise `kubectl wait` would go by the conditions of the last policy that could be read.
async fn mark_policy(client: &Client, about: &ObjectReference, generation: i64, message: String) {
    let condition = Condition {
        r#type: "NodesReady".into(),
        status: "False".into(),
        reason: "Unreadable".into(),
        message,
        observed_generation: generation,
        last_transition_time: format!("{:.0}", Timestamp::now()),
    };
    let patch = Patch::Merge(json!({ "status": { "conditions": [condition] } }));
    let (policies, name) =
        (Api::<DeserializeGuard<GpuPolicy>>::all(client.clone()), about.name.as_deref());
    if let Err(error) =
        policies.patch_status(name.unwrap_or_default(), &PatchParams::default(), &patch).await
    {
        tracing::warn!("cannot mark the GpuPolicy: {}", error_text(&error));
    }
}
