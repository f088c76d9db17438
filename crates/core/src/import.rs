//! Translates NVIDIA's settings to the chart's values.
//!
//! Each reader takes out of its document what it understands. What is left has no counterpart.

mod dra;
mod mig;
mod operator;
mod plugin;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde_json::{Map, Value, json};

#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Import {
    pub values: Map<String, Value>,
    pub left_out: Vec<LeftOut>,
    /// The key of the plugin's config for nodes that name none.
    #[serde(skip)]
    default_config: Option<String>,
    /// The plugin's configs, with their keys. They are read last, since the default may be named in another file.
    #[serde(skip)]
    configs: Vec<(String, String)>,
    #[serde(skip)]
    config_map: Option<LeftOut>,
    #[serde(skip)]
    mig_config_map: Option<LeftOut>,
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
            documents(text)?.into_iter().try_for_each(|document| import.read(document))
        };
        read(&mut import).with_context(|| name.clone())?;
    }
    for (key, text) in
        Vec::from_iter(import.configs.extract_if(.., |(_, text)| text.contains(mig::KEY)))
    {
        documents(&text)
            .and_then(|all| mig::read(&mut import, &all[0]))
            .with_context(|| format!("the config {key}"))?;
    }
    let has_layouts =
        import.values.get("policy").is_some_and(|policy| policy["mig"]["layouts"].is_object());
    import.left_out.extend(import.mig_config_map.take().filter(|_| !has_layouts));
    let missing = import.config_map.take().filter(|_| import.configs.is_empty());
    import.left_out.extend(missing);
    plugin::read_configs(&mut import)?;
    Ok(import)
}

fn documents(text: &str) -> Result<Vec<Value>> {
    // `helm get values` has a title, and people save the command with its output.
    let is_title = |line: &str| line.trim_end().ends_with(" VALUES:") || line.starts_with("$ ");
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(|line| if is_title(line) { "" } else { line });
    let mut documents: Vec<Value> = serde_saphyr::from_multiple(&Vec::from_iter(lines).join("\n"))
        .context("it is neither YAML nor JSON")?;
    documents.retain(|document| !document.is_null());
    if documents.is_empty() {
        bail!("it is empty");
    }
    Ok(documents)
}

/// Removes the value at a dotted path.
fn take(document: &mut Value, path: &str) -> Option<Value> {
    let (parent, key) = path.rsplit_once('.').unwrap_or(("", path));
    let parent = parent
        .split('.')
        .filter(|key| !key.is_empty())
        .try_fold(document, |value, key| value.get_mut(key))?;
    parent.as_object_mut()?.shift_remove(key).filter(|value| !is_blank(value))
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_blank),
        value => value.is_null() || *value == "" || *value == json!([]),
    }
}

/// YAML reads a version such as 580 as a number.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

impl Import {
    fn read(&mut self, mut document: Value) -> Result<()> {
        let has = |keys: &[&str]| keys.iter().any(|key| document.get(key).is_some());
        match document["kind"].as_str() {
            Some(kind) if kind.ends_with("List") => {
                let items = document["items"].as_array().cloned().unwrap_or_default();
                return items.into_iter().try_for_each(|item| self.read(item));
            }
            Some("ClusterPolicy") => operator::read(self, document["spec"].take())?,
            Some("ConfigMap") => self.add_configs(&document["data"]),
            Some(kind) => self.leave_out(
                format!("the {kind}"),
                "only a ClusterPolicy and the plugin's ConfigMap are read",
            ),
            None if has(&[mig::KEY]) => mig::read(self, &document)?,
            None if has(&["flags", "sharing", "imex"]) || document["version"] == "v1" => {
                let policy = plugin::read(self, document, "")?;
                self.merge_policy(policy);
            }
            None if dra::is_its(&document) => dra::read(self, document),
            None if has(operator::SECTIONS) => operator::read(self, document)?,
            None => bail!(
                "it is not a device plugin's config, a ClusterPolicy, or Helm values of NVIDIA's charts"
            ),
        }
        Ok(())
    }

    fn add_configs(&mut self, data: &Value) {
        self.configs.extend(
            data.as_object().into_iter().flatten().map(|(key, config)| (key.clone(), text(config))),
        );
    }

    fn set(&mut self, path: &str, value: impl Into<Value>) {
        let mut values = Value::Object(std::mem::take(&mut self.values));
        *path.split('.').fold(&mut values, |value, key| &mut value[key]) = value.into();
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
        self.values
            .get("policy")
            .and_then(|policy| policy["extraDevices"].as_array().cloned())
            .unwrap_or_default()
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
        let is_off = |value: &Value| is_blank(value) || value["enabled"] == false;
        for (section, value) in
            document.as_object().into_iter().flatten().filter(|(_, value)| !is_off(value))
        {
            let is_known = REASONS.iter().any(|(start, _)| section.starts_with(start));
            let paths = match value.as_object().filter(|_| !is_known) {
                Some(fields) => fields
                    .iter()
                    .filter(|(_, value)| !is_off(value))
                    .map(|(key, _)| format!("{section}.{key}"))
                    .collect(),
                None => vec![section.clone()],
            };
            for path in paths {
                let reason = REASONS.iter().find(|(start, _)| path.starts_with(start));
                self.leave_out(
                    format!("{origin}{path}"),
                    reason.map_or("it has no counterpart", |reason| reason.1),
                );
            }
        }
    }
}
