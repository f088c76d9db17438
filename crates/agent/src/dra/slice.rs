//! Keeps the node's ResourceSlices. It writes only when what stands there is wrong.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::{FutureExt, StreamExt};
use gpuyard_api::{AGENT_MANAGER, dra::ResourceSlice, error_text};
use gpuyard_core::{
    model::{cause, resource::DRA_DRIVER},
    node::{
        slice::{Counters, Shares},
        state::NodeState,
    },
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
    runtime::{WatchStreamExt, reflector, watcher},
};
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::RETRY;
use crate::Node;

/// Bounds the damage if something else keeps undoing our writes.
const BETWEEN_WRITES: Duration = Duration::from_millis(100);
/// The time for a scheduler to see that the slice has gone, and for the agent to see what it bound before that.
const SETTLE: Duration = Duration::from_secs(2);
/// A pod that waits longer than this may be waiting for another driver's claim.
const LAST_CLAIM: Duration = Duration::from_secs(60);

struct Keeper<'a> {
    client: Client,
    node: &'a Node,
    name: String,
    /// In the order of their numbers.
    stored: Vec<Arc<ResourceSlice>>,
    /// What we last sent, and what the API server made of it.
    written: (Vec<Value>, Vec<Value>),
    /// Since when a node that has left DRA has had no slice.
    gone_since: Option<Instant>,
    has_written: bool,
}

/// `may_serve` is set while it is known that no other driver of our name runs here.
pub(super) async fn keep(
    client: Client,
    node: &Node,
    may_serve: watch::Sender<bool>,
) -> Infallible {
    let (shared, node_name) = (&node.shared, &node.config.node_name);
    let (store, writer) = reflector::store::<ResourceSlice>();
    let selection = watcher::Config::default()
        .fields(&format!("spec.nodeName={node_name},spec.driver={DRA_DRIVER}"));
    let mut events =
        pin!(watcher(Api::all(client.clone()), selection).default_backoff().reflect(writer));
    let name = format!("{node_name}-{DRA_DRIVER}");
    let mut keeper = Keeper {
        client,
        node,
        name,
        stored: Vec::new(),
        written: Default::default(),
        gone_since: None,
        has_written: false,
    };
    let (mut changes, mut is_listed, mut obstacle, mut has_failed) =
        (shared.subscribe(), false, None, false);
    let mut needs_look = false;
    loop {
        tokio::select! {
            () = std::future::ready(()), if needs_look => {}
            Some(event) = events.next() => match event {
                Ok(watcher::Event::Init | watcher::Event::InitApply(_)) => {}
                Ok(_) => needs_look = true,
                Err(watcher::Error::InitialListFailed(kube::Error::Api(status))) if status.code == 404 => {
                    (is_listed, obstacle) = (true, Some("the cluster does not serve resource.k8s.io/v1".into()));
                }
                Err(error) => tracing::warn!("cannot watch this node's ResourceSlices: {}", error_text(&error)),
            },
            _ = changes.changed() => {}
            () = sleep(RETRY), if has_failed || keeper.gone_since.is_some() => {}
        }
        if std::mem::take(&mut needs_look) {
            let (mut own, others): (Vec<_>, Vec<_>) =
                store.state().into_iter().partition(|it| keeper.number_of(it).is_some());
            own.sort_by_key(|it| keeper.number_of(it));
            (is_listed, keeper.stored) = (true, own);
            obstacle = others.first().map(|it| {
                format!("another driver has published the ResourceSlice {}", it.name_any())
            });
        }
        if !is_listed {
            continue;
        }
        let is_welcome = obstacle.is_none() && !shared.read(|state| state.desired.is_leaving);
        may_serve.send_if_modified(|may| std::mem::replace(may, is_welcome) != is_welcome);
        let failure = keeper.reconcile(is_welcome).await.err();
        has_failed = failure.is_some();
        let failure = failure.and_then(evidence_in);
        let evidence = obstacle.clone().or(failure).filter(|_| shared.read(NodeState::is_dra));
        shared.report(&cause::DRA_UNAVAILABLE, evidence);
        // The watch tells of the slices one by one, and a pool that is half told of looks wrong.
        if std::mem::take(&mut keeper.has_written) {
            sleep(BETWEEN_WRITES).await;
            while let Some(Some(_)) = events.next().now_or_never() {}
            needs_look = true;
        }
        if has_failed {
            sleep(RETRY).await;
        }
    }
}

/// An API server that cannot be reached says nothing about DRA.
fn evidence_in(error: anyhow::Error) -> Option<String> {
    let text = error_text(&*error);
    if let Some(kube::Error::Service(_) | kube::Error::HyperError(_)) = error.downcast_ref() {
        tracing::warn!("{text}");
        return None;
    }
    Some(text)
}

impl Keeper<'_> {
    async fn reconcile(&mut self, is_welcome: bool) -> Result<()> {
        let shared = &self.node.shared;
        let is_unasked = |state: &NodeState| {
            state.is_dra()
                && state.desired.settings.is_some()
                && state.observed.dra_shares.is_none()
        };
        if is_welcome && shared.read(is_unasked) {
            self.ask_for_features().await?;
        }
        let wanted = if is_welcome { shared.read(NodeState::slices) } else { Some(Vec::new()) };
        if let Some(wanted) = wanted {
            self.publish(wanted).await?;
        }
        self.hand_over();
        Ok(())
    }

    /// The first slice has the plain name, and each other a number after it.
    fn number_of(&self, slice: &ResourceSlice) -> Option<usize> {
        match slice.metadata.name.as_ref()?.strip_prefix(&self.name)? {
            "" => Some(0),
            rest => rest.strip_prefix('.')?.parse().ok(),
        }
    }

    fn contents(&self) -> Vec<Value> {
        let content = |slice: &Arc<ResourceSlice>| {
            Value::from_iter(
                ["devices", "sharedCounters"]
                    .into_iter()
                    .filter_map(|key| Some((key, slice.spec.get(key)?.clone()))),
            )
        };
        self.stored.iter().map(content).collect()
    }

    /// A scheduler uses a pool only when it has all slices of one generation, so any change rewrites them all.
    async fn publish(&mut self, wanted: Vec<Value>) -> Result<()> {
        let (found, pools) =
            (self.contents(), Vec::from_iter(self.stored.iter().map(|it| &it.spec["pool"])));
        let is_complete =
            pools.iter().all(|pool| *pool == pools[0] && pool["resourceSliceCount"] == pools.len());
        if is_complete && (found == wanted || (self.written.0 == wanted && self.written.1 == found))
        {
            return Ok(());
        }
        // A kubelet deletes the slices when it starts, which is also when a cluster gets new features.
        if found.is_empty() && self.ask_for_features().await? {
            return Ok(());
        }
        let generation =
            pools.iter().filter_map(|pool| pool["generation"].as_u64()).max().unwrap_or(0) + 1;
        let (params, mut written) = (PatchParams::apply(AGENT_MANAGER).force(), Vec::new());
        for (number, content) in wanted.iter().enumerate() {
            let name =
                if number == 0 { self.name.clone() } else { format!("{}.{number}", self.name) };
            written.push(
                self.apply(&name, &params, (generation, wanted.len()), content.clone())
                    .await?
                    .into(),
            );
        }
        for surplus in self.stored.iter().filter(|it| self.number_of(it) >= Some(wanted.len())) {
            match Api::<ResourceSlice>::all(self.client.clone())
                .delete(&surplus.name_any(), &DeleteParams::default())
                .await
            {
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                outcome => _ = outcome.context("cannot delete a ResourceSlice")?,
            }
        }
        self.stored = written;
        self.written = (wanted, self.contents());
        self.has_written = true;
        Ok(())
    }

    /// Gives the cards back to the device plugin, once no claim can be on its way.
    fn hand_over(&mut self) {
        self.node.shared.update_if(|state| {
            if state.is_dra() || !state.checkpoint.has_slice || !self.stored.is_empty() {
                self.gone_since = None;
                return false;
            }
            let waited = self.gone_since.get_or_insert_with(Instant::now).elapsed();
            state.checkpoint.has_slice =
                waited < if state.awaits_a_claim() { LAST_CLAIM } else { SETTLE };
            !state.checkpoint.has_slice
        });
    }

    /// The API server drops a field whose gate is off, so dry runs tell. Returns whether that was news.
    async fn ask_for_features(&self) -> Result<bool> {
        let (name, params) =
            (format!("{}-probe", self.name), PatchParams::apply(AGENT_MANAGER).dry_run());
        let is_kept = async |key: &str, probe: Value| {
            anyhow::Ok(
                self.apply(&name, &params, (1, 1), json!({ key: probe })).await?.spec[key] == probe,
            )
        };
        let has_shares =
            is_kept("devices", json!([{ "name": "probe", "allowMultipleAllocations": true }]))
                .await?;
        let has_counters = is_kept(
            "sharedCounters",
            json!([{ "name": "probe", "counters": { "probe": { "value": "1" } } }]),
        )
        .await?;
        let version =
            self.client.apiserver_version().await.context("cannot read the cluster's version")?;
        // Some clouds write "34+".
        let minor = version.minor.trim_end_matches('+').parse().unwrap_or(0);
        let found = (
            Some(Shares::of_cluster(has_shares, minor)),
            Counters::of_cluster(has_counters, minor),
        );
        let is_news = self
            .node
            .shared
            .read(|state| (state.observed.dra_shares, state.observed.dra_counters) != found);
        if is_news {
            self.node
                .shared
                .update(|state| (state.observed.dra_shares, state.observed.dra_counters) = found);
        }
        Ok(is_news)
    }

    /// `pool` is the generation, and the number of slices.
    async fn apply(
        &self,
        name: &str,
        params: &PatchParams,
        pool: (u64, usize),
        mut spec: Value,
    ) -> Result<ResourceSlice> {
        let (node, uid) = (
            &*self.node.config.node_name,
            self.node.shared.read(|state| state.observed.node_uid.clone()),
        );
        let owner = json!({ "apiVersion": "v1", "kind": "Node", "name": node, "uid": uid, "controller": true });
        (spec["driver"], spec["nodeName"]) = (DRA_DRIVER.into(), node.into());
        spec["pool"] = json!({ "name": node, "generation": pool.0, "resourceSliceCount": pool.1 });
        let metadata = json!({ "name": name, "ownerReferences": [owner] });
        let slice = json!({ "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": metadata, "spec": spec });
        let slices = Api::all(self.client.clone());
        slices
            .patch(name, params, &Patch::Apply(slice))
            .await
            .context("cannot write a ResourceSlice")
    }
}
