//! Asks the controller, for a caller who may not look at the whole cluster.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuyard_api::gpu_view::{Command, GpuView, GpuViewSpec, GpuViewStatus};
use kube::{Api, Client, ResourceExt, api::ObjectMeta};
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use crate::scope::Scope;

const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(100);

/// Gives `direct`, unless that failed for want of rights. `scope.node` is the view's `name`.
pub(crate) async fn or_ask<T: DeserializeOwned>(
    direct: Result<T>,
    client: &Client,
    command: Command,
    scope: &Scope,
) -> Result<T> {
    match direct {
        Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 403) =>
        {
            let namespace = scope.namespace.as_deref().unwrap_or(client.default_namespace());
            ask(client, namespace, GpuViewSpec { command, name: scope.node.clone() }).await
        }
        direct => direct,
    }
}

async fn ask<T: DeserializeOwned>(
    client: &Client,
    namespace: &str,
    spec: GpuViewSpec,
) -> Result<T> {
    let views = Api::<GpuView>::namespaced(client.clone(), namespace);
    let metadata = ObjectMeta { generate_name: Some("view-".into()), ..ObjectMeta::default() };
    let view = views.create(&Default::default(), &GpuView { metadata, spec, status: None }).await;
    let name = view.with_context(|| format!(
        "you may not list GpuNodes, and cannot ask about the namespace {namespace}; name one that you may edit with -n"
    ))?.name_any();
    let answered = async {
        loop {
            sleep(POLL).await;
            if let Some(status) = views.get(&name).await?.status {
                return anyhow::Ok(status);
            }
        }
    };
    let status = timeout(PATIENCE, answered).await;
    // The controller deletes what is left.
    _ = views.delete(&name, &Default::default()).await;
    let GpuViewStatus { answer, error } = status.ok().context(
        "gpuyard's controller does not answer; ask an admin to run `kubectl gpuyard doctor`",
    )??;
    ensure!(error.is_empty(), "{error}");
    serde_json::from_str(&answer)
        .context("cannot read the controller's answer; use its version of gpuyard")
}
