//! The kubelet's DRA plugin: it publishes the cards in a ResourceSlice, and prepares claims.

mod claims;
mod service;
mod slice;

use std::{convert::Infallible, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use kube::Client;
use tokio::{sync::watch, time::sleep};
use tokio_stream::wrappers::UnixListenerStream;

use self::claims::Claims;
pub(crate) use self::claims::{folder, recover};
use crate::{Node, grpc, state};

/// The kubelet sends the socket's path, percent-encoded, as the `:authority`. h2 allows a `%` there only before an `@`.
const SOCKET_PREFIX: &str = "gpuyard-dra@";
const RETRY: Duration = Duration::from_secs(1);
/// The kubelet gives up on a call after 45 s.
const DEADLINE: Duration = Duration::from_secs(40);

/// A node that has never had DRA asks the API server nothing.
pub(crate) async fn run(client: Client, node: &Node) -> Infallible {
    state::until(&mut node.shared.subscribe(), |state| state.serves_claims()).await;
    let claims = Claims { client: client.clone(), node: node.clone() };
    let (is_alone, may_serve) = watch::channel(false);
    // Boxed, so that other nodes do not pay for its memory.
    Box::pin(async {
        tokio::select! {
            never = slice::keep(client, node, is_alone) => never,
            never = serve(&claims, may_serve) => never,
            never = claims.sweep() => never,
        }
    })
    .await
}

/// The kubelet deletes another driver's slice only when no plugin of its name is left. So ours waits for that.
async fn serve(claims: &Claims, mut may_serve: watch::Receiver<bool>) -> Infallible {
    loop {
        _ = may_serve.wait_for(|&may| may).await;
        tokio::select! {
            Err(error) = session(claims) => tracing::warn!("cannot serve claims: {error:#}"),
            _ = may_serve.wait_for(|&may| !may) => {}
        }
        remove_socket(&claims.node);
        sleep(RETRY).await;
    }
}

/// The kubelet finds the socket by itself, also after a restart.
async fn session(claims: &Claims) -> Result<Infallible> {
    let folder = registry(&claims.node);
    let (listener, name) = grpc::listen(&folder, SOCKET_PREFIX)
        .with_context(|| format!("cannot listen in {}", folder.display()))?;
    let own = claims.clone();
    let server = tonic::transport::Server::builder()
        .timeout(DEADLINE)
        .max_concurrent_streams(256)
        .serve_with_incoming(
            tower::service_fn(move |request| service::route(own.clone(), request)),
            UnixListenerStream::new(listener),
        );
    let deleted = async {
        while registry(&claims.node).join(&name).exists() {
            sleep(RETRY).await;
        }
    };
    tokio::select! {
        outcome = server => bail!("the server has stopped: {outcome:?}"),
        () = deleted => bail!("its socket has gone"),
    }
}

fn registry(Node { config, shared, .. }: &Node) -> PathBuf {
    config.root.local(shared.read(|state| {
        state.observed.kubelet.folders.pod_resources.with_file_name("plugins_registry")
    }))
}

pub(crate) fn remove_socket(node: &Node) {
    grpc::remove_sockets(&registry(node), SOCKET_PREFIX);
}
