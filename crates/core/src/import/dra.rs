//! The Helm values of NVIDIA's DRA driver.

use serde_json::Value;

use super::{Import, take};

/// Any of these marks such a document. Its other keys are found in the device plugin's chart too.
const MARKS: [&str; 6] = [
    "/gpuResourcesEnabledOverride",
    "/consumableShares",
    "/kubeletPlugin",
    "/nvidiaCDIHookPath",
    "/resources/gpus",
    "/resources/computeDomains",
];

pub(super) fn is_its(values: &Value) -> bool {
    MARKS.iter().any(|mark| values.pointer(mark).is_some())
}

pub(super) fn read(import: &mut Import, mut values: Value) {
    take(&mut values, "gpuResourcesEnabledOverride");
    import.set(
        "policy.dra",
        take(&mut values, "resources.gpus.enabled").is_none_or(|it| it != false),
    );
    // The agent finds the host's own driver, and a driver container's, by itself.
    if let Some(root) =
        take(&mut values, "nvidiaDriverRoot").filter(|it| it != "/" && it != "/run/nvidia/driver")
    {
        import.set("driverRoot", root);
    }
    if take(&mut values, "consumableShares").is_some_and(|it| it != "memory") {
        import.leave_out(
            "consumableShares".into(),
            "claims share a card by its memory, and one that names none gets all of it; or use policy.timeSlicing",
        );
    }
    // They are on unless they are turned off.
    if take(&mut values, "resources.computeDomains.enabled").is_none_or(|it| it != false) {
        import.leave_out(
            "resources.computeDomains".into(),
            "gpuyard has none; keep NVIDIA's chart for them, with resources.gpus.enabled false",
        );
    }
    take(&mut values, "resources.computeDomains");
    import.leave_the_rest(&values, "");
}
