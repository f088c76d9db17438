//! Declared MIG layouts, under the names and labels of NVIDIA's MIG manager.

use std::cmp::Reverse;

use anyhow::{Context, Result, anyhow, ensure};

use crate::model::{
    gpu::Gpu,
    mig::{InstanceRequest, Partition, Profile},
    policy::{Labels, LayoutRule, MigPolicy, MigStrategy, Offering},
};

pub const LABEL: &str = "nvidia.com/mig.config";
pub const STATE_LABEL: &str = "nvidia.com/mig.config.state";
const DISABLED: &str = "all-disabled";

/// How one card is to be.
#[derive(Debug, Default, PartialEq)]
pub struct Layout {
    pub is_enabled: bool,
    pub partitions: Vec<Partition>,
}

/// NVIDIA's operator leaves `all-disabled` on each node that has no layout, which must not block instances on demand.
pub(super) fn follow_label(Offering { mig, mig_strategy, .. }: &mut Offering, labels: &Labels) {
    let is_leftover = |name: &str| name == DISABLED && *mig_strategy == MigStrategy::OnDemand;
    if let Some(name) =
        labels.get(LABEL).filter(|name| mig.follow_label && !name.is_empty() && !is_leftover(name))
    {
        mig.layout.clone_from(name);
    }
}

/// Nothing for a card of which the layout does not speak. `product` is its PCI device id.
pub(super) fn of_card(
    policy: &MigPolicy,
    gpu: &Gpu,
    product: Option<u32>,
) -> Result<Option<Layout>> {
    let (name, profiles) = (&*policy.layout, &*gpu.mig.profiles);
    if name.is_empty() || profiles.is_empty() {
        return Ok(None);
    }
    let find = |text: &str| {
        let request =
            InstanceRequest::Profile(text.parse().map_err(|error: String| anyhow!(error))?);
        request.among(profiles).with_context(|| format!("it has no profile {text}"))
    };
    let counts = match (policy.layouts.get(name), name) {
        (Some(rules), _) => match rules.iter().rfind(|rule| rule.covers(gpu, product)) {
            None => return Ok(None),
            Some(LayoutRule { enabled: false, .. }) => return Ok(Some(Layout::default())),
            Some(rule) => rule
                .instances
                .iter()
                .map(|(text, &count)| Ok((find(text)?, count)))
                .collect::<Result<_>>()?,
        },
        (None, DISABLED) => return Ok(Some(Layout::default())),
        (None, "all-enabled") => Vec::new(),
        (None, "all-balanced") => {
            let smallest = |slices| {
                profiles
                    .iter()
                    .filter(|it| it.name.slices == slices && !it.name.has_media)
                    .min_by_key(|it| it.size)
            };
            [(1, 2), (2, 1), (3, 1)]
                .into_iter()
                .filter_map(|(slices, count)| Some((smallest(slices)?, count)))
                .collect()
        }
        (None, _) => {
            let profile = find(
                name.strip_prefix("all-")
                    .context("it is no standard name, and not in mig.layouts")?,
            )?;
            vec![(profile, profile.most())]
        }
    };
    ensure!(
        counts.iter().all(|(profile, count)| *count <= profile.most()),
        "its instances do not fit"
    );
    let mut wanted = Vec::from_iter(
        counts.into_iter().flat_map(|(profile, count)| vec![profile; count as usize]),
    );
    wanted.sort_by_key(|profile| Reverse(profile.size));
    let partitions = arrange(&wanted, 0).context("its instances do not fit")?;
    Ok(Some(Layout { is_enabled: true, partitions }))
}

/// Always the same offsets for the same profiles, so that a change which was cut short goes on where it was.
fn arrange(wanted: &[&Profile], taken: u32) -> Option<Vec<Partition>> {
    let Some((first, rest)) = wanted.split_first() else { return Some(Vec::new()) };
    let mut free = first.partitions().filter(|it| it.mask() & taken == 0);
    free.find_map(|it| Some([vec![it], arrange(rest, taken | it.mask())?].concat()))
}

impl LayoutRule {
    fn covers(&self, gpu: &Gpu, product: Option<u32>) -> bool {
        // A subsystem may follow a colon. It is not compared.
        let is_its = |filter: &String| {
            product.is_some_and(|product| {
                filter.to_lowercase().starts_with(&format!("0x{product:04x}10de"))
            })
        };
        (self.cards.is_empty() || self.cards.iter().any(|name| name.names(gpu)))
            && (self.device_filter.is_empty() || self.device_filter.iter().any(is_its))
    }
}

impl Layout {
    /// Instances of the right profiles will do at any offsets.
    pub(super) fn is_met_by(&self, gpu: &Gpu) -> bool {
        let usable = |partition| gpu.instance_at(partition).map(|_| partition.profile);
        let mut found =
            Vec::from_iter(gpu.mig.gpu_instances.iter().map(|it| usable(&it.partition)));
        let mut wanted = Vec::from_iter(self.partitions.iter().map(|it| Some(it.profile)));
        found.sort();
        wanted.sort();
        found == wanted && gpu.is_in_mig_mode() == self.is_enabled && !gpu.mig.is_switch_pending
    }

    pub(super) fn describe(&self) -> String {
        match &Vec::from_iter(self.partitions.iter().map(|it| it.profile.to_string()))[..] {
            _ if !self.is_enabled => "MIG off".into(),
            [] => "MIG on, with no instance".into(),
            names => names.join(", "),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::fixtures::inventory;

    #[test]
    fn each_name_gives_its_instances_or_its_reason() {
        let layouts = json!({
            "own": [{ "enabled": false }, { "cards": [0], "deviceFilter": ["0x233010DE"], "enabled": true, "instances": { "3g.40gb": 1, "4g.40gb": 1 } }],
            "other": [{ "deviceFilter": ["0x20B010DE"], "enabled": true }],
            "full": [{ "enabled": true, "instances": { "3g.40gb": 2, "1g.10gb": 1 } }],
        });
        for (name, wanted) in [
            ("all-balanced", "3g.40gb, 2g.20gb, 1g.10gb, 1g.10gb"),
            ("all-1g.20gb", "1g.20gb, 1g.20gb, 1g.20gb, 1g.20gb"),
            ("all-1g.10gb.me", "1g.10gb+me"),
            ("all-enabled", "MIG on, with no instance"),
            ("all-disabled", "MIG off"),
            ("own", "3g.40gb, 4g.40gb"),
            ("other", ""),
            ("full", "its instances do not fit"),
            ("all-1g.5gb", "it has no profile 1g.5gb"),
            ("typo", "it is no standard name, and not in mig.layouts"),
        ] {
            let policy = from_value(json!({ "layout": name, "layouts": layouts })).unwrap();
            let found = of_card(&policy, &inventory(1).gpus[0], Some(0x2330));
            assert_eq!(
                found.map_or_else(
                    |error| error.to_string(),
                    |it| it.map(|it| it.describe()).unwrap_or_default()
                ),
                wanted
            );
        }
    }
}
