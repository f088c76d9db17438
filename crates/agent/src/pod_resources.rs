//! Asks the kubelet who holds its devices.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::Result;
use gpuyard_api::kubelet::{Empty, pod_resources as wire};
use gpuyard_core::model::{allocation::Owner, device::AdvertisedDevice, resource};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{
    Config, grpc,
    state::{self, Shared},
};

/// The API has no watch, and nothing tells a plugin of a release.
const POLL: Duration = Duration::from_secs(3);
/// The kubelet records a device only after Allocate has returned.
const AFTER_ALLOCATE: Duration = Duration::from_millis(200);

pub(crate) async fn follow(config: &Config, shared: &Shared, allocated: &Notify) -> Infallible {
    // Only the inventory tells which card a MIG instance is on.
    state::until(&mut shared.subscribe(), |state| state.observed.driver.is_some()).await;
    let mut failures = 0_u64;
    loop {
        match list(config).await {
            Ok(pods) => {
                failures = 0;
                shared.update_if(|state| state.record_kubelet(holders(pods), Instant::now()));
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
            sleep(AFTER_ALLOCATE).await;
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
