//! The node labels of NVIDIA's feature discovery, which users' selectors rely on.

mod partitions;

use std::cmp::Reverse;

use crate::model::{
    gpu::{Gpu, Inventory},
    pci::PciCard,
    policy::{Labels, MigStrategy, Offering},
    version::Version,
};

const TIMESTAMP: &str = "nvidia.com/gfd.timestamp";

/// `machine` is the DMI product name. With no inventory, only the PCI bus speaks.
pub fn node_labels(
    cards: &[PciCard],
    inventory: Option<&Inventory>,
    machine: Option<&str>,
    offering: &Offering,
) -> Labels {
    let mut labels = Labels::new();
    let mut set = |name: &str, value: &dyn ToString| {
        labels.insert(format!("nvidia.com/{name}"), label_value(&value.to_string()));
    };
    if !cards.is_empty() {
        set("gpu.present", &true);
    }
    let Some(inventory) = inventory else { return labels };
    // The labels have room for one model: a mixed node gets its commonest.
    let gpus = Vec::from_iter(inventory.gpus.iter().filter(|gpu| !offering.excludes(gpu)));
    let is_cut = |gpu: &Gpu| {
        gpu.is_in_mig_mode()
            && matches!(offering.mig_strategy, MigStrategy::Single | MigStrategy::Mixed)
    };
    let count = |model: &Gpu| {
        gpus.iter().filter(|gpu| gpu.name == model.name && is_cut(gpu) == is_cut(model)).count()
    };
    let Some(&gpu) = gpus.iter().min_by_key(|gpu| (is_cut(gpu), Reverse(count(gpu)))) else {
        return labels;
    };

    set("gpu.count", &count(gpu));
    if let Some(memory) = gpu.memory {
        set("gpu.memory", &memory);
    }
    for (name, value) in partitions::labels(gpu, &inventory.gpus, offering) {
        set(&name, &value);
    }
    set("gpu.machine", &machine.unwrap_or("unknown"));
    set("gpu.mode", &mode(cards));
    set("mig.capable", &inventory.gpus.iter().any(|gpu| gpu.mig_enabled.is_some()));
    set("mps.capable", &false);
    if let Some(capability) = &gpu.compute_capability {
        set("gpu.compute.major", &capability.part(0));
        set("gpu.compute.minor", &capability.part(1));
        set("gpu.family", &family(capability));
    }
    if let Some(clique) = &gpu.clique {
        set("gpu.clique", clique);
    }

    let vgpu = cards.iter().find_map(|card| card.vgpu.as_ref());
    set("vgpu.present", &vgpu.is_some());
    if let Some(vgpu) = vgpu {
        set("vgpu.host-driver-version", &vgpu.host_driver_version);
        set("vgpu.host-driver-branch", &vgpu.host_driver_branch);
    }

    // `cuda.driver.*` and `cuda.runtime.*` are deprecated, but still selected on.
    let versions =
        [("driver", Some(&inventory.driver_version)), ("runtime", inventory.cuda_version.as_ref())];
    for (kind, version) in versions {
        let Some(version) = version else { continue };
        set(&format!("cuda.{kind}-version.full"), version);
        for (n, part) in ["major", "minor"].into_iter().enumerate() {
            set(&format!("cuda.{kind}-version.{part}"), &version.part(n));
            set(&format!("cuda.{kind}.{part}"), &version.part(n));
        }
    }
    set("cuda.driver-version.revision", &inventory.driver_version.part(2));
    set("cuda.driver.rev", &inventory.driver_version.part(2));
    labels
}

/// Whether a node has all of `labels`.
pub fn holds(node: &Labels, labels: &Labels) -> bool {
    labels.iter().all(|(name, value)| node.get(name) == Some(value))
}

/// Adds the time at which the labels last changed, so that an unchanged node is not written.
pub fn stamped(mut labels: Labels, node: &Labels, unix_now: i64) -> Labels {
    if !labels.is_empty() {
        let kept = node.get(TIMESTAMP).filter(|_| holds(node, &labels));
        labels.insert(TIMESTAMP.into(), kept.cloned().unwrap_or_else(|| unix_now.to_string()));
    }
    labels
}

fn family(compute_capability: &Version) -> &'static str {
    match (compute_capability.number(0), compute_capability.number(1)) {
        (1, _) => "tesla",
        (2, _) => "fermi",
        (3, _) => "kepler",
        (5, _) => "maxwell",
        (6, _) => "pascal",
        (7, ..5) => "volta",
        (7, _) => "turing",
        (8, ..9) => "ampere",
        (8, _) => "ada-lovelace",
        (9, _) => "hopper",
        (10 | 12, _) => "blackwell",
        (13, _) => "rubin",
        _ => "undefined",
    }
}

fn mode(cards: &[PciCard]) -> &'static str {
    let all = |class| !cards.is_empty() && cards.iter().all(|card| card.class == class);
    match (all(PciCard::CLASS_3D), all(PciCard::CLASS_VGA)) {
        (true, _) => "compute",
        (_, true) => "graphics",
        _ => "unknown",
    }
}

/// One invalid value would make the API server refuse them all.
fn label_value(text: &str) -> String {
    let kept = text.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_. ".contains(c), "");
    let mut value = kept.split_whitespace().collect::<Vec<_>>().join("-");
    value.truncate(63);
    value.trim_matches(|c: char| !c.is_ascii_alphanumeric()).to_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        fixtures::{driver_resources, inventory, seeded},
        model::policy::Labels,
    };

    #[test]
    fn matches_feature_discovery_on_eight_h100s() {
        let labels = node_labels(
            &driver_resources("550.1").cards,
            Some(&inventory(8)),
            Some("Standard PC (Q35, 2009)\n"),
            &Offering::default(),
        );
        let lines: Vec<_> =
            labels.iter().map(|(name, value)| format!("{}={value}", &name[11..])).collect();
        assert_eq!(
            lines.join(" "),
            "cuda.driver-version.full=550.163.01 cuda.driver-version.major=550 cuda.driver-version.minor=163 \
             cuda.driver-version.revision=01 cuda.driver.major=550 cuda.driver.minor=163 cuda.driver.rev=01 \
             cuda.runtime-version.full=12.4 cuda.runtime-version.major=12 cuda.runtime-version.minor=4 \
             cuda.runtime.major=12 cuda.runtime.minor=4 gpu.compute.major=9 gpu.compute.minor=0 gpu.count=8 \
             gpu.family=hopper gpu.machine=Standard-PC-Q35-2009 gpu.memory=81559 gpu.mode=compute \
             gpu.present=true gpu.product=NVIDIA-H100-80GB-HBM3 gpu.replicas=1 gpu.sharing-strategy=none \
             mig.capable=true mps.capable=false vgpu.present=false"
        );
    }

    #[test]
    fn without_a_driver_only_presence_is_known() {
        assert!(
            node_labels(&driver_resources("550.1").cards, None, None, &Offering::default())
                .keys()
                .eq(["nvidia.com/gpu.present"])
        );
        assert!(node_labels(&[], None, None, &Offering::default()).is_empty());
    }

    #[test]
    fn the_timestamp_moves_only_with_the_labels() {
        let labels = |count| node_labels(&[], Some(&inventory(count)), None, &Offering::default());
        let node = stamped(labels(2), &Labels::new(), 1);
        assert_eq!(stamped(labels(2), &node, 2), node);
        assert_eq!(stamped(labels(1), &node, 3)[TIMESTAMP], "3");
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn any_text_makes_a_valid_label(text in "[ -~é\n]{0,120}") {
            let value = label_value(&text);
            let edge = |c: char| "-_.".contains(c);
            prop_assert!(value.len() <= 63 && !value.starts_with(edge) && !value.ends_with(edge));
            prop_assert!(value.chars().all(|c| c.is_ascii_alphanumeric() || edge(c)));
        }
    }
}
