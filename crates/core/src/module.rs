//! Why the kernel module does not drive the cards.

use crate::{
    cause::{self, Cause, Finding},
    explain::explain,
    pci::PciCard,
    version::Version,
};

// PCI product ids rise with the generations.
const FIRST_MAXWELL: u32 = 0x1340;
const FIRST_TURING: u32 = 0x1e00;
const FIRST_BLACKWELL: u32 = 0x2900;

/// What the machine shows of its kernel.
#[derive(Debug, Clone, Default)]
pub struct Kernel {
    pub release: String,
    /// Whether it has an `nvidia` module on disk. Absent where its modules cannot be listed.
    pub has_module: Option<bool>,
    pub has_headers: bool,
    /// Whether DKMS has the driver's source.
    pub has_source: bool,
    pub is_secure_boot: bool,
    /// This boot's lines on NVIDIA's cards.
    pub log: String,
}

/// The flavour that suits all the cards, as packages name it.
pub fn flavour(cards: &[PciCard]) -> &'static str {
    if cards.iter().all(|card| card.product >= FIRST_TURING) { "open" } else { "latest" }
}

/// The last branch that drives the card, unless current ones do.
pub fn last_branch(card: &PciCard) -> Option<u32> {
    match card.product {
        1..FIRST_MAXWELL => Some(470),
        FIRST_MAXWELL..FIRST_TURING => Some(580),
        _ => None,
    }
}

/// Why a driver of that version cannot have this card.
pub fn obstacle(
    card: &PciCard,
    version: Option<&Version>,
    is_open: Option<bool>,
) -> Option<Finding> {
    let (address, driver) = (&card.address, card.driver.as_deref().unwrap_or_default());
    let holds = format!("{driver} holds the card at {address}");
    Some(match (version.zip(last_branch(card)), is_open) {
        _ if driver == "nouveau" => cause::NOUVEAU_HOLDS_GPU.found(holds),
        _ if driver.to_lowercase().starts_with("nova") => cause::NOVA_HOLDS_GPU.found(holds),
        _ if card.is_silent => cause::GPU_FALLEN_OFF_BUS.found(format!("the card at {address} does not answer on the PCI bus")),
        (Some((version, last)), _) if version.number(0) > last => cause::GPU_DROPPED_BY_DRIVER_BRANCH
            .found(format!("the card at {address} is supported up to branch {last}, and the driver is {version}")),
        (Some(_), Some(true)) => cause::OPEN_MODULE_ON_PRE_TURING_GPU
            .found(format!("the module is the open one, and the card at {address} is older than Turing")),
        (_, Some(false)) if card.product >= FIRST_BLACKWELL => cause::GPU_NEEDS_OPEN_MODULE
            .found(format!("the module is the proprietary one, and the card at {address} is Blackwell or later")),
        _ => return None,
    })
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
        Some(false) => cause::KERNEL_UPGRADED_MODULE_MISSING.found(format!("{driver} is installed, but has no module for kernel {release}")),
        _ if let Some(finding) = logged(&kernel.log, is_about_loading) => finding,
        _ if kernel.is_secure_boot => cause::SECURE_BOOT_UNSIGNED_MODULE
            .found(format!("{driver} is installed, its module is not loaded, and Secure Boot is on")),
        _ => cause::KERNEL_UPGRADED_MODULE_MISSING.found(format!("{driver} is installed, but its kernel module is not loaded")),
    }
}
