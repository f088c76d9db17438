//! The cluster's part of DRA: the DeviceClasses, claims for quotas to count, and templates for pods with limits.

use std::{convert::Infallible, time::Duration};

use anyhow::{Context, Result};
use gpuyard_api::{
    GPU_RESOURCE,
    dra::{OWN_CLASS_LABEL, ResourceClaim},
    error_text,
};
use gpuyard_core::{
    model::resource::{DRA_DRIVER, MIG_CLASS},
    request::admission::Templates,
};
use k8s_openapi::{
    api::resource::v1::{DeviceClass, ResourceClaimTemplate},
    jiff::Timestamp,
};
use kube::{
    Api, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, PostParams},
    core::PartialObjectMeta,
};
use serde_json::json;
use tokio::{sync::Notify, time::sleep};

use crate::{
    cluster::Cluster,
    watch::{Change, follow},
};

/// Each with the `type` of its devices. No device has the last, which is there for manifests that name it.
const CLASSES: [(&str, &str); 3] =
    [(DRA_DRIVER, "gpu"), (MIG_CLASS, "mig"), ("vfio.gpu.nvidia.com", "vfio")];
const RETRY: Duration = Duration::from_secs(5);

/// A cluster that has never had DRA is not asked about it, and need not know it.
pub(crate) async fn run(cluster: &Cluster) -> Infallible {
    let mut policies = cluster.policy.subscribe();
    while !cluster.settings().uses_dra() {
        _ = policies.changed().await;
    }
    let key = |claim: &ResourceClaim| {
        format!("{}/{}", claim.namespace().unwrap_or_default(), claim.uid().unwrap_or_default())
    };
    let remove = |key: &str| {
        let (namespace, uid) = key.split_once('/').unwrap_or_default();
        cluster.tenants().remove_pod(namespace, uid.into(), Timestamp::now().as_second());
    };
    let claims = follow(Api::all(cluster.client.clone()), "", key, |change| match change {
        Change::Set(claim) => match claim.gpu_pod() {
            Some(claim) => cluster.tenants().set_pod(claim),
            None => remove(&key(&claim)),
        },
        Change::Gone(key) => remove(&key),
        Change::Listed => {}
    });
    tokio::join!(claims, keep_classes(cluster)).0
}

/// A class that exists stays as it is, since the admin or NVIDIA's chart may have made it.
async fn keep_classes(cluster: &Cluster) -> Infallible {
    let is_due = Notify::new();
    let api = Api::<PartialObjectMeta<DeviceClass>>::all(cluster.client.clone());
    let watch = follow(api, "", ResourceExt::name_any, |change| {
        if !matches!(change, Change::Set(_)) {
            is_due.notify_one();
        }
    });
    let make = async {
        loop {
            is_due.notified().await;
            while let Err(error) = make_classes(cluster).await {
                tracing::warn!("cannot make the DeviceClasses: {}", error_text(&error));
                sleep(RETRY).await;
            }
        }
    };
    tokio::select! {
        never = watch => never,
        never = make => never,
    }
}

async fn make_classes(cluster: &Cluster) -> kube::Result<()> {
    let kind = ApiResource::erase::<DeviceClass>(&());
    for (name, device_type) in CLASSES.into_iter().filter(|_| cluster.active_policy().is_some()) {
        let expression = format!(
            "device.driver == '{DRA_DRIVER}' && device.attributes['{DRA_DRIVER}'].type == '{device_type}'"
        );
        let resource = (name == DRA_DRIVER).then_some(GPU_RESOURCE);
        let spec = json!({ "selectors": [{ "cel": { "expression": expression } }], "extendedResourceName": resource });
        let mut class = DynamicObject::new(name, &kind).data(json!({ "spec": spec }));
        class.labels_mut().insert(OWN_CLASS_LABEL.into(), "true".into());
        ensure_exists(Api::all_with(cluster.client.clone(), &kind), &class).await?;
    }
    Ok(())
}

/// The policy owns them, so that they go with gpuyard.
pub(crate) async fn make_templates(
    cluster: &Cluster,
    namespace: &str,
    templates: Templates,
) -> Result<()> {
    let kind = ApiResource::erase::<ResourceClaimTemplate>(&());
    for (name, spec) in templates {
        let mut template =
            DynamicObject::new(&name, &kind).data(json!({ "spec": { "spec": spec } }));
        template
            .owner_references_mut()
            .extend(cluster.active_policy().and_then(|policy| policy.owner_ref(&())));
        ensure_exists(Api::namespaced_with(cluster.client.clone(), namespace, &kind), &template)
            .await
            .context("cannot make the pod's ResourceClaimTemplate")?;
    }
    Ok(())
}

async fn ensure_exists(api: Api<DynamicObject>, object: &DynamicObject) -> kube::Result<()> {
    match api.create(&PostParams::default(), object).await {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
        outcome => outcome.map(drop),
    }
}
