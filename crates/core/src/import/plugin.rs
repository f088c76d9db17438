//! The config file of NVIDIA's device plugin.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::{Import, documents, shared, take, take_switch, text};

/// NVIDIA's label, which names the key of a node's config.
const CONFIG_LABEL: &str = "nvidia.com/device-plugin.config";
/// The key of a config that came as a file of its own, and is for all nodes.
pub(super) const LONE: &str = "";

/// What the chart that runs the plugin says of its configs.
#[derive(Debug, PartialEq)]
pub(super) struct Deployment {
    /// The key of the config for nodes that name none, and the ways of finding one without it.
    pub(super) default: Option<String>,
    pub(super) fallbacks: Vec<String>,
    /// The chart hands it over as a variable, which the plugin puts above its config.
    pub(super) strategy: Option<String>,
}

pub(super) fn check(config: &Value) -> Result<()> {
    read(&mut Import::default(), config.clone(), "").map(drop)
}

fn default_key(import: &mut Import, keys: &[&str]) -> Option<String> {
    let fallback = |way: &str| match (way, keys) {
        ("named", _) if keys.contains(&"default") => Some("default".to_owned()),
        ("single", [only]) => Some(only.to_string()),
        _ => None,
    };
    let Some(Deployment { default, fallbacks, .. }) = &import.pending.deployment else {
        let key = fallback("named").or_else(|| fallback("single")).filter(|key| key != LONE)?;
        import.leave_out(
            format!("the nodes of the config {key}"),
            "it is taken for all of them, as by the plugin's chart; under the GPU Operator, import the ClusterPolicy along with it",
        );
        return Some(key);
    };
    let key = default.clone().or_else(|| fallbacks.iter().find_map(|way| fallback(way)))?;
    if !keys.contains(&&*key) && !keys.iter().all(|it| *it == LONE) {
        import.leave_out(format!("the default config {key}"), "no config has that name");
    }
    Some(key)
}

/// The default config becomes the policy. Each other gives a pool.
pub(super) fn read_configs(import: &mut Import) -> Result<Vec<Value>> {
    let (configs, mut pools) = (std::mem::take(&mut import.pending.configs), Vec::new());
    let default = default_key(import, &Vec::from_iter(configs.iter().map(|(key, _)| &**key)));
    let strategy = import.pending.deployment.as_ref().and_then(|it| it.strategy.clone());
    let mut read_one = |(key, text): &(String, String)| {
        let origin = if key == LONE { String::new() } else { format!("{key}: ") };
        let fields = documents(text).and_then(|mut all| read(import, all.swap_remove(0), &origin));
        let mut fields = fields.with_context(|| format!("the config {key}"))?;
        if let Some(strategy) = &strategy
            && fields.shift_remove("migStrategy").is_some_and(|own| own != *strategy)
        {
            let reason = format!(
                "the chart's strategy, {strategy}, overrides it, as it does with NVIDIA's plugin"
            );
            import.leave_out(format!("{origin}flags.migStrategy"), &reason);
        }
        anyhow::Ok((key.clone(), fields))
    };
    let configs = configs.iter().map(&mut read_one).collect::<Result<Vec<_>>>()?;
    let (common, named): (Vec<_>, Vec<_>) =
        configs.into_iter().partition(|(key, _)| key == LONE || Some(key) == default.as_ref());
    let has = |field: &str| common.iter().any(|(_, fields)| fields.contains_key(field));
    for (key, mut fields) in named {
        // A config stands alone, where a pool would inherit.
        fields.entry("timeSlicing").or_insert(json!({}));
        if has("migStrategy") {
            fields.entry("migStrategy").or_insert(json!("none"));
        }
        if has("extraDevices") {
            fields.entry("extraDevices").or_insert(json!([]));
        }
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
    common.into_iter().for_each(|(_, fields)| import.merge_policy(fields));
    Ok(pools)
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
fn read(import: &mut Import, mut config: Value, origin: &str) -> Result<Map<String, Value>> {
    ensure!(config.is_object(), "it is not a device plugin's config");
    let mut fields = Map::new();
    take(&mut config, "version");
    if let Some(strategy) = take(&mut config, "flags.migStrategy") {
        fields.insert("migStrategy".into(), mig_strategy(&strategy)?.into());
    }
    shared::set_driver_root(import, take(&mut config, "flags.nvidiaDriverRoot"));
    let switches = [
        ("flags.mofedEnabled", "infiniband"),
        ("flags.gdrcopyEnabled", "gdrcopy"),
        ("imex.channelIDs", "imex"),
    ];
    let devices = switches.map(|(path, device)| {
        take(&mut config, path)
            .filter(|value| !["false", "no", "off"].contains(&&*text(value)))
            .map(|_| device)
    });
    if devices.iter().any(Option::is_some) {
        fields.insert("extraDevices".into(), devices.into_iter().flatten().collect());
    }

    let mut slicing = Map::new();
    for key in ["renameByDefault", "failRequestsGreaterThanOne"] {
        if let Some(switch) = take_switch(&mut config, &format!("sharing.timeSlicing.{key}"))? {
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
