//! Answers `GpuView`s with what the commands would find, less all that is of other namespaces' pods.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use gpuyard_api::{
    error_text,
    gpu_view::{Command, GpuView, GpuViewSpec, GpuViewStatus},
};
use gpuyard_client::{live, overview, scope::Scope, why};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
    core::DeserializeGuard,
};
use serde_json::{json, to_string};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::watch::{Change, follow};

/// A command deletes its own, unless it is killed.
const LIFE_SECONDS: i64 = 60;
const PATIENCE: Duration = Duration::from_secs(25);
/// Most of the time goes in waiting for agents.
const AT_ONCE: usize = 8;
/// etcd stores no more.
const MAX_ANSWER_BYTES: usize = 1 << 20;

#[derive(Clone)]
struct View {
    namespace: String,
    name: String,
    created: i64,
    /// Absent once it has been answered.
    question: Option<GpuViewSpec>,
}

fn key(view: &DeserializeGuard<GpuView>) -> String {
    view.uid().unwrap_or_default()
}

pub(crate) async fn run(client: &Client) -> Infallible {
    let (known, mut changes) = watch::channel(BTreeMap::new());
    let follow = follow(Api::all(client.clone()), "", key, |change| {
        known.send_modify(|known| match change {
            Change::Set(view) => {
                let (key, namespace, name) =
                    (key(&view), view.namespace().unwrap_or_default(), view.name_any());
                let created = view.creation_timestamp().map_or(0, |time| time.0.as_second());
                let question =
                    view.0.ok().filter(|view| view.status.is_none()).map(|view| view.spec);
                known.insert(key, View { namespace, name, created, question });
            }
            Change::Gone(key) => _ = known.remove(&key),
            Change::Listed => {}
        });
    });
    let serve = async {
        loop {
            _ = timeout(PATIENCE, changes.changed()).await;
            let due = due(&known.borrow());
            let each = async |view: View| match serve(client, &view).await {
                Err(kube::Error::Api(status)) if status.is_not_found() => {}
                Err(error) => {
                    tracing::warn!(
                        "cannot answer a GpuView in {}: {}",
                        view.namespace,
                        error_text(&error)
                    )
                }
                Ok(()) => {}
            };
            let start = Instant::now();
            stream::iter(due).for_each_concurrent(AT_ONCE, each).await;
            // The webhook and the extender keep some of the time.
            sleep(start.elapsed().min(Duration::from_secs(1))).await;
        }
    };
    tokio::select! {
        never = follow => never,
        never = serve => never,
    }
}

fn has_expired(view: &View) -> bool {
    view.created + LIFE_SECONDS < Timestamp::now().as_second()
}

/// The oldest of each namespace, so that no team can crowd out another.
fn due(known: &BTreeMap<String, View>) -> Vec<View> {
    let mut views = Vec::from_iter(
        known.values().filter(|view| view.question.is_some() || has_expired(view)).cloned(),
    );
    views.sort_by(|a, b| (&a.namespace, a.created).cmp(&(&b.namespace, b.created)));
    views.dedup_by(|a, b| a.namespace == b.namespace);
    views
}

async fn serve(client: &Client, view: &View) -> kube::Result<()> {
    let views = Api::<DeserializeGuard<GpuView>>::namespaced(client.clone(), &view.namespace);
    let Some(question) = view.question.as_ref().filter(|_| !has_expired(view)) else {
        return views.delete(&view.name, &DeleteParams::default()).await.map(drop);
    };
    let outcome = timeout(PATIENCE, answer(client, &view.namespace, question)).await;
    let status = match outcome.context("the API server is too slow").flatten() {
        Ok(answer) => GpuViewStatus { answer, error: String::new() },
        Err(error) => GpuViewStatus { answer: String::new(), error: error_text(&*error) },
    };
    let patch = Patch::Merge(json!({ "status": status }));
    views.patch_status(&view.name, &PatchParams::default(), &patch).await.map(drop)
}

async fn answer(
    client: &Client,
    namespace: &str,
    GpuViewSpec { command, name }: &GpuViewSpec,
) -> Result<String> {
    let scope = Scope::confined(namespace, name.clone());
    let answer = match command {
        Command::Status => to_string(&overview::fetch(client, &scope).await?)?,
        Command::Top => to_string(&live::fetch(client, &scope).await?)?,
        Command::Why => {
            let name = name.as_ref().context("the GpuView names no pod")?;
            let pod = Api::namespaced(client.clone(), namespace).get(name).await?;
            to_string(&why::on_nodes(client, &pod, Some(namespace)).await?)?
        }
    };
    ensure!(
        answer.len() <= MAX_ANSWER_BYTES,
        "the namespace has too many GPU pods to show at once; name one node"
    );
    Ok(answer)
}
