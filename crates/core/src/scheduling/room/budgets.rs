//! PodDisruptionBudgets, as far as they have been read.

use foldhash::HashMap;

use crate::model::id::PodUid;

#[derive(Debug, Default)]
pub struct Budgets {
    /// How many more of its pods each lets go.
    allowed: Vec<usize>,
    covering: HashMap<PodUid, Vec<usize>>,
}

impl Budgets {
    pub fn add(&mut self, allowed: usize, pods: impl IntoIterator<Item = PodUid>) {
        for uid in pods {
            self.covering.entry(uid).or_default().push(self.allowed.len());
        }
        self.allowed.push(allowed);
    }

    pub fn is_empty(&self) -> bool {
        self.allowed.is_empty()
    }

    /// Whether each pod would break a budget, if those before it went too.
    pub(super) fn breaches<'a>(
        &self,
        pods: impl Iterator<Item = &'a PodUid>,
    ) -> impl Iterator<Item = bool> {
        let mut spent = Vec::new();
        pods.map(move |uid| {
            let own = self.covering.get(uid).map_or(&[][..], Vec::as_slice);
            spent.extend_from_slice(own);
            // The API server evicts no pod that has two.
            own.len() > 1
                || own.iter().any(|&budget| {
                    spent.iter().filter(|&&it| it == budget).count() > self.allowed[budget]
                })
        })
    }
}
