//! The nodes, by name.

use std::hash::BuildHasher;

use foldhash::{HashMap, quality::RandomState};

use super::node::Node;

/// Keeps only the names' hashes. Each pod looks up thousands, and to compare a name is a cache miss.
#[derive(Debug, Default)]
pub(super) struct Nodes {
    hasher: RandomState,
    all: HashMap<u64, Node>,
}

impl Nodes {
    pub(super) fn get(&self, name: &str) -> Option<&Node> {
        self.all.get(&self.hasher.hash_one(name))
    }

    pub(super) fn get_mut(&mut self, name: &str) -> Option<&mut Node> {
        self.all.get_mut(&self.hasher.hash_one(name))
    }

    pub(super) fn get_or_add(&mut self, name: &str) -> &mut Node {
        let node = self.all.entry(self.hasher.hash_one(name)).or_default();
        if node.name.is_empty() {
            node.name = name.into();
        }
        node
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.all.remove(&self.hasher.hash_one(name));
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &Node> {
        self.all.values()
    }
}
