//! Linear, managed, virtual and array memory.

use std::ffi::c_void;

use crate::{
    Done, Error,
    process::{CURRENT, Process, gpu, process, session, total_bytes},
    put,
};

const PAGE: u64 = 2 << 20;

pub(crate) struct Block {
    device: i32,
    /// Those that NVML counts: none of managed, imported or host memory.
    pub(crate) bytes: u64,
    /// 0 for physical memory, which outlives contexts.
    pub(crate) context: u64,
    uses: u32,
}

/// How the properties of allocations and pools begin.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Properties {
    pub(crate) kinds: [u32; 2],
    pub(crate) location_kind: u32,
    pub(crate) device: i32,
}

pub(crate) const ON_DEVICE: u32 = 1;

#[repr(C)]
struct Array<const SIDES: usize> {
    sides: [u64; SIDES],
    format: u32,
    channels: u32,
}

api! {
    cuMemGetInfo_v2: (free: Option<&mut u64>, total: Option<&mut u64>) {
        let device = process()?.outside_captures()?.device()?;
        let (session, gpu, bytes) = (session()?, gpu(device)?, total_bytes(device)?);
        let used = session.with_card(gpu, |card| {
            session.processes(gpu, card);
            card.used_bytes()
        });
        put(free, bytes - used).and(put(total, bytes))
    }

    cuMemAlloc_v2: (out: Option<&mut u64>, bytes: u64) { put(out, allocate(bytes)?) }
    cuMemAllocManaged: (out: Option<&mut u64>, _bytes: u64, _flags: u32) { put(out, allocate(0)?) }

    cuMemAllocPitch_v2: (out: Option<&mut u64>, pitch: Option<&mut u64>, width: u64, height: u64, _element: u32) {
        let width = width.next_multiple_of(512);
        put(out, allocate(width * height)?).and(put(pitch, width))
    }

    cuArrayCreate_v2: (out: Option<&mut u64>, array: &Array<2>) { put(out, allocate(array.bytes())?) }
    cuArray3DCreate_v2: (out: Option<&mut u64>, array: &Array<3>) { put(out, allocate(array.bytes())?) }

    cuMipmappedArrayCreate: (out: Option<&mut u64>, array: &Array<3>, levels: u32) {
        let level = |level| Array { sides: array.sides.map(|side| side >> level), ..*array }.bytes();
        put(out, allocate((0..levels).map(level).sum())?)
    }

    cuMemFree_v2 | cuArrayDestroy | cuMipmappedArrayDestroy | cuMemRelease: (block: u64) {
        process()?.release(block)
    }

    cuMemCreate: (out: Option<&mut u64>, bytes: u64, properties: &Properties, _flags: u64) {
        let bytes = if properties.location_kind == ON_DEVICE { bytes } else { 0 };
        put(out, process()?.add_block(properties.device, bytes, 0)?)
    }

    cuMemImportFromShareableHandle: (out: Option<&mut u64>, _shared: *mut c_void, _kind: u32) {
        put(out, process()?.add_block(0, 0, 0)?)
    }

    cuMemAddressReserve: (out: Option<&mut u64>, bytes: u64, _alignment: u64, _hint: u64, _flags: u64) {
        put(out, process()?.handle(bytes))
    }

    cuMemMap: (address: u64, _bytes: u64, _offset: u64, block: u64, _flags: u64) {
        let mut process = process()?;
        process.blocks.get_mut(&block).ok_or(Error::InvalidValue)?.uses += 1;
        process.mappings.insert(address, block);
        Ok(())
    }

    cuMemRetainAllocationHandle: (out: Option<&mut u64>, address: u64) {
        let mut process = process()?;
        let block = *process.mappings.get(&address).ok_or(Error::InvalidValue)?;
        process.blocks.entry(block).and_modify(|block| block.uses += 1);
        put(out, block)
    }

    cuMemUnmap: (address: u64, bytes: u64) {
        let mut process = process()?;
        let gone = Vec::from_iter(process.mappings.extract_if(address..address + bytes, |_, _| true));
        gone.into_iter().try_for_each(|(_, block)| process.release(block))
    }

    cuMemcpyDtoH_v2: (out: *mut u32, address: u64, bytes: usize) {
        crate::kernels::synchronize()?;
        let process = process()?;
        for at in 0..bytes / 4 {
            let word = process.words.get(&(address + 4 * at as u64)).copied().unwrap_or(0);
            // SAFETY: the caller gives that many bytes.
            unsafe { out.add(at).write_unaligned(word) };
        }
        Ok(())
    }
}

impl<const SIDES: usize> Array<SIDES> {
    fn bytes(&self) -> u64 {
        let channel = if [0x03, 0x0a, 0x20].contains(&self.format) { 4 } else { 1 };
        self.sides.iter().map(|&side| side.max(1)).product::<u64>()
            * channel
            * u64::from(self.channels)
    }
}

fn allocate(bytes: u64) -> Done<u64> {
    let mut process = process()?;
    let device = process.outside_captures()?.device()?;
    process.add_block(
        device,
        bytes.checked_next_multiple_of(PAGE).ok_or(Error::OutOfMemory)?,
        CURRENT.get(),
    )
}

impl Process {
    fn add_block(&mut self, device: i32, bytes: u64, context: u64) -> Done<u64> {
        if bytes > 0 {
            self.take(device, bytes)?;
        }
        let handle = self.handle(bytes);
        self.blocks.insert(handle, Block { device, bytes, context, uses: 1 });
        Ok(handle)
    }

    pub(crate) fn release(&mut self, handle: u64) -> Done {
        let block = self.blocks.get_mut(&handle).ok_or(Error::InvalidValue)?;
        block.uses -= 1;
        match (block.uses == 0).then(|| self.blocks.remove(&handle)).flatten() {
            Some(Block { device, bytes: bytes @ 1.., .. }) => self.give_back(device, bytes),
            _ => Ok(()),
        }
    }
}
