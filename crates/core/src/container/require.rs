//! `NVIDIA_REQUIRE_*`: what an image demands of the machine.

use std::cmp::Ordering;

use crate::model::{
    cause::{self, Finding},
    gpu::{DeviceRef, Gpu, Inventory},
    version::Version,
};

/// A space in the expression means or, and a comma and. It must hold on each of the devices.
pub fn check(
    name: &str,
    expression: &str,
    inventory: &Inventory,
    devices: &[DeviceRef<'_>],
) -> Result<(), Finding> {
    let gpus: Vec<_> = devices.iter().map(|device| Some(device.gpu)).collect();
    let Some(first) = expression.split_whitespace().next() else { return Ok(()) };
    for &gpu in if gpus.is_empty() { &[None][..] } else { &gpus } {
        let mut is_met = false;
        for alternative in expression.split_whitespace() {
            let mut terms = alternative.split(',').filter(|term| !term.is_empty());
            is_met = terms.try_fold(true, |all, term| {
                let unreadable = || cause::BAD_NVIDIA_VARIABLE.found(format!("{name} has {term:?}, which is no condition such as cuda>=12.4, driver<571, arch>=7.5 or brand=tesla"));
                holds(term, inventory, gpu).map(|holds| all && holds).ok_or_else(unreadable)
            })?;
            if is_met {
                break;
            }
        }
        if !is_met {
            let shown = |version: &Option<Version>| {
                version.as_ref().map_or("unknown".into(), Version::to_string)
            };
            let card = gpu.map(|gpu| {
                format!(" and a {} (arch {})", gpu.name, shown(&gpu.compute_capability))
            });
            return Err(cause::CUDA_TOO_NEW_FOR_DRIVER.found(format!(
                "the image's {name} asks for {first}, but this host has driver {} (CUDA {}){}",
                inventory.driver_version,
                shown(&inventory.cuda_version),
                card.unwrap_or_default()
            )));
        }
    }
    Ok(())
}

/// Nothing for a term that cannot be read. What the machine does not tell counts as met.
fn holds(term: &str, inventory: &Inventory, gpu: Option<&Gpu>) -> Option<bool> {
    let is_operator = |c: char| "<>=!".contains(c);
    let (subject, rest) = term.split_at(term.find(is_operator)?);
    let (operator, value) = rest.split_at(rest.find(|c| !is_operator(c))?);
    let accepts: fn(Ordering) -> bool = match operator {
        "=" | "==" => Ordering::is_eq,
        "!=" => Ordering::is_ne,
        "<" => Ordering::is_lt,
        "<=" => Ordering::is_le,
        ">" => Ordering::is_gt,
        ">=" => Ordering::is_ge,
        _ => return None,
    };
    let actual = match subject.to_lowercase().as_str() {
        "cuda" => inventory.cuda_version.as_ref(),
        "driver" => Some(&inventory.driver_version),
        "arch" => gpu.and_then(|gpu| gpu.compute_capability.as_ref()),
        "brand" => {
            return Some(gpu.is_none_or(|gpu| {
                accepts(gpu.brand.as_deref().unwrap_or("unknown").cmp(&value.to_lowercase()))
            }));
        }
        _ => return None,
    };
    let wanted = Version::parse(value)?;
    Some(actual.is_none_or(|actual| accepts(actual.compare(&wanted))))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::{inventory, seeded};

    /// The cause of a refusal on an H100 with driver 550.163.01 and CUDA 12.4.
    fn cause_of(expression: &str) -> Option<String> {
        let inventory = inventory(1);
        check("X", expression, &inventory, &Vec::from_iter(inventory.devices()))
            .err()
            .map(|finding| finding.cause)
    }

    #[test]
    fn a_space_is_or_and_a_comma_is_and() {
        for met in [
            "",
            "cuda>=12.4",
            "cuda>=13 brand=tesla,driver>=550 brand=NVIDIA,driver>=550,driver<551",
            "arch=9",
        ] {
            assert_eq!(cause_of(met), None, "{met}");
        }
        for unmet in ["cuda>=12.10", "cuda>=12,arch<9.0", "driver<550 brand!=nvidia"] {
            assert_eq!(cause_of(unmet).unwrap(), "cuda-too-new-for-driver", "{unmet}");
        }
        for unreadable in ["cuda", "cuda>=", "cuda=>12", "kernel>=5", "cuda>=new"] {
            assert_eq!(cause_of(unreadable).unwrap(), "bad-nvidia-variable", "{unreadable}");
        }
    }

    proptest! {
           #![proptest_config(seeded())]
           #[test]
           fn a_met_alternative_decides_whatever_follows(rest in "[a-z<>=!,. 0-9é]{0,30}") {
               prop_assert_eq!(cause_of(&format!("cuda>=1 {rest}")), None);
               let joined = format!("cuda>=99,{}", rest.replace(' ', ""));
    prop_assert!(cause_of(&joined).is_some());
           }
       }
}
