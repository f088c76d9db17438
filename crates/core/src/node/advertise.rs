//! What the kubelet is told of each card: the card, its MIG instances, or replicas of either.
//!
//! The ids are NVIDIA's, so that pods which its plugin has served stay admitted.

use std::{cmp::Reverse, collections::BTreeSet};

use crate::{
    model::{
        cause::{self, Finding},
        device::{AdvertisedDevice, Offer, target},
        gpu::{Gpu, Inventory, MigInstance},
        policy::{MigStrategy, Offering},
        resource::{MIG_PREFIX, WHOLE},
    },
    scheduling::topology::closest,
};

/// An instance's resource, before any time-slicing.
pub fn mig_resource(mig: &MigInstance, strategy: MigStrategy) -> String {
    match strategy {
        MigStrategy::Mixed | MigStrategy::OnDemand => {
            format!("{MIG_PREFIX}{}", mig.profile.replace('+', "."))
        }
        _ => WHOLE.into(),
    }
}

/// What the policy wants listed of `gpu`, one of the node's `gpus`, or why it wants nothing.
pub fn planned(
    gpu: &Gpu,
    gpus: &[Gpu],
    offering: &Offering,
) -> Result<Vec<AdvertisedDevice>, Finding> {
    let label = gpu.label();
    let copies = |id: &str, resource: String| match offering.replicas(gpu, &resource) {
        1 => vec![AdvertisedDevice { resource, id: id.into() }],
        count => {
            let suffix = if offering.time_slicing.rename_by_default { ".shared" } else { "" };
            let replica = |n| AdvertisedDevice {
                resource: format!("{resource}{suffix}"),
                id: format!("{id}::{n}"),
            };
            (0..count).map(replica).collect()
        }
    };
    let instances = Vec::from_iter(gpu.mig_instances.iter().filter(|mig| !mig.profile.is_empty()));
    // With DRA, a claim says which profile it wants.
    match if offering.dra { MigStrategy::Mixed } else { offering.mig_strategy } {
        _ if offering.excludes(gpu) => Err(cause::GPU_EXCLUDED_BY_POLICY
            .found(format!("{label} is among the policy's excludedCards"))),
        _ if !gpu.is_in_mig_mode() => Ok(copies(&gpu.uuid, WHOLE.into())),
        _ if instances.is_empty() && offering.mig_strategy == MigStrategy::OnDemand => {
            Ok(Vec::new())
        }
        MigStrategy::None => {
            Err(cause::MIG_MODE_NOT_OFFERED.found(format!("{label} is in MIG mode")))
        }
        _ if instances.is_empty() => Err(cause::MIG_MODE_NOT_OFFERED
            .found(format!("{label} is in MIG mode, and has no instance"))),
        MigStrategy::Single if let [_, _, ..] = profiles(gpus, offering)[..] => {
            let profiles = profiles(gpus, offering).join(", ");
            Err(cause::MIG_SINGLE_STRATEGY_MIXED_PROFILES
                .found(format!("{label} is not offered, since this node has {profiles}")))
        }
        strategy => Ok(instances
            .iter()
            .flat_map(|mig| copies(&mig.uuid, mig_resource(mig, strategy)))
            .collect()),
    }
}

fn profiles<'a>(gpus: &'a [Gpu], offering: &Offering) -> Vec<&'a str> {
    let own = |gpu: &'a Gpu| {
        let whole = (!gpu.is_in_mig_mode()).then_some("whole cards");
        gpu.mig_instances.iter().map(|mig| &*mig.profile).chain(whole)
    };
    Vec::from_iter(BTreeSet::from_iter(
        gpus.iter().filter(|gpu| !offering.excludes(gpu)).flat_map(own),
    ))
}

/// What is listed of a card of which pods hold `held`. Those stay, or a restarting kubelet would fail
/// their pods; and a planned one waits while it would intrude on what a pod has to itself.
pub fn listed(planned: Vec<AdvertisedDevice>, held: &[&AdvertisedDevice]) -> Vec<AdvertisedDevice> {
    let goes_with = |new: &AdvertisedDevice, old: &AdvertisedDevice| {
        let are_replicas = [new, old].iter().all(|device| device.kind() == Offer::TimeSliced);
        let are_instances = [new, old].iter().all(|device| device.is_on_instance());
        are_replicas || (are_instances && new.target() != old.target())
    };
    let free = planned.into_iter().filter(|new| held.iter().all(|old| goes_with(new, old)));
    Vec::from_iter(BTreeSet::from_iter(free.chain(held.iter().copied().cloned())))
}

/// Whole cards that lie close, where there are enough. Otherwise, replicas and instances of as many different cards as can
/// be, from those with the most replicas left.
pub fn preferred(
    inventory: &Inventory,
    available: &[String],
    required: &[String],
    size: usize,
) -> Vec<String> {
    let cards = Vec::from_iter(available.iter().filter(|id| inventory.gpu(id).is_some()).cloned());
    if cards.len() >= size && required.iter().all(|id| inventory.gpu(id).is_some()) {
        return closest(inventory, &cards, required, size);
    }
    let mut chosen = required.to_vec();
    while chosen.len() < size {
        let alike = |ids: &[String], id: &str| {
            ids.iter().filter(|other| target(other) == target(id)).count()
        };
        let left = available.iter().filter(|id| !chosen.contains(id));
        let Some(next) =
            left.min_by_key(|&id| (alike(&chosen, id), Reverse(alike(available, id)), id))
        else {
            break;
        };
        chosen.push(next.clone());
    }
    chosen
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{
        fixtures::{inventory, partition},
        model::device::AdvertisedDevice,
    };

    fn plan(inventory: &Inventory, offering: Value) -> Vec<String> {
        let offering = from_value(offering).unwrap();
        let describe = |gpu| match planned(gpu, &inventory.gpus, &offering) {
            Ok(devices) => Vec::from_iter(
                devices
                    .iter()
                    .map(|AdvertisedDevice { resource, id }| format!("{}={id}", &resource[11..])),
            )
            .join(" "),
            Err(finding) => finding.cause,
        };
        inventory.gpus.iter().map(describe).collect()
    }

    #[test]
    fn each_card_is_offered_its_own_way() {
        let resources = json!([{ "replicas": 1, "cards": [1] }, { "replicas": 2 }]);
        let offering = json!({
            "timeSlicing": { "renameByDefault": true, "resources": resources },
            "excludedCards": [2], "unsharedCards": ["GPU-3"],
        });
        assert_eq!(
            plan(&inventory(4), offering),
            [
                "gpu.shared=GPU-0::0 gpu.shared=GPU-0::1",
                "gpu=GPU-1",
                "gpu-excluded-by-policy",
                "gpu=GPU-3"
            ]
        );
    }

    #[test]
    fn mig_instances_follow_the_strategy() {
        let mut node = inventory(2);
        partition(&mut node.gpus[0], &["1g.10gb+me", "3g.40gb"]);
        let under = |node: &Inventory, strategy| plan(node, json!({ "migStrategy": strategy }));
        assert_eq!(under(&node, "none"), ["mig-mode-not-offered", "gpu=GPU-1"]);
        assert_eq!(
            under(&node, "mixed"),
            ["mig-1g.10gb.me=MIG-0-0 mig-3g.40gb=MIG-0-1", "gpu=GPU-1"]
        );
        partition(&mut node.gpus[0], &["3g.40gb"]);
        assert_eq!(under(&node, "single"), ["mig-single-strategy-mixed-profiles", "gpu=GPU-1"]);
        partition(&mut node.gpus[1], &["3g.40gb"]);
        assert_eq!(under(&node, "single"), ["gpu=MIG-0-0", "gpu=MIG-1-0"]);
    }

    #[test]
    fn a_new_plan_never_intrudes_on_a_running_pod() {
        for (planned, held, expected) in [
            ("GPU-0::0 GPU-0::1", "GPU-0", "GPU-0"),
            ("GPU-0", "GPU-0::3", "GPU-0::3"),
            ("GPU-0", "nvidia0", "nvidia0"),
            ("GPU-0::0 GPU-0::1", "GPU-0::3", "GPU-0::0 GPU-0::1 GPU-0::3"),
            ("MIG-a::0 MIG-b::0", "MIG-a", "MIG-a MIG-b::0"),
            ("MIG-a MIG-b", "MIG-a", "MIG-a MIG-b"),
        ] {
            let listed = listed(
                planned.split(' ').map(AdvertisedDevice::whole).collect(),
                &[&AdvertisedDevice::whole(held)],
            );
            assert_eq!(listed, Vec::from_iter(expected.split(' ').map(AdvertisedDevice::whole)));
        }
    }

    #[test]
    fn replicas_spread_over_the_cards() {
        let choose = |available: &str, size| {
            preferred(
                &inventory(3),
                &Vec::from_iter(available.split(' ').map(String::from)),
                &[],
                size,
            )
        };
        assert_eq!(choose("GPU-0::3 GPU-1::1 GPU-1::0", 1), ["GPU-1::0"]);
        assert_eq!(choose("GPU-0::3 GPU-1::2 GPU-1::1 GPU-1::0", 2), ["GPU-1::0", "GPU-0::3"]);
        assert_eq!(choose("GPU-0::3 GPU-1 GPU-2", 2), ["GPU-1", "GPU-2"]);
    }
}
