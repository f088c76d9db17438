//! The part of the cluster that a command shows.

use kube::{Api, Client, Resource, core::NamespaceResourceScope};

#[derive(Debug, Clone, Default, clap::Args)]
pub struct Scope {
    /// Show only this node
    pub(crate) node: Option<String>,
    /// Show only this namespace's pods [default: all that you may see]
    #[arg(short, long)]
    pub(crate) namespace: Option<String>,
    #[arg(skip)]
    is_confined: bool,
}

impl Scope {
    /// For a reader who must learn nothing of other namespaces' pods.
    pub fn confined(namespace: &str, node: Option<String>) -> Self {
        Self { node, namespace: Some(namespace.into()), is_confined: true }
    }

    pub(crate) fn confinement(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|_| self.is_confined)
    }

    pub(crate) fn has(&self, namespace: &str) -> bool {
        self.namespace.as_ref().is_none_or(|own| own == namespace)
    }

    pub(crate) fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(
        &self,
        client: &Client,
    ) -> Api<K> {
        match &self.namespace {
            Some(namespace) => Api::namespaced(client.clone(), namespace),
            None => Api::all(client.clone()),
        }
    }
}
