//! A cap on a container's memory outside Kubernetes.

use std::collections::BTreeMap;

use gpuyard_hook::CAP_VARIABLES;

use crate::{
    model::{
        cause::{self, Finding},
        gpu::DeviceRef,
        id::Uuid,
        units::Mib,
    },
    request::{Memory, quantity},
};

const MEMORY: &str = CAP_VARIABLES[0];
const MILLI: &str = CAP_VARIABLES[1];

/// The cap on the memory of each card.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cap(Memory);

impl Cap {
    pub fn from_env(env: &BTreeMap<&str, &str>) -> Result<Option<Self>, Finding> {
        Ok(memory(env)?.map(Self))
    }

    /// The UUID and the MiB of each granted card.
    pub fn on(self, granted: &[DeviceRef<'_>]) -> Result<Vec<(Uuid, Mib)>, Finding> {
        if granted.iter().any(|device| device.mig.is_some()) {
            return Err(cause::BAD_NVIDIA_VARIABLE.found(format!(
                "{MEMORY} and {MILLI} cannot cap a MIG instance, which has its own size"
            )));
        }
        let cap = |device: &DeviceRef<'_>| {
            (device.gpu.uuid.clone(), self.0.on_card_of(device.gpu.sellable()))
        };
        Ok(granted.iter().map(cap).collect())
    }
}

fn memory(env: &BTreeMap<&str, &str>) -> Result<Option<Memory>, Finding> {
    let value = |name| env.get(name).map(|text| text.trim()).filter(|text| !text.is_empty());
    let bad = |name: &str, text: &str, wanted: &str| {
        cause::BAD_NVIDIA_VARIABLE.found(format!("{name} is {text:?}, and not {wanted}"))
    };
    match (value(MEMORY), value(MILLI)) {
        (None, None) => Ok(None),
        (Some(text), None) => mib(text)
            .map(|mib| Some(Memory::Mib(mib)))
            .ok_or_else(|| bad(MEMORY, text, "a size such as 3072 (MiB) or 3g")),
        (None, Some(text)) => match text.parse() {
            Ok(milli @ 1..=1000) => Ok(Some(Memory::Milli(milli))),
            _ => Err(bad(MILLI, text, "1 to 1000 thousandths of a card")),
        },
        _ => Err(cause::BAD_NVIDIA_VARIABLE.found(format!("{MEMORY} and {MILLI} are both set"))),
    }
}

/// As in Docker's `--memory`, every unit is binary.
fn mib(text: &str) -> Option<u64> {
    let text = text.to_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let scale = match unit {
        "" | "m" | "mi" | "mb" | "mib" => 1,
        "g" | "gi" | "gb" | "gib" => 1024,
        _ => return None,
    };
    Some(quantity::milli(number)?.checked_mul(scale)? / 1000)
        .filter(|mib| (1..1 << 24).contains(mib))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_read_as_people_write_it() {
        for text in ["1536", "1536m", "1.5Gi", "1.5 GB", "1536MiB"] {
            assert_eq!(mib(text), Some(1536), "{text}");
        }
    }
}
