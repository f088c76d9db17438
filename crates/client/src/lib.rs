//! What `status`, `top`, `ui`, `why` and `card` ask of a cluster, with the caller's kubeconfig.

pub mod card;
pub mod live;
pub mod overview;
pub mod why;

use anyhow::{Context, Result};
use kube::Client;

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

pub async fn connect() -> Result<Client> {
    gpuyard_api::connect()
        .await
        .context("cannot find a cluster; set KUBECONFIG, or check `kubectl cluster-info`")
}
