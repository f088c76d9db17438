//! The LimitRanges and ResourceQuotas that bear on shares.

use std::{collections::BTreeMap, convert::Infallible};

use gpuyard_api::{GPU_RESOURCE, quota};
use gpuyard_core::request::{
    namespace::{Constraint, Kind},
    quantity,
    quota::Quota,
};
use k8s_openapi::api::core::v1::{LimitRange, ResourceQuota};
use kube::{Api, Client, Resource, ResourceExt, core::DeserializeGuard};
use tokio::sync::watch;

use crate::{
    warnings::Unreadable,
    watch::{Change, follow},
};

#[derive(Default)]
pub(crate) struct Constraints(watch::Sender<Known>);

#[derive(Default)]
struct Known {
    /// By `namespace/kind/name`.
    all: BTreeMap<String, Constraint>,
    /// Likewise.
    quotas: BTreeMap<String, Quota>,
    /// LimitRanges and ResourceQuotas.
    listed: [bool; 2],
}

fn key<K: Resource<DynamicType = ()>>(object: &K) -> String {
    format!("{}/{}/{}", object.namespace().unwrap_or_default(), K::kind(&()), object.name_any())
}

fn within<T: Clone>(all: &BTreeMap<String, T>, namespace: &str) -> Vec<T> {
    let start = format!("{namespace}/");
    let own = all.range(start.clone()..).take_while(|(key, _)| key.starts_with(&start));
    own.map(|(_, value)| value.clone()).collect()
}

impl Constraints {
    pub(crate) fn of(&self, namespace: &str) -> Vec<Constraint> {
        within(&self.0.borrow().all, namespace)
    }

    pub(crate) fn quotas_of(&self, namespace: &str) -> Vec<Quota> {
        within(&self.0.borrow().quotas, namespace)
    }

    pub(crate) async fn listed(&self) {
        _ = self.0.subscribe().wait_for(|known| known.listed == [true; 2]).await;
    }

    pub(crate) async fn follow(&self, client: &Client, unreadable: &Unreadable) -> Infallible {
        let ranges = follow(Api::all(client.clone()), "", key, |it| {
            self.record(0, it, |it| of_range(&unreadable.check(it)?))
        });
        let quotas = follow(Api::all(client.clone()), "", key, |it| {
            self.record_quota(&it);
            self.record(1, it, |it| of_quota(&unreadable.check(it)?))
        });
        tokio::join!(ranges, quotas).0
    }

    fn record_quota(&self, change: &Change<DeserializeGuard<ResourceQuota>>) {
        let (key, quota) = match change {
            Change::Set(object) => (key(object), object.0.as_ref().ok().and_then(quota::read)),
            Change::Gone(key) => (key.clone(), None),
            Change::Listed => return,
        };
        self.0.send_modify(|known| match quota {
            Some(quota) => _ = known.quotas.insert(key, quota),
            None => _ = known.quotas.remove(&key),
        });
    }

    fn record<K: Resource<DynamicType = ()>>(
        &self,
        list: usize,
        change: Change<DeserializeGuard<K>>,
        read: impl Fn(DeserializeGuard<K>) -> Option<Kind>,
    ) {
        self.0.send_modify(|known| match change {
            Change::Set(object) => match (key(&object), object.name_any(), read(object)) {
                (key, name, Some(kind)) => _ = known.all.insert(key, Constraint { name, kind }),
                (key, _, None) => _ = known.all.remove(&key),
            },
            Change::Gone(key) => _ = known.all.remove(&key),
            Change::Listed => known.listed[list] = true,
        });
    }
}

fn of_range(range: &LimitRange) -> Option<Kind> {
    let mut items = range.spec.as_ref()?.limits.iter();
    let maxima =
        items.clone().filter_map(|it| quantity::milli(&it.max.as_ref()?.get(GPU_RESOURCE)?.0));
    let has_default =
        items.any(|it| it.default.as_ref().is_some_and(|it| it.contains_key(GPU_RESOURCE)));
    maxima.min().map(Kind::Max).or(has_default.then_some(Kind::Default))
}

fn of_quota(quota: &ResourceQuota) -> Option<Kind> {
    Kind::of_quota(quota.spec.as_ref()?.hard.as_ref()?.keys())
}
