//! The Helm values of HAMi's chart.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Import, plugin::mig_strategy, shared, take, text, yaml};

pub(super) fn read(import: &mut Import, mut values: Value) -> Result<()> {
    let strategy = take(&mut values, "devicePlugin.migStrategy").unwrap_or("none".into());
    import.set("policy.migStrategy", mig_strategy(&strategy)?);
    // The chart has this label by default. Helm adds the user's to it, and takes out one that is null.
    let mut selector = json!({ "gpu": "on" });
    for key in ["nvidianodeSelector", "nvidiaNodeSelector"] {
        if let Some(labels) =
            values["devicePlugin"].as_object_mut().and_then(|it| it.shift_remove(key))
        {
            yaml::merge(&mut selector, labels);
        }
    }
    shared::select(import, "agent.nodeSelector", &selector);
    shared::set_driver_root(import, take(&mut values, "devicePlugin.nvidiaDriverRoot"));
    if let Some(path) = take(&mut values, "devicePlugin.pluginPath").map(|it| text(&it)) {
        import.set("kubeletDir", path.trim_end_matches('/').trim_end_matches("/device-plugins"));
    }
    if let Some(name) = take(&mut values, "schedulerName").filter(|it| it != "hami-scheduler") {
        import.set("policy.scheduling.replaces", json!(["volcano", name]));
    }
    shared::read_devices(import, &mut values["devicePlugin"], "devicePlugin.")?;
    import.leave_the_rest(&values, "");
    Ok(())
}
