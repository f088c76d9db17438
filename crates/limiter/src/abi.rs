//! The driver's C types, as far as the limiter looks into them.

use core::ffi::c_void;

pub type Status = u32;
/// A context, stream, pool, array, graph or NVML device.
pub type Handle = usize;
/// A pointer that is only passed on.
pub type Opaque = *mut c_void;

pub(crate) const SUCCESS: Status = 0;
pub(crate) const OUT_OF_MEMORY: Status = 2;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

impl Location {
    /// Nothing for the host's memory.
    pub(crate) fn device(self) -> Option<i32> {
        const DEVICE: u32 = 1;
        const PART_OF_DEVICE: u32 = 6;
        match self.kind {
            DEVICE => Some(self.id),
            PART_OF_DEVICE => Some(self.id & 0xff),
            _ => None,
        }
    }
}

/// A pool's properties begin as an allocation's do.
#[repr(C)]
#[derive(Default)]
pub struct Properties<Rest> {
    pub kind: u32,
    pub handle_kinds: u32,
    pub location: Location,
    pub rest: Rest,
}

pub type AllocationProperties = Properties<[u64; 2]>;
pub type PoolProperties = Properties<[u64; 9]>;

#[repr(C)]
#[derive(Default)]
pub struct AllocationNode {
    pub pool: PoolProperties,
    pub access: [usize; 2],
    pub bytes: u64,
    pub address: u64,
}

/// `Size` has 32 bits in the first version of the API.
#[repr(C)]
pub struct Array2d<Size> {
    pub width: Size,
    pub height: Size,
    pub format: u32,
    pub channels: u32,
}

#[repr(C)]
pub struct Array3d<Size> {
    pub width: Size,
    pub height: Size,
    pub depth: Size,
    pub format: u32,
    pub channels: u32,
    pub flags: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct Memory {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}

#[repr(C)]
pub struct MemoryV2 {
    pub version: u32,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct GpuProcess {
    pub pid: u32,
    pub bytes: u64,
    pub instances: [u32; 2],
}

/// One function of the driver, as this library declares it.
pub struct Signature {
    pub name: &'static str,
    pub arguments: &'static [Shape],
}

/// What the C ABI sees of an argument.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Shape {
    pub size: usize,
    /// 0 unless it points to something that is read or written.
    pub target_size: usize,
}

pub trait Argument: Sized {
    const SHAPE: Shape = Shape { size: size_of::<Self>(), target_size: 0 };
}

impl Argument for u32 {}
impl Argument for i32 {}
impl Argument for u64 {}
impl Argument for usize {}
impl Argument for Opaque {}
impl Argument for *const core::ffi::c_char {}

impl<T> Argument for Option<&T> {
    const SHAPE: Shape = Shape { size: size_of::<Self>(), target_size: size_of::<T>() };
}

/// Where the driver writes a result, which the limiter then reads or corrects.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Argument for Out<T> {
    const SHAPE: Shape = <Option<&T>>::SHAPE;
}

impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Out<T> {}

impl<T> Out<T> {
    pub(crate) fn to(place: &mut T) -> Self {
        Self(place)
    }

    pub(crate) fn to_first(places: &mut [T]) -> Self {
        Self(places.as_mut_ptr())
    }

    pub(crate) fn null() -> Self {
        Self(core::ptr::null_mut())
    }

    pub(crate) fn change(self, change: impl FnOnce(&mut T)) {
        // SAFETY: it is null or a caller's place for a `T`, which outlives the call that it came with.
        if let Some(place) = unsafe { self.0.as_mut() } {
            change(place);
        }
    }

    pub(crate) fn get(self) -> T
    where
        T: Copy + Default,
    {
        let mut value = T::default();
        self.change(|place| value = *place);
        value
    }
}
