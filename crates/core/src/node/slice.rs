//! The node's ResourceSlice, in the names of NVIDIA's DRA driver.

use serde_json::{Value, json};

use crate::{
    model::{
        device::{AdvertisedDevice, Offer},
        gpu::{DeviceRef, Gpu, Inventory},
        pci::PciCard,
        units::Mib,
        version::Version,
    },
    request::claim::{COMPUTE, MEMORY},
};

/// The most devices of one slice. A node has only one, since the allocator keeps no order between slices.
pub const MAX_DEVICES: usize = 128;
const STANDARD: &str = "resource.kubernetes.io";

/// What the cluster's scheduler can do with a device that several claims may share.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Shares {
    /// The feature gate is off.
    Off,
    /// It checks a request's Nth device against the slice's Nth (kubernetes#133705). That is right only
    /// for the first device, and crashes past the last.
    FirstDeviceOnly,
    On,
}

impl Shares {
    /// `minor` is that of the cluster's version.
    pub fn of_cluster(is_gate_on: bool, minor: u32) -> Self {
        match minor {
            _ if !is_gate_on => Self::Off,
            ..35 => Self::FirstDeviceOnly,
            _ => Self::On,
        }
    }
}

/// A card, a MIG instance, or a replica of either.
#[derive(Debug, Clone, PartialEq)]
pub struct SliceDevice<'a> {
    pub name: String,
    pub device: DeviceRef<'a>,
    pub replica: Option<u32>,
    pub takes_shares: bool,
}

impl<'a> SliceDevice<'a> {
    pub(super) fn new(gpu: &'a Gpu, planned: &AdvertisedDevice, takes_shares: bool) -> Self {
        let (mig, mut name) = (gpu.instance(planned.target()), format!("gpu-{}", gpu.minor));
        if let Some(mig) = mig {
            let profile = mig.profile.replace('.', "").replace('+', "-");
            name += &format!("-mig-{profile}-{}-{}", mig.gpu_instance, mig.compute_instance);
        }
        let replica = planned.id.split_once("::").and_then(|(_, number)| number.parse().ok());
        name.extend(replica.map(|number| format!("-replica-{number}")));
        let takes_shares = takes_shares && planned.kind() == Offer::Whole;
        Self { name, device: DeviceRef { gpu, mig }, replica, takes_shares }
    }

    fn memory(&self) -> Mib {
        self.device.mig.map_or(self.device.gpu.sellable(), |mig| mig.shape.memory)
    }

    fn describe(&self, inventory: &Inventory, bus: &[PciCard]) -> Value {
        let DeviceRef { gpu, mig } = self.device;
        let on_bus = bus.iter().find(|card| card.address == gpu.pci);
        let text = |text: Option<&str>| text.map(|text| json!({ "string": text }));
        let number = |number: Option<u32>| number.map(|number| json!({ "int": number }));
        let version = |version: Option<&Version>| {
            let [major, minor, patch] = [0, 1, 2].map(|at| version.map(|it| it.number(at)));
            Some(json!({ "version": format!("{}.{}.{}", major?, minor?, patch?) }))
        };
        let attributes = [
            ("type", text(Some(if mig.is_some() { "mig" } else { "gpu" }))),
            ("uuid", text(Some(mig.map_or(&gpu.uuid, |mig| &mig.uuid)))),
            ("parentUUID", text(mig.map(|_| &*gpu.uuid))),
            ("profile", text(mig.map(|mig| &*mig.profile))),
            ("index", number(Some(mig.map_or(gpu.index, |mig| mig.index)))),
            ("productName", text(Some(&gpu.name))),
            ("brand", text(Some(brand(gpu)))),
            ("architecture", text(Some(architecture(gpu)))),
            ("cudaComputeCapability", version(gpu.compute_capability.as_ref())),
            ("driverVersion", version(Some(&inventory.driver_version))),
            ("cudaDriverVersion", version(inventory.cuda_version.as_ref())),
            ("nvlinkGroup", number(nvlink_group(inventory, gpu))),
            (&format!("{STANDARD}/pciBusID"), text(Some(&gpu.pci))),
            (&format!("{STANDARD}/pcieRoot"), text(on_bus.and_then(|card| card.root.as_deref()))),
            (&format!("{STANDARD}/numaNode"), number(on_bus.and_then(|card| card.numa_node))),
        ];
        let attributes = attributes.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let mut device = json!({ "name": self.name, "attributes": Value::from_iter(attributes), "capacity": self.capacity() });
        if self.takes_shares {
            device["allowMultipleAllocations"] = true.into();
        }
        device
    }

    fn capacity(&self) -> Value {
        let DeviceRef { gpu, mig } = self.device;
        // A claim that names no memory has all of it, and so the card to itself.
        if self.takes_shares {
            let all = quantity(self.memory());
            return json!({
                MEMORY: { "value": all, "requestPolicy": { "default": all, "validRange": { "min": "1Mi", "max": all, "step": "1Mi" } } },
                COMPUTE: { "value": "100", "requestPolicy": { "default": "0", "validRange": { "min": "0", "max": "100", "step": "1" } } },
            });
        }
        let Some(shape) = mig.map(|mig| &mig.shape) else {
            return json!({ MEMORY: { "value": quantity(gpu.memory.unwrap_or_default()) } });
        };
        let engines = [
            ("multiprocessors", shape.multiprocessors),
            ("copyEngines", shape.copy_engines),
            ("decoders", shape.decoders),
            ("encoders", shape.encoders),
            ("jpegEngines", shape.jpeg_engines),
            ("ofaEngines", shape.ofa_engines),
        ];
        let all = engines.map(|(name, count)| (name, count.to_string())).into_iter();
        let all = all.chain([(MEMORY, quantity(shape.memory))]);
        all.map(|(name, value)| (name, json!({ "value": value }))).collect()
    }
}

/// The slice's `devices`. The allocator takes the first that fits, so the smallest come first, and those
/// that lie close follow each other. Replicas take turns, so that they spread over the cards.
pub(super) fn describe(
    mut devices: Vec<SliceDevice>,
    inventory: &Inventory,
    bus: &[PciCard],
    shares: Shares,
) -> Vec<Value> {
    devices.sort_by_key(|it| {
        let gpu = it.device.gpu;
        (it.replica, it.memory(), nvlink_group(inventory, gpu), &gpu.pci)
    });
    // No class selects it, and it has no room. So a request for a second share of the card ends here, and not past the end.
    let needs_stop = shares == Shares::FirstDeviceOnly && devices.iter().any(|it| it.takes_shares);
    let stop = needs_stop
        .then(|| json!({ "name": "end-of-slice", "attributes": { "type": { "string": "none" } } }));
    devices.iter().take(MAX_DEVICES).map(|it| it.describe(inventory, bus)).chain(stop).collect()
}

/// As the API server writes it, so that a stored slice equals the one that was sent.
fn quantity(Mib(mib): Mib) -> String {
    match mib {
        0 => "0".into(),
        _ if mib.is_multiple_of(1024) => format!("{}Gi", mib / 1024),
        _ => format!("{mib}Mi"),
    }
}

/// The lowest index of the cards that NVLinks lead to. Nothing for a card that has none.
fn nvlink_group(inventory: &Inventory, gpu: &Gpu) -> Option<u32> {
    inventory.nvlinked(gpu).iter().map(|peer| peer.index.min(gpu.index)).min()
}

fn brand(gpu: &Gpu) -> &'static str {
    const BRANDS: &str = "Tesla Nvidia NvidiaRTX GeForce GeForceRTX Quadro QuadroRTX Titan TitanRTX NVS Grid NvidiaVApps NvidiaVPC NvidiaVCS NvidiaVWS NvidiaCloudGaming";
    let is_its =
        |brand: &&str| gpu.brand.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(brand));
    BRANDS.split(' ').find(is_its).unwrap_or("Unknown")
}

fn architecture(gpu: &Gpu) -> &'static str {
    match gpu.compute_capability.as_ref().map_or((0, 0), |it| (it.number(0), it.number(1))) {
        (3, _) => "Kepler",
        (5, _) => "Maxwell",
        (6, _) => "Pascal",
        (7, 5) => "Turing",
        (7, _) => "Volta",
        (8, 9) => "Ada Lovelace",
        (8, _) => "Ampere",
        (9, _) => "Hopper",
        (10..=12, _) => "Blackwell",
        _ => "Unknown",
    }
}
