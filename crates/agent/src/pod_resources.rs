//! Asks the kubelet who holds its devices.

use std::{
    convert::Infallible,
    fs,
    time::{Duration, Instant},
};

use anyhow::Result;
use gpuyard_api::kubelet::{Empty, checkpoint, pod_resources as wire};
use gpuyard_core::{
    model::{allocation::Owner, device::AdvertisedDevice, resource},
    node::state::{NodeState, RECORDED_WITHIN},
    request::PodRequest,
};
use gpuyard_host::process;
use tokio::{sync::Notify, time::sleep};

use crate::{
    Config, grpc,
    state::{self, Shared},
};

/// The API has no watch, and nothing tells a plugin of a release.
const POLL: Duration = Duration::from_secs(3);
/// So many failures in a row are more than a restart.
const PATIENCE: u64 = 5;

pub(crate) async fn follow(config: &Config, shared: &Shared, allocated: &Notify) -> Infallible {
    // Only the inventory tells which card a MIG instance is on.
    state::until(&mut shared.subscribe(), |state| state.observed.driver.is_some()).await;
    let mut failures = 0_u64;
    loop {
        let (asked_at, knew_pods) =
            (Instant::now(), shared.read(|state| state.observed.pods.is_some()));
        match list(config, shared).await {
            Ok(pods) => {
                failures = 0;
                let mut holders = holders(pods);
                shared.update_if(|state| {
                    holders.extend(init_containers(config, state, &holders));
                    state.record_kubelet(holders, asked_at)
                        | state.observed.kubelet.trouble.take().is_some()
                });
            }
            Err(error) => {
                failures += 1;
                let folders = process::listeners(&config.root).kubelet(&config.kubelet_dir);
                shared.set(|state| &mut state.observed.kubelet.folders, folders);
                let trouble = format!(
                    "the kubelet does not tell who holds the cards: {}",
                    error.root_cause()
                );
                shared.set(
                    |state| &mut state.observed.kubelet.trouble,
                    (failures >= PATIENCE).then_some(trouble),
                );
            }
        }
        let mut changes = shared.subscribe();
        tokio::select! {
            () = sleep(POLL) => {}
            () = allocated.notified() => sleep(RECORDED_WITHIN).await,
            // Only the pods tell which init containers to look for.
            () = async { _ = state::until(&mut changes, |state| state.observed.pods.is_some()).await }, if !knew_pods => {}
        }
    }
}

async fn list(config: &Config, shared: &Shared) -> Result<wire::PodList> {
    let folder = shared.read(|state| state.observed.kubelet.folders.pod_resources.clone());
    grpc::Client::connect(&config.root.local(folder.join("kubelet.sock")))
        .await?
        .call(wire::LIST, Empty {})
        .await
}

fn holders(list: wire::PodList) -> Vec<(Owner, AdvertisedDevice)> {
    let mut holders = Vec::new();
    for pod in &list.pods {
        for container in &pod.containers {
            let owner = Owner {
                namespace: pod.namespace.clone(),
                pod: pod.name.clone(),
                container: container.name.clone(),
            };
            let is_ours =
                |name: &str| resource::is_advertised(name) || name == resource::RESERVATION;
            for devices in container.devices.iter().filter(|it| is_ours(&it.resource)) {
                let device = |id: &String| AdvertisedDevice {
                    resource: devices.resource.clone(),
                    id: id.clone(),
                };
                holders.extend(devices.ids.iter().map(|id| (owner.clone(), device(id))));
            }
        }
    }
    holders
}

/// The kubelet keeps an init container's cards for as long as its pod lives, but does not list them.
fn init_containers(
    config: &Config,
    state: &NodeState,
    listed: &[(Owner, AdvertisedDevice)],
) -> Vec<(Owner, AdvertisedDevice)> {
    let is_of =
        |pod: &PodRequest, owner: &Owner| owner.pod == pod.name && owner.namespace == pod.namespace;
    let is_short = |pod: &&PodRequest| {
        listed.iter().filter(|(owner, _)| is_of(pod, owner)).count() < pod.resources.whole as usize
    };
    let short = Vec::from_iter(state.pods().filter(is_short));
    let read = || {
        let bytes = fs::read(
            config
                .root
                .local(&state.observed.kubelet.folders.device_plugins)
                .join(checkpoint::FILE),
        )
        .ok()?;
        serde_json::from_slice::<checkpoint::Checkpoint>(&bytes).ok()?.data.pod_device_entries
    };
    let entries = if short.is_empty() { None } else { read() };
    let mut found = Vec::new();
    for entry in entries.iter().flatten().filter(|it| resource::is_advertised(&it.resource_name)) {
        let Some(pod) = short.iter().find(|pod| *pod.uid == entry.pod_uid) else { continue };
        for id in entry.device_ids.values().flatten() {
            let device = AdvertisedDevice { resource: entry.resource_name.clone(), id: id.clone() };
            if listed.iter().chain(&found).all(|(_, other)| *other != device) {
                let (namespace, container) = (pod.namespace.clone(), entry.container_name.clone());
                found.push((Owner { namespace, pod: pod.name.clone(), container }, device));
            }
        }
    }
    found
}
