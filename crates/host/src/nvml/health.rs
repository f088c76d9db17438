//! Asks NVML how a card is, and waits for its Xids.

use gpuyard_core::health::vitals::{Counts, Reading, Vitals};
use nvml_wrapper::{
    Device, EventSet, Nvml,
    bitmasks::{device::ThrottleReasons, event::EventTypes},
    enum_wrappers::device::{EccCounter, MemoryError},
    enums::event::XidError,
    error::NvmlError,
};
use nvml_wrapper_sys::bindings::field_id::{
    NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, NVML_FI_DEV_RETIRED_DBE, NVML_FI_DEV_RETIRED_PENDING,
    NVML_FI_DEV_RETIRED_SBE,
};

use super::{Handles, address, live_nvlinks, raw};

/// The software power cap is not among them: a busy card always runs into it.
const SLOWDOWNS: [(ThrottleReasons, &str); 3] = [
    (ThrottleReasons::HW_THERMAL_SLOWDOWN.union(ThrottleReasons::SW_THERMAL_SLOWDOWN), "heat"),
    (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, "the machine's power brake"),
    (ThrottleReasons::HW_SLOWDOWN, "its hardware, for heat or power"),
];
const XID_WAIT_MILLIS: u32 = 10_000;
const MAX_XIDS: usize = 256;

pub(crate) fn reading(handles: &Handles, uuid: &str, address: &str) -> Reading {
    match handles.get_or_attach(uuid, address).and_then(|device| vitals(&device)) {
        Ok(vitals) => Reading::Vitals(vitals),
        Err(NvmlError::GpuLost) => Reading::Lost,
        Err(NvmlError::ResetRequired) => {
            Reading::Vitals(Vitals { recovery_action: 1, ..Vitals::default() })
        }
        Err(error) => Reading::Unreadable(error.to_string()),
    }
}

/// Any other error only means that this card does not report this.
fn unless_gone<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => Err(error),
        result => Ok(result.ok()),
    }
}

fn vitals(device: &Device) -> Result<Vitals, NvmlError> {
    device.uuid()?;
    let errors = |counter| {
        let count = |kind| {
            unless_gone(device.total_ecc_errors(kind, counter)).map(Option::unwrap_or_default)
        };
        Ok::<_, NvmlError>(Counts {
            correctable: count(MemoryError::Corrected)?,
            uncorrectable: count(MemoryError::Uncorrected)?,
        })
    };
    let [correctable, uncorrectable, pending_pages, recovery_action] = raw::fields(
        device,
        [
            NVML_FI_DEV_RETIRED_SBE,
            NVML_FI_DEV_RETIRED_DBE,
            NVML_FI_DEV_RETIRED_PENDING,
            NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
        ],
    )
    .map(Option::unwrap_or_default);
    let rows = raw::remapped_rows(device);
    let remap_error =
        matches!(rows, Err(NvmlError::Unknown | NvmlError::CorruptedInfoROM | NvmlError::Timeout))
            .then(|| rows.as_ref().err().map(ToString::to_string))
            .flatten();
    let [single, double, pending_rows, failed] =
        unless_gone(rows)?.unwrap_or_default().map(u64::from);
    let reasons = unless_gone(device.current_throttle_reasons())?.unwrap_or(ThrottleReasons::NONE);
    let slowdown = SLOWDOWNS.iter().find(|(mask, _)| reasons.intersects(*mask));
    Ok(Vitals {
        recent: errors(EccCounter::Volatile)?,
        lifetime: errors(EccCounter::Aggregate)?,
        retired_pages: Counts { correctable, uncorrectable },
        remapped_rows: Counts { correctable: single, uncorrectable: double },
        is_repair_pending: pending_pages != 0 || pending_rows != 0,
        has_remap_failed: failed != 0,
        remap_error,
        recovery_action,
        fabric: raw::fabric_readiness(device),
        slowdown: slowdown.map(|(_, reason)| (*reason).into()),
        nvlinks: live_nvlinks(device).count() as u32,
    })
}

/// A subscription to every readable card's Xids.
pub(crate) struct Xids<'a> {
    set: EventSet<'a>,
    /// Kept from the start, since a card that has gone cannot be asked for its address.
    cards: Vec<(usize, String)>,
}

impl<'a> Xids<'a> {
    pub(crate) fn subscribe(nvml: &'a Nvml) -> Result<Self, NvmlError> {
        let (mut set, mut cards) = (nvml.create_event_set()?, Vec::new());
        for device in (0..nvml.device_count()?).filter_map(|index| nvml.device_by_index(index).ok())
        {
            if let (Ok(kinds), Ok(pci)) = (device.supported_event_types(), device.pci_info())
                && kinds.contains(EventTypes::CRITICAL_XID_ERROR)
            {
                set = device
                    .register_events(EventTypes::CRITICAL_XID_ERROR, set)
                    .map_err(|failure| failure.error)?;
                cards.push((raw::identity(&device), address(&pci)));
            }
        }
        Ok(Self { set, cards })
    }

    /// Addresses and codes, without repeats. None after a quiet while.
    pub(crate) fn wait(&self) -> Result<Vec<(String, u32)>, NvmlError> {
        let mut xids = Vec::new();
        for at in 0..MAX_XIDS {
            let event = match self.set.wait(if at == 0 { XID_WAIT_MILLIS } else { 0 }) {
                Err(error) if at > 0 || matches!(error, NvmlError::Timeout) => break,
                event => event?,
            };
            let card = self.cards.iter().find(|(card, _)| *card == raw::identity(&event.device));
            if let (Some((_, address)), Some(XidError::Value(code))) = (card, event.event_data) {
                xids.extend(Some((address.clone(), code as u32)).filter(|xid| !xids.contains(xid)));
            }
        }
        Ok(xids)
    }
}
