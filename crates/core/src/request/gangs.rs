//! What a pod has been promised by another scheduler, and gpuyard's would not keep.

use serde_json::Value;

/// Volcano's annotations for a gang or a queue.
const ANNOTATIONS: [&str; 5] = [
    "scheduling.k8s.io/group-name",
    "scheduling.volcano.sh/group-name",
    "scheduling.volcano.sh/group-min-member",
    "scheduling.volcano.sh/queue-name",
    "volcano.sh/queue-name",
];
/// The labels of the coscheduling plugin, which may be built into the default scheduler.
const LABELS: [&str; 2] = ["scheduling.x-k8s.io/pod-group", "pod-group.scheduling.sigs.k8s.io"];

/// The annotation or label that puts the object in a gang or a queue.
pub(super) fn promise(metadata: &Value, names_a_scheduler: bool) -> Option<&'static str> {
    let annotations = ANNOTATIONS.into_iter().filter(|_| names_a_scheduler);
    let annotated = annotations.filter(|key| metadata["annotations"][key].is_string());
    annotated.chain(LABELS.into_iter().filter(|key| metadata["labels"][key].is_string())).next()
}

pub(super) fn left_to(scheduler: &str, key: &str) -> String {
    format!(
        "{scheduler} places this share, to keep the gang or queue in {key}; it goes by each node's total, so the pod may then wait on its node for room on one card"
    )
}

pub(super) fn taken_from(scheduler: &str) -> String {
    format!(
        "gpuyard's scheduler places this share in place of {scheduler}, since the pod names no gang or queue; to keep {scheduler}, give the pod such an annotation, or take that name out of the GpuPolicy's scheduling.replaces"
    )
}
