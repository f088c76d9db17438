//! The cards' handles, by UUID. NVML's own search by UUID asks card after card, and stops at one that hangs.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use nvml_wrapper::{Device, Nvml, error::NvmlError};

type Handle = Arc<Device<'static>>;

pub(crate) struct Handles {
    pub(crate) nvml: &'static Nvml,
    by_uuid: Mutex<HashMap<String, Handle>>,
}

impl Handles {
    /// NVML stays open for as long as the process lives.
    pub(crate) fn new(nvml: Nvml) -> Self {
        Self { nvml: Box::leak(Box::new(nvml)), by_uuid: Mutex::default() }
    }

    fn by_uuid(&self) -> MutexGuard<'_, HashMap<String, Handle>> {
        self.by_uuid.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn keep(&self, uuid: &str, device: Device<'static>) -> Handle {
        let handle = Arc::new(device);
        self.by_uuid().insert(uuid.into(), handle.clone());
        handle
    }

    /// The handle of a card that the inventory or [`Self::get_or_attach`] has met.
    pub(crate) fn get(&self, uuid: &str) -> Result<Handle, NvmlError> {
        self.by_uuid().get(uuid).cloned().ok_or(NvmlError::NotFound)
    }

    /// A search by PCI address touches no other card.
    pub(super) fn get_or_attach(&self, uuid: &str, address: &str) -> Result<Handle, NvmlError> {
        self.get(uuid).or_else(|_| {
            let device = self.nvml.device_by_pci_bus_id(address)?;
            (device.uuid()? == uuid).then(|| self.keep(uuid, device)).ok_or(NvmlError::NotFound)
        })
    }
}
