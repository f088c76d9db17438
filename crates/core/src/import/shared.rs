//! The settings that several of the charts have.

use anyhow::Result;
use serde_json::{Map, Value};

use super::{Import, take, take_switch, text};

pub(super) fn read_devices(import: &mut Import, values: &mut Value, origin: &str) -> Result<()> {
    read_device(import, values, "mofedEnabled", origin, "infiniband")?;
    read_device(import, values, "gdrcopyEnabled", origin, "gdrcopy")
}

pub(super) fn read_device(
    import: &mut Import,
    spec: &mut Value,
    switch: &str,
    origin: &str,
    device: &str,
) -> Result<()> {
    match take_switch(spec, switch)? {
        Some(true) => {
            import.add_device(device);
            import.leave_out(
                format!("{origin}{switch}"),
                "pods get the devices, but gpuyard loads no module for them",
            );
        }
        Some(false) => _ = take(spec, switch.trim_end_matches(".enabled")),
        None => {}
    }
    Ok(())
}

/// The agent finds the host's own driver, and a driver container's, by itself.
pub(super) fn set_driver_root(import: &mut Import, root: Option<Value>) {
    if let Some(root) = root.filter(|root| root != "/" && root != crate::driver::installer::ROOT) {
        import.set("driverRoot", text(&root));
    }
}

/// A label's value must be text, whatever YAML has made of it.
pub(super) fn labels(all: &Value) -> Map<String, Value> {
    let all = all.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    all.map(|(key, value)| (key.clone(), text(value).into())).collect()
}

pub(super) fn select(import: &mut Import, path: &str, all: &Value) {
    Some(labels(all)).filter(|all| !all.is_empty()).into_iter().for_each(|it| import.set(path, it));
}
