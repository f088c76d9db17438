//! Translates other stacks' settings to the chart's values.
//!
//! Each reader takes out of its document what it understands. What is left has no counterpart.

mod chart;
mod dra;
mod driver;
mod hami;
mod mig;
mod operator;
mod plugin;
mod release;
mod shared;
#[cfg(test)]
mod tests;
mod yaml;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::{Map, Value, json};

use self::{
    chart::{Chart, Values},
    yaml::{documents, is_blank, take, take_switch, text},
};

#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Import {
    pub values: Map<String, Value>,
    pub left_out: Vec<LeftOut>,
    #[serde(skip)]
    pending: Pending,
}

/// What can be read only once all files are known, since each depends on the others.
#[derive(Debug, Default, PartialEq)]
struct Pending {
    charts: Vec<Values>,
    /// The NVIDIADriver objects, and whether the operator's values leave the drivers to such.
    drivers: Vec<Value>,
    defers_to_drivers: Option<bool>,
    /// The plugin's configs with their keys, and how its chart hands them out.
    configs: Vec<(String, String)>,
    deployment: Option<plugin::Deployment>,
    config_maps: Vec<Value>,
    /// The ConfigMaps that the values name, each with the setting that does.
    named: Vec<(String, String)>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct LeftOut {
    pub setting: String,
    pub reason: String,
}

/// Why a setting is left out, by a setting's start. The first that matches counts.
const REASONS: &[(&str, &str)] = &[
    ("sharing.mps", "there is no MPS; ask for a share, such as nvidia.com/gpu: 0.5"),
    ("migManager", "the agent makes the instances"),
    ("driver.upgradePolicy", "a driver change always evicts GPU pods only, within maxUnavailable"),
    ("driver.manager", "the controller does its work"),
    ("toolkit", "containers get their GPUs without it"),
    ("cdi", "containers get their GPUs without it"),
    ("flags.plugin", "the plugin always passes devices and mounts itself"),
    ("flags.failOnInitError", "the agent always starts, and reports what is wrong"),
    ("deviceListStrategy", "the plugin always passes devices and mounts itself"),
    ("runtimeClassName", "the agent needs no GPU runtime"),
    ("daemonsets.tolerations", "the agent tolerates every taint"),
    ("tolerations", "the agent tolerates every taint"),
    ("devicePlugin.deviceSplitCount", "a card takes as many shares as its memory holds"),
    ("devicePlugin.deviceMemoryScaling", "a card's memory is never oversold"),
    ("devicePlugin.deviceCoreScaling", "a card's time is never oversold"),
    ("dcgm", "the agent serves DCGM's default metrics"),
    ("gfd", "the agent writes the labels"),
    ("nfd", "the agent writes the labels"),
    ("node-feature-discovery", "the agent writes the labels"),
    ("validator", "the agent proves each card"),
    ("nodeStatusExporter", "see the GpuNode and the agent's metrics"),
    ("sandbox", "there are no virtual machines"),
    ("vgpu", "there are no virtual machines"),
    ("vfio", "there are no virtual machines"),
    ("kata", "there are no virtual machines"),
];

/// `files` has each file's name and text.
pub fn import(files: &[(String, String)]) -> Result<Import> {
    let mut import = Import::default();
    for (name, text) in files {
        let read = |import: &mut Import| {
            documents(text)?.into_iter().try_for_each(|document| import.read(name, document))
        };
        read(&mut import).with_context(|| name.clone())?;
    }
    chart::read_all(&mut import)?;
    import.open_config_maps();
    let is_layout = |(_, text): &mut (String, String)| text.contains(mig::KEY);
    for (key, text) in Vec::from_iter(import.pending.configs.extract_if(.., is_layout)) {
        documents(&text)
            .and_then(|all| mig::read(&mut import, &all[0]))
            .with_context(|| format!("the config {key}"))?;
    }
    let by_config = plugin::read_configs(&mut import)?;
    let by_driver = driver::read_objects(&mut import)?;
    let pools = combine(&by_driver, &by_config);
    if !pools.is_empty() {
        import.set("policy.pools", pools);
    }
    let notes = import.left_out.iter().map(|it| format!("; {}: {}", it.setting, it.reason));
    ensure!(!import.values.is_empty(), "no setting carries over{}", String::from_iter(notes));
    Ok(import)
}

/// A node is in one pool only, so one that both lists select needs a pool of its own.
fn combine(first: &[Value], second: &[Value]) -> Vec<Value> {
    let both = |a: &Value, b: &Value| {
        let mut pool = a.clone();
        yaml::merge(&mut pool, b.clone());
        pool["name"] = format!("{:.31}-{:.31}", text(&a["name"]), text(&b["name"])).into();
        pool
    };
    let pairs = first.iter().flat_map(|a| second.iter().map(move |b| both(a, b)));
    pairs.chain(first.iter().chain(second).cloned()).collect()
}

impl Import {
    fn read(&mut self, file: &str, mut document: Value) -> Result<()> {
        let has = |keys: &[&str]| keys.iter().any(|key| document.get(key).is_some());
        match document["kind"].as_str() {
            Some(kind) if kind.ends_with("List") => {
                let items = document["items"].as_array().cloned().unwrap_or_default();
                return items.into_iter().try_for_each(|item| self.read(file, item));
            }
            Some("ClusterPolicy") if !text(&document["apiVersion"]).contains("kyverno") => {
                // Only the chart has a default. Without one, the plugin's config decides.
                let mut spec = json!({ "mig": { "strategy": "" } });
                yaml::merge(&mut spec, document["spec"].take());
                chart::add(self, file, Some(Chart::Operator), spec)?
            }
            Some("NVIDIADriver") => self.pending.drivers.push(document),
            Some("ConfigMap") => match document["data"].get("values.yaml") {
                Some(values) => chart::add(self, file, None, documents(&text(values))?.remove(0))?,
                None => self.pending.config_maps.push(document),
            },
            Some("HelmRelease" | "Application" | "HelmChart") => {
                release::read(self, file, &document)?
            }
            Some(kind) => self.leave_out(format!("the {kind}"), "it has none of these settings"),
            None if has(&[mig::KEY]) => mig::read(self, &document)?,
            None if has(&["flags", "sharing", "imex"]) || document["version"] == "v1" => {
                self.pending.configs.push((plugin::LONE.into(), document.to_string()));
                plugin::check(&document)?
            }
            None if chart::is_values(&document) => chart::add(self, file, None, document)?,
            None => bail!(
                "it is not a device plugin's config, a ClusterPolicy, or Helm values of NVIDIA's or HAMi's charts"
            ),
        }
        Ok(())
    }

    /// Where values are given, only the ConfigMaps that they name are in use.
    fn open_config_maps(&mut self) {
        let mut missing = self.pending.named.clone();
        for map in std::mem::take(&mut self.pending.config_maps) {
            let name = map["metadata"]["name"].as_str();
            let is_named = |it: &(String, String)| name.is_none_or(|name| name == it.0);
            if self.pending.deployment.is_none()
                || name.is_none()
                || self.pending.named.iter().any(is_named)
            {
                missing.retain(|it| !is_named(it));
                self.add_configs(&map["data"]);
            } else {
                let name = name.unwrap_or_default();
                self.leave_out(format!("the ConfigMap {name}"), "the values do not name it");
            }
        }
        for (name, setting) in missing {
            self.leave_out(setting, &format!("import the ConfigMap {name} along with this file"));
        }
    }

    fn add_configs(&mut self, data: &Value) {
        self.pending.configs.extend(
            data.as_object().into_iter().flatten().map(|(key, config)| (key.clone(), text(config))),
        );
    }

    fn get(&self, path: &str) -> Option<&Value> {
        let mut keys = path.split('.');
        let first = self.values.get(keys.next()?)?;
        keys.try_fold(first, |value, key| value.get(key))
    }

    /// Moves settings that mean the same under another name: theirs, and ours.
    fn rename(&mut self, document: &mut Value, names: &[(&str, &str)]) {
        for (theirs, ours) in names {
            take(document, theirs).into_iter().for_each(|value| self.set(ours, value));
        }
    }

    fn set(&mut self, path: &str, value: impl Into<Value>) {
        let mut values = Value::Object(std::mem::take(&mut self.values));
        *yaml::entry(&mut values, path.split('.')) = value.into();
        if let Value::Object(values) = values {
            self.values = values;
        }
    }

    fn merge_policy(&mut self, mut fields: Map<String, Value>) {
        for device in
            fields.shift_remove("extraDevices").iter().filter_map(Value::as_array).flatten()
        {
            self.add_device(&text(device));
        }
        fields.into_iter().for_each(|(key, value)| self.set(&format!("policy.{key}"), value));
    }

    fn devices(&self) -> Vec<Value> {
        self.get("policy.extraDevices").and_then(Value::as_array).cloned().unwrap_or_default()
    }

    fn add_device(&mut self, name: &str) {
        let mut devices = self.devices();
        devices.retain(|device| device != name);
        devices.push(name.into());
        self.set("policy.extraDevices", devices);
    }

    fn leave_out(&mut self, setting: String, reason: &str) {
        self.left_out.push(LeftOut { setting, reason: reason.into() });
    }

    /// A section that is switched off needs no counterpart.
    fn leave_the_rest(&mut self, document: &Value, origin: &str) {
        fn fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
            let all = value.as_object().into_iter().flatten();
            all.filter(|(_, value)| !is_blank(value) && value["enabled"] != false)
        }
        let reason = |path: &str| REASONS.iter().find(|(start, _)| path.starts_with(start));
        let mut note = |path: String, value: &Value| {
            let reason = reason(&path).map_or("it has no counterpart", |it| it.1);
            let keys = fields(value).map(|(key, _)| &**key).filter(|key| *key != "enabled");
            let reason = match &Vec::from_iter(keys)[..] {
                [] => reason.into(),
                keys => format!("{reason} (not carried: {})", keys.join(", ")),
            };
            self.leave_out(format!("{origin}{path}"), &reason);
        };
        for (section, value) in fields(document) {
            match value.is_object() && reason(section).is_none() {
                true => fields(value).for_each(|(key, it)| note(format!("{section}.{key}"), it)),
                false => note(section.clone(), value),
            }
        }
    }
}
