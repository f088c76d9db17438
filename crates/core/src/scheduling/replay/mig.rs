//! Replays pods that ask for MIG instances, beside the two simple ways of giving them out.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::{Options, allocated_milli, replay};
use crate::{
    model::mig::{Partition, Profile, ProfileName, Slices},
    request::Request,
    scheduling::{
        capacity::FreeCapacity,
        fit::Fit,
        trace::{Node, Pod},
    },
};

/// Thousandths of a card, as [`allocated_milli`] gives them.
#[derive(Debug)]
pub struct Baselines {
    pub first_fit: f64,
    /// With the one layout for all cards that allocates the most.
    pub best_static: f64,
    pub layout: Vec<ProfileName>,
}

/// Gives every card those profiles, and weighs each instance by its slices of memory.
pub fn equip(nodes: &mut [Node], pods: &mut [Pod], profiles: &[Profile]) -> Result<()> {
    let slices = Slices { profiles: profiles.into(), taken: 0 };
    for card in nodes.iter_mut().flat_map(|node| &mut node.capacity.devices) {
        card.slices = Some(slices.clone()).filter(|_| !profiles.is_empty());
    }
    for pod in pods {
        let Some((count, asked)) = pod
            .request
            .parts
            .first()
            .and_then(|it| Some((it.share.cards, it.share.memory.instance()?)))
        else {
            continue;
        };
        let profile = asked.among(profiles).with_context(|| {
            format!(
                "{} asks for a MIG profile that the cards lack; give theirs with --mig-profiles",
                pod.name
            )
        })?;
        pod.gpu_milli = (1000 * count * profile.size / slices.count().1).into();
    }
    Ok(())
}

pub(super) fn first_fit(capacity: &FreeCapacity, request: &Request) -> Option<Fit> {
    let asked = request.parts.first().and_then(|part| part.share.memory.instance());
    let first = capacity.devices.iter().enumerate().find_map(|(at, card)| {
        let slices = card.slices.as_ref()?;
        Some((at, slices.free(asked?.among(&slices.profiles)?).next()?))
    });
    capacity.fit_at(request, |_, _| false, |it| Some((it.card, it.partition)) == first)
}

pub fn baselines(nodes: &[Node], pods: &[Pod], profiles: &[Profile]) -> Baselines {
    let allocated = |nodes: &[Node]| {
        allocated_milli(
            pods,
            &replay(nodes, pods, Options { first_fit: true, ..Options::default() }),
        )
    };
    let asked = pods
        .iter()
        .flat_map(|pod| &pod.request.parts)
        .filter_map(|part| part.share.memory.instance()?.among(profiles));
    let asked = BTreeMap::from_iter(asked.map(|profile| (profile.name, profile)));
    let mut layouts = BTreeMap::new();
    fill(
        &Vec::from_iter(asked.values().flat_map(|it| it.partitions())),
        0,
        &mut Vec::new(),
        &mut layouts,
    );

    let with = |(names, layout): (Vec<ProfileName>, Vec<Partition>)| {
        let starts = |profile: &Profile| {
            layout.iter().filter(|it| it.profile == profile.name).map(|it| it.start).collect()
        };
        let fixed = Slices {
            profiles: profiles
                .iter()
                .map(|it| Profile { starts: starts(it), ..it.clone() })
                .collect(),
            taken: 0,
        };
        let mut nodes = nodes.to_vec();
        for card in nodes.iter_mut().flat_map(|node| &mut node.capacity.devices) {
            (card.slices, card.units, card.free_compute) = (Some(fixed.clone()), 0, 0);
        }
        (allocated(&nodes), names)
    };
    let (best_static, layout) =
        layouts.into_iter().map(with).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
    Baselines { first_fit: allocated(nodes), best_static, layout }
}

/// Finds each layout to which nothing can be added, by its sorted profiles.
fn fill(
    all: &[Partition],
    from: usize,
    chosen: &mut Vec<Partition>,
    found: &mut BTreeMap<Vec<ProfileName>, Vec<Partition>>,
) {
    let taken = Partition::union(chosen.iter().copied());
    if all.iter().all(|it| it.mask() & taken != 0) {
        found.insert(chosen.iter().map(|it| it.profile).collect(), chosen.clone());
    }
    for at in (from..all.len()).filter(|&at| all[at].mask() & taken == 0) {
        chosen.push(all[at]);
        fill(all, at + 1, chosen, found);
        chosen.pop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{fixtures::mig_profiles, scheduling::trace};

    #[test]
    fn a_good_offset_leaves_room_that_first_fit_and_one_layout_do_not() {
        let mut nodes = trace::nodes("sn,cpu_milli,memory_mib,gpu\nn,9,9,2").unwrap();
        let rows = ["1g.10gb", "7g.80gb", "4g.40gb"]
            .map(|name| format!("\n{name},1,1,1,,{name}"))
            .concat();
        let mut pods =
            trace::pods(&format!("name,cpu_milli,memory_mib,num_gpu,gpu_milli,mig{rows}"), false)
                .unwrap();
        assert!(equip(&mut nodes, &mut pods, &[]).is_err());
        equip(&mut nodes, &mut pods, &mig_profiles()).unwrap();
        let Baselines { first_fit, best_static, .. } = baselines(&nodes, &pods, &mig_profiles());
        let own = allocated_milli(&pods, &replay(&nodes, &pods, Options::default()));
        assert_eq!([own, first_fit, best_static], [1625.0, 1125.0, 1000.0]);
    }

    #[test]
    fn mostly_small_instances_that_come_and_go_pack_better_than_by_first_fit() {
        let urn = [("1g.10gb", 12), ("2g.20gb", 4), ("3g.40gb", 2), ("4g.40gb", 1), ("7g.80gb", 1)];
        let urn = urn.map(|(name, times)| vec![name; times]).concat();
        let mut random = fastrand::Rng::with_seed(1);
        let rows = String::from_iter((0..16_000).map(|at| {
            let (name, life) = (urn[random.usize(..urn.len())], random.usize(1..256));
            format!("\npod{at},0,0,1,,{name},{at},{}", at + life)
        }));
        let title = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,mig,creation_time,deletion_time";
        let mut pods = trace::pods(&format!("{title}{rows}"), true).unwrap();
        let mut nodes =
            trace::nodes("sn,cpu_milli,memory_mib,gpu\na,9,9,8\nb,9,9,8\nc,9,9,8\nd,9,9,8")
                .unwrap();
        equip(&mut nodes, &mut pods, &mig_profiles()).unwrap();
        let [own, first_fit] = [false, true].map(|first_fit| {
            allocated_milli(
                &pods,
                &replay(&nodes, &pods, Options { first_fit, ..Options::default() }),
            )
        });
        assert!(own > first_fit, "{own} against {first_fit}");
    }
}
