//! The node's ResourceSlice, in the names of NVIDIA's DRA driver.

use std::cmp::Reverse;

use serde_json::{Value, json};

use crate::{
    model::{
        device::{AdvertisedDevice, Offer},
        gpu::{DeviceRef, Gpu, Inventory},
        mig::{MEDIA, Partition, Profile, Slices},
        pci::PciCard,
        units::Mib,
        version::Version,
    },
    node::status::OnDemand,
    request::claim::{COMPUTE, MEMORY},
};

/// The most devices of one slice. All that exist go in one, since the allocator keeps no order between slices.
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

/// Where the cluster wants the counters by which it keeps the partitions of one card apart.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Counters {
    /// The feature gate is off.
    #[default]
    Off,
    WithDevices,
    InOwnSlice,
}

impl Counters {
    pub fn of_cluster(is_gate_on: bool, minor: u32) -> Self {
        match minor {
            _ if !is_gate_on => Self::Off,
            ..35 => Self::WithDevices,
            _ => Self::InOwnSlice,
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
    /// The instance that is made when a claim for it is prepared.
    pub partition: Option<Partition>,
    /// Whether its card makes instances on demand.
    pub is_partitionable: bool,
}

impl<'a> SliceDevice<'a> {
    pub(super) fn new(gpu: &'a Gpu, planned: &AdvertisedDevice, takes_shares: bool) -> Self {
        let (mig, mut name) = (gpu.instance(planned.target()), format!("gpu-{}", gpu.minor));
        if let Some(mig) = mig {
            let profile = spelling(&mig.profile);
            name += &format!("-mig-{profile}-{}-{}", mig.gpu_instance, mig.compute_instance);
        }
        let replica = planned.id.split_once("::").and_then(|(_, number)| number.parse().ok());
        name.extend(replica.map(|number| format!("-replica-{number}")));
        let takes_shares = takes_shares && planned.kind() == Offer::Whole;
        Self {
            name,
            device: DeviceRef { gpu, mig },
            replica,
            takes_shares,
            partition: None,
            is_partitionable: false,
        }
    }

    /// The card whole if it may be, and each instance that can be made on it.
    pub(super) fn on_demand(gpu: &'a Gpu, card: &OnDemand) -> Vec<Self> {
        let whole = Self {
            is_partitionable: true,
            ..Self::new(gpu, &AdvertisedDevice::whole(&gpu.uuid), false)
        };
        let slices = Slices {
            profiles: card.profiles.clone().into(),
            taken: Partition::union(card.foreign.clone()),
        };
        let mut all = Vec::from_iter(
            card.profiles
                .iter()
                .flat_map(|profile| slices.free(profile).map(|it| (profile.id, it))),
        );
        all.sort_by_key(|(_, it)| {
            (it.size, it.profile, Reverse((slices.room_beside(it), it.start)))
        });
        let instances = all.into_iter().map(|(id, it)| Self {
            name: format!(
                "{}-mig-{}-{id}-{}",
                whole.name,
                spelling(&it.profile.to_string()),
                it.start
            ),
            partition: Some(it),
            ..whole.clone()
        });
        instances.chain(card.may_be_whole.then(|| whole.clone())).collect()
    }

    fn memory(&self) -> Mib {
        let instance =
            self.device.mig.map(|mig| mig.shape.memory).or(self.partition.map(|it| it.memory));
        instance.unwrap_or(self.device.gpu.sellable())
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
        let profile =
            mig.map(|mig| mig.profile.clone()).or(self.partition.map(|it| it.profile.to_string()));
        let attributes = [
            ("type", text(Some(if profile.is_some() { "mig" } else { "gpu" }))),
            (
                "uuid",
                text(Some(mig.map_or(&gpu.uuid, |mig| &mig.uuid)))
                    .filter(|_| self.partition.is_none()),
            ),
            ("parentUUID", text(profile.as_ref().map(|_| &*gpu.uuid))),
            ("profile", text(profile.as_deref())),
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
        if self.is_partitionable {
            let (name, counters) = counter_set(gpu, self.partition.map(|it| it.mask()));
            device["consumesCounters"] = json!([{ "counterSet": name, "counters": counters }]);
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
            return json!({ MEMORY: { "value": quantity(self.partition.map(|it| it.memory).or(gpu.memory).unwrap_or_default()) } });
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

/// What each of the node's slices has of devices and counters. A card that makes instances gets a slice of its own.
///
/// The allocator takes the first device that fits, so the smallest come first, and those that lie close follow
/// each other. Replicas take turns, so that they spread over the cards.
pub(super) fn describe(
    devices: Vec<SliceDevice>,
    inventory: &Inventory,
    bus: &[PciCard],
    shares: Shares,
    counters: Counters,
) -> Vec<Value> {
    let (partitionable, mut devices): (Vec<_>, Vec<_>) =
        devices.into_iter().partition(|it| it.is_partitionable);
    devices.sort_by_key(|it| {
        let gpu = it.device.gpu;
        (it.replica, it.memory(), nvlink_group(inventory, gpu), &gpu.pci)
    });
    // No class selects it, and it has no room. So a request for a second share of the card ends here, and not past the end.
    let needs_stop = shares == Shares::FirstDeviceOnly && devices.iter().any(|it| it.takes_shares);
    let stop = needs_stop
        .then(|| json!({ "name": "end-of-slice", "attributes": { "type": { "string": "none" } } }));
    let list = |devices: &[SliceDevice]| {
        Vec::from_iter(devices.iter().take(MAX_DEVICES).map(|it| it.describe(inventory, bus)))
    };
    let existing = Vec::from_iter(list(&devices).into_iter().chain(stop));
    let mut slices = Vec::from_iter((!existing.is_empty()).then(|| json!({ "devices": existing })));
    for own in partitionable.chunk_by(|a, b| a.device.gpu.uuid == b.device.gpu.uuid) {
        let (name, all) = counter_set(own[0].device.gpu, None);
        let sets = json!([{ "name": name, "counters": all }]);
        match counters {
            Counters::InOwnSlice => {
                slices.extend([json!({ "sharedCounters": sets }), json!({ "devices": list(own) })])
            }
            _ => slices.push(json!({ "sharedCounters": sets, "devices": list(own) })),
        }
    }
    slices
}

/// The name of the card's set, and a counter for each bit of the mask. With none, it gives all.
fn counter_set(gpu: &Gpu, mask: Option<u32>) -> (String, Value) {
    let mask = mask
        .unwrap_or_else(|| Partition::union(gpu.mig.profiles.iter().flat_map(Profile::partitions)));
    let name = |bit: u32| {
        if 1 << bit == MEDIA { "media-engines".into() } else { format!("memory-slice-{bit}") }
    };
    let counters = (0..u32::BITS)
        .filter(|bit| mask >> bit & 1 == 1)
        .map(|bit| (name(bit), json!({ "value": "1" })));
    (format!("gpu-{}-counter-set", gpu.minor), counters.collect())
}

/// A profile, as a device's name can have it.
fn spelling(profile: &str) -> String {
    profile.replace('.', "").replace('+', "-")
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
