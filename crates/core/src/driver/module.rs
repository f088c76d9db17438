//! Which kernel module can drive which card.

use crate::model::{
    cause::{self, Finding},
    pci::PciCard,
    version::Version,
};

// PCI product ids rise with the generations.
const FIRST_MAXWELL: u32 = 0x1340;
const FIRST_TURING: u32 = 0x1e00;
const FIRST_BLACKWELL: u32 = 0x2900;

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
