//! The labels that tell how cards are cut: into replicas, or MIG instances.

use crate::{
    model::{
        gpu::{Gpu, MigInstance},
        policy::{Labels, MigStrategy, Offering},
        resource::WHOLE,
    },
    node::advertise::{mig_resource, planned},
};

/// The labels, without their domain. `typical` is the card that the `gpu.` labels describe.
pub(super) fn labels(typical: &Gpu, gpus: &[Gpu], offering: &Offering) -> Labels {
    let (mut labels, strategy) = (Labels::new(), offering.mig_strategy);
    let mut describe = |prefix: &str, product: String, replicas: u32, figures: &[(&str, u64)]| {
        let is_marked = replicas > 1 && !offering.time_slicing.rename_by_default;
        let words = [
            ("product", product + if is_marked { "-SHARED" } else { "" }),
            ("replicas", replicas.to_string()),
            ("sharing-strategy", if replicas > 1 { "time-slicing" } else { "none" }.into()),
        ];
        let figures = figures.iter().map(|(name, figure)| (*name, figure.to_string()));
        labels
            .extend(figures.chain(words).map(|(name, value)| (format!("{prefix}.{name}"), value)));
    };
    match (strategy, typical.is_in_mig_mode()) {
        (_, false) => describe("gpu", typical.name.clone(), offering.replicas(typical, WHOLE), &[]),
        (MigStrategy::Single, true) => describe(
            "gpu",
            format!("{}-MIG-INVALID", typical.name),
            0,
            &[("count", 0), ("memory", 0)],
        ),
        (_, true) => describe("gpu", typical.name.clone(), 1, &[]),
    }

    // Instances that come and go with their pods get no labels.
    let offered = gpus
        .iter()
        .filter(|gpu| strategy != MigStrategy::OnDemand && planned(gpu, gpus, offering).is_ok());
    let instances =
        Vec::from_iter(offered.flat_map(|gpu| gpu.mig_instances.iter().map(move |mig| (gpu, mig))));
    for &(gpu, mig @ MigInstance { profile, shape, .. }) in instances.iter().rev() {
        let figures = [
            (
                "count",
                instances.iter().filter(|(_, other)| other.profile == *profile).count() as u64,
            ),
            ("memory", shape.memory.0),
            ("multiprocessors", shape.multiprocessors.into()),
            ("slices.gi", shape.gpu_slices.into()),
            ("slices.ci", shape.compute_slices.into()),
            ("engines.copy", shape.copy_engines.into()),
            ("engines.decoder", shape.decoders.into()),
            ("engines.encoder", shape.encoders.into()),
            ("engines.jpeg", shape.jpeg_engines.into()),
            ("engines.ofa", shape.ofa_engines.into()),
        ];
        let (resource, product) = (
            mig_resource(mig, strategy),
            format!("{}-MIG-{}", gpu.name, profile.replace('+', ".")),
        );
        describe(
            resource.trim_start_matches("nvidia.com/"),
            product,
            offering.replicas(gpu, &resource),
            &figures,
        );
    }
    if strategy != MigStrategy::None {
        labels.insert(
            "mig.strategy".into(),
            format!("{strategy:?}").to_lowercase().replace("ondemand", "on-demand"),
        );
    }
    labels
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use crate::{
        fixtures::{inventory, partition},
        model::gpu::Inventory,
        node::labels::node_labels,
    };

    fn read(node: &Inventory, offering: Value, names: &str) -> String {
        let labels = node_labels(&[], Some(node), None, &from_value(offering).unwrap());
        Vec::from_iter(
            names
                .split(' ')
                .map(|name| labels.get(&format!("nvidia.com/{name}")).map_or("-", String::as_str)),
        )
        .join(" ")
    }

    #[test]
    fn replicas_show_in_the_name_unless_the_resource_does() {
        let names = "gpu.product gpu.count gpu.replicas gpu.sharing-strategy";
        for (renames, product) in [(false, "HBM3-SHARED"), (true, "HBM3")] {
            let slicing = json!({ "renameByDefault": renames, "resources": [{ "replicas": 4 }] });
            let read =
                read(&inventory(3), json!({ "timeSlicing": slicing, "excludedCards": [0] }), names);
            assert_eq!(read, format!("NVIDIA-H100-80GB-{product} 2 4 time-slicing"));
        }
    }

    #[test]
    fn mig_instances_are_described_by_strategy() {
        let (mut node, names) = (
            inventory(2),
            "gpu.product gpu.count gpu.memory gpu.slices.gi mig-1g.10gb.count mig.strategy",
        );
        let under =
            |node: &Inventory, strategy| read(node, json!({ "migStrategy": strategy }), names);
        partition(&mut node.gpus[0], &["1g.10gb", "1g.10gb"]);
        assert_eq!(under(&node, "none"), "NVIDIA-H100-80GB-HBM3 2 81559 - - -");
        assert_eq!(under(&node, "mixed"), "NVIDIA-H100-80GB-HBM3 1 81559 - 2 mixed");
        partition(&mut node.gpus[1], &["1g.10gb"]);
        assert_eq!(under(&node, "single"), "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb 3 9984 1 - single");
        partition(&mut node.gpus[1], &["2g.20gb"]);
        assert_eq!(under(&node, "single"), "NVIDIA-H100-80GB-HBM3-MIG-INVALID 0 0 - - single");
    }
}
