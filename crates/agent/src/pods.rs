//! Follows this node's pods, whose limits are what shares are granted by.

use std::{convert::Infallible, pin::pin};

use futures::StreamExt;
use gpuyard_api::{
    DRIVER_LABEL, error_text,
    pod::{LIVE, Pod, evicts_on_fault},
};
use gpuyard_core::{diagnosis::module, node::state::RunningPod, request::admission::SCHEDULER};
use kube::{
    Api, Client, ResourceExt,
    runtime::{WatchStreamExt, reflector, watcher},
};

use crate::{Config, state::Shared};

pub(crate) async fn follow(client: Client, config: &Config, shared: &Shared) -> Infallible {
    let namespace = client.default_namespace().to_owned();
    let (store, writer) = reflector::store::<Pod>();
    let selection =
        watcher::Config::default().fields(&format!("spec.nodeName={},{LIVE}", config.node_name));
    let events = watcher(Api::all(client), selection).default_backoff();
    let mut events = pin!(events.reflect(writer));
    loop {
        match events.next().await {
            // Half a list would end the allocations of the other half.
            Some(Ok(watcher::Event::Init | watcher::Event::InitApply(_))) => {}
            Some(Ok(_)) => {
                let mut pods = store.state();
                pods.sort_by_key(|pod| {
                    (pod.metadata.creation_timestamp.clone(), pod.metadata.uid.clone())
                });
                let running = pods.iter().map(|pod| RunningPod {
                    request: pod.request(),
                    is_pending: pod.status.phase == "Pending",
                    is_admitted: pod.status.start_time.is_some(),
                    is_foreign: pod.spec.scheduler_name != SCHEDULER,
                    evicts_on_fault: evicts_on_fault(&**pod),
                    is_reservation: pod.spec.is_reservation(),
                    is_terminating: pod.metadata.deletion_timestamp.is_some(),
                    started: pod.started(),
                    labels: pod.labels().clone(),
                    names: pod.containers().map(|(id, name)| (id.into(), name.into())).collect(),
                    claims: pod.claim_uses(),
                });
                let living = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
                let failure = living
                    .filter(|pod| pod.namespace().as_deref() == Some(&namespace))
                    .find_map(|pod| {
                        Some((
                            pod.labels().get(DRIVER_LABEL)?.clone(),
                            module::container_failure(&pod.failure()?),
                        ))
                    });
                shared.set(|state| &mut state.observed.driver_failure, failure);
                shared.set(|state| &mut state.observed.pods, Some(running.collect()));
            }
            Some(Err(error)) => {
                tracing::warn!("cannot watch this node's pods: {}", error_text(&error))
            }
            None => return std::future::pending().await,
        }
    }
}
