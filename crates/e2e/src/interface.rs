//! What the last release promised, as lists of facts that may only grow.
//!
//! With `RECORD_RELEASE=1`, the tests run that release and write `released/` from what it does.

use std::{collections::BTreeSet, env, fs, path::PathBuf};

use anyhow::{Result, ensure};
use serde_json::Value;
use testbed::{release, workspace};

pub type Facts = BTreeSet<String>;

pub fn is_recording() -> bool {
    env::var_os("RECORD_RELEASE").is_some()
}

/// A file that the release has written.
pub fn released(name: &str) -> PathBuf {
    workspace().join("crates/e2e/released").join(release::VERSION).join(name)
}

pub fn record(name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
    fs::create_dir_all(released(name).with_file_name(""))?;
    Ok(fs::write(released(name), contents)?)
}

/// Fails if a fact of the release is not among `facts`.
pub fn only_adds(name: &str, facts: &Facts) -> Result<()> {
    let name = &format!("interface/{name}.txt");
    if is_recording() {
        return record(name, String::from_iter(facts.iter().map(|fact| format!("{fact}\n"))));
    }
    let promised = fs::read_to_string(released(name))?;
    ensure!(!promised.is_empty(), "{name} is empty");
    let lost = Vec::from_iter(promised.lines().filter(|fact| !facts.contains(*fact)));
    ensure!(lost.is_empty(), "these promises of {name} are broken:\n{}", lost.join("\n"));
    Ok(())
}

/// Each field's path and type.
pub fn shape(path: &str, value: &Value) -> Facts {
    let kind = match value {
        Value::Object(fields) if !fields.is_empty() => {
            return fields
                .iter()
                .flat_map(|(key, it)| shape(&format!("{path}.{key}"), it))
                .collect();
        }
        Value::Array(items) => {
            let items = items.iter().flat_map(|item| shape(&format!("{path}[]"), item));
            return items.chain([format!("{path} array")]).collect();
        }
        Value::Object(_) => "object",
        Value::String(_) => "string",
        Value::Number(_) => "number",
        Value::Bool(_) => "boolean",
        Value::Null => "null",
    };
    [format!("{path} {kind}")].into()
}

/// Each family's type, and each label of its series.
pub fn metrics(page: &str) -> Facts {
    let facts = |line: &str| match (line.strip_prefix("# TYPE "), line.split_once('{')) {
        (Some(family), _) => vec![family.to_owned()],
        (_, Some((name, labels))) if !line.starts_with('#') => {
            let pairs = labels.split("\",").filter_map(|pair| pair.split_once('='));
            pairs.map(|(label, _)| format!("{name} {{{label}}}")).collect()
        }
        _ => Vec::new(),
    };
    page.lines().flat_map(facts).collect()
}
