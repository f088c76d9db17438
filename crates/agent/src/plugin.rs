//! Keeps the device plugin registered with the kubelet.

mod other_plugin;
mod replies;
mod service;

use std::{
    collections::BTreeSet,
    convert::Infallible,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use futures::{
    StreamExt,
    stream::{self, FuturesUnordered},
};
use gpuyard_api::{
    GPU_RESOURCE,
    kubelet::{Empty, device_plugin as wire},
};
use gpuyard_core::{driver::installer::Phase, model::cause, node::state::NodeState};
use gpuyard_host::shim;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_stream::wrappers::UnixListenerStream;

use self::service::Service;
use crate::{
    Config,
    grpc::{self, listen, remove_sockets},
    state::{self, Shared},
};

const KUBELET_SOCKET: &str = "kubelet.sock";
const SOCKET_PREFIX: &str = "gpuyard-";
/// Short, because a restarted kubelet fails the GPU pods that it admits before we are back.
const RETRY: Duration = Duration::from_millis(50);
/// The limit is for one registration, which the kubelet dials once.
const MAX_CONNECTIONS: usize = 64;
/// An absence this long is more than a restart.
const PATIENCE: Duration = Duration::from_secs(15);

/// The first list waits this long for the cards to be proven, and for the kubelet to say who holds them.
const FIRST_LIST_PATIENCE: Duration = Duration::from_secs(3);

pub(crate) async fn run(config: &Config, shared: &Shared, allocated: &Arc<Notify>) -> Infallible {
    other_plugin::look(config, shared);
    tokio::select! {
        never = other_plugin::watch(config, shared) => never,
        never = serve_all(config, shared, allocated) => never,
    }
}

/// A resource that the policy has done with is served on, with no devices, so that its count falls to 0.
async fn serve_all(config: &Config, shared: &Shared, allocated: &Arc<Notify>) -> Infallible {
    let mut changes = shared.subscribe();
    state::until(&mut changes, |state| {
        state.is_examined() && !state.gpus().is_empty() && !state.stands_back()
    })
    .await;
    if let Err(error) = shim::mark_served(&config.root) {
        tracing::warn!("the shim will go on obeying pods' variables: {error:#}");
    }
    let is_known =
        |state: &NodeState| state.phase() != Phase::Validating && state.observed.kubelet.has_listed;
    _ = timeout(FIRST_LIST_PATIENCE, state::until(&mut changes, is_known)).await;
    remove_sockets(&folder(config, shared), SOCKET_PREFIX);
    let (mut served, mut servers) = (BTreeSet::new(), FuturesUnordered::new());
    loop {
        let listed = shared.read(|state| {
            let advertised = state.plan.advertised.iter().map(|it| it.device.resource.clone());
            // A count on the Node, even of 0, keeps the scheduler from serving that name through DRA.
            BTreeSet::from_iter(advertised.chain((!state.is_dra()).then(|| GPU_RESOURCE.into())))
        });
        for resource in listed {
            if served.insert(resource.clone()) {
                servers.push(serve(config, shared, allocated, resource, served.len()));
            }
        }
        tokio::select! {
            Some(never) = servers.next() => return never,
            _ = changes.changed() => {}
        }
    }
}

async fn serve(
    config: &Config,
    shared: &Shared,
    allocated: &Arc<Notify>,
    resource: String,
    number: usize,
) -> Infallible {
    let mut last_served = Instant::now();
    loop {
        other_plugin::look(config, shared);
        state::until(&mut shared.subscribe(), |state| !state.stands_back()).await;
        let service = Service {
            resource: resource.as_str().into(),
            shared: shared.clone(),
            root: config.root.clone(),
            staged: config.staged_dir().into(),
            allocated: allocated.clone(),
            hung_up: Arc::default(),
        };
        let outcome =
            session(&folder(config, shared), &format!("{SOCKET_PREFIX}{number}-"), service).await;
        shared.update(|state| _ = state.observed.kubelet.registered.remove(&resource));
        match outcome {
            Ok(()) => {
                tracing::info!("the kubelet hung up; registering again");
                last_served = Instant::now();
            }
            Err(error) if last_served.elapsed() > PATIENCE => {
                let evidence = format!("cannot register with the kubelet: {}", error.root_cause());
                shared.report(&cause::KUBELET_UNREACHABLE, Some(evidence));
                sleep(RETRY * 20).await;
            }
            Err(_) => {}
        }
        sleep(RETRY).await;
    }
}

pub(crate) fn folder(config: &Config, shared: &Shared) -> PathBuf {
    config.root.local(shared.read(|state| state.observed.kubelet.folders.device_plugins.clone()))
}

/// Registers, and serves until the kubelet lets go.
async fn session(folder: &Path, prefix: &str, service: Service) -> Result<()> {
    // A starting kubelet deletes every socket here before it listens, so connect before binding.
    let mut kubelet = grpc::Client::connect(&folder.join(KUBELET_SOCKET)).await?;
    let (listener, endpoint) =
        listen(folder, prefix).with_context(|| format!("cannot listen in {}", folder.display()))?;
    let socket = folder.join(&endpoint);

    let Service { resource, shared, hung_up, .. } = service.clone();
    // tonic takes no message over 4 MiB. The deadline is for a reply to begin, so it spares the lists' stream.
    let server = tonic::transport::Server::builder()
        .timeout(PATIENCE)
        .max_concurrent_streams(64)
        .serve_with_incoming(
            tower::service_fn(move |request| service.clone().route(request)),
            UnixListenerStream::new(listener).take(MAX_CONNECTIONS).chain(stream::pending()),
        );
    let register = async {
        let registration = wire::Registration {
            version: wire::VERSION.into(),
            endpoint,
            resource: resource.to_string(),
            options: Some(replies::OPTIONS),
        };
        let Empty {} = kubelet.call(wire::REGISTER, registration).await?;
        tracing::info!("serving {resource} to the kubelet");
        shared.report(&cause::KUBELET_UNREACHABLE, None);
        while socket.exists() {
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    };
    tokio::select! {
        outcome = server => bail!("the plugin's server stopped: {outcome:?}"),
        outcome = register => outcome,
        () = hung_up.notified() => Ok(()),
        () = other_plugin::come_and_go(&shared) => Ok(()),
    }
}

/// When gpuyard leaves the node.
pub(crate) fn remove_all_sockets(config: &Config, shared: &Shared) {
    remove_sockets(&folder(config, shared), SOCKET_PREFIX);
}
