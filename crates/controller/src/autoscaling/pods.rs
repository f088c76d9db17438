//! What a reservation and a stand-in look like.

use anyhow::{Context, Result};
use gpuyard_api::{GPU_RESOURCE, gpu_policy::GpuPolicy};
use gpuyard_client::control_plane::CONTROLLERS;
use gpuyard_core::{
    model::resource::RESERVATION, request::pod::NO_SCHEDULER, scheduling::autoscaling::StandIn,
};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};
use serde_json::{Value, json};

pub(super) const SELECTOR: &str =
    "app.kubernetes.io/name=gpuyard,app.kubernetes.io/component in (reservation,stand-in)";

pub(super) enum Wanted {
    Reservation { node: String, gpu_node_uid: String },
    StandIn(StandIn),
}

pub(super) struct Maker<'a> {
    /// The controller's own pod spec, which has an image that every GPU node has too.
    own: Value,
    release: &'a str,
    policy: &'a GpuPolicy,
}

impl<'a> Maker<'a> {
    pub(super) async fn new(
        client: &Client,
        release: &'a str,
        policy: &'a GpuPolicy,
    ) -> Result<Self> {
        let running = ListParams::default().labels(CONTROLLERS).fields("status.phase=Running");
        let pods = Api::<Pod>::default_namespaced(client.clone()).list(&running).await?;
        let newest = pods
            .into_iter()
            .max_by_key(Pod::creation_timestamp)
            .context("none of its pods runs")?;
        Ok(Self { own: json!(newest.spec), release, policy })
    }

    fn container(&self, name: &str, resources: Value) -> Value {
        let own = &self.own["containers"][0];
        json!({
            "name": name, "args": ["pause"], "resources": resources,
            "image": own["image"], "imagePullPolicy": own["imagePullPolicy"], "securityContext": own["securityContext"],
        })
    }

    pub(super) fn pod(&self, name: &str, wanted: &Wanted) -> Result<Pod> {
        let (component, owner, mut spec) = match wanted {
            Wanted::Reservation { node, gpu_node_uid } => {
                let asking = |name, resource: &str| {
                    self.container(name, json!({ "limits": { resource: "1" } }))
                };
                let spec = json!({
                    "nodeName": node,
                    "tolerations": [{ "operator": "Exists" }],
                    "priorityClassName": format!("{}-reservation", self.release),
                    "containers": [asking("announce", RESERVATION), asking("hold", GPU_RESOURCE)],
                });
                let owner = json!({ "apiVersion": "gpuyard.io/v1alpha1", "kind": "GpuNode", "name": node, "uid": gpu_node_uid, "controller": true });
                ("reservation", owner, spec)
            }
            Wanted::StandIn(StandIn { placement, cards, cpu_milli, ram_mib }) => {
                let resources = json!({
                    "requests": { "cpu": format!("{cpu_milli}m"), "memory": format!("{ram_mib}Mi") },
                    "limits": { GPU_RESOURCE: cards.to_string() },
                });
                let mut spec = json!(placement);
                spec["schedulerName"] = NO_SCHEDULER.into();
                spec["containers"] = json!([self.container("wait", resources)]);
                ("stand-in", json!(self.policy.owner_ref(&())), spec)
            }
        };
        spec["imagePullSecrets"] = self.own["imagePullSecrets"].clone();
        spec["automountServiceAccountToken"] = false.into();
        spec["terminationGracePeriodSeconds"] = 1.into();
        let metadata = json!({
            "name": name,
            "labels": { "app.kubernetes.io/name": "gpuyard", "app.kubernetes.io/component": component },
            "annotations": { "cluster-autoscaler.kubernetes.io/safe-to-evict": "true" },
            "ownerReferences": [owner],
        });
        Ok(serde_json::from_value(json!({ "metadata": metadata, "spec": spec }))?)
    }
}
