//! A `ClusterPolicy`'s spec, or the Helm values of NVIDIA's operator or device plugin. They are much alike.

use anyhow::Result;
use serde_json::{Map, Value};

use super::{Import, LeftOut, mig, plugin::mig_strategy, take, text};
use crate::model::policy::NVIDIAS_IMAGES;

/// Any of these marks such a document.
pub(super) const SECTIONS: &[&str] = &[
    "cdi",
    "config",
    "daemonsets",
    "dcgmExporter",
    "devicePlugin",
    "driver",
    "gdrcopy",
    "gfd",
    "hostPaths",
    "mig",
    "migManager",
    "migStrategy",
    "nfd",
    "nvidiaDriverRoot",
    "operator",
    "toolkit",
    "validator",
];

/// Theirs, and ours.
const RENAMED: &[(&str, &str)] = &[
    ("driver.enabled", "policy.driver.enabled"),
    ("driver.usePrecompiled", "policy.driver.precompiled"),
    ("driver.kernelModuleType", "policy.driver.kernelModuleType"),
    ("driver.imagePullSecrets", "policy.driver.imagePullSecrets"),
    ("hostPaths.kubeletRootDir", "kubeletDir"),
    ("dcgmExporter.serviceMonitor.enabled", "metrics.serviceMonitor"),
];

pub(super) fn read(import: &mut Import, mut spec: Value) -> Result<()> {
    // The plugin's own chart installs no driver, and has MIG off.
    let is_plugins =
        ["config", "migStrategy", "nvidiaDriverRoot"].iter().any(|key| spec.get(key).is_some());
    import.set("policy.driver.enabled", !is_plugins);
    let strategy = take(&mut spec, "mig.strategy").or_else(|| take(&mut spec, "migStrategy"));
    import.set(
        "policy.migStrategy",
        mig_strategy(&strategy.unwrap_or(if is_plugins { "none" } else { "single" }.into()))?,
    );

    for (theirs, ours) in RENAMED {
        take(&mut spec, theirs).into_iter().for_each(|value| import.set(ours, value));
    }
    for (switch, device) in [
        ("driver.rdma.enabled", "infiniband"),
        ("mofedEnabled", "infiniband"),
        ("gdrcopy.enabled", "gdrcopy"),
    ] {
        match take(&mut spec, switch).map(|value| value == true) {
            Some(true) => {
                import.add_device(device);
                import.leave_out(
                    switch.into(),
                    "pods get the devices, but gpuyard loads no module for them",
                );
            }
            Some(false) => _ = take(&mut spec, switch.trim_end_matches(".enabled")),
            None => {}
        }
    }
    let root = take(&mut spec, "hostPaths.driverInstallDir")
        .or_else(|| take(&mut spec, "nvidiaDriverRoot"));
    if let Some(root) = root.filter(|root| root != "/" && root != crate::driver::installer::ROOT) {
        import.set("driverRoot", text(&root));
    }
    read_driver(import, &mut spec);
    if !is_plugins {
        mig::read_manager(import, &mut spec);
    }

    for (section, data) in [("devicePlugin.config", "data"), ("config", "map")] {
        let Some(config) = take(&mut spec, section) else { continue };
        import.add_configs(&config[data]);
        import.default_config =
            config["default"].as_str().filter(|key| !key.is_empty()).map(Into::into);
        import.config_map =
            config["name"].as_str().filter(|name| !name.is_empty()).map(|name| LeftOut {
                setting: format!("{section}.name"),
                reason: format!("import the ConfigMap {name} along with this file"),
            });
    }
    import.leave_the_rest(&spec, "");
    Ok(())
}

fn read_driver(import: &mut Import, spec: &mut Value) {
    let mut field = |name: &str| take(spec, &format!("driver.{name}"));
    match field("version").map(|version| text(&version)) {
        Some(digest) if digest.starts_with("sha256:") => {
            import.leave_out("driver.version".into(), "give a version, and not a digest")
        }
        Some(version) => import.set("policy.driver.version", version),
        None => {}
    }
    let (folder, image) = NVIDIAS_IMAGES.rsplit_once('/').unwrap_or_default();
    let [folder, image] = [("repository", folder), ("image", image)]
        .map(|(name, usual)| field(name).map_or(usual.into(), |value| text(&value)));
    if format!("{folder}/{image}") != NVIDIAS_IMAGES {
        import.set("policy.driver.repository", format!("{folder}/{image}"));
    }
    if field("useOpenKernelModules").is_some_and(|value| value == true) {
        import.set("policy.driver.kernelModuleType", "open");
    }
    let mut env = Map::new();
    for variable in field("env").iter().filter_map(Value::as_array).flatten() {
        match variable.get("value") {
            Some(value) => _ = env.insert(text(&variable["name"]), text(value).into()),
            None => import.leave_out(
                format!("driver.env {}", text(&variable["name"])),
                "only plain values carry over",
            ),
        }
    }
    if !env.is_empty() {
        import.set("policy.driver.env", env);
    }
    // Both limits hold there, and 0 means none.
    let (parallel, unavailable) =
        (field("upgradePolicy.maxParallelUpgrades"), field("upgradePolicy.maxUnavailable"));
    if let Some(limit) = parallel.filter(|count| *count != 0).or(unavailable) {
        import.set("policy.maxUnavailable", limit);
    }
}
