//! The Helm values of NVIDIA's DRA driver.

use anyhow::Result;
use serde_json::Value;

use super::{Import, shared, take, take_switch};

pub(super) fn read(import: &mut Import, mut values: Value) -> Result<()> {
    take(&mut values, "gpuResourcesEnabledOverride");
    import.set("policy.dra", take_switch(&mut values, "resources.gpus.enabled")?.unwrap_or(true));
    shared::set_driver_root(import, take(&mut values, "nvidiaDriverRoot"));
    if take(&mut values, "consumableShares").is_some_and(|it| it != "memory") {
        import.leave_out(
            "consumableShares".into(),
            "claims share a card by its memory, and one that names none gets all of it; or use policy.timeSlicing",
        );
    }
    // They are on unless they are turned off.
    if take_switch(&mut values, "resources.computeDomains.enabled")?.unwrap_or(true) {
        import.leave_out(
            "resources.computeDomains".into(),
            "gpuyard has none; keep NVIDIA's chart for them, with resources.gpus.enabled false",
        );
    }
    take(&mut values, "resources.computeDomains");
    import.leave_the_rest(&values, "");
    Ok(())
}
