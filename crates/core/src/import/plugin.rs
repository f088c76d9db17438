//! The config file of NVIDIA's device plugin.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::{Import, documents, take, text};

/// NVIDIA's label, which names the key of a node's config.
const CONFIG_LABEL: &str = "nvidia.com/device-plugin.config";

/// The default config becomes the policy, and each other a pool.
pub(super) fn read_configs(import: &mut Import) -> Result<()> {
    let (configs, mut pools) = (std::mem::take(&mut import.configs), Vec::new());
    let only = configs.first().filter(|_| configs.len() == 1).map(|(key, _)| key.clone());
    let default = import.default_config.take().or(only).unwrap_or("default".into());
    let mut read_one = |(key, text): &(String, String)| {
        let fields = documents(text)
            .and_then(|mut all| read(import, all.swap_remove(0), &format!("{key}: ")));
        anyhow::Ok((key.clone(), fields.with_context(|| format!("the config {key}"))?))
    };
    let configs = configs.iter().map(&mut read_one).collect::<Result<Vec<_>>>()?;
    for (key, mut fields) in configs.iter().filter(|(key, _)| *key != default).cloned() {
        // A config stands alone, where a pool would inherit.
        fields.entry("timeSlicing").or_insert(json!({}));
        if let Some(Value::Array(devices)) = fields.get_mut("extraDevices") {
            let common = Vec::from_iter(
                import.devices().into_iter().filter(|device| !devices.contains(device)),
            );
            devices.extend(common);
        }
        let head =
            [("name".into(), json!(key)), ("nodeSelector".into(), json!({ CONFIG_LABEL: key }))];
        pools.push(Value::Object(head.into_iter().chain(fields).collect()));
    }
    configs
        .into_iter()
        .filter(|(key, _)| *key == default)
        .for_each(|(_, fields)| import.merge_policy(fields));
    if !pools.is_empty() {
        import.set("policy.pools", pools);
    }
    Ok(())
}

pub(super) fn mig_strategy(value: &Value) -> Result<String> {
    let strategy = text(value).to_lowercase();
    ensure!(
        ["none", "single", "mixed"].contains(&&*strategy),
        "the MIG strategy is {value}; give none, single or mixed"
    );
    Ok(strategy)
}

/// Returns the fields of a policy, or of a pool.
pub(super) fn read(
    import: &mut Import,
    mut config: Value,
    origin: &str,
) -> Result<Map<String, Value>> {
    ensure!(config.is_object(), "it is not a device plugin's config");
    let mut fields = Map::new();
    take(&mut config, "version");
    if let Some(strategy) = take(&mut config, "flags.migStrategy") {
        fields.insert("migStrategy".into(), mig_strategy(&strategy)?.into());
    }
    if let Some(root) = take(&mut config, "flags.nvidiaDriverRoot").filter(|root| root != "/") {
        import.set("driverRoot", text(&root));
    }
    let switches = [
        ("flags.mofedEnabled", "infiniband"),
        ("flags.gdrcopyEnabled", "gdrcopy"),
        ("imex.channelIDs", "imex"),
    ];
    let devices = switches.map(|(path, device)| {
        take(&mut config, path).filter(|value| *value != false).map(|_| device)
    });
    if devices.iter().any(Option::is_some) {
        fields.insert("extraDevices".into(), devices.into_iter().flatten().collect());
    }

    let mut slicing = Map::new();
    for key in ["renameByDefault", "failRequestsGreaterThanOne"] {
        if let Some(value) = take(&mut config, &format!("sharing.timeSlicing.{key}")) {
            let switch: bool = text(&value)
                .to_lowercase()
                .parse()
                .with_context(|| format!("{key} is {value}; give true or false"))?;
            slicing.insert(key.into(), switch.into());
        }
    }
    if let Some(resources) = take(&mut config, "sharing.timeSlicing.resources") {
        let rules = resources.as_array().context("sharing.timeSlicing.resources is no list")?;
        slicing.insert(
            "resources".into(),
            rules
                .iter()
                .map(|rule| replicas(import, rule.clone(), origin))
                .collect::<Result<_>>()?,
        );
    }
    if !slicing.is_empty() {
        fields.insert("timeSlicing".into(), slicing.into());
    }
    import.leave_the_rest(&config, origin);
    Ok(fields)
}

fn replicas(import: &mut Import, mut rule: Value, origin: &str) -> Result<Value> {
    let name = text(&take(&mut rule, "name").context("a time-sliced resource has no name")?);
    let name = format!("nvidia.com/{}", name.trim_start_matches("nvidia.com/"));
    let count = take(&mut rule, "replicas").and_then(|count| text(&count).parse::<u32>().ok());
    let count = count
        .filter(|count| (1..=256).contains(count))
        .with_context(|| format!("{name} needs 1 to 256 replicas"))?;
    let mut ours = json!({ "name": name, "replicas": count });
    if let Some(devices) = take(&mut rule, "devices").filter(|devices| devices != "all") {
        let is_card =
            |card: &Value| text(card).parse::<u8>().is_ok() || text(card).starts_with("GPU-");
        ours["cards"] = match &devices {
            Value::Array(cards) if cards.iter().all(is_card) => devices,
            Value::Number(count) if let Some(count @ 1..=64) = count.as_u64() => {
                (0..count).collect()
            }
            _ => bail!(
                "the devices of {name} are {devices}; give all, a count, or cards' indexes or UUIDs"
            ),
        };
        import.leave_out(format!("{origin}devices of {name}"), "NVIDIA's plugin ignores it, and gpuyard obeys it as cards; take that out to slice all as before");
    }
    import.leave_the_rest(&rule, &format!("{origin}{name}: "));
    Ok(ours)
}
