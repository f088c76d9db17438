//! A `ClusterPolicy`'s spec, or the Helm values of NVIDIA's operator or device plugin.

use anyhow::Result;
use serde_json::Value;

use super::{
    Import, driver, is_blank, mig,
    plugin::{Deployment, mig_strategy},
    shared::{read_device, read_devices, select, set_driver_root},
    take, take_switch, text,
};

pub(super) fn read(import: &mut Import, mut spec: Value) -> Result<()> {
    driver::read_section(import, &mut spec)?;
    let is_unset = spec["mig"]["strategy"] == "";
    let strategy = take(&mut spec, "mig.strategy").or((!is_unset).then(|| "single".into()));
    let strategy = take_variable(&mut spec["devicePlugin"], "MIG_STRATEGY").or(strategy);
    read_deployment(import, &mut spec, ("devicePlugin.config", "data"), strategy, false)?;
    mig::read_manager(import, &mut spec)?;

    import.rename(
        &mut spec,
        &[
            ("hostPaths.kubeletRootDir", "kubeletDir"),
            ("daemonsets.priorityClassName", "agent.priorityClassName"),
        ],
    );
    if let Some(is_on) = take_switch(&mut spec, "dcgmExporter.serviceMonitor.enabled")? {
        import.set("metrics.serviceMonitor", is_on);
    }
    if let Some(all) = take(&mut spec, "dcgmExporter.serviceMonitor.additionalLabels") {
        select(import, "metrics.labels", &all);
        // The operator's chart has its ServiceMonitor on by default.
        if import.get("metrics.serviceMonitor").is_none() {
            import.set("metrics.serviceMonitor", true);
        }
    }
    for (theirs, ours) in [
        ("daemonsets.nodeSelector", "agent.nodeSelector"),
        ("operator.nodeSelector", "controller.nodeSelector"),
    ] {
        take(&mut spec, theirs).into_iter().for_each(|all| select(import, ours, &all));
    }
    read_device(import, &mut spec, "gdrcopy.enabled", "", "gdrcopy")?;
    set_driver_root(import, take(&mut spec, "hostPaths.driverInstallDir"));
    import.leave_the_rest(&spec, "");
    Ok(())
}

/// Reads the values of the device plugin's own chart.
pub(super) fn read_plugins(import: &mut Import, mut values: Value) -> Result<()> {
    let strategy = take(&mut values, "migStrategy");
    read_deployment(import, &mut values, ("config", "map"), strategy, true)?;
    import.rename(&mut values, &[("priorityClassName", "agent.priorityClassName")]);
    take(&mut values, "nodeSelector").inspect(|all| select(import, "agent.nodeSelector", all));
    read_devices(import, &mut values, "")?;
    set_driver_root(import, take(&mut values, "nvidiaDriverRoot"));
    import.leave_the_rest(&values, "");
    Ok(())
}

/// `section` has the plugin's configs under `data`. Only the plugin's own chart `falls_back` on one that is not named.
fn read_deployment(
    import: &mut Import,
    spec: &mut Value,
    (section, data): (&str, &str),
    strategy: Option<Value>,
    falls_back: bool,
) -> Result<()> {
    let strategy = strategy.as_ref().map(mig_strategy).transpose()?;
    import.set("policy.migStrategy", strategy.as_deref().unwrap_or("none"));
    if take_switch(spec, "devicePlugin.enabled")? == Some(false) {
        import.leave_out(
            "devicePlugin.enabled".into(),
            "the agent offers the cards wherever no other plugin does",
        );
    }
    let config = take(spec, section).unwrap_or_default();
    let name = |key: &str| Some(text(config.get(key)?)).filter(|it| !["", "null"].contains(&&**it));
    let fallbacks = match config["fallbackStrategies"].as_array() {
        Some(all) => all.iter().map(text).collect(),
        None if falls_back => vec!["named".into(), "single".into()],
        None => Vec::new(),
    };
    import.add_configs(&config[data]);
    import.pending.deployment = Some(Deployment { default: name("default"), fallbacks, strategy });
    let elsewhere = name("name").filter(|_| is_blank(&config[data]));
    import.pending.named.extend(elsewhere.map(|name| (name, format!("{section}.name"))));
    Ok(())
}

fn take_variable(section: &mut Value, name: &str) -> Option<Value> {
    let all = section.get_mut("env")?.as_array_mut()?;
    all.extract_if(.., |it| it["name"] == name).last().map(|mut it| it["value"].take())
}
