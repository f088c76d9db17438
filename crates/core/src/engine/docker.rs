//! Docker's `daemon.json`. It can hold neither comments nor unknown keys, so the undo is a backup.

use anyhow::{Context, Result, anyhow, ensure};
use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{RUNTIME, SHIM, Setup};

const DEFAULT: &str = "default-runtime";
const BACKUP_FORMAT: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Backup {
    version: u32,
    /// Absent if there was no file.
    original: Option<String>,
}

impl Backup {
    pub fn of(original: Option<&str>) -> String {
        format!(
            "{:#}\n",
            json!(Self { version: BACKUP_FORMAT, original: original.map(Into::into) })
        )
    }

    pub fn parse(text: &str) -> Result<Self> {
        let backup: Self =
            serde_json::from_str(text).context("it is damaged; delete it to go on without")?;
        ensure!(backup.version <= BACKUP_FORMAT, "a newer gpuyard wrote it; use that one");
        Ok(backup)
    }
}

/// The text without a byte-order mark, which Docker before 23 refuses. An empty file is valid.
fn bare(text: Option<&str>) -> &str {
    Some(text.unwrap_or_default().trim_start_matches('\u{feff}'))
        .filter(|text| !text.trim().is_empty())
        .unwrap_or("{}\n")
}

pub fn parse(text: Option<&str>) -> Result<Value> {
    let config: Value = serde_json::from_str(bare(text))
        .map_err(|error| anyhow!("{error}; correct it and run this again"))?;
    let is_object = |value: &Value| value.is_object() || value.is_null();
    ensure!(
        config.is_object()
            && is_object(&config["runtimes"])
            && is_object(&config["runtimes"][RUNTIME]),
        "it, its runtimes and each of those must be JSON objects"
    );
    Ok(config)
}

pub fn default_program(config: &Value) -> Option<&str> {
    config["runtimes"][config[DEFAULT].as_str()?]["path"].as_str()
}

/// The program of the runtime `nvidia` if there is one, and whether that is the default.
pub fn runtime(config: &Value) -> (Option<String>, bool) {
    (config["runtimes"][RUNTIME]["path"].as_str().map(Into::into), config[DEFAULT] == RUNTIME)
}

fn own_program(config: &Value) -> Option<&str> {
    config["runtimes"][RUNTIME]["path"].as_str().filter(|path| path.ends_with(SHIM))
}

pub fn is_configured(text: Option<&str>) -> bool {
    parse(text).is_ok_and(|config| own_program(&config).is_some())
}

fn edit(text: Option<&str>, change: impl FnOnce(&CstObject)) -> Result<String> {
    let document = CstRootNode::parse(bare(text), &Default::default())?;
    change(&document.object_value_or_set());
    Ok(document.to_string())
}

fn set(object: &CstObject, key: &str, text: Option<&str>) {
    match (object.get(key), text.map(|text| CstInputValue::String(text.into()))) {
        (Some(property), Some(value)) => property.set_value(value),
        (None, Some(value)) => _ = object.append(key, value),
        (Some(property), None) => property.remove(),
        (None, None) => {}
    }
}

pub fn configure(text: Option<&str>, setup: Setup<'_>) -> Result<String> {
    parse(text)?;
    edit(text, |config| {
        set(
            &config.object_value_or_set("runtimes").object_value_or_set(RUNTIME),
            "path",
            Some(setup.program),
        );
        if setup.as_default {
            set(config, DEFAULT, Some(RUNTIME));
        }
    })
}

/// The original to the byte if nobody has edited the file since; else the file less our settings.
pub fn remove(text: Option<&str>, backup: Option<&Backup>) -> Result<Option<String>> {
    let config = parse(text)?;
    let Some(program) = own_program(&config) else { return Ok(text.map(Into::into)) };
    let original = backup.and_then(|backup| backup.original.as_deref());
    let is_default = config[DEFAULT] == RUNTIME;
    if backup.is_some()
        && Some(&*configure(original, Setup { program, as_default: is_default })?) == text
    {
        return Ok(original.map(Into::into));
    }

    let before = parse(original)?;
    let undo = |config: &CstObject| {
        if is_default {
            set(config, DEFAULT, before[DEFAULT].as_str());
        }
        let runtimes = config.object_value_or_set("runtimes");
        match &before["runtimes"][RUNTIME] {
            Value::Null => set(&runtimes, RUNTIME, None),
            theirs => set(&runtimes.object_value_or_set(RUNTIME), "path", theirs["path"].as_str()),
        }
        if runtimes.properties().is_empty() && before["runtimes"].is_null() {
            set(config, "runtimes", None);
        }
    };
    edit(text, undo).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETUP: Setup<'_> = Setup { program: "/bin/gpuyard-runtime", as_default: true };

    #[test]
    fn comes_back_to_the_byte() {
        for original in [
            None,
            Some(""),
            Some("\u{feff}{\r\n\t\"debug\":true\r\n}"),
            Some(r#"{"runtimes":{"nvidia":{"path":"x"}}}"#),
        ] {
            let configured = configure(original, SETUP).unwrap();
            assert_eq!(default_program(&parse(Some(&configured)).unwrap()), Some(SETUP.program));
            assert_eq!(configure(Some(&configured), SETUP).unwrap(), configured);
            let backup = Backup::parse(&Backup::of(original)).unwrap();
            assert_eq!(remove(Some(&configured), Some(&backup)).unwrap().as_deref(), original);
        }
    }

    #[test]
    fn later_edits_outlive_the_removal() {
        let backup = Backup::parse(
            r#"{"version": 1, "original": "{\"default-runtime\": \"crun\", \"mtu\": 1}"}"#,
        )
        .unwrap();
        let edited = configure(backup.original.as_deref(), SETUP).unwrap().replace(": 1", ": 2");
        let removed = |backup| parse(remove(Some(&edited), backup).unwrap().as_deref()).unwrap();
        assert_eq!(removed(Some(&backup)), json!({ "default-runtime": "crun", "mtu": 2 }));
        assert_eq!(removed(None), json!({ "mtu": 2 }));
    }

    #[test]
    fn an_error_has_its_line() {
        let error = configure(Some("{\n\"a\": 1,\n}"), SETUP).unwrap_err().to_string();
        assert!(error.contains("line 3"), "{error}");
    }
}
