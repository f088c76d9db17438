//! Finds out what a queue of Kueue's has its quota in.

use std::time::Duration;

use gpuyard_core::{model::resource::MILLI, request::kueue::Counting};
use kube::{Client, api::GetParams, core::Request};
use serde_json::Value;
use tokio::time::timeout;

const VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];
/// Within the time that the API server gives the webhook.
const PATIENCE: Duration = Duration::from_millis(1500);

/// Whole cards where the queue cannot be read, since every queue that admits GPUs can count those.
pub(crate) async fn counting(client: &Client, namespace: &str, queue: &str) -> Counting {
    let look = async {
        for version in VERSIONS {
            if let Some(groups) = resource_groups(client, version, namespace, queue).await {
                let covered =
                    groups.iter().filter_map(|group| group["coveredResources"].as_array());
                return covered.flatten().any(|name| name == MILLI);
            }
        }
        false
    };
    if timeout(PATIENCE, look).await == Ok(true) { Counting::Thousandths } else { Counting::Cards }
}

async fn resource_groups(
    client: &Client,
    version: &str,
    namespace: &str,
    queue: &str,
) -> Option<Vec<Value>> {
    let get = async |path: &str, name: &str| {
        // Kubernetes checks a label's value only after the webhook has run.
        let name = Some(name).filter(|name| {
            name.chars().all(|it| it.is_ascii_alphanumeric() || "-.".contains(it))
        })?;
        let request = Request::new(format!("/apis/kueue.x-k8s.io/{version}/{path}"));
        client.request::<Value>(request.get(name, &GetParams::default()).ok()?).await.ok()
    };
    let local = get(&format!("namespaces/{namespace}/localqueues"), queue).await?;
    let shared = get("clusterqueues", local["spec"]["clusterQueue"].as_str()?).await?;
    shared["spec"]["resourceGroups"].as_array().cloned()
}
