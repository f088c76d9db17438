//! Why the kernel module is not loaded, by the machine and its logs.

use super::explain::explain;
use crate::{
    driver::module::obstacle,
    model::{
        cause::{self, Cause, Finding},
        pci::PciCard,
        version::Version,
    },
};

/// What the machine shows of its kernel.
#[derive(Debug, Clone, Default)]
pub struct Kernel {
    pub release: String,
    /// Whether it has an `nvidia` module on disk. Absent where its modules cannot be listed.
    pub has_module: Option<bool>,
    pub has_headers: bool,
    /// Whether DKMS has the driver's source.
    pub has_source: bool,
    /// The first error of a build for this kernel that has failed.
    pub build_error: Option<String>,
    pub is_secure_boot: bool,
    /// This boot's lines on NVIDIA's cards.
    pub log: String,
}

/// The first cause that the kernel's log settles, among those that `is_meant`.
pub fn logged(log: &str, is_meant: impl Fn(&Cause) -> bool) -> Option<Finding> {
    let settled = |text: &str| {
        let explanation = Some(explain(text)).filter(|explanation| explanation.decided)?;
        explanation
            .causes
            .iter()
            .filter_map(|suspect| cause::by_id(suspect.id))
            .find(|cause| is_meant(cause))
    };
    let cause = settled(log)?;
    let line = log.lines().find(|line| settled(line).is_some_and(|own| own.id == cause.id));
    Some(cause.found(line.unwrap_or("the log says so").replace(r"\x0a", " ")))
}

/// Why no `nvidia` module is loaded. `installed` has the versions whose libraries are on disk.
pub fn absent(cards: &[PciCard], installed: &[Version], kernel: &Kernel) -> Finding {
    let Some(card) = cards.first() else {
        return cause::NO_GPU.found("the PCI bus has no NVIDIA card");
    };
    let has_no_driver =
        installed.is_empty() && !kernel.has_source && kernel.has_module != Some(true);
    // Its packages put nouveau out of the way themselves, and until then that is the only driver.
    if has_no_driver {
        let holder =
            card.driver.as_ref().map(|name| format!("; {name} holds it until one is installed"));
        let evidence = format!(
            "there is an NVIDIA card at {}, but no NVIDIA driver{}",
            card.address,
            holder.unwrap_or_default()
        );
        return cause::DRIVER_NOT_INSTALLED.found(evidence);
    }
    if let Some(finding) = cards.iter().find_map(|card| obstacle(card, installed.first(), None)) {
        return finding;
    }
    let (release, driver) = (
        &kernel.release,
        installed.first().map_or("a driver".into(), |version| format!("driver {version}")),
    );
    let is_about_loading = |cause: &Cause| {
        cause.area == cause::DRIVER_NOT_INSTALLED.area
            && cause.id != cause::DRIVER_LIBRARY_MISMATCH.id
    };
    match kernel.has_module {
        Some(false) if kernel.has_source && !kernel.has_headers => cause::KERNEL_HEADERS_UNAVAILABLE
            .found(format!("{driver} is installed, but kernel {release} has neither its module nor the headers to build it")),
        Some(false) if let Some(error) = &kernel.build_error => cause::KERNEL_MODULE_BUILD_FAILED.found(format!("{driver} does not compile for kernel {release}: {error}")),
        Some(false) => cause::KERNEL_UPGRADED_MODULE_MISSING.found(format!("{driver} is installed, but has no module for kernel {release}")),
        _ if let Some(finding) = logged(&kernel.log, is_about_loading) => finding,
        _ if kernel.is_secure_boot => cause::SECURE_BOOT_UNSIGNED_MODULE
            .found(format!("{driver} is installed, its module is not loaded, and Secure Boot is on")),
        _ => cause::KERNEL_UPGRADED_MODULE_MISSING.found(format!("{driver} is installed, but its kernel module is not loaded")),
    }
}

/// Finds the cause from what the kubelet says of the driver's container, which ends with its last output.
pub fn container_failure(text: &str) -> Finding {
    const SHOWN_CHARS: usize = 300;
    let end: String = text.chars().skip(text.chars().count().saturating_sub(SHOWN_CHARS)).collect();
    let mut finding =
        cause::DRIVER_CONTAINER_FAILED.found(format!("the driver's container has failed: {end}"));
    let explanation = explain(text);
    if let Some(suspect) = explanation.causes.first().filter(|_| explanation.decided) {
        finding.evidence += &format!(" ({})", suspect.id);
        finding.fix = format!("{}; or {}", suspect.fix, finding.fix);
    }
    finding
}
