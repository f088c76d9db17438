//! Finds the pod to explain, from its own name or its workload's.

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::{Api, Client, ResourceExt, api::ListParams};

/// Each kind with its short name, and the kind through which it makes pods.
const KINDS: [(&str, &str, Option<&str>); 8] = [
    ("Pod", "po", None),
    ("Deployment", "deploy", Some("ReplicaSet")),
    ("CronJob", "cj", Some("Job")),
    ("ReplicaSet", "rs", None),
    ("StatefulSet", "sts", None),
    ("DaemonSet", "ds", None),
    ("Job", "job", None),
    ("ReplicationController", "rc", None),
];

pub(super) enum Subject {
    Pod(Box<Pod>),
    /// A workload cannot make its pod, with the API server's words.
    Refused(String),
    /// It had to make room, with the event's words.
    Evicted(String),
}

/// The caller may not be allowed to read them.
pub(super) async fn events(client: &Client, namespace: &str, fields: &str) -> Vec<Event> {
    let events = Api::namespaced(client.clone(), namespace);
    events.list(&ListParams::default().fields(fields)).await.into_iter().flatten().collect()
}

/// `wanted` is a name, or as for kubectl, `KIND/NAME`. Of a workload's pods, it takes the newest that is not ready.
pub(super) async fn find(client: &Client, namespace: &str, wanted: &str) -> Result<Subject> {
    let (given, name) = wanted.rsplit_once('/').unwrap_or(("", wanted));
    let word = given.split('.').next().unwrap_or_default().to_lowercase();
    let is_named = |&&(kind, short, _): &&(&str, &str, _)| {
        word == short || kind.eq_ignore_ascii_case(word.strip_suffix('s').unwrap_or(&word))
    };
    // Any other kind, such as a custom resource, is known only as the owner of its pods.
    let kind = KINDS.iter().find(is_named);
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    if kind.is_none_or(|kind| kind.0 == "Pod")
        && let Some(pod) = pods.get_opt(name).await.context("cannot read the pod")?
    {
        return Ok(Subject::Pod(pod.into()));
    }

    let is_eviction = |event: &Event| {
        matches!(event.reason.as_deref(), Some("GpuPodMoved" | "GpuIdleEvicted" | "Preempted"))
    };
    if kind.is_none_or(|kind| kind.0 == "Pod")
        && let Some(event) = events(
            client,
            namespace,
            &format!("involvedObject.kind=Pod,involvedObject.name={name}"),
        )
        .await
        .into_iter()
        .rfind(is_eviction)
    {
        return Ok(Subject::Evicted(event.message.unwrap_or_default()));
    }

    let is_its = |own_kind: &str, own: &str| {
        let is_child = own.rsplit_once('-').is_some_and(|(base, _)| base == name);
        match kind {
            Some((_, _, Some(child))) => own_kind == *child && is_child,
            Some((kind, ..)) => own_kind == *kind && own == name,
            None => own == name || is_child,
        }
    };
    let pods = pods.list(&ListParams::default()).await.context("cannot list the pods")?;
    let pods = pods
        .into_iter()
        .filter(|pod| pod.owner_references().iter().any(|it| is_its(&it.kind, &it.name)));
    let pod = pods.max_by_key(|pod| (is_live(pod), is_troubled(pod), pod.creation_timestamp()));
    let refusals =
        events(client, namespace, "reason=FailedCreate").await.into_iter().filter(|event| {
            let subject = &event.involved_object;
            subject
                .kind
                .as_ref()
                .zip(subject.name.as_ref())
                .is_some_and(|(kind, name)| is_its(kind, name))
        });
    let refusal = refusals.max_by_key(|event| event.last_timestamp.clone());
    Ok(match (pod, refusal) {
        (Some(pod), Some(event))
            if is_troubled(&pod) || event.last_timestamp <= pod.creation_timestamp() =>
        {
            Subject::Pod(pod.into())
        }
        (_, Some(event)) => Subject::Refused(event.message.unwrap_or_default()),
        (Some(pod), None) => Subject::Pod(pod.into()),
        (None, None) => bail!(
            "there is no pod {name} in the namespace {namespace}, and none of a workload of that name; name another with -n"
        ),
    })
}

fn is_live(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    pod.metadata.deletion_timestamp.is_none() && !matches!(phase, Some("Succeeded" | "Failed"))
}

fn is_troubled(pod: &Pod) -> bool {
    let Some(status) = &pod.status else { return true };
    let is_ready =
        status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True");
    !is_ready && status.phase.as_deref() != Some("Succeeded")
}
