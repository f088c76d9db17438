//! mig-parted's config file, and the operator's MIG manager.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::{Import, is_blank, take, take_switch, text};

pub(super) const KEY: &str = "mig-configs";

/// The manager runs unless it is turned off, and follows each node's label.
pub(super) fn read_manager(import: &mut Import, spec: &mut Value) -> Result<()> {
    let is_on = take_switch(spec, "migManager.enabled")?.unwrap_or(true);
    import.set("policy.mig.followLabel", is_on);
    let Some(config) = take(spec, "migManager.config").filter(|_| is_on) else { return Ok(()) };
    import.add_configs(&config["data"]);
    // The operator puts `all-disabled` only on nodes that have MIG off anyway.
    if let Some(name) =
        config["default"].as_str().filter(|name| !["", "all-disabled"].contains(name))
    {
        import.set("policy.mig.layout", name);
    }
    let name =
        config["name"].as_str().filter(|name| !["", "default-mig-parted-config"].contains(name));
    let elsewhere = name.filter(|_| is_blank(&config["data"]));
    import
        .pending
        .named
        .extend(elsewhere.map(|name| (name.into(), "migManager.config.name".into())));
    Ok(())
}

pub(super) fn read(import: &mut Import, file: &Value) -> Result<()> {
    let all = file[KEY].as_object().with_context(|| format!("its {KEY} is no map of names"))?;
    let layout = |(name, rules): (&String, &Value)| {
        let rules = rules
            .as_array()
            .context("it is no list")
            .and_then(|all| all.iter().cloned().map(rule).collect());
        anyhow::Ok((
            name.clone(),
            Value::Array(rules.with_context(|| format!("the MIG config {name}"))?),
        ))
    };
    let known =
        import.get("policy.mig.layouts").and_then(Value::as_object).cloned().unwrap_or_default();
    let layouts =
        known.into_iter().map(Ok).chain(all.iter().map(layout)).collect::<Result<Value>>()?;
    import.set("policy.mig.layouts", layouts);
    if import.get("policy.mig.followLabel").is_none() {
        import.set("policy.mig.followLabel", true);
    }
    Ok(())
}

fn rule(mut theirs: Value) -> Result<Value> {
    let enabled = take_switch(&mut theirs, "mig-enabled")?
        .context("each entry needs mig-enabled: true or false")?;
    let mut ours = json!({ "enabled": enabled });
    match take(&mut theirs, "devices") {
        Some(all) if all == "all" => {}
        Some(Value::Array(cards)) if cards.iter().all(Value::is_u64) => {
            ours["cards"] = cards.into()
        }
        _ => bail!("each entry needs devices: all, or a list of indexes"),
    }
    if let Some(filter) = take(&mut theirs, "device-filter") {
        // YAML reads an id with no quotes as a number.
        let id = |it: &Value| it.as_u64().map_or_else(|| text(it), |id| format!("{id:#010X}"));
        ours["deviceFilter"] = filter
            .as_array()
            .map_or(std::slice::from_ref(&filter), |all| all)
            .iter()
            .map(id)
            .collect();
    }
    match take(&mut theirs, "mig-devices") {
        Some(Value::Object(counts)) if counts.values().all(Value::is_u64) => {
            ours["instances"] = counts.into()
        }
        Some(other) => bail!("its mig-devices is {other}; give a count for each profile"),
        None => {}
    }
    match theirs.as_object().and_then(|rest| rest.keys().next()) {
        Some(key) => bail!("mig-parted knows no key {key}"),
        None => Ok(ours),
    }
}
