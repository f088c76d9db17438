//! Follows one cluster-scoped object by name.

use std::{fmt::Debug, future};

use futures::{Stream, StreamExt};
use gpuyard_api::error_text;
use k8s_openapi::serde::de::DeserializeOwned;
use kube::{
    Api, Client, Resource,
    runtime::{WatchStreamExt, watcher},
};

/// The object at each change, or `None` while there is none. Retries for ever.
pub(crate) fn object<K>(client: &Client, name: &str) -> impl Stream<Item = Option<K>> + use<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let watch = watcher::watch_object(Api::<K>::all(client.clone()), name);
    watch.default_backoff().filter_map(|event| {
        future::ready(
            event
                .inspect_err(|error| {
                    tracing::warn!("cannot watch the {}: {}", K::kind(&()), error_text(error))
                })
                .ok(),
        )
    })
}
