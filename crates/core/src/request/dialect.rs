//! Reads a container's GPU request, in any of the dialects.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail};

use super::{Memory, ShareRequest, quantity};
use crate::model::{
    mig::{InstanceRequest, ProfileName},
    policy::Unit,
    resource::{
        CARDS, COMPUTE, GPUSHARE_MEMORY, INSTANCE_MEMORY, INSTANCE_PREFIX, MEMORY, MILLI, WHOLE,
        is_advertised,
    },
    units::Mib,
};

const CCE_MEMORY: &str = "volcano.sh/gpu-mem.128Mi";
const CCE_COMPUTE: &str = "volcano.sh/gpu-core.percentage";
/// A pod label, which divides CCE's totals over that many cards.
pub const CCE_CARDS: &str = "volcano.sh/gpu-num";
const HAMI_MEMORY: &str = "nvidia.com/gpumem";
const HAMI_PERCENT: &str = "nvidia.com/gpumem-percentage";
const HAMI_COMPUTE: &str = "nvidia.com/gpucores";
/// 1 is HAMi's usual priority, and 0 pauses other pods' kernels.
pub const HAMI_PRIORITY: &str = "nvidia.com/priority";

/// Other stacks' names, which no node has. A Pod keeps one only for a quota to count.
pub const QUOTA_ONLY: [&str; 5] =
    [CCE_MEMORY, CCE_COMPUTE, HAMI_MEMORY, HAMI_PERCENT, HAMI_COMPUTE];

pub const RESOURCES: [&str; 11] = [
    WHOLE,
    MILLI,
    MEMORY,
    COMPUTE,
    CARDS,
    GPUSHARE_MEMORY,
    CCE_MEMORY,
    CCE_COMPUTE,
    HAMI_MEMORY,
    HAMI_PERCENT,
    HAMI_COMPUTE,
];

/// A template must hold an integer, so a fraction stays there as its thousandths plus this.
pub const ENCODED: u64 = 1_000_000_000;
const MAX_CARDS: u64 = 64;
/// Four times the largest card. It catches a size that was written with a unit.
const MAX_MIB: u64 = 1 << 20;

pub type Quantities = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ask {
    Whole(u32),
    Share(ShareRequest),
}

/// Whether the name looks like a request for GPUs, and is none that gpuyard serves.
pub fn is_unknown(name: &str) -> bool {
    let families =
        ["gpuyard.io/", "nvidia.com/gpu", "aliyun.com/gpu", "volcano.sh/gpu", "volcano.sh/vgpu"];
    families.iter().any(|start| name.starts_with(start))
        && !RESOURCES.contains(&name)
        && !is_advertised(name)
        && !is_instance(name)
}

/// Whether the name asks for a MIG instance to be made.
pub fn is_instance(name: &str) -> bool {
    name == INSTANCE_MEMORY
        || name.strip_prefix(INSTANCE_PREFIX).is_some_and(|it| it.parse::<ProfileName>().is_ok())
}

/// Nothing for a container that asks for no instance.
fn read_instances(limits: &Quantities) -> Result<Option<ShareRequest>> {
    let mut asked = limits.iter().filter(|(_, text)| quantity::milli(text) != Some(0));
    let Some((name, text)) = asked.clone().find(|(name, _)| is_instance(name)) else {
        return Ok(None);
    };
    if let Some((other, _)) =
        asked.find(|(it, _)| *it != name && (is_instance(it) || RESOURCES.contains(&it.as_str())))
    {
        bail!(
            "{name} asks for a MIG instance, which does not go with {other} in one container; keep one of them"
        );
    }
    let Some(amount) =
        quantity::milli(text).filter(|milli| milli % 1000 == 0).map(|milli| milli / 1000)
    else {
        bail!("{name} is {text}, but must be a whole number, 0 or more");
    };
    let (cards, request) = match name[INSTANCE_PREFIX.len()..].parse() {
        Ok(_) if amount > MAX_CARDS => {
            bail!("a container can have at most {MAX_CARDS} MIG instances, not {amount}")
        }
        Ok(profile) => (amount as u32, InstanceRequest::Profile(profile)),
        Err(_) if amount > MAX_MIB => bail!(
            "{name} comes to {amount} MiB, which no card has; write it as a plain number, with no unit"
        ),
        Err(_) => (1, InstanceRequest::AtLeast(Mib(amount))),
    };
    Ok(Some(ShareRequest { cards, memory: Memory::Instance(request), compute: 0 }))
}

/// `nvidia.com/gpu`, in thousandths.
pub fn whole_milli(quantity: &str) -> Option<u64> {
    let milli = quantity::milli(quantity)?;
    Some(match (milli / 1000).checked_sub(ENCODED) {
        Some(fraction @ 1..1000) => fraction,
        _ => milli,
    })
}

/// `cce_cards` is the value of the pod's label. An error is for the user to read.
pub fn read(
    limits: &Quantities,
    requests: &Quantities,
    unit: Unit,
    cce_cards: Option<&str>,
) -> Result<Ask> {
    if let Some(instances) = read_instances(limits)? {
        return Ok(Ask::Share(instances));
    }
    let mut given = BTreeMap::new();
    for name in RESOURCES {
        let parse = |text: &String| {
            let milli = if name == WHOLE {
                whole_milli(text)
            } else {
                quantity::milli(text).filter(|milli| milli % 1000 == 0).map(|milli| milli / 1000)
            };
            milli.ok_or_else(|| anyhow!("{name} is {text}, but must be a whole number, 0 or more"))
        };
        match (limits.get(name).map(parse).transpose()?, requests.get(name).map(parse).transpose()?)
        {
            (limit, Some(request)) if limit != Some(request) => {
                bail!("the request for {name} must equal its limit; set the limit alone");
            }
            (Some(limit @ 1..), _) => _ = given.insert(name, limit),
            _ => {}
        }
    }
    let get = |name: &str| given.get(name).copied();

    let gpus = get(WHOLE).unwrap_or(0);
    if gpus > 1000 && gpus % 1000 != 0 {
        bail!(
            "{WHOLE} is {}, but a share is never spread over cards; ask for less than 1, or for whole cards",
            gpus as f64 / 1000.0
        );
    }
    let (count, fraction) = (
        Some(gpus / 1000).filter(|&count| count > 0),
        Some(gpus).filter(|gpus| (1..1000).contains(gpus)),
    );
    if fraction.is_none() && given.keys().all(|&name| name == WHOLE) {
        return Ok(Ask::Whole(count.unwrap_or(0).try_into().unwrap_or(u32::MAX)));
    }
    let is_hami =
        [HAMI_MEMORY, HAMI_PERCENT, HAMI_COMPUTE].into_iter().any(|name| given.contains_key(name));
    if let (Some(count), false) = (count, is_hami) {
        let other = given.keys().find(|&&name| name != WHOLE).unwrap_or(&MILLI);
        bail!("{WHOLE}: {count} asks for whole cards, and {other} for a share; keep one of them");
    }

    let label = cce_cards.filter(|_| get(CCE_MEMORY).is_some()).map(|text| {
        text.parse().map_err(|_| anyhow!("the label {CCE_CARDS} is {text:?}, but must be a number"))
    });
    let cards = agreed(
        "how many cards",
        [(WHOLE, count), (CARDS, get(CARDS)), (CCE_CARDS, label.transpose()?)],
    )?
    .map_or(1, |(_, cards)| cards);
    if !(1..=MAX_CARDS).contains(&cards) {
        bail!("a share can be on 1 to {MAX_CARDS} cards, not on {cards}");
    }
    let each =
        |name: &str, scale: u64| get(name).map(|total| total.saturating_mul(scale).div_ceil(cards));

    let memory = agreed(
        "how much memory",
        [
            (WHOLE, fraction.map(Memory::Milli)),
            (MILLI, each(MILLI, 1).map(Memory::Milli)),
            (MEMORY, each(MEMORY, 1).map(Memory::Mib)),
            (GPUSHARE_MEMORY, each(GPUSHARE_MEMORY, unit.in_mib()).map(Memory::Mib)),
            (CCE_MEMORY, each(CCE_MEMORY, 128).map(Memory::Mib)),
            (HAMI_MEMORY, get(HAMI_MEMORY).map(Memory::Mib)),
            (
                HAMI_PERCENT,
                get(HAMI_PERCENT)
                    .filter(|_| get(HAMI_MEMORY).is_none())
                    .map(|percent| Memory::Milli(percent.saturating_mul(10))),
            ),
        ],
    )?;
    let memory = match memory {
        Some((name, Memory::Milli(1001..))) => {
            bail!(
                "{name} asks for more than one card's memory, but a share is never spread over cards"
            );
        }
        Some((name, Memory::Mib(mib))) if mib > MAX_MIB => {
            bail!(
                "{name} comes to {mib} MiB, which no card has; write it as a plain number, with no unit"
            );
        }
        Some((_, memory)) => memory,
        None if is_hami => Memory::Milli(1000),
        None => bail!("a share needs its memory too; add {MEMORY} or {MILLI}"),
    };
    let compute = match agreed(
        "how much compute",
        [
            (COMPUTE, each(COMPUTE, 1)),
            (CCE_COMPUTE, each(CCE_COMPUTE, 1)),
            (HAMI_COMPUTE, get(HAMI_COMPUTE)),
        ],
    )? {
        Some((name, 101..)) => {
            bail!("{name} is a percentage of one card, so at most 100");
        }
        compute => compute.map_or(0, |(_, percent)| percent as u32),
    };
    Ok(Ask::Share(ShareRequest { cards: cards as u32, memory, compute }))
}

/// The value that all who state one agree on, with the first of them.
fn agreed<T: PartialEq, const N: usize>(
    what: &str,
    statements: [(&'static str, Option<T>); N],
) -> Result<Option<(&'static str, T)>> {
    let mut stated = statements.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let Some(first) = stated.next() else { return Ok(None) };
    match stated.find(|other| other.1 != first.1) {
        Some((other, _)) => {
            Err(anyhow!("{} and {other} disagree on {what}; keep one of them", first.0))
        }
        None => Ok(Some(first)),
    }
}

impl ShareRequest {
    /// The limits that an admitted Pod has for it.
    pub fn resources(self) -> Vec<(String, u64)> {
        let cards = u64::from(self.cards);
        let memory = match self.memory {
            Memory::Milli(milli) => (MILLI, milli * cards),
            Memory::Mib(mib) => (MEMORY, mib * cards),
            Memory::Instance(InstanceRequest::AtLeast(Mib(mib))) => (INSTANCE_MEMORY, mib),
            Memory::Instance(InstanceRequest::Profile(name)) => {
                return vec![(format!("{INSTANCE_PREFIX}{}", name.dotted()), cards)];
            }
        };
        let all = [
            memory,
            (COMPUTE, u64::from(self.compute) * cards),
            (CARDS, if cards > 1 { cards } else { 0 }),
        ];
        all.into_iter()
            .filter(|&(_, amount)| amount > 0)
            .map(|(name, amount)| (name.into(), amount))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*, sample::select};

    use super::*;
    use crate::fixtures::{quantities, seeded};

    fn ask(limits: &str) -> Result<Ask, String> {
        read(&quantities(limits), &Quantities::new(), Unit::GiB, None)
            .map_err(|error| error.to_string())
    }

    #[track_caller]
    fn check(limits: &str, cards: u32, memory: Memory, compute: u32) {
        assert_eq!(ask(limits), Ok(Ask::Share(ShareRequest { cards, memory, compute })));
    }

    #[test]
    fn every_dialect_becomes_one_request() {
        for half in [
            "nvidia.com/gpu=500m",
            "nvidia.com/gpu=1000000500",
            "gpuyard.io/gpu-milli=500",
            "nvidia.com/gpumem-percentage=50",
        ] {
            check(half, 1, Memory::Milli(500), 0);
        }
        for three in [
            "aliyun.com/gpu-mem=3 nvidia.com/gpu=0",
            "gpuyard.io/gpu-memory=3Ki",
            "volcano.sh/gpu-mem.128Mi=24",
        ] {
            check(three, 1, Memory::Mib(3072), 0);
        }
        check(
            "volcano.sh/gpu-mem.128Mi=8 volcano.sh/gpu-core.percentage=30",
            1,
            Memory::Mib(1024),
            30,
        );
        check(
            "nvidia.com/gpu=2 nvidia.com/gpumem=3k nvidia.com/gpumem-percentage=9 nvidia.com/gpucores=30",
            2,
            Memory::Mib(3000),
            30,
        );
        check("nvidia.com/gpucores=30", 1, Memory::Milli(1000), 30);
        assert_eq!([ask("nvidia.com/gpu=2"), ask("cpu=1")], [Ok(Ask::Whole(2)), Ok(Ask::Whole(0))]);
    }

    #[test]
    fn cces_label_divides_the_total() {
        let limits = quantities("volcano.sh/gpu-mem.128Mi=16 volcano.sh/gpu-core.percentage=50");
        let expected = ShareRequest { cards: 2, memory: Memory::Mib(1024), compute: 25 };
        assert_eq!(read(&limits, &limits, Unit::GiB, Some("2")).unwrap(), Ask::Share(expected));
    }

    #[test]
    fn nonsense_is_refused_with_its_reason() {
        let cases = [
            ("nvidia.com/gpu=1500m", "is 1.5, but a share is never spread"),
            (
                "nvidia.com/gpu=500m aliyun.com/gpu-mem=3",
                "nvidia.com/gpu and aliyun.com/gpu-mem disagree",
            ),
            (
                "nvidia.com/gpu=1 aliyun.com/gpu-mem=3",
                "asks for whole cards, and aliyun.com/gpu-mem for a share",
            ),
            ("gpuyard.io/gpu-milli=1001", "more than one card's memory"),
            ("gpuyard.io/gpu-memory=3Gi", "with no unit"),
            ("aliyun.com/gpu-mem=500m", "must be a whole number"),
            ("gpuyard.io/gpu-compute=30", "needs its memory too"),
            ("gpuyard.io/gpu-milli=1 gpuyard.io/gpu-compute=101", "at most 100"),
        ];
        for (limits, reason) in cases {
            assert!(ask(limits).unwrap_err().contains(reason), "{:?}", ask(limits));
        }
        let unlike = read(
            &quantities("nvidia.com/gpu=500m"),
            &quantities("nvidia.com/gpu=250m"),
            Unit::GiB,
            None,
        );
        assert!(unlike.unwrap_err().to_string().contains("must equal its limit"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, ..seeded() })]
        #[test]
        fn the_admitted_form_means_the_same(limits in btree_map(select(&RESOURCES[..]).prop_map(String::from), "[0-9]{1,2}|[0-9]{1,4}m|[0-9]{16}", 0..4)) {
            if let Ok(Ask::Share(share)) = read(&limits, &limits, Unit::GiB, None) {
                let admitted = share.resources().into_iter().map(|(name, amount)| (name, amount.to_string())).collect();
                prop_assert_eq!(read(&admitted, &admitted, Unit::GiB, None).unwrap(), Ask::Share(share));
            }
        }
    }
}
