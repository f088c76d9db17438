//! What the author of a request is warned of, though it is admitted.

use serde_json::Value;

use super::{
    Memory, ShareRequest,
    dialect::{self, HAMI_PRIORITY, Quantities},
    quantity,
};
use crate::model::{cause, units::Mib};

/// No CUDA framework starts in less.
const LEAST_USEFUL: Mib = Mib(512);

/// HAMi's annotations that choose a way of sharing or placing.
const IGNORED: [&str; 5] = [
    "nvidia.com/vgpu-mode",
    "nvidia.com/numa-bind",
    "hami.io/node-scheduler-policy",
    "hami.io/gpu-scheduler-policy",
    "hami.io/device-scoring-weights",
];

pub(super) fn of_names(limits: &Quantities) -> impl Iterator<Item = String> {
    let unknown = limits.keys().filter(|name| dialect::is_unknown(name)).map(|name| {
        format!(
            "gpuyard does not serve {name}, so the pod waits unless something else does; {}",
            cause::GPU_RESOURCE_UNKNOWN.fix
        )
    });
    let is_urgent = limits.get(HAMI_PRIORITY).is_some_and(|it| quantity::milli(it) == Some(0));
    unknown.chain(is_urgent.then(|| {
        format!("{HAMI_PRIORITY}: 0 has no effect, since gpuyard pauses no other pod; reserve time with nvidia.com/gpucores")
    }))
}

/// `cards` are the sizes of the cluster's smallest and largest.
pub(super) fn of_size(share: ShareRequest, cards: Option<(Mib, Mib)>) -> Option<String> {
    let too_little = |mib| {
        format!(
            "{mib} MiB is too little for most programs, since a CUDA context alone takes up to 750 MiB"
        )
    };
    match (share.memory, cards) {
        (Memory::Mib(mib), _) if Mib(mib) < LEAST_USEFUL => Some(too_little(Mib(mib))),
        (Memory::Mib(mib), Some((_, largest))) if Mib(mib) > largest => {
            Some(format!("no card of this cluster has {mib} MiB; the largest has {largest}"))
        }
        (Memory::Milli(_), Some((smallest, _))) => {
            let mib = share.memory.on_card_of(smallest);
            (mib < LEAST_USEFUL)
                .then(|| format!("on a card of {smallest} MiB, its {}", too_little(mib)))
        }
        _ => None,
    }
}

pub(super) fn of_annotations(annotations: &Value) -> impl Iterator<Item = String> {
    let given = IGNORED
        .into_iter()
        .filter(|name| annotations[name].as_str().is_some_and(|it| it != "hami-core"));
    given.map(|name| format!("gpuyard ignores the annotation {name}; its GpuPolicy says how cards are shared and chosen"))
}
