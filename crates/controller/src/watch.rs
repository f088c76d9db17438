//! Follows objects without keeping them.

use std::{collections::HashSet, convert::Infallible, fmt::Debug, pin::pin};

use futures::StreamExt;
use gpuyard_api::error_text;
use kube::{
    Api, Resource,
    runtime::{WatchStreamExt, watcher, watcher::Event},
};
use serde::de::DeserializeOwned;

pub(crate) enum Change<K> {
    Set(K),
    /// The object has gone, with its key.
    Gone(String),
    /// All that exist have been set.
    Listed,
}

/// Retries for ever. What was deleted while the watch was down is reported too.
pub(crate) async fn follow<K>(
    api: Api<K>,
    fields: &str,
    key: fn(&K) -> String,
    mut on: impl FnMut(Change<K>),
) -> Infallible
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut events =
        pin!(watcher(api, watcher::Config::default().fields(fields)).default_backoff());
    let (mut known, mut unconfirmed) = (HashSet::new(), HashSet::new());
    loop {
        match events.next().await {
            Some(Ok(Event::Init)) => unconfirmed.extend(known.drain()),
            Some(Ok(Event::InitApply(object) | Event::Apply(object))) => {
                unconfirmed.remove(&key(&object));
                known.insert(key(&object));
                on(Change::Set(object));
            }
            Some(Ok(Event::Delete(object))) => {
                known.remove(&key(&object));
                on(Change::Gone(key(&object)));
            }
            Some(Ok(Event::InitDone)) => {
                std::mem::take(&mut unconfirmed).into_iter().for_each(|key| on(Change::Gone(key)));
                on(Change::Listed);
            }
            Some(Err(error)) => {
                tracing::warn!("cannot watch {}: {}", K::plural(&()), error_text(&error))
            }
            None => return std::future::pending().await,
        }
    }
}
