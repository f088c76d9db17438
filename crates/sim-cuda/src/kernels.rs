//! Modules, and launches, which are queued and return at once while the queue has room.

use std::{
    collections::{HashMap, VecDeque},
    ffi::{CStr, c_char, c_void},
    thread::sleep,
    time::Duration,
};

use gpuyard_sim::ptx::{self, Kernel, Module, Outcome};

use crate::{
    Done, Error,
    process::{CURRENT, process},
    put,
};

/// An H200 had 0.7 to 0.9 s of 1.4 ms kernels queued.
const QUEUE_LENGTH: usize = 600;
const PAGE: u64 = 2 << 20;

#[derive(Default)]
pub(crate) struct Work {
    modules: HashMap<u64, Module>,
    /// Each with its last launch, which is likely to be repeated.
    functions: HashMap<u64, (Kernel, Vec<u64>, Outcome)>,
    /// For each device, the seat's `done` at which each queued launch ends.
    pub(crate) queues: HashMap<i32, VecDeque<u64>>,
}

#[repr(C)]
struct Config {
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    stream: u64,
}

type Parameters = *const *const u8;

api! {
    /// Needs the compiler: the real one too loads that by its bare name.
    cuModuleLoadData: (out: Option<&mut u64>, image: *const c_char) {
        let mut process = process()?;
        let device = process.device()?;
        // SAFETY: the compiler's initialisers are harmless, and PTX is a C string.
        let (compiler, text) = unsafe {
            (libloading::Library::new("libnvidia-ptxjitcompiler.so.1"), CStr::from_ptr(image))
        };
        compiler.or(Err(Error::JitCompilerNotFound))?;
        let module = text.to_str().ok().and_then(ptx::compile).ok_or(Error::InvalidPtx)?;
        let (handle, bytes) = (process.handle(0), module.bytes.next_multiple_of(PAGE));
        process.take(device, bytes)?;
        process.contexts.entry(CURRENT.get()).and_modify(|context| context.bytes += bytes);
        process.work.modules.insert(handle, module);
        put(out, handle)
    }

    cuModuleGetFunction: (out: Option<&mut u64>, module: u64, name: *const c_char) {
        // SAFETY: the caller gives a C string.
        let (mut process, name) = (process()?, unsafe { CStr::from_ptr(name) }.to_string_lossy());
        let module = process.work.modules.get(&module).ok_or(Error::InvalidValue)?;
        let (kernel, handle) = (module.kernels.get(&*name).ok_or(Error::NotFound)?.clone(), process.handle(0));
        process.work.functions.insert(handle, (kernel, Vec::new(), Outcome::default()));
        put(out, handle)
    }

    cuLaunchKernel | cuLaunchKernel_ptsz | cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz: (
        function: u64, blocks: u32, _grid_y: u32, _grid_z: u32, threads: u32, _block_y: u32, _block_z: u32,
        _shared: u32, stream: u64, parameters: Parameters,
    ) {
        // SAFETY: passed on from the caller.
        unsafe { launch(function, blocks, threads, stream, parameters) }
    }

    cuLaunchKernelEx | cuLaunchKernelEx_ptsz: (config: &Config, function: u64, parameters: Parameters, _extra: *mut c_void) {
        // SAFETY: passed on from the caller.
        unsafe { launch(function, config.grid[0], config.block[0], config.stream, parameters) }
    }

    /// Does nothing, so that a benchmark can time the way here.
    cuLaunch: (_function: u64) { Ok(()) }

    cuCtxSynchronize: () { synchronize() }
    cuStreamSynchronize | cuStreamSynchronize_ptsz: (_stream: u64) { synchronize() }
}

/// # Safety
/// `parameters` has a pointer to each of the kernel's.
unsafe fn launch(
    function: u64,
    blocks: u32,
    threads: u32,
    stream: u64,
    parameters: Parameters,
) -> Done {
    let mut guard = process()?;
    let process = &mut *guard;
    let (kernel, last, outcome) =
        process.work.functions.get_mut(&function).ok_or(Error::InvalidValue)?;
    let values = kernel.parameter_sizes.iter().enumerate().map(|(at, &size)| {
        let mut bytes = [0; 8];
        // SAFETY: passed on from the caller; no parameter has more than 8 bytes.
        unsafe { parameters.add(at).read().copy_to(bytes.as_mut_ptr(), size) };
        u64::from_le_bytes(bytes)
    });
    let values = Vec::from_iter([blocks.into(), threads.into()].into_iter().chain(values));
    if *last != values {
        (*outcome, *last) = (kernel.run(blocks, threads, &values[2..]), values);
    }
    process.words.extend(outcome.stores.iter().copied());
    let nanos = outcome.nanos;
    if process.graphs.capture_kernel(stream, nanos) {
        return Ok(());
    }
    drop(guard);
    submit(nanos)
}

pub(crate) fn submit(nanos: u64) -> Done {
    wait_for_fewer_than(QUEUE_LENGTH)?;
    let mut process = process()?;
    let device = process.device()?;
    let end = process.seat(device, |seat| {
        seat.submitted += nanos;
        seat.submitted
    })?;
    process.work.queues.entry(device).or_default().push_back(end);
    Ok(())
}

pub(crate) fn synchronize() -> Done {
    process()?.outside_captures()?;
    wait_for_fewer_than(1)?;
    process()?.release_idle_memory()
}

fn wait_for_fewer_than(count: usize) -> Done {
    loop {
        let mut process = process()?;
        let device = process.device()?;
        if process.work.queues.get(&device).is_none_or(|queue| queue.len() < count) {
            return Ok(());
        }
        let done = process.seat(device, |seat| seat.done)?;
        let queue = process.work.queues.entry(device).or_default();
        queue.drain(..queue.partition_point(|&end| end <= done));
        // The real one spins. Where many simulated cards share few cores, this must do.
        let wait = queue.len().checked_sub(count).map(|at| queue[at] - done);
        drop(process);
        wait.inspect(|&nanos| {
            sleep(Duration::from_nanos(if count > 1 { nanos.max(1_000_000) } else { nanos }))
        });
    }
}
