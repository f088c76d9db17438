//! The C types that cross the boundary.

use gpuyard_sim::machine;

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Status {
    Success = 0,
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    Timeout = 10,
    LibraryNotFound = 12,
    FunctionNotFound = 13,
    GpuLost = 15,
    VersionMismatch = 18,
    InUse = 19,
    InsufficientResources = 23,
    ArgumentVersionMismatch = 25,
    Unknown = 999,
}

/// Opaque to callers, and never null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(usize);

impl Handle {
    const FIRST: usize = 0x1000;

    pub fn new(index: usize) -> Self {
        Self(Self::FIRST + index)
    }

    /// The card's, also for a MIG instance on it.
    pub fn index(self) -> usize {
        (self.0 & 0xffff).wrapping_sub(Self::FIRST)
    }

    pub fn with_instance(self, instance: usize) -> Self {
        Self(self.0 | (instance + 1) << 16)
    }

    pub fn instance(self) -> Option<usize> {
        (self.0 >> 16).checked_sub(1)
    }
}

#[repr(C)]
pub struct Pci {
    short_address: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    product_and_vendor: u32,
    subsystem: u32,
    address: [u8; 32],
}

impl From<machine::Pci> for Pci {
    fn from(machine::Pci { domain, bus, device, product, .. }: machine::Pci) -> Self {
        fn text<const N: usize>(text: String) -> [u8; N] {
            std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
        }
        Self {
            short_address: text(format!("{domain:04X}:{bus:02X}:{device:02X}.0")),
            domain,
            bus,
            device,
            product_and_vendor: product << 16 | 0x10de,
            subsystem: 0x10de,
            address: text(format!("{domain:08X}:{bus:02X}:{device:02X}.0")),
        }
    }
}

#[repr(C)]
pub struct Memory {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}

#[repr(C)]
pub struct MemoryV2 {
    /// The struct's size, with its version in the top byte.
    pub version: u32,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

#[repr(C)]
pub struct Fabric {
    pub cluster: [u8; 16],
    pub status: u32,
    pub clique: u32,
    pub state: u8,
}

#[repr(C)]
pub struct Process {
    pub pid: u32,
    pub used_bytes: u64,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

#[repr(C)]
pub struct Utilization {
    pub pid: u32,
    pub micros: u64,
    /// Percent of the time, for kernels, memory, the encoder and the decoder.
    pub percents: [u32; 4],
}

#[repr(C)]
pub struct UtilizationInfo {
    pub micros: u64,
    pub pid: u32,
    /// As in [`Utilization`], and for the JPEG and optical flow engines.
    pub percents: [u32; 6],
}

#[repr(C)]
pub struct UtilizationRequest {
    pub version: u32,
    pub count: u32,
    pub seen_micros: u64,
    pub list: *mut UtilizationInfo,
}

/// Only reading them fills `used`.
#[repr(C)]
pub struct Limits<Used> {
    pub cgroup: *const std::ffi::c_char,
    pub soft: u64,
    pub hard: u64,
    pub used: Used,
}

#[repr(C)]
pub struct Field {
    pub id: u32,
    pub scope: u32,
    times: [i64; 2],
    pub kind: u32,
    pub status: u32,
    pub value: u64,
}

#[repr(C)]
pub struct Event {
    pub handle: Handle,
    pub kind: u64,
    pub data: u64,
    pub instances: [u32; 2],
}

#[repr(C)]
pub struct Metric {
    pub id: u32,
    pub status: u32,
    pub value: f64,
    pub names: [*const std::ffi::c_char; 3],
}

/// Newer headers have room for more.
#[repr(C)]
pub struct Metrics {
    version: u32,
    pub count: u32,
    pub samples: [&'static u32; 2],
    pub metrics: [Metric; 98],
}

#[repr(C)]
pub struct Attributes {
    pub counts: [u32; 8],
    pub memory_mib: u64,
}
