//! Copies the kubelet's grants into the ledger.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use gpuyard_api::kubelet::{Empty, pod_resources as wire};
use gpuyard_core::{
    model::{allocation::Grant, device::AdvertisedDevice, gpu::Inventory, resource},
    request::PodRequest,
};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{
    Config, grpc,
    state::{self, Shared, State},
};

/// The API has no watch, and nothing tells a plugin of a release.
const POLL: Duration = Duration::from_secs(3);
/// The kubelet records a grant only after Allocate has returned.
const AFTER_ALLOCATE: Duration = Duration::from_millis(200);

pub(crate) async fn follow(config: &Config, shared: &Shared, allocated: &Notify) -> Infallible {
    // Only the inventory tells which card a MIG instance is on.
    state::until(&mut shared.subscribe(), |state| state.supply.is_some()).await;
    let mut failures = 0_u64;
    loop {
        match list(config).await {
            Ok(pods) => {
                failures = 0;
                shared.update(|state| record(state, &pods));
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

fn record(state: &mut State, pods: &wire::PodList) {
    let grants = grants(pods, state.ledger.inventory.as_ref());
    // The kubelet never lists an init container's cards, so until all are accounted for, any may be one.
    let unlisted = |tenant: &PodRequest| {
        grants.iter().filter(|grant| tenant.holds(grant)).count() < tenant.demand.whole as usize
    };
    let is_complete = !state.tenants().any(unlisted);
    state.just_allocated.retain(|listing, (_, at)| {
        let is_listed = grants.iter().any(|grant| grant.listing().as_ref() == Some(listing));
        at.elapsed() < POLL || !(is_listed || is_complete)
    });
    state.ledger.record_whole_grants(grants);
    state.knows_whole_grants = true;
}

async fn list(config: &Config) -> Result<wire::PodList> {
    let socket = config.root.local(config.kubelet_dir.join("pod-resources/kubelet.sock"));
    grpc::Client::connect(&socket).await?.call(wire::LIST, Empty {}).await
}

fn grants(list: &wire::PodList, inventory: Option<&Inventory>) -> Vec<Grant> {
    let mut grants = Vec::new();
    for (pod, container) in list
        .pods
        .iter()
        .flat_map(|pod| pod.containers.iter().map(move |container| (pod, container)))
    {
        for devices in
            container.devices.iter().filter(|devices| resource::is_resource(&devices.resource))
        {
            grants.extend(devices.ids.iter().map(|id| {
                let listing =
                    AdvertisedDevice { resource: devices.resource.clone(), id: id.clone() };
                let known = inventory.and_then(|inventory| inventory.device(id));
                let card = known.map_or(listing.target(), |device| &device.gpu.uuid).to_owned();
                Grant {
                    kind: listing.kind(),
                    device: Some(listing)
                        .filter(|listing| *listing != AdvertisedDevice::whole(&card)),
                    card,
                    namespace: pod.namespace.clone(),
                    pod: pod.name.clone(),
                    container: container.name.clone(),
                    share: None,
                }
            }));
        }
    }
    grants
}
