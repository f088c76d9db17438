//! The forms in which a Job's template keeps a fraction, so that Kueue can count it.
//!
//! Kueue reads the template, and admits no resource that its ClusterQueue lacks.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    dialect::{self, ENCODED},
    manifest::{containers, quantities},
};
use crate::model::resource::{MILLI, WHOLE};

pub const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
/// Has the thousandths of each container whose fraction is stored as one card.
const FRACTIONS: &str = "gpuyard.io/fractions";

/// What a queue's quota is written in.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Counting {
    Cards,
    Thousandths,
}

impl Counting {
    /// A Job's containers cannot change, so it keeps its form whatever becomes of its queue.
    pub fn of_stored(job: &Value) -> Option<Self> {
        let mut template = job["spec"]["template"].clone();
        if template["metadata"]["annotations"][FRACTIONS].is_string() {
            return Some(Self::Cards);
        }
        let is_encoded = containers(&mut template["spec"]).any(|it| fraction(it).is_some());
        (!is_encoded).then_some(Self::Thousandths)
    }
}

fn fraction(container: &Value) -> Option<u64> {
    dialect::whole_milli(container["resources"]["limits"][WHOLE].as_str()?)
        .filter(|milli| (1..1000).contains(milli))
}

/// Rewrites a template's fractions for its queue.
pub(super) fn store(template: &mut Value, counting: Counting) {
    let mut fractions = BTreeMap::new();
    for container in containers(&mut template["spec"]) {
        let Some(milli) = fraction(container) else { continue };
        for map in quantities(container).filter(|map| map.contains_key(WHOLE)) {
            match counting {
                Counting::Cards => map.insert(WHOLE.into(), "1".into()),
                Counting::Thousandths => {
                    map.remove(WHOLE).and(map.insert(MILLI.into(), milli.to_string().into()))
                }
            };
        }
        fractions.insert(container["name"].as_str().unwrap_or_default().to_owned(), milli);
    }
    if counting == Counting::Cards && !fractions.is_empty() {
        template["metadata"]["annotations"][FRACTIONS] =
            serde_json::json!(fractions).to_string().into();
    }
}

/// Gives back the fractions that [`store`] has turned into cards.
pub(super) fn restore(pod: &mut Value) {
    let annotations = pod.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut);
    let Some(Value::String(text)) = annotations.and_then(|it| it.remove(FRACTIONS)) else { return };
    let fractions: BTreeMap<String, u64> = serde_json::from_str(&text).unwrap_or_default();
    for container in containers(&mut pod["spec"]) {
        let Some(milli @ 1..1000) = container["name"].as_str().and_then(|it| fractions.get(it))
        else {
            continue;
        };
        let cards = quantities(container).filter_map(|map| map.get_mut(WHOLE));
        cards
            .filter(|amount| **amount == "1")
            .for_each(|amount| *amount = (ENCODED + milli).to_string().into());
    }
}

/// For a share that reaches Kueue under gpuyard's names.
pub(super) fn warning() -> String {
    format!(
        "its ClusterQueue has no quota of {MILLI}, so Kueue may never admit this share; use a Job with a fraction of {WHOLE}, or give the queue that quota"
    )
}
