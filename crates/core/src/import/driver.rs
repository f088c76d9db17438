//! The operator's driver: a section of its values, or NVIDIADriver objects.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::{Import, shared, take, take_switch, text};
use crate::model::policy::NVIDIAS_IMAGES;

/// Reads the section `driver` of the operator's values.
pub(super) fn read_section(import: &mut Import, spec: &mut Value) -> Result<()> {
    let is_on = take_switch(spec, "driver.enabled")?.unwrap_or(true);
    let by_chart = take_switch(spec, "driver.nvidiaDriverCRD.enabled")? == Some(true);
    let by_policy = take_switch(spec, "driver.useNvidiaDriverCRD")? == Some(true);
    let has_default = take_switch(spec, "driver.nvidiaDriverCRD.deployDefaultCR")? != Some(false);
    let selector = take(spec, "driver.nvidiaDriverCRD.nodeSelector").filter(|_| by_chart);
    import.set("policy.driver.enabled", is_on && !by_chart && !by_policy);
    import.pending.defers_to_drivers = Some(is_on && (by_chart || by_policy));
    if is_on && by_chart && has_default {
        let spec = json!({ "nodeSelector": selector });
        import
            .pending
            .drivers
            .insert(0, json!({ "metadata": { "name": "default" }, "spec": spec }));
    }
    let section = &mut spec["driver"];
    // Objects of the admin's own inherit nothing from the section.
    let is_used = !by_policy && (!by_chart || has_default);
    for (key, value) in recipe(import, section, "driver.")?.into_iter().filter(|_| is_used) {
        import.set(&format!("policy.driver.{key}"), value);
    }
    read_common(import, section, "driver.")
}

/// The fields that a pool's driver can have too.
fn recipe(import: &mut Import, spec: &mut Value, origin: &str) -> Result<Map<String, Value>> {
    let mut fields = Map::new();
    let mut put = |key: &str, value: Value| _ = fields.insert(key.into(), value);
    ensure!(
        !spec["version"].is_f64(),
        "put quotes round {origin}version, which YAML reads as a number"
    );
    match take(spec, "version").map(|version| text(&version)) {
        Some(digest) if digest.starts_with("sha256:") => {
            import.leave_out(format!("{origin}version"), "give a version, and not a digest")
        }
        Some(version) => put("version", version.into()),
        None => {}
    }
    let (folder, image) = NVIDIAS_IMAGES.rsplit_once('/').unwrap_or_default();
    let [folder, image] = [("repository", folder), ("image", image)]
        .map(|(name, usual)| take(spec, name).map_or(usual.into(), |value| text(&value)));
    if format!("{folder}/{image}") != NVIDIAS_IMAGES {
        put("repository", format!("{folder}/{image}").into());
    }
    take_switch(spec, "usePrecompiled")?.into_iter().for_each(|it| put("precompiled", it.into()));
    take(spec, "kernelModuleType").into_iter().for_each(|it| put("kernelModuleType", it));
    if take_switch(spec, "useOpenKernelModules")? == Some(true) {
        put("kernelModuleType", "open".into());
    }
    Ok(fields)
}

/// The fields that hold for all of gpuyard's drivers.
fn read_common(import: &mut Import, spec: &mut Value, origin: &str) -> Result<()> {
    import.rename(spec, &[("imagePullSecrets", "policy.driver.imagePullSecrets")]);
    shared::read_device(import, spec, "rdma.enabled", origin, "infiniband")?;
    let mut env = Map::new();
    for variable in take(spec, "env").iter().filter_map(Value::as_array).flatten() {
        let name = text(&variable["name"]);
        match variable.get("value") {
            Some(value) => _ = env.insert(name, text(value).into()),
            None => import.leave_out(format!("{origin}env {name}"), "only plain values carry over"),
        }
    }
    if !env.is_empty() {
        import.set("policy.driver.env", env);
    }
    // Both limits hold there, and 0 means none.
    let [parallel, unavailable] = ["maxParallelUpgrades", "maxUnavailable"]
        .map(|it| take(spec, &format!("upgradePolicy.{it}")));
    let limit = match (parallel.filter(|count| *count != 0), unavailable) {
        (Some(a), Some(b)) if b.is_u64() => Some(if a.as_u64() < b.as_u64() { a } else { b }),
        (Some(count), Some(_)) => {
            let setting = format!("{origin}upgradePolicy.maxUnavailable");
            import
                .leave_out(setting, "there is one limit, which is taken from maxParallelUpgrades");
            Some(count)
        }
        (a, b) => a.or(b),
    };
    limit.into_iter().for_each(|limit| import.set("policy.maxUnavailable", limit));
    Ok(())
}

/// An object that selects no nodes is for all of them. Each other one gives a pool.
pub(super) fn read_objects(import: &mut Import) -> Result<Vec<Value>> {
    let mut objects = std::mem::take(&mut import.pending.drivers);
    if import.pending.defers_to_drivers == Some(false) && !std::mem::take(&mut objects).is_empty() {
        import.leave_out("the NVIDIADriver objects".into(), "the operator is not set to use them");
    }
    if import.pending.defers_to_drivers == Some(true) && objects.is_empty() {
        import.leave_out(
            "the NVIDIADriver objects".into(),
            "they decide which nodes get a driver; import them along with this file",
        );
    }
    if !objects.is_empty() && import.get("policy.driver.enabled").is_none() {
        import.set("policy.driver.enabled", false);
    }
    // A pool must know what it would inherit.
    objects.sort_by_key(|it| !super::is_blank(&it["spec"]["nodeSelector"]));
    let mut pools = Vec::new();
    for mut object in objects {
        let name = text(&object["metadata"]["name"]);
        let title = format!("the NVIDIADriver {name}");
        let pool = read_object(import, object["spec"].take(), name, &title);
        pools.extend(pool.context(title)?);
    }
    Ok(pools)
}

fn read_object(
    import: &mut Import,
    mut spec: Value,
    name: String,
    title: &str,
) -> Result<Option<Value>> {
    let origin = format!("{title}: ");
    if take(&mut spec, "driverType").is_some_and(|it| it != "gpu") {
        import.leave_out(title.into(), "gpuyard installs no vGPU driver");
        return Ok(None);
    }
    take(&mut spec, "default");
    let mut driver = Map::from_iter([("enabled".into(), true.into())]);
    driver.extend(recipe(import, &mut spec, &origin)?);
    let Some(selector) = take(&mut spec, "nodeSelector") else {
        driver.into_iter().for_each(|(key, it)| import.set(&format!("policy.driver.{key}"), it));
        read_common(import, &mut spec, &origin)?;
        import.leave_the_rest(&spec, &origin);
        return Ok(None);
    };
    let selector = shared::labels(&selector);
    if selector.keys().any(|key| key.starts_with("nvidia.com/") && key != "nvidia.com/gpu.present")
    {
        import.leave_out(
            format!("{origin}nodeSelector"),
            "it is carried, but a node with no driver lacks most labels under nvidia.com; select on labels that it joins with",
        );
    }
    // The chart's own object stands for the section `driver`, which the policy has already.
    if name != "default" || driver.len() > 1 {
        let usual = [
            ("repository", json!(NVIDIAS_IMAGES)),
            ("precompiled", json!(false)),
            ("kernelModuleType", json!("auto")),
        ];
        for (key, value) in usual {
            if import.get(&format!("policy.driver.{key}")).is_some() {
                driver.entry(key).or_insert(value);
            }
        }
    }
    import.leave_the_rest(&spec, &origin);
    Ok(Some(json!({ "name": name, "nodeSelector": selector, "driver": driver })))
}
