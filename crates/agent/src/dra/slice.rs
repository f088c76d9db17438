//! Keeps the node's ResourceSlice. It writes only when what stands there is wrong.

use std::{convert::Infallible, pin::pin, time::Duration};

use anyhow::{Context, Result};
use futures::StreamExt;
use gpuyard_api::{AGENT_MANAGER, dra::ResourceSlice};
use gpuyard_core::{
    model::{cause, resource::DRA_DRIVER},
    node::{slice::Shares, state::NodeState},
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
    stored: Option<ResourceSlice>,
    /// The devices that we last sent, and what the API server made of them.
    written: (Value, Value),
    /// Since when a node that has left DRA has had no slice.
    gone_since: Option<Instant>,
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
    let mut keeper =
        Keeper { client, node, name, stored: None, written: Default::default(), gone_since: None };
    let (mut changes, mut is_listed, mut obstacle, mut has_failed) =
        (shared.subscribe(), false, None, false);
    loop {
        tokio::select! {
            Some(event) = events.next() => match event {
                Ok(watcher::Event::Init | watcher::Event::InitApply(_)) => {}
                Ok(_) => {
                    let (own, others): (Vec<_>, Vec<_>) = store.state().into_iter().partition(|it| it.name_any() == keeper.name);
                    (is_listed, keeper.stored) = (true, own.first().map(|it| (**it).clone()));
                    obstacle = others.first().map(|it| format!("another driver has published the ResourceSlice {}", it.name_any()));
                }
                Err(watcher::Error::InitialListFailed(kube::Error::Api(status))) if status.code == 404 => {
                    (is_listed, obstacle) = (true, Some("the cluster does not serve resource.k8s.io/v1".into()));
                }
                Err(error) => tracing::warn!("cannot watch this node's ResourceSlices: {error}"),
            },
            _ = changes.changed() => {}
            () = sleep(RETRY), if has_failed || keeper.gone_since.is_some() => {}
        }
        if !is_listed {
            continue;
        }
        let is_welcome = obstacle.is_none() && !shared.read(|state| state.desired.is_leaving);
        may_serve.send_if_modified(|may| std::mem::replace(may, is_welcome) != is_welcome);
        let failure = keeper.reconcile(is_welcome).await.err().map(|error| format!("{error:#}"));
        has_failed = failure.is_some();
        let evidence = obstacle.clone().or(failure).filter(|_| shared.read(NodeState::is_dra));
        shared.report(&cause::DRA_UNAVAILABLE, evidence);
        if has_failed {
            sleep(RETRY).await;
        }
    }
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
            self.ask_for_shares().await?;
        }
        let wanted = if is_welcome { shared.read(NodeState::slice) } else { Some(Vec::new()) };
        match wanted {
            None => {}
            Some(devices) if devices.is_empty() => self.withdraw().await?,
            Some(devices) => self.publish(devices.into()).await?,
        }
        self.hand_over();
        Ok(())
    }

    async fn publish(&mut self, devices: Value) -> Result<()> {
        let stands = |stored: &ResourceSlice| {
            let found = &stored.spec["devices"];
            *found == devices || (self.written.0 == devices && self.written.1 == *found)
        };
        // A kubelet deletes the slice when it starts, which is also when a cluster gets new features.
        if self.stored.as_ref().is_some_and(stands)
            || (self.stored.is_none() && self.ask_for_shares().await?)
        {
            return Ok(());
        }
        let generation = self.stored.as_ref().and_then(|it| it.spec["pool"]["generation"].as_u64());
        let params = PatchParams::apply(AGENT_MANAGER).force();
        let stored = self.apply(&self.name, &params, generation.unwrap_or(0) + 1, &devices).await?;
        self.written = (devices, stored.spec["devices"].clone());
        self.stored = Some(stored);
        sleep(BETWEEN_WRITES).await;
        Ok(())
    }

    async fn withdraw(&mut self) -> Result<()> {
        if self.stored.is_some() {
            match Api::<ResourceSlice>::all(self.client.clone())
                .delete(&self.name, &DeleteParams::default())
                .await
            {
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                outcome => _ = outcome.context("cannot delete the ResourceSlice")?,
            }
        }
        self.stored = None;
        Ok(())
    }

    /// Gives the cards back to the device plugin, once no claim can be on its way.
    fn hand_over(&mut self) {
        self.node.shared.update_if(|state| {
            if state.is_dra() || !state.checkpoint.has_slice || self.stored.is_some() {
                self.gone_since = None;
                return false;
            }
            let waited = self.gone_since.get_or_insert_with(Instant::now).elapsed();
            state.checkpoint.has_slice =
                waited < if state.awaits_a_claim() { LAST_CLAIM } else { SETTLE };
            !state.checkpoint.has_slice
        });
    }

    /// The API server drops a field whose gate is off, so a dry run tells. Returns whether that was news.
    async fn ask_for_shares(&self) -> Result<bool> {
        let probe = json!([{ "name": "probe", "allowMultipleAllocations": true }]);
        let params = PatchParams::apply(AGENT_MANAGER).dry_run();
        let kept = self.apply(&format!("{}-probe", self.name), &params, 1, &probe).await?;
        let version =
            self.client.apiserver_version().await.context("cannot read the cluster's version")?;
        // Some clouds write "34+".
        let minor = version.minor.trim_end_matches('+').parse().unwrap_or(0);
        let shares = Some(Shares::of_cluster(kept.spec["devices"] == probe, minor));
        let is_news = self.node.shared.read(|state| state.observed.dra_shares != shares);
        self.node.shared.set(|state| &mut state.observed.dra_shares, shares);
        Ok(is_news)
    }

    async fn apply(
        &self,
        name: &str,
        params: &PatchParams,
        generation: u64,
        devices: &Value,
    ) -> Result<ResourceSlice> {
        let (node, uid) = (
            &self.node.config.node_name,
            self.node.shared.read(|state| state.observed.node_uid.clone()),
        );
        let owner = json!({ "apiVersion": "v1", "kind": "Node", "name": node, "uid": uid, "controller": true });
        let pool = json!({ "name": node, "generation": generation, "resourceSliceCount": 1 });
        let slice = json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice",
            "metadata": { "name": name, "ownerReferences": [owner] },
            "spec": { "driver": DRA_DRIVER, "nodeName": node, "pool": pool, "devices": devices },
        });
        let slices = Api::all(self.client.clone());
        slices
            .patch(name, params, &Patch::Apply(slice))
            .await
            .context("cannot write the ResourceSlice")
    }
}
