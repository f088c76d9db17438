//! What is posted once: events and evictions.

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference, Pod},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use serde_json::{Value, json};

const MAX_MESSAGE_CHARS: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Debug)]
pub enum Notice {
    /// On the pod, or else on the node.
    Event { pod: Option<PodName>, is_warning: bool, reason: &'static str, message: String },
    /// Of that very pod, and not of a later one with its name.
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
                let (involved_object, now) =
                    (subject(pod.as_ref(), node), Some(Time(Timestamp::now())));
                let events = Api::namespaced(
                    client.clone(),
                    involved_object.namespace.as_deref().unwrap_or("default"),
                );
                let event = Event {
                    metadata: ObjectMeta {
                        generate_name: Some("gpuyard-".into()),
                        ..ObjectMeta::default()
                    },
                    involved_object,
                    type_: Some(if *is_warning { "Warning" } else { "Normal" }.into()),
                    reason: Some((*reason).into()),
                    message: Some(message.chars().take(MAX_MESSAGE_CHARS).collect()),
                    source: Some(EventSource {
                        component: Some(component.into()),
                        host: Some(node.into()),
                    }),
                    first_timestamp: now.clone(),
                    last_timestamp: now,
                    count: Some(1),
                    ..Event::default()
                };
                events.create(&PostParams::default(), &event).await.map(drop)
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
