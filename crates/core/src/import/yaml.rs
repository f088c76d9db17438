//! YAML as people save it, and the values in it.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

pub(super) fn documents(text: &str) -> Result<Vec<Value>> {
    // `helm get values` has a title, and people save the command with its output.
    let is_title = |line: &str| line.trim_end().ends_with(" VALUES:") || line.starts_with("$ ");
    let lines = text.trim_start_matches('\u{feff}').lines();
    let lines = Vec::from_iter(lines.map(|line| if is_title(line) { "" } else { line }));
    for (at, line) in lines.iter().enumerate() {
        if let Some(space) = odd_space(line) {
            bail!(
                "line {} has a no-break or invisible space (U+{:04X}), which YAML takes for a letter; put an ordinary space in its place",
                at + 1,
                u32::from(space)
            );
        }
    }
    // A label's value may be `on`.
    let options = serde_saphyr::options! { strict_booleans: true };
    let mut documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(&lines.join("\n"), options)
            .context("it is neither YAML nor JSON")?;
    documents.retain(|document| !document.is_null());
    ensure!(!documents.is_empty(), "it is empty");
    Ok(documents)
}

/// Finds one that could change the meaning: outside a comment, and not between two words.
fn odd_space(line: &str) -> Option<char> {
    let is_odd = |c: char| {
        (c.is_whitespace() && !c.is_ascii()) || matches!(c, '\u{200b}' | '\u{2060}' | '\u{feff}')
    };
    let code = format!(" {line}");
    let code = Vec::from_iter(code.split(" #").next()?.chars().chain([' ']));
    let is_in_prose = |it: &[char]| it[0].is_alphanumeric() && it[2].is_alphanumeric();
    code.windows(3).find(|it| is_odd(it[1]) && !is_in_prose(it)).map(|it| it[1])
}

/// Removes the value at a dotted path.
pub(super) fn take(document: &mut Value, path: &str) -> Option<Value> {
    let (parent, key) = path.rsplit_once('.').unwrap_or(("", path));
    let mut keys = parent.split('.').filter(|key| !key.is_empty());
    let parent = keys.try_fold(document, |value, key| value.get_mut(key))?;
    parent.as_object_mut()?.shift_remove(key).filter(|value| !is_blank(value))
}

pub(super) fn take_switch(document: &mut Value, path: &str) -> Result<Option<bool>> {
    let read = |value: Value| {
        let switch = match &*text(&value).to_lowercase() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            _ => None,
        };
        switch.with_context(|| format!("{path} is {value}; give true or false"))
    };
    take(document, path).map(read).transpose()
}

/// Makes the path where it is missing, in place of anything that is no map.
pub(super) fn entry(document: &mut Value, keys: impl Iterator<Item: AsRef<str>>) -> &mut Value {
    keys.fold(document, |value, key| {
        if !value.is_object() {
            *value = json!({});
        }
        &mut value[key.as_ref()]
    })
}

/// As Helm does with a later file of values.
pub(super) fn merge(earlier: &mut Value, later: Value) {
    match later {
        Value::Object(fields) => {
            fields.into_iter().for_each(|(key, it)| merge(entry(earlier, [key].into_iter()), it))
        }
        later => *earlier = later,
    }
}

pub(super) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_blank),
        value => value.is_null() || *value == "" || *value == json!([]),
    }
}

/// YAML reads a version such as 580 as a number.
pub(super) fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}
