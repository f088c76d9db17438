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
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{
    Config, grpc, plugin,
    state::{self, Shared},
};

/// The API has no watch, and nothing tells a plugin of a release.
const POLL: Duration = Duration::from_secs(3);

pub(crate) async fn follow(config: &Config, shared: &Shared, allocated: &Notify) -> Infallible {
    // Only the inventory tells which card a MIG instance is on.
    state::until(&mut shared.subscribe(), |state| state.observed.driver.is_some()).await;
    let mut failures = 0_u64;
    loop {
        let asked_at = Instant::now();
        match list(config).await {
            Ok(pods) => {
                failures = 0;
                let mut holders = holders(pods);
                holders.extend(shared.read(|state| init_containers(config, state, &holders)));
                shared.update_if(|state| state.record_kubelet(holders, asked_at));
            }
            Err(error) => {
                failures += 1;
                // Once, and not for a mere restart.
                if failures == 5 {
                    tracing::warn!(
                        "cannot learn who holds the cards; check the chart's kubeletDir: {error:#}"
                    );
                }
            }
        }
        if timeout(POLL, allocated.notified()).await.is_ok() {
            sleep(RECORDED_WITHIN).await;
        }
    }
}

async fn list(config: &Config) -> Result<wire::PodList> {
    let socket = config.root.local(config.kubelet_dir.join("pod-resources/kubelet.sock"));
    grpc::Client::connect(&socket).await?.call(wire::LIST, Empty {}).await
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
            for devices in
                container.devices.iter().filter(|it| resource::is_advertised(&it.resource))
            {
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
        let bytes = fs::read(plugin::folder(config).join(checkpoint::FILE)).ok()?;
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
