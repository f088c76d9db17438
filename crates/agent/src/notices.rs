//! Queues events for the API server.

use std::convert::Infallible;

use gpuyard_api::{error_text, notice::Notice};
use kube::Client;
use tokio::sync::mpsc;

use crate::Config;

/// While the API server is away, any more are only logged.
const BACKLOG: usize = 256;

#[derive(Debug, Clone)]
pub(crate) struct Outbox(mpsc::Sender<Notice>);

pub(crate) type Inbox = mpsc::Receiver<Notice>;

pub(crate) fn channel() -> (Outbox, Inbox) {
    let (sender, inbox) = mpsc::channel(BACKLOG);
    (Outbox(sender), inbox)
}

impl Outbox {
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
        if let Err(error) = notice.post(&client, "gpuyard-agent", &config.node_name).await {
            tracing::warn!("the API server has not taken {notice:?}: {}", error_text(&error));
        }
    }
    std::future::pending().await
}
