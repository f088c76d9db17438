//! The gRPC service that the kubelet dials.

use std::{
    convert::Infallible,
    future,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use gpuyard_api::kubelet::{Empty, device_plugin as wire};
use gpuyard_core::{container::edits::Edits, model::resource::RESERVATION};
use gpuyard_host::{Root, stage};
use tokio::{sync::Notify, time::sleep};
use tokio_stream::{Stream, StreamExt, wrappers::WatchStream};
use tonic::{Request, Response, Status, body::Body, codegen::http, server::Grpc};
use tonic_prost::ProstCodec;

use super::replies;
use crate::{grpc::unary, state::Shared};

/// The time for the kubelet to take in a device list, for which it sends no receipt.
const LIST_HEARD: Duration = Duration::from_millis(200);
/// The kubelet turns to a pod's next container at once, or has refused the pod.
const NEXT_CONTAINER: Duration = Duration::from_secs(1);
/// By then the kubelet's list of holders has been read again.
const HOLDER_LISTED: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(super) struct Service {
    pub(super) resource: Arc<str>,
    pub(super) shared: Shared,
    pub(super) root: Root,
    pub(super) staged: Arc<Path>,
    pub(super) allocated: Arc<Notify>,
    /// Notified when the kubelet drops its stream of device lists.
    pub(super) hung_up: Arc<Notify>,
}

struct NotifyOnDrop(Arc<Notify>);

impl Drop for NotifyOnDrop {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

impl Service {
    pub(super) async fn route(
        self,
        request: http::Request<Body>,
    ) -> Result<http::Response<Body>, Infallible> {
        Ok(match request.uri().path() {
            wire::GET_OPTIONS => unary(request, |Empty {}| Ok(replies::OPTIONS)).await,
            wire::GET_PREFERRED => {
                unary(request, |choices| {
                    Ok(self
                        .shared
                        .update(|state| replies::preferred(state, &self.resource, choices)))
                })
                .await
            }
            wire::ALLOCATE if *self.resource == *RESERVATION => {
                let reply = self.reserve().await;
                unary(request, |_: wire::Selections| reply.clone()).await
            }
            wire::ALLOCATE => unary(request, |selections| self.allocate(&selections)).await,
            wire::LIST_AND_WATCH => {
                let lists = tower::service_fn(|_: Request<Empty>| {
                    future::ready(Ok(Response::new(self.lists())))
                });
                Grpc::new(ProstCodec::default()).server_streaming(lists, request).await
            }
            method => Status::unimplemented(method).into_http(),
        })
    }

    fn allocate(&self, selections: &wire::Selections) -> Result<wire::Allocations, Status> {
        let ids = Vec::from_iter(selections.containers.iter().map(|selection| &*selection.ids));
        let edits = self
            .shared
            .update(|state| state.hand_out(&self.resource, &ids, &self.staged, Instant::now()));
        let edits = edits.map_err(|error| Status::failed_precondition(error.to_string()))?;
        tracing::debug!(resource = &*self.resource, ?ids, "handed out");
        self.allocated.notify_one();
        let reply = |edits| {
            // A full disk is no reason to fail the pod, which may never draw.
            if let Err(error) = stage::complete(&self.root, &edits) {
                tracing::warn!("EGL will list cards that a pod cannot open: {error:#}");
            }
            self.shared.read(|state| replies::allocation(edits, state))
        };
        Ok(wire::Allocations { containers: edits.into_iter().map(reply).collect() })
    }

    /// Lists a shared card to the kubelet, for the next container of the pod that it is admitting.
    async fn reserve(&self) -> Result<wire::Allocations, Status> {
        let card = self.shared.update(|state| state.promise_card());
        let card = card.map_err(|error| Status::failed_precondition(error.to_string()))?;
        let shared = self.shared.clone();
        tokio::spawn(async move {
            sleep(NEXT_CONTAINER).await;
            shared.update(|state| state.observed.kubelet.reservations.forget_due(&card));
            sleep(HOLDER_LISTED).await;
            shared.update(|state| state.observed.kubelet.reservations.forget_promise(&card));
        });
        sleep(LIST_HEARD).await;
        let nothing = self.shared.read(|state| replies::allocation(Edits::default(), state));
        Ok(wire::Allocations { containers: vec![nothing] })
    }

    /// The stream has only changes, since each list makes the kubelet rewrite its checkpoint.
    fn lists(&self) -> impl Stream<Item = Result<wire::DeviceList, Status>> + use<> {
        let resource = self.resource.clone();
        self.shared
            .update(|state| _ = state.observed.kubelet.registered.insert(resource.to_string()));
        let (mut last, guard) = (None, NotifyOnDrop(self.hung_up.clone()));
        WatchStream::new(self.shared.subscribe()).filter_map(move |state| {
            let _owned_by_the_stream = &guard;
            let list = state
                .checkpoint
                .other_plugin
                .is_none()
                .then(|| replies::device_list(&state, &resource))?;
            (last.replace(list.clone()).as_ref() != Some(&list)).then_some(Ok(list))
        })
    }
}
