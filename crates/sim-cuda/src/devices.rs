//! Starting, looking functions up, devices and contexts.

use std::{
    ffi::{CStr, c_char, c_void},
    thread::sleep,
    time::Duration,
};

use gpuyard_sim::{
    library::{Session, copy_text},
    machine::uuid_bytes,
};

use crate::{
    Done, Error, graphs, kernels, memory, pools,
    process::{CURRENT, Context, Process, gpu, process, session, start, total_bytes},
    put,
};

const CONTEXT_TIME: Duration = Duration::from_millis(150);
const CONTEXT_BYTES: u64 = 526 << 20;
const PER_THREAD_STREAM: u64 = 2;

api! {
    cuInit: (_flags: u32) { start() }

    /// Works before `cuInit`, and gives 0 without a driver.
    cuDriverGetVersion: (out: Option<&mut i32>) {
        put(out, Session::open().ok().and_then(|session| session.state.machine.cuda_version).unwrap_or(0))
    }

    cuGetProcAddress: (name: *const c_char, out: Option<&mut usize>, version: i32, flags: u64) {
        // SAFETY: the caller gives a C string.
        put(out, look_up(unsafe { CStr::from_ptr(name) }, version, flags).ok_or(Error::NotFound)?)
    }

    cuGetProcAddress_v2: (name: *const c_char, out: Option<&mut usize>, version: i32, flags: u64, _why: *mut c_void) {
        // SAFETY: the caller gives a C string.
        put(out, look_up(unsafe { CStr::from_ptr(name) }, version, flags).unwrap_or(0))
    }

    cuDeviceGetCount: (out: Option<&mut i32>) { put(out, session()?.gpus.len() as i32) }
    cuDeviceGet: (out: Option<&mut i32>, ordinal: i32) { gpu(ordinal).and_then(|_| put(out, ordinal)) }
    cuDeviceGetUuid_v2: (out: Option<&mut [u8; 16]>, device: i32) { put(out, uuid_bytes(&gpu(device)?.uuid)) }
    cuDeviceTotalMem_v2: (out: Option<&mut u64>, device: i32) { put(out, total_bytes(device)?) }

    cuDeviceGetName: (buffer: *mut c_char, length: i32, device: i32) {
        // SAFETY: the caller gives a buffer of that length.
        let copied = unsafe { copy_text(&gpu(device)?.name, buffer, length.max(0) as usize) };
        copied.then_some(()).ok_or(Error::InvalidValue)
    }

    cuDevicePrimaryCtxRetain: (out: Option<&mut u64>, device: i32) {
        let mut process = process()?;
        let handle = process.primary(device).or_else(|_| process.create(device))?;
        process.contexts.entry(handle).and_modify(|context| context.retains += 1);
        put(out, handle)
    }

    cuDevicePrimaryCtxRelease_v2: (device: i32) {
        let mut process = process()?;
        let handle = process.primary(device)?;
        process.contexts.entry(handle).and_modify(|context| context.retains -= 1);
        if process.primary(device).is_ok() { Ok(()) } else { process.destroy(handle) }
    }

    cuDevicePrimaryCtxReset_v2: (device: i32) {
        let mut process = process()?;
        process.primary(device).map_or(Ok(()), |handle| process.destroy(handle))
    }

    cuDevicePrimaryCtxGetState: (device: i32, flags: Option<&mut u32>, is_active: Option<&mut i32>) {
        put(flags, 0).and(put(is_active, process()?.primary(device).is_ok().into()))
    }

    cuCtxCreate_v2: (out: Option<&mut u64>, _flags: u32, device: i32) {
        CURRENT.set(process()?.create(device)?);
        put(out, CURRENT.get())
    }

    cuCtxDestroy_v2: (context: u64) { process()?.destroy(context) }
    cuCtxGetCurrent: (out: Option<&mut u64>) { session().and(put(out, CURRENT.get())) }
    cuCtxGetDevice: (out: Option<&mut i32>) { put(out, process()?.device()?) }

    cuCtxSetCurrent: (context: u64) {
        let is_known = context == 0 || process()?.contexts.contains_key(&context);
        is_known.then(|| CURRENT.set(context)).ok_or(Error::InvalidContext)
    }
}

fn look_up(name: &CStr, version: i32, flags: u64) -> Option<usize> {
    let name = name.to_str().ok()?;
    let all =
        [exports(), memory::exports(), pools::exports(), kernels::exports(), graphs::exports()]
            .concat();
    let has_v2 = version >= if name == "cuGetProcAddress" { 12000 } else { 3020 };
    let suffixes = [("_ptsz", flags & PER_THREAD_STREAM != 0), ("_v2", has_v2), ("", true)];
    let mut names = suffixes
        .iter()
        .filter(|(_, applies)| *applies)
        .map(|(suffix, _)| format!("{name}{suffix}"));
    names.find_map(|name| Some(all.iter().find(|export| export.0 == name)?.1))
}

impl Process {
    fn primary(&self, device: i32) -> Done<u64> {
        let mut contexts = self.contexts.iter();
        let found = contexts.find(|(_, context)| context.device == device && context.retains > 0);
        Ok(*found.ok_or(Error::InvalidContext)?.0)
    }

    fn create(&mut self, device: i32) -> Done<u64> {
        sleep(CONTEXT_TIME);
        self.take(device, CONTEXT_BYTES)?;
        let handle = self.handle(0);
        self.contexts.insert(handle, Context { device, bytes: CONTEXT_BYTES, retains: 0 });
        Ok(handle)
    }

    fn destroy(&mut self, handle: u64) -> Done {
        let context = self.contexts.remove(&handle).ok_or(Error::InvalidContext)?;
        let blocks: u64 = self
            .blocks
            .extract_if(|_, block| block.context == handle)
            .map(|(_, block)| block.bytes)
            .sum();
        self.give_back(context.device, context.bytes + blocks)
    }
}
