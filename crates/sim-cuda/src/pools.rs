//! Pools. They grow in steps, and keep what is freed until a trim or a synchronisation.

use std::collections::HashMap;

use crate::{
    Done, Error,
    memory::Properties,
    process::{Process, gpu, process},
    put,
};

const STEP: u64 = 32 << 20;
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const USED: u32 = 7;
const MANAGED: u32 = 2;
const IS_MANAGED: u32 = 8;

#[derive(Default)]
pub(crate) struct Pool {
    device: i32,
    /// Its memory moves to a card only when it is touched, and NVML does not count it.
    is_managed: bool,
    pub(crate) reserved: u64,
    /// What a synchronisation leaves it.
    threshold: u64,
    pub(crate) allocations: HashMap<u64, u64>,
}

api! {
    cuDeviceGetMemPool | cuDeviceGetDefaultMemPool: (out: Option<&mut u64>, device: i32) {
        put(out, process()?.outside_captures()?.default_pool(device)?)
    }

    cuMemPoolCreate: (out: Option<&mut u64>, properties: &Properties) {
        let mut process = process()?;
        let handle = process.handle(0);
        let is_managed = properties.kinds[0] == MANAGED;
        process.pools.insert(handle, Pool { device: properties.device, is_managed, ..Pool::default() });
        put(out, handle)
    }

    /// Only for managed memory, whose location is a mere preference.
    cuMemGetDefaultMemPool | cuMemGetMemPool: (out: Option<&mut u64>, _location: &[u32; 2], kind: u32) {
        (kind == MANAGED).then_some(()).ok_or(Error::InvalidValue)?;
        process()?.pools.entry(0x300).or_insert(Pool { is_managed: true, ..Pool::default() });
        put(out, 0x300)
    }

    cuPointerGetAttribute: (out: Option<&mut u32>, attribute: u32, address: u64) {
        let process = process()?;
        let pool = process.pools.values().find(|pool| pool.allocations.contains_key(&address));
        put(out, pool.filter(|_| attribute == IS_MANAGED).ok_or(Error::InvalidValue)?.is_managed.into())
    }

    cuMemPoolDestroy: (pool: u64) {
        let mut process = process()?;
        process.resize(pool, 0).map(|()| _ = process.pools.remove(&pool))
    }

    cuMemPoolTrimTo: (pool: u64, bytes: u64) { process()?.outside_captures()?.trim(pool, bytes) }

    cuMemPoolSetAttribute: (pool: u64, attribute: u32, value: &u64) {
        (attribute == RELEASE_THRESHOLD).then_some(()).ok_or(Error::InvalidValue)?;
        process()?.pool(pool).map(|pool| pool.threshold = *value)
    }

    cuMemPoolGetAttribute: (pool: u64, attribute: u32, out: Option<&mut u64>) {
        match (attribute, process()?.outside_captures()?.pool(pool)?) {
            (RESERVED, pool) => put(out, pool.reserved),
            (USED, pool) => put(out, pool.used()),
            _ => Err(Error::InvalidValue),
        }
    }

    cuMemAllocAsync | cuMemAllocAsync_ptsz: (out: Option<&mut u64>, bytes: u64, stream: u64) {
        let mut process = process()?;
        let pool = process.device().and_then(|device| process.default_pool(device))?;
        put(out, process.allocate_from(pool, bytes, stream)?)
    }

    cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz: (out: Option<&mut u64>, bytes: u64, pool: u64, stream: u64) {
        put(out, process()?.allocate_from(pool, bytes, stream)?)
    }

    cuMemFreeAsync | cuMemFreeAsync_ptsz: (address: u64, stream: u64) {
        let mut process = process()?;
        let is_done = process.graphs.is_capturing(stream)
            || process.pools.values_mut().any(|pool| pool.allocations.remove(&address).is_some());
        if is_done { Ok(()) } else { process.release(address) }
    }
}

impl Pool {
    pub(crate) fn used(&self) -> u64 {
        self.allocations.values().sum()
    }
}

impl Process {
    pub(crate) fn pool(&mut self, handle: u64) -> Done<&mut Pool> {
        self.pools.get_mut(&handle).ok_or(Error::InvalidValue)
    }

    fn default_pool(&mut self, device: i32) -> Done<u64> {
        self.own_pool(device, 0x100, 0)
    }

    /// One that each device has, at a fixed handle.
    pub(crate) fn own_pool(&mut self, device: i32, base: u64, threshold: u64) -> Done<u64> {
        let handle = gpu(device).map(|_| base + device as u64)?;
        self.pools.entry(handle).or_insert(Pool { device, threshold, ..Pool::default() });
        Ok(handle)
    }

    pub(crate) fn resize(&mut self, handle: u64, bytes: u64) -> Done {
        let bytes = bytes.checked_next_multiple_of(STEP).ok_or(Error::OutOfMemory)?;
        let &mut Pool { device, reserved, is_managed, .. } = self.pool(handle)?;
        if bytes > reserved && !is_managed {
            self.take(device, bytes - reserved)?;
        } else if bytes < reserved && !is_managed {
            self.give_back(device, reserved - bytes)?;
        }
        self.pool(handle).map(|pool| pool.reserved = bytes)
    }

    pub(crate) fn trim(&mut self, handle: u64, bytes: u64) -> Done {
        let size = self.pool(handle).map(|pool| pool.used().max(bytes.min(pool.reserved)))?;
        self.resize(handle, size)
    }

    pub(crate) fn release_idle_memory(&mut self) -> Done {
        let pools =
            Vec::from_iter(self.pools.iter().map(|(&handle, pool)| (handle, pool.threshold)));
        pools.into_iter().try_for_each(|(handle, threshold)| self.trim(handle, threshold))
    }

    fn allocate_from(&mut self, handle: u64, bytes: u64, stream: u64) -> Done<u64> {
        let (address, device) = (self.handle(bytes.min(1 << 40)), self.pool(handle)?.device);
        if !self.graphs.capture_allocation(stream, device, address, bytes) {
            let size = self
                .pool(handle)
                .map(|pool| pool.reserved.max(pool.used().saturating_add(bytes)))?;
            self.resize(handle, size)?;
            self.pool(handle)?.allocations.insert(address, bytes);
        }
        Ok(address)
    }
}
