//! `cuda-client STEP...`: does to a card what tests ask, and prints a line for each step.
#![allow(unsafe_code)]

use std::{ffi::CString, io, thread};

use anyhow::{Context, Result, bail};

use crate::{
    cuda::{Route, call},
    load,
};

pub(crate) const HELP: &str = "A step is route=R, device=N, info, nvml, KIND=MIB, free, sync, reset, capture, \
    end-capture, fill=THREADS, churn, fork, burn=MICROS,SECONDS[,sync|graph], time-launch, hold, or - to read more. \
    KIND is linear, pitched, managed, async, other-stream, pool, managed-pool, default-managed-pool, virtual, host, import, array, array3d, mipmap, graph or module";

type Undo = Box<dyn FnOnce() -> Result<()>>;

#[derive(Default)]
struct Client {
    route: Route,
    device: i32,
    context: u64,
    stream: u64,
    held: Vec<Undo>,
}

/// Goes on after a step that fails.
pub(crate) fn run(steps: &[&str]) {
    let mut client = Client::default();
    let mut run = |step: &str| {
        let outcome = client.step(step).unwrap_or_else(|error| format!("{error:#}"));
        println!("{step}: {outcome}");
    };
    for &step in steps {
        match step {
            "-" => io::stdin().lines().map_while(Result::ok).for_each(|step| run(&step)),
            step => run(step),
        }
    }
}

impl Client {
    fn step(&mut self, step: &str) -> Result<String> {
        let ((name, value), route) = (step.split_once('=').unwrap_or((step, "")), self.route);
        if !["route", "device", "nvml", "fork", "hold"].contains(&name) && self.context == 0 {
            call!(route, cuInit(0))?;
            call!(route, cuDevicePrimaryCtxRetain(&mut self.context, self.device))?;
            call!(route, cuCtxSetCurrent(self.context))?;
            call!(route, cuStreamCreate(&mut self.stream, 1))?;
        }
        match name {
            "route" => self.route = Route::parse(value)?,
            "device" => (self.device, self.context) = (value.parse()?, 0),
            "info" => {
                let (mut free, mut total) = (0_u64, 0_u64);
                call!(route, cuMemGetInfo_v2(&mut free, &mut total))?;
                return Ok(format!("{} of {} MiB free", free >> 20, total >> 20));
            }
            "nvml" => {
                let nvml = Box::leak(Box::new(nvml_wrapper::Nvml::init()?));
                let memory = nvml.device_by_index(self.device as u32)?.memory_info()?;
                return Ok(format!("{} of {} MiB used", memory.used >> 20, memory.total >> 20));
            }
            "free" => self.held.pop().context("nothing is held")?()?,
            "sync" => call!(route, cuCtxSynchronize())?,
            "reset" => {
                call!(route, cuDevicePrimaryCtxReset_v2(self.device))?;
                self.context = 0;
            }
            "capture" => call!(route, cuStreamBeginCapture_v2(self.stream, 0))?,
            "end-capture" => call!(route, cuStreamEndCapture(self.stream, &mut 0_u64))?,
            "fill" => return Ok(format!("{} MiB", self.fill(value.parse()?))),
            "churn" => loop {
                _ = self.step("linear=64").and_then(|_| self.step("free"));
            },
            "fork" => fork(),
            "burn" => return load::burn(route, self.stream, value),
            "time-launch" => return load::time_launch(route),
            "hold" => loop {
                thread::park();
            },
            kind => {
                let undo = self.allocate(kind, value.parse::<u64>().context(HELP)? << 20)?;
                self.held.push(undo);
            }
        }
        Ok("ok".into())
    }

    fn allocate(&self, kind: &str, bytes: u64) -> Result<Undo> {
        let &Self { route, device, stream, .. } = self;
        let (mut it, mut other) = (0_u64, 0_u64);
        // Pinned memory on the device or the host, and then zeroes.
        let properties = |place: i32| {
            std::array::from_fn::<_, 22, _>(|at| {
                [1, 0, place, device].get(at).copied().unwrap_or(0)
            })
        };
        // One channel of floats, in rows of 1 MiB.
        let (row, rows, floats) = (1_u64 << 18, bytes >> 20, 1_u64 << 32 | 0x20);
        match kind {
            "linear" => call!(route, cuMemAlloc_v2(&mut it, bytes)),
            "managed" => call!(route, cuMemAllocManaged(&mut it, bytes, 1)),
            "pitched" => {
                call!(route, cuMemAllocPitch_v2(&mut it, &mut other, 513_u64, bytes / 1024, 4))
            }
            "async" => call!(route, cuMemAllocAsync(&mut it, bytes, stream)),
            "other-stream" => call!(route, cuMemAllocAsync(&mut it, bytes, 2_u64)),
            "pool" => call!(route, cuMemPoolCreate(&mut other, &properties(1))).and_then(|()| {
                call!(route, cuMemAllocFromPoolAsync(&mut it, bytes, other, stream))
            }),
            "managed-pool" | "default-managed-pool" => {
                let managed = std::array::from_fn::<_, 22, _>(|at| if at == 0 { 2 } else { 0 });
                match kind {
                    "managed-pool" => call!(route, cuMemPoolCreate(&mut other, &managed)),
                    _ => call!(route, cuMemGetDefaultMemPool(&mut other, &[0_u32; 2], 2)),
                }?;
                call!(route, cuMemAllocFromPoolAsync(&mut it, bytes, other, stream))
            }
            "array" => call!(route, cuArrayCreate_v2(&mut it, &[row, rows, floats])),
            "array3d" => call!(route, cuArray3DCreate_v2(&mut it, &[row, 1, rows, floats, 0])),
            "mipmap" => {
                call!(route, cuMipmappedArrayCreate(&mut it, &[row, rows * 4 / 5, 0, floats, 0], 2))
            }
            "host" => call!(route, cuMemCreate(&mut it, bytes, &properties(2), 0_u64)),
            "import" => call!(route, cuMemImportFromShareableHandle(&mut it, 0_u64, 1)),
            "virtual" => call!(route, cuMemCreate(&mut it, bytes, &properties(1), 0_u64)),
            "module" => {
                let text = CString::new(format!(".global .b8 weights[{bytes}];"))?;
                call!(route, cuModuleLoadData(&mut it, text.as_ptr()))
            }
            "graph" => {
                it = load::graph(route, stream, || {
                    call!(route, cuMemAllocAsync(&mut other, bytes, stream))
                })?;
                (0..2).try_for_each(|_| call!(route, cuGraphLaunch(it, stream)))
            }
            _ => bail!("{HELP}"),
        }?;
        Ok(match kind {
            "async" | "other-stream" | "pool" | "managed-pool" | "default-managed-pool" => {
                Box::new(move || call!(route, cuMemFreeAsync(it, stream)))
            }
            "array" | "array3d" => Box::new(move || call!(route, cuArrayDestroy(it))),
            "mipmap" => Box::new(move || call!(route, cuMipmappedArrayDestroy(it))),
            "graph" => Box::new(move || call!(route, cuGraphExecDestroy(it))),
            // As PyTorch does, it keeps only the mapping.
            "virtual" | "host" | "import" => {
                call!(route, cuMemAddressReserve(&mut other, bytes, 0_u64, 0_u64, 0_u64))?;
                call!(route, cuMemMap(other, bytes, 0_u64, it, 0_u64))?;
                call!(route, cuMemRelease(it))?;
                Box::new(move || call!(route, cuMemUnmap(other, bytes)))
            }
            _ => Box::new(move || call!(route, cuMemFree_v2(it))),
        })
    }

    /// Each thread allocates until it is refused. Returns the MiB that they got.
    fn fill(&self, threads: usize) -> usize {
        let &Self { route, context, .. } = self;
        let one = move |_: &u32| {
            call!(route, cuCtxSetCurrent(context))
                .and(call!(route, cuMemAlloc_v2(&mut 0_u64, 2_u64 << 20)))
                .is_ok()
        };
        let threads = Vec::from_iter(
            (0..threads).map(|_| thread::spawn(move || (0..).take_while(one).count())),
        );
        threads.into_iter().filter_map(|thread| thread.join().ok()).sum::<usize>() * 2
    }
}

/// The child does the remaining steps first, and then the parent does them.
fn fork() {
    // SAFETY: no other thread runs between steps.
    unsafe {
        if libc::fork() > 0 {
            libc::wait(std::ptr::null_mut());
        }
    }
}
