//! What the agent tells the API server once: events, and evictions.

use std::convert::Infallible;

use k8s_openapi::{
    api::core::v1::{Event, Pod},
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::Config;

/// While the API server is away, any more are only logged.
const BACKLOG: usize = 256;
const MAX_MESSAGE_CHARS: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PodName {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) uid: String,
}

#[derive(Debug)]
pub(crate) enum Notice {
    /// On the pod, or else on the node.
    Event {
        pod: Option<PodName>,
        is_warning: bool,
        reason: &'static str,
        message: String,
    },
    Evict(PodName),
}

#[derive(Debug, Clone)]
pub(crate) struct Outbox(mpsc::Sender<Notice>);

pub(crate) type Inbox = mpsc::Receiver<Notice>;

pub(crate) fn channel() -> (Outbox, Inbox) {
    let (sender, inbox) = mpsc::channel(BACKLOG);
    (Outbox(sender), inbox)
}

impl Outbox {
    pub(crate) fn warn(&self, pod: Option<&PodName>, reason: &'static str, message: impl ToString) {
        self.send(Notice::Event {
            pod: pod.cloned(),
            is_warning: true,
            reason,
            message: message.to_string(),
        });
    }

    pub(crate) fn send(&self, notice: Notice) {
        if let Err(error) = self.0.try_send(notice) {
            tracing::warn!(
                "too much is waiting for the API server to add {:?}",
                error.into_inner()
            );
        }
    }
}

pub(crate) async fn deliver(client: Client, config: &Config, mut inbox: Inbox) -> Infallible {
    while let Some(notice) = inbox.recv().await {
        if let Err(error) = post(&client, &config.node_name, &notice).await {
            tracing::warn!("the API server has not taken {notice:?}: {error}");
        }
    }
    std::future::pending().await
}

async fn post(client: &Client, node: &str, notice: &Notice) -> anyhow::Result<()> {
    match notice {
        Notice::Event { pod, is_warning, reason, message } => {
            // `kubectl describe node` looks for events by the node's name in the UID's place.
            let (kind, name, uid) =
                pod.as_ref().map_or(("Node", node, node), |pod| ("Pod", &pod.name, &pod.uid));
            let (namespace, now) =
                (pod.as_ref().map(|pod| &*pod.namespace), Timestamp::now().to_string());
            let event: Event = serde_json::from_value(json!({
                "metadata": { "generateName": "gpuyard-" },
                "involvedObject": { "apiVersion": "v1", "kind": kind, "name": name, "uid": uid, "namespace": namespace },
                "type": if *is_warning { "Warning" } else { "Normal" },
                "reason": reason,
                "message": String::from_iter(message.chars().take(MAX_MESSAGE_CHARS)),
                "source": { "component": "gpuyard-agent", "host": node },
                "firstTimestamp": now, "lastTimestamp": now, "count": 1,
            }))?;
            Api::namespaced(client.clone(), namespace.unwrap_or("default"))
                .create(&PostParams::default(), &event)
                .await?;
        }
        Notice::Evict(PodName { namespace, name, uid }) => {
            let eviction = gpuyard_api::eviction(name, uid);
            let pods = Api::<Pod>::namespaced(client.clone(), namespace);
            let _: Value = pods
                .create_subresource("eviction", name, &PostParams::default(), &eviction)
                .await?;
        }
    }
    Ok(())
}
