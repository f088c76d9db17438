//! Asks NVML for the inventory. The product runs this only in the worker process.

use std::{path::Path, sync::Arc};

use gpuyard_core::model::{
    cause::{self, Finding},
    gpu::{ComputeMode, Gpu, Inventory, Link, MigInstance, MigShape, PciePath},
    units::Mib,
    version::Version,
};
use nvml_wrapper::{
    Device, NvLink, Nvml,
    enum_wrappers::device::{ComputeMode as NvmlComputeMode, TopologyLevel},
    error::NvmlError,
    struct_wrappers::device::PciInfo,
};

mod handles;
pub(crate) mod health;
pub(crate) mod meter;
pub mod mig;
pub mod raw;
pub mod usage;

pub(crate) use self::handles::Handles;

pub const MAX_NVLINKS: u32 = 36;

pub(crate) fn open(library: &Path) -> Result<Nvml, Finding> {
    Nvml::builder().lib_path(library.as_os_str()).init().map_err(|error| match error {
        NvmlError::LibRmVersionMismatch => {
            cause::DRIVER_LIBRARY_MISMATCH.found("NVML's version is not the kernel module's")
        }
        error => failed("start", &error),
    })
}

pub(crate) fn failed(action: &str, error: &NvmlError) -> Finding {
    cause::NVML_FAILED.found(format!("NVML cannot {action}: {error}"))
}

/// `hung` has the indexes of cards that must not be touched.
pub(crate) fn inventory(
    handles: &Handles,
    with_links: bool,
    hung: &[u32],
) -> Result<Inventory, Finding> {
    let nvml = handles.nvml;
    let version =
        nvml.sys_driver_version().map_err(|error| failed("tell the driver's version", &error))?;
    let driver_version = Version::parse(&version).ok_or_else(|| {
        cause::NVML_FAILED.found(format!("NVML gives {version:?} as the driver's version"))
    })?;
    let cuda = nvml.sys_cuda_driver_version().ok().map(i32::unsigned_abs);

    let (mut cards, mut unreadable) = (Vec::new(), Vec::new());
    let count = nvml.device_count().map_err(|error| failed("count the GPUs", &error))?;
    for index in (0..count).filter(|index| !hung.contains(index)) {
        // One bad card must not hide its neighbours.
        match nvml.device_by_index(index).and_then(|device| Ok((gpu(index, &device)?, device))) {
            Ok((gpu, device)) => {
                let device = handles.keep(&gpu.uuid, device);
                cards.push((gpu, device));
            }
            Err(error) => unreadable.push(format!("NVML cannot read GPU {index}: {error}")),
        }
    }
    if cards.is_empty() && hung.is_empty() {
        return Err(cause::GPU_HARDWARE_INIT_FAILURE
            .found(unreadable.first().map_or("NVML sees no GPU", String::as_str)));
    }
    Ok(Inventory {
        driver_version,
        cuda_version: cuda.map(|cuda| Version::new(cuda / 1000, cuda % 1000 / 10)),
        links: if with_links { links(&cards) } else { Vec::new() },
        gpus: cards.into_iter().map(|(gpu, _)| gpu).collect(),
        unreadable,
    })
}

fn gpu(index: u32, device: &Device) -> Result<Gpu, NvmlError> {
    let [total, _, _, reserved] = raw::memory(device);
    let capability = device.cuda_compute_capability().ok();
    // A GB10 has no memory of its own, and CUDA gives it the machine's. Old cards merely do not tell.
    let is_integrated = || {
        capability.as_ref().is_some_and(|capability| capability.major >= 8)
            && matches!(device.memory_info(), Err(NvmlError::NotSupported))
    };
    let total = total.or_else(|| is_integrated().then(|| rustix::system::sysinfo().totalram));
    let mig_enabled = device.mig_mode().ok().map(|mode| mode.current == 1);
    Ok(Gpu {
        index,
        uuid: device.uuid()?.into(),
        name: device.name()?,
        minor: device.minor_number()?,
        memory: total.map(|bytes| Mib(bytes >> 20)),
        reserved: reserved.map(|bytes| Mib(bytes.div_ceil(1 << 20))),
        pci: address(&device.pci_info()?),
        compute_capability: capability
            .map(|cc| Version::new(cc.major.unsigned_abs(), cc.minor.unsigned_abs())),
        mig_enabled,
        clique: raw::clique(device),
        brand: device.brand().ok().map(|brand| format!("{brand:?}").to_lowercase()),
        mig_instances: if mig_enabled == Some(true) {
            mig_instances(device, Mib(total.unwrap_or(0) >> 20))
        } else {
            Vec::new()
        },
        mig: mig::geometry(device),
        compute_mode: match device.compute_mode() {
            Ok(NvmlComputeMode::Default) | Err(_) => ComputeMode::Default,
            Ok(NvmlComputeMode::Prohibited) => ComputeMode::Prohibited,
            Ok(_) => ComputeMode::ExclusiveProcess,
        },
    })
}

/// The indexes have gaps where instances were destroyed.
fn mig_instances(card: &Device, card_mib: Mib) -> Vec<MigInstance> {
    let instance = |index| {
        let device = card.mig_device_by_index(index).ok()?;
        let (gpu_instance, compute_instance) = raw::instance_ids(&device)?;
        let shape = device.attributes().ok().map(|attributes| MigShape {
            memory: Mib(attributes.memory_size_mb),
            multiprocessors: attributes.multiprocessor_count,
            gpu_slices: attributes.gpu_instance_slice_count,
            compute_slices: attributes.compute_instance_slice_count,
            copy_engines: attributes.shared_copy_engine_count,
            decoders: attributes.shared_decoder_count,
            encoders: attributes.shared_encoder_count,
            jpeg_engines: attributes.shared_jpeg_count,
            ofa_engines: attributes.shared_ofa_count,
        });
        let profile =
            shape.as_ref().map(|shape| shape.profile(card_mib, &device.name().unwrap_or_default()));
        let (profile, shape) = profile.zip(shape).unwrap_or_default();
        Some(MigInstance {
            index,
            uuid: device.uuid().ok()?.into(),
            gpu_instance,
            compute_instance,
            profile,
            shape,
        })
    };
    (0..card.mig_device_count().unwrap_or(0)).filter_map(instance).collect()
}

/// NVML pads the domain to eight digits and uses capitals; sysfs does neither.
fn address(pci: &PciInfo) -> String {
    let function = pci.bus_id.rsplit_once('.').map_or("0", |(_, function)| function);
    format!("{:04x}:{:02x}:{:02x}.{function}", pci.domain, pci.bus, pci.device)
}

fn live_nvlinks<'a>(device: &'a Device) -> impl Iterator<Item = NvLink<'a, 'a>> {
    (0..MAX_NVLINKS)
        .map(|n| device.link_wrapper_for(n))
        .filter(|link| link.is_active().unwrap_or(false))
}

fn links(cards: &[(Gpu, Arc<Device>)]) -> Vec<Link> {
    // For each card, the far end of each live NVLink: another card, or else a switch.
    let ends: Vec<Vec<Option<usize>>> = (cards.iter())
        .map(|(_, device)| {
            let far = live_nvlinks(device)
                .map(|link| link.remote_pci_info().ok().map(|pci| address(&pci)));
            far.map(|far| cards.iter().position(|(gpu, _)| Some(&gpu.pci) == far.as_ref()))
                .collect()
        })
        .collect();
    let count = |from: usize, to| ends[from].iter().filter(|&&end| end == to).count() as u32;
    let link = |a: usize, b: usize| Link {
        between: [cards[a].0.index, cards[b].0.index],
        pcie: pcie_path(&cards[a].1, cards[b].0.index),
        nvlinks: count(a, Some(b)) + count(a, None).min(count(b, None)),
    };
    (0..cards.len()).flat_map(|b| (0..b).map(move |a| (a, b))).map(|(a, b)| link(a, b)).collect()
}

fn pcie_path(device: &Device, other: u32) -> PciePath {
    match device
        .nvml()
        .device_by_index(other)
        .and_then(|other| device.topology_common_ancestor(other))
    {
        Ok(TopologyLevel::Internal) => PciePath::Board,
        Ok(TopologyLevel::Single) => PciePath::OneSwitch,
        Ok(TopologyLevel::Multiple) => PciePath::Switches,
        Ok(TopologyLevel::HostBridge) => PciePath::HostBridge,
        Ok(TopologyLevel::Node) => PciePath::NumaNode,
        Ok(TopologyLevel::System) | Err(_) => PciePath::Sockets,
    }
}
