//! The GPU nodes, as their agents and Kubernetes describe them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use gpuyard_api::{gpu_node::GpuNode, node::Node, pod::Pod};
use gpuyard_core::{
    diagnosis::why::{self, Candidate},
    model::cause::{self, Finding},
    node::status::NodeStatus,
    request::placement::{Host, Hosts},
    scheduling::tenants::GPU_NODE_LABEL,
};
use gpuyard_formats::Convert;
use kube::{Api, Client, ResourceExt, api::ListParams, core::DeserializeGuard};

/// Both are by the nodes' names.
pub(crate) struct Survey {
    pub(crate) statuses: BTreeMap<String, NodeStatus>,
    /// Empty until they are listed.
    pub(crate) nodes: BTreeMap<String, Node>,
}

pub(crate) fn gpu_nodes() -> ListParams {
    ListParams::default().labels(GPU_NODE_LABEL)
}

impl Survey {
    /// With `confinement`, the pods of every other namespace have no name.
    pub(crate) async fn take(client: &Client, confinement: Option<&str>) -> Result<Self> {
        let gpu_nodes = Api::<DeserializeGuard<GpuNode>>::all(client.clone())
            .list(&Default::default())
            .await
            .context("cannot list GpuNodes; is gpuyard installed, and may you read them?")?;
        let statuses = gpu_nodes.into_iter().map(|node| {
            let (name, mut status) = (node.name_any(), status_of(node));
            if let Some(namespace) = confinement {
                status.redact(&name, namespace);
            }
            (name, status)
        });
        Ok(Self { statuses: statuses.collect(), nodes: BTreeMap::new() })
    }

    pub(crate) async fn list_nodes(
        &mut self,
        client: &Client,
        selection: &ListParams,
    ) -> kube::Result<()> {
        let nodes = Api::<Node>::all(client.clone()).list(selection).await?;
        self.nodes = nodes.into_iter().map(|node| (node.name_any(), node)).collect();
        Ok(())
    }

    pub(crate) fn hosts(&self) -> Hosts {
        let host = |(name, node): (&String, &Node)| {
            let cards =
                self.statuses.get(name).map(NodeStatus::shareable_cards).unwrap_or_default();
            (
                name.clone(),
                Host { labels: node.labels().clone(), taints: node.spec.taints.clone(), cards }
                    .into(),
            )
        };
        self.nodes.iter().map(host).collect()
    }

    /// Why no node has the GPUs for the pod.
    pub(crate) fn unplaced(&self, pod: &Pod) -> Vec<Finding> {
        if let Some(name) = self.nodes.keys().next().filter(|_| self.statuses.is_empty()) {
            return vec![cause::DEVICE_PLUGIN_NOT_RUNNING.found(format!(
                "{name} is labelled as having a GPU, but no gpuyard agent has reported on it"
            ))];
        }
        let (hosts, placement) = (self.hosts(), pod.spec.placement());
        let candidate = |(name, status): (&String, &NodeStatus)| Candidate {
            barrier: hosts.get(name).and_then(|host| placement.barrier(name, host)),
            name: name.clone(),
            status: status.clone(),
        };
        let (request, candidates) =
            (pod.request().resources, Vec::from_iter(self.statuses.iter().map(candidate)));
        match request.wants_gpus() {
            false if pod.spec.has_claims() => {
                why::unallocated(pod.refusal().unwrap_or_default(), &candidates)
            }
            _ => why::unplaced(&request, &candidates),
        }
    }
}

fn status_of(node: DeserializeGuard<GpuNode>) -> NodeStatus {
    let mut status = match node.0 {
        Ok(node) => node.status.unwrap_or_default().convert(),
        Err(invalid) => {
            let evidence = format!("the GpuNode cannot be read: {}", invalid.error);
            NodeStatus {
                findings: vec![cause::OBJECT_UNREADABLE.found(evidence)],
                ..NodeStatus::default()
            }
        }
    };
    // An agent of 0.2.0 names a finding's card only in its evidence.
    for finding in status.findings.iter_mut().filter(|finding| finding.card.is_none()) {
        let mut cards = status.cards.iter().map(|card| &card.uuid);
        finding.card = cards.find(|card| finding.evidence.contains(&format!("({card})"))).cloned();
    }
    status
}
