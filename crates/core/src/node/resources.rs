//! Shares as a node shows them: its extended resources, and a container's variables.

use std::collections::BTreeMap;

use crate::{
    model::{
        allocation::Allocation,
        gpu::{DeviceRef, Gpu},
        policy::Unit,
        resource::{
            CARDS, COMPUTE, GPUSHARE_COUNT, GPUSHARE_MEMORY, INSTANCE_MEMORY, INSTANCE_PREFIX,
            MEMORY, MILLI,
        },
        units::Mib,
    },
    request::{GPUSHARE_PREFIX, GRANTED, MARKER},
    scheduling::capacity::FreeCapacity,
};

/// The totals are over all cards, healthy or not: a restarting kubelet fails the pods that exceed a lowered total.
pub fn totals(gpus: &[&Gpu], unit: Unit) -> [(&'static str, u64); 6] {
    let count = gpus.len() as u64;
    let memory = |unit: Unit| gpus.iter().map(|gpu| gpu.sellable().0 / unit.in_mib()).sum();
    [
        (MILLI, 1000 * count),
        (MEMORY, memory(Unit::MiB)),
        (COMPUTE, 100 * count),
        (CARDS, 1000 * count),
        (GPUSHARE_MEMORY, memory(unit)),
        (GPUSHARE_COUNT, count),
    ]
}

/// Likewise, for the cards that make MIG instances on demand.
pub fn instance_totals(gpus: &[&Gpu]) -> BTreeMap<String, u64> {
    let mut totals = BTreeMap::new();
    for gpu in gpus {
        *totals.entry(INSTANCE_MEMORY.into()).or_default() += gpu.memory.unwrap_or_default().0;
        for profile in &gpu.mig.profiles {
            *totals.entry(format!("{INSTANCE_PREFIX}{}", profile.name.dotted())).or_default() +=
                u64::from(profile.most());
        }
    }
    totals
}

/// gpushare's, from which programs work out their part of the card. `pod` has all the pod's shares.
pub fn variables(
    card: DeviceRef<'_>,
    own_mib: Mib,
    pod: &[Allocation],
    unit: Unit,
) -> BTreeMap<String, String> {
    let units = |Mib(mib)| (mib / unit.in_mib()).max(1);
    let figures = [
        ("IDX", card.gpu.index.into()),
        ("CONTAINER", units(own_mib)),
        ("POD", units(FreeCapacity::new(&[card.into()], pod).allocated())),
        // The card looks as large as the share, so `CONTAINER / DEV` of it must be all of it.
        ("DEV", units(own_mib)),
    ];
    let variables = figures
        .map(|(name, value): (_, u64)| (format!("{GPUSHARE_PREFIX}{name}"), value.to_string()));
    variables.into_iter().chain([(MARKER.into(), GRANTED.into())]).collect()
}
