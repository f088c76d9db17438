//! Keeps the device plugin registered with the kubelet.

mod replies;
mod service;

use std::{
    convert::Infallible,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail};
use gpuyard_api::{
    GPU_RESOURCE,
    kubelet::{Empty, device_plugin as wire},
};
use gpuyard_core::cause;
use gpuyard_host::shim;
use tokio::{net::UnixListener, sync::Notify, time::sleep};
use tokio_stream::wrappers::UnixListenerStream;

use self::service::Service;
use crate::{
    Config, grpc,
    state::{self, Shared},
};

const KUBELET_SOCKET: &str = "kubelet.sock";
const SOCKET_PREFIX: &str = "gpuyard-";
/// Short, because a restarted kubelet fails the GPU pods that it admits before we are back.
const RETRY: Duration = Duration::from_millis(50);
/// An absence this long is more than a restart.
const PATIENCE: Duration = Duration::from_secs(15);

pub(crate) async fn run(config: &Config, shared: &Shared, allocated: &Arc<Notify>) -> Infallible {
    state::until(&mut shared.subscribe(), |state| state.is_examined() && !state.gpus().is_empty())
        .await;
    if let Err(error) = shim::mark_served(&config.root) {
        tracing::warn!("the shim will go on obeying pods' variables: {error:#}");
    }
    let mut last_served = Instant::now();
    loop {
        let service = Service {
            shared: shared.clone(),
            staged: config.staged_dir().into(),
            allocated: allocated.clone(),
            hung_up: Arc::default(),
        };
        let outcome = session(&folder(config), service).await;
        shared.update(|state| state.is_registered = false);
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

/// The kubelet keeps this folder at its default path whatever its `--root-dir`, unless patched.
fn folder(config: &Config) -> PathBuf {
    let folders = [&config.kubelet_dir, Path::new("/var/lib/kubelet")]
        .map(|dir| config.root.local(dir.join("device-plugins")));
    folders
        .iter()
        .find(|folder| folder.join(KUBELET_SOCKET).exists())
        .unwrap_or(&folders[0])
        .clone()
}

/// Registers, and serves until the kubelet lets go.
async fn session(folder: &Path, service: Service) -> Result<()> {
    // A starting kubelet deletes every socket here before it listens, so connect before binding.
    let mut kubelet = grpc::Client::connect(&folder.join(KUBELET_SOCKET)).await?;
    let (listener, endpoint) =
        listen(folder).with_context(|| format!("cannot listen in {}", folder.display()))?;
    let socket = folder.join(&endpoint);

    let Service { shared, hung_up, .. } = service.clone();
    let server = tonic::transport::Server::builder().serve_with_incoming(
        tower::service_fn(move |request| service.clone().route(request)),
        UnixListenerStream::new(listener),
    );
    let register = async {
        let registration = wire::Registration {
            version: wire::VERSION.into(),
            endpoint,
            resource: GPU_RESOURCE.into(),
            options: Some(replies::OPTIONS),
        };
        let Empty {} = kubelet.call(wire::REGISTER, registration).await?;
        tracing::info!("serving {GPU_RESOURCE} to the kubelet");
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
    }
}

/// A fresh name each time, since the kubelet refuses one that it believes is still connected.
fn listen(folder: &Path) -> Result<(UnixListener, String)> {
    for entry in fs::read_dir(folder)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(SOCKET_PREFIX) {
            _ = fs::remove_file(entry.path());
        }
    }
    let name = format!("{SOCKET_PREFIX}{:x}.sock", SystemTime::UNIX_EPOCH.elapsed()?.as_micros());
    Ok((UnixListener::bind(folder.join(&name))?, name))
}
