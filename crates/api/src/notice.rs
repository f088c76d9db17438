//! What is posted once: events and evictions.

use gpuyard_core::model::id::PodName;
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::{
    Api, Client,
    api::PostParams,
    runtime::events::{Event, EventType, Recorder, Reporter},
};
use serde_json::{Value, json};

/// The API server refuses more.
const MAX_NOTE_BYTES: usize = 1024;

#[derive(Debug)]
pub enum Notice {
    /// An event on the pod, or else on the node.
    Event { pod: Option<PodName>, is_warning: bool, reason: &'static str, message: String },
    /// The eviction of that very pod, and not of a later one with its name.
    Evict(PodName),
}

impl Notice {
    pub fn warning(pod: Option<&PodName>, reason: &'static str, message: impl ToString) -> Self {
        Self::Event { pod: pod.cloned(), is_warning: true, reason, message: message.to_string() }
    }

    pub fn news(reason: &'static str, message: impl ToString) -> Self {
        Self::Event { pod: None, is_warning: false, reason, message: message.to_string() }
    }

    pub async fn post(&self, client: &Client, component: &str, node: &str) -> kube::Result<()> {
        match self {
            Self::Event { pod, is_warning, reason, message } => {
                let about = subject(pod.as_ref(), node);
                record(client, (component, node), &about, *is_warning, reason, message).await
            }
            Self::Evict(PodName { namespace, name, uid }) => {
                let eviction = json!({
                    "apiVersion": "policy/v1", "kind": "Eviction",
                    "metadata": { "name": name }, "deleteOptions": { "preconditions": { "uid": uid } },
                });
                let pods = Api::<Pod>::namespaced(client.clone(), namespace);
                pods.create_subresource("eviction", name, &PostParams::default(), &eviction)
                    .await
                    .map(|_: Value| ())
            }
        }
    }
}

/// Posts an event on any object. The reporter is a component and its instance.
pub async fn record(
    client: &Client,
    (component, instance): (&str, &str),
    about: &ObjectReference,
    is_warning: bool,
    reason: &str,
    message: &str,
) -> kube::Result<()> {
    let event = Event {
        type_: if is_warning { EventType::Warning } else { EventType::Normal },
        reason: reason.into(),
        note: Some(message[..message.floor_char_boundary(MAX_NOTE_BYTES)].into()),
        action: "Report".into(),
        secondary: None,
    };
    let reporter = Reporter { controller: component.into(), instance: Some(instance.into()) };
    // A lasting recorder would fold two cards' events into one, and keep only the first note.
    Recorder::new(client.clone(), reporter).publish(&event, about).await
}

fn subject(pod: Option<&PodName>, node: &str) -> ObjectReference {
    // `kubectl describe node` looks for events by the node's name in the UID's place.
    let (kind, name, uid) = pod.map_or(("Node", node, node), |pod| ("Pod", &pod.name, &pod.uid));
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        name: Some(name.into()),
        uid: Some(uid.into()),
        namespace: pod.map(|pod| pod.namespace.clone()),
        ..ObjectReference::default()
    }
}
