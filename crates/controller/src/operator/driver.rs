//! The steps of one node's driver change.

use gpuyard_api::{DRIVER_LABEL, gpu_node::GpuNode};
use gpuyard_core::{
    maintenance::rollout::{DriverState, Step},
    model::resource,
};
use gpuyard_formats::Convert;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::Target;

impl Target<'_> {
    pub(super) async fn take(&self, step: &Step, driver: &DriverState) -> kube::Result<()> {
        let order = match step {
            Step::Listen | Step::Wait => return Ok(()),
            Step::Evict => return self.evict(has_gpus).await.map(drop),
            Step::Order(recipe) | Step::Assign(recipe) => recipe.as_ref(),
            Step::Begin(recipe) => Some(recipe),
        };
        // The step was worked out from a watch, which may lag.
        let (gpu_nodes, params) =
            (Api::<GpuNode>::all(self.client.clone()), PatchParams::default());
        let fresh = gpu_nodes.get(self.name).await?;
        let installation =
            fresh.status.as_ref().and_then(|status| status.installation.clone().convert());
        if fresh.spec.driver != driver.ordered || installation != Some(driver.installation.clone())
        {
            return Ok(());
        }
        tracing::info!("the driver of {}: {step:?}", self.name);
        if let Step::Assign(_) = step {
            let patch = Patch::Merge(json!({ "metadata": { "labels": { DRIVER_LABEL: order } } }));
            return Api::<Node>::all(self.client.clone())
                .patch(self.name, &params, &patch)
                .await
                .map(drop);
        }
        let patch = json!({ "metadata": { "resourceVersion": fresh.resource_version() }, "spec": { "driver": order } });
        gpu_nodes.patch(self.name, &params, &Patch::Merge(patch)).await.map(drop)
    }
}

fn has_gpus(pod: &Pod) -> bool {
    let containers = pod
        .spec
        .iter()
        .flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()));
    let mut limits =
        containers.filter_map(|container| container.resources.as_ref()?.limits.as_ref()).flatten();
    limits.any(|(name, amount)| {
        amount.0 != "0" && (resource::is_advertised(name) || name.starts_with("gpuyard.io/gpu-"))
    })
}
