//! What Helm cannot do by itself: upgrade the CRDs, and leave the nodes as they were.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use gpuyard_api::{
    AGENT_MANAGER, DRIVER_LABEL,
    dra::OWN_CLASS_LABEL,
    gpu_node::GpuNode,
    gpu_policy::{self, GpuPolicy, LEAVING_ANNOTATION},
    notice::Notice,
};
use gpuyard_core::{
    model::{cause, policy::Unit, resource},
    node::resources,
};
use k8s_openapi::{
    api::{apps::v1::DaemonSet, core::v1::Node, resource::v1::DeviceClass},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
    core::{DeserializeGuard, PartialObjectMeta, error_boundary::InvalidObject},
};
use serde_json::{Map, Value, json};
use tokio::time::sleep;

use crate::operator::Target;

/// Enough for a runtime's restart, and within Helm's own five minutes.
const AGENT_PATIENCE: Duration = Duration::from_secs(90);

pub fn upgrade_crds() -> Result<()> {
    gpuyard_client::block_on(async {
        let crds = Api::<CustomResourceDefinition>::all(
            gpuyard_client::Target::default().connect().await?,
        );
        for crd in gpuyard_api::crds() {
            let (name, params) = (crd.name_any(), PatchParams::apply("gpuyard").force());
            crds.patch(&name, &params, &Patch::Apply(crd))
                .await
                .with_context(|| format!("cannot upgrade {name}"))?;
        }
        Ok(())
    })
}

/// `namespace` is gpuyard's. Returns what is left to do by hand. It can be run again.
pub fn leave(namespace: &str) -> Result<Vec<String>> {
    gpuyard_client::block_on(async {
        let client = gpuyard_client::Target::default().connect().await?;
        let gpu_nodes = Api::<DeserializeGuard<GpuNode>>::all(client.clone());
        let mark = json!({
            "apiVersion": "gpuyard.io/v1alpha1", "kind": "GpuPolicy", "spec": {},
            "metadata": { "annotations": { LEAVING_ANNOTATION: "true" } },
        });
        Api::<DeserializeGuard<GpuPolicy>>::all(client.clone())
            .patch(gpu_policy::NAME, &PatchParams::apply("gpuyard-leave"), &Patch::Apply(mark))
            .await
            .context("cannot mark the GpuPolicy; is gpuyard installed?")?;

        let (start, report) =
            (Instant::now(), |node: &GpuNode| node.status.as_ref()?.farewell.clone());
        let nodes = loop {
            let listed = gpu_nodes.list(&ListParams::default()).await?.into_iter();
            // One that cannot be read counts as a node that does not answer.
            let blank = |invalid: InvalidObject| GpuNode {
                metadata: invalid.metadata,
                spec: Default::default(),
                status: None,
            };
            let nodes = Vec::from_iter(listed.map(|node| node.0.unwrap_or_else(blank)));
            if nodes.iter().all(|node| report(node).is_some()) || start.elapsed() > AGENT_PATIENCE {
                break nodes;
            }
            sleep(Duration::from_secs(1)).await;
        };

        // A driver container that ends stops Fabric Manager, and unloads the modules under an idle pod.
        let needs_driver = |node: &GpuNode| {
            node.status
                .as_ref()
                .filter(|status| !status.grants.is_empty())?
                .installation
                .as_ref()?
                .running
                .clone()
        };
        let kept = BTreeSet::from_iter(nodes.iter().filter_map(needs_driver));
        let unused = kept.iter().fold(DRIVER_LABEL.to_owned(), |selector, id| {
            format!("{selector},{DRIVER_LABEL}!={id}")
        });
        let sets = Api::<DaemonSet>::namespaced(client.clone(), namespace);
        sets.delete_collection(&DeleteParams::background(), &ListParams::default().labels(&unused))
            .await?;

        let classes = Api::<PartialObjectMeta<DeviceClass>>::all(client.clone());
        match classes
            .delete_collection(
                &DeleteParams::default(),
                &ListParams::default().labels(OWN_CLASS_LABEL),
            )
            .await
        {
            // The cluster is older than DRA.
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            outcome => _ = outcome.context("cannot delete the DeviceClasses")?,
        }

        let finish = async |node: &GpuNode| {
            let (name, keeps_driver) = (node.name_any(), needs_driver(node).is_some());
            tidy(&client, node, keeps_driver)
                .await
                .with_context(|| format!("cannot tidy the node {name}"))?;
            gpu_nodes.delete(&name, &DeleteParams::default()).await?;
            let note = match report(node).unwrap_or("its agent did not answer".into()) {
                trouble if !trouble.is_empty() => format!(
                    "{trouble}; run `gpuyard runtime remove` there if it has the shim, and delete its state directory"
                ),
                _ if node.status.iter().flat_map(|it| &it.grants).any(|it| it.claim.is_some()) => {
                    "its pods with claims run on, but the kubelet cannot finish them without a DRA driver; delete them with --force".into()
                }
                _ if keeps_driver => format!(
                    "its driver stays for its GPU pods; then run `kubectl delete daemonsets -n {namespace} -l {DRIVER_LABEL}`"
                ),
                _ => return anyhow::Ok(None),
            };
            // Helm deletes this Job's log.
            Target { client: &client, name: &name }
                .tell(Notice::warning(None, "GpuyardLeftovers", &note))
                .await;
            Ok(Some(format!("{name}: {note}")))
        };
        let notes: Vec<_> = stream::iter(&nodes).map(finish).buffered(16).try_collect().await?;
        Ok(notes.into_iter().flatten().collect())
    })
}

async fn tidy(client: &Client, gpu_node: &GpuNode, keeps_driver: bool) -> kube::Result<()> {
    let name = &gpu_node.name_any();
    let (nodes, plain) = (Api::<Node>::all(client.clone()), PatchParams::default());
    let Some(node) = nodes.get_opt(name).await? else { return Ok(()) };
    // An empty apply takes away just what the agent alone has set, so a label that NFD has too stays.
    let nothing =
        Patch::Apply(json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name } }));
    nodes.patch(name, &PatchParams::apply(AGENT_MANAGER), &nothing).await?;
    nodes.patch_status(name, &PatchParams::apply(AGENT_MANAGER), &nothing).await?;
    if !keeps_driver {
        nodes
            .patch(
                name,
                &plain,
                &Patch::Merge(json!({ "metadata": { "labels": { DRIVER_LABEL: null } } })),
            )
            .await?;
    }

    let shares = resources::totals(&[], Unit::default()).map(|(name, _)| name);
    let mut findings = gpu_node.status.iter().flat_map(|status| &status.findings);
    let is_served_by_another =
        findings.any(|finding| finding.cause == cause::ANOTHER_DEVICE_PLUGIN.id);
    let listed = node
        .status
        .iter()
        .flat_map(|status| status.capacity.iter().flatten())
        .map(|(name, _)| name);
    let ours = listed.filter(|name| {
        shares.contains(&name.as_str())
            || *name == resource::RESERVATION
            || name.starts_with(resource::INSTANCE_PREFIX)
            || (resource::is_advertised(name) && !is_served_by_another)
    });
    let gone = Map::from_iter(ours.map(|name| (name.clone(), Value::Null)));
    nodes
        .patch_status(
            name,
            &plain,
            &Patch::Merge(json!({ "status": { "capacity": gone, "allocatable": gone } })),
        )
        .await?;

    loop {
        match (Target { client, name }).set_taint(false).await {
            Err(kube::Error::Api(status)) if status.is_conflict() => {}
            outcome => return outcome.map(drop),
        }
    }
}
