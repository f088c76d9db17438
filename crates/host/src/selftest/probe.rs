//! The self-test's CUDA program. It runs in a process of its own, which sees one card.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_void},
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use gpuyard_core::driver;
use libloading::Library;
use serde::{Deserialize, Serialize};

const PTX: &str = include_str!("kernel.ptx");
const OUT_OF_MEMORY: u32 = 2;
pub(super) const STEP_MIB: u64 = 32;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) enum Probe {
    /// Only starts the driver.
    Start,
    /// Checks each thread's result. Answers with their number.
    Kernel,
    /// Allocates until it is refused, or has that many MiB. Answers with the MiB that the card was
    /// said to have, that were said to be free, and that it got.
    Fill { most_mib: u64 },
    /// Answers with the kernels a second that it ran.
    Load { millis: u64 },
}

struct Cuda(Library);

/// Each argument has the size that `cuda.h` gives it.
macro_rules! call {
    ($cuda:expr, $name:ident($($argument:expr),*)) => {{
        // SAFETY: the signature is the one in cuda.h, and each pointer is to a live local.
        let status = unsafe {
            $cuda.0.get::<unsafe extern "C" fn($(call!(@blank $argument)),*) -> u32>(stringify!($name).as_bytes())?($($argument),*)
        };
        Failure::check(stringify!($name), status)
    }};
    (@blank $argument:expr) => { _ };
}

#[derive(Debug)]
struct Failure(&'static str, u32);

impl Failure {
    fn check(function: &'static str, status: u32) -> Result<(), Self> {
        if status == 0 { Ok(()) } else { Err(Self(function, status)) }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let meaning = match self.1 {
            OUT_OF_MEMORY => " (out of memory)",
            46 => " (the card is busy or unavailable)",
            100 => " (no device)",
            214 => " (uncorrectable ECC error)",
            221 => " (libnvidia-ptxjitcompiler is missing)",
            802 => " (the fabric is not ready)",
            803 => " (libcuda is not the kernel module's version)",
            _ => "",
        };
        write!(f, "{} gave CUDA error {}{meaning}", self.0, self.1)
    }
}

impl std::error::Error for Failure {}

/// The child's side: `request` is JSON, and so is what it prints.
pub fn serve(request: &str) -> Result<()> {
    let answer = run(serde_json::from_str(request)?).map_err(|error| format!("{error:#}"));
    println!("{}", serde_json::to_string(&answer)?);
    Ok(())
}

fn run(probe: Probe) -> Result<Vec<f64>> {
    // SAFETY: loading the driver is the point. It is never unloaded, since it starts threads.
    let cuda = &*Box::leak(Box::new(Cuda(unsafe { Library::new(driver::CUDA) }?)));
    let mut context = 0_usize;
    call!(cuda, cuInit(0_u32))?;
    if let Probe::Start = probe {
        return Ok(Vec::new());
    }
    call!(cuda, cuDevicePrimaryCtxRetain(&mut context, 0_i32))?;
    call!(cuda, cuCtxSetCurrent(context))?;
    match probe {
        Probe::Start | Probe::Kernel => check_results(cuda).map(|threads| vec![threads.into()]),
        Probe::Fill { most_mib } => {
            fill(cuda, most_mib).map(|figures| figures.map(|mib| mib as f64).into())
        }
        Probe::Load { millis } => load(cuda, Duration::from_millis(millis)).map(|rate| vec![rate]),
    }
}

struct Kernel<'a> {
    cuda: &'a Cuda,
    function: usize,
    results: u64,
}

impl<'a> Kernel<'a> {
    fn new(cuda: &'a Cuda, threads: u32) -> Result<Self> {
        let (ptx, mut module, mut function, mut results) = (CString::new(PTX)?, 0_usize, 0, 0);
        call!(cuda, cuModuleLoadData(&mut module, ptx.as_ptr()))?;
        call!(cuda, cuModuleGetFunction(&mut function, module, c"churn".as_ptr()))?;
        call!(cuda, cuMemAlloc_v2(&mut results, 4 * threads as usize))?;
        Ok(Self { cuda, function, results })
    }

    fn launch(&self, blocks: u32, threads: u32, rounds: u32) -> Result<()> {
        let parameters: [*const c_void; 2] =
            [(&raw const self.results).cast(), (&raw const rounds).cast()];
        Ok(call!(
            self.cuda,
            cuLaunchKernel(
                self.function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                0_usize,
                &parameters,
                0_usize
            )
        )?)
    }
}

fn check_results(cuda: &Cuda) -> Result<u32> {
    const BLOCKS: u32 = 256;
    const THREADS: u32 = 32;
    const ROUNDS: u32 = 4;
    let kernel = Kernel::new(cuda, BLOCKS * THREADS)?;
    kernel.launch(BLOCKS, THREADS, ROUNDS)?;
    let mut results = vec![0_u32; (BLOCKS * THREADS) as usize];
    call!(cuda, cuMemcpyDtoH_v2(results.as_mut_ptr(), kernel.results, 4 * results.len()))?;
    for (thread, result) in (0_u32..).zip(results) {
        let expected = (0..ROUNDS)
            .fold(thread, |value, _| value.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
        ensure!(result == expected, "thread {thread} computed {result}, and not {expected}");
    }
    Ok(BLOCKS * THREADS)
}

fn fill(cuda: &Cuda, most_mib: u64) -> Result<[u64; 3]> {
    let (mut free, mut total, mut got) = (0_u64, 0_u64, 0);
    call!(cuda, cuMemGetInfo_v2(&mut free, &mut total))?;
    while got < most_mib {
        match call!(cuda, cuMemAlloc_v2(&mut 0_u64, STEP_MIB << 20)) {
            Ok(()) => got += STEP_MIB,
            Err(Failure(_, OUT_OF_MEMORY)) => break,
            Err(failure) => bail!(failure),
        }
    }
    Ok([total >> 20, free >> 20, got])
}

fn load(cuda: &Cuda, time: Duration) -> Result<f64> {
    /// Between half a millisecond and two, on the cards that there are.
    const ROUNDS: u32 = 100_000;
    let kernel = Kernel::new(cuda, 1)?;
    kernel.launch(1, 1, ROUNDS)?;
    call!(cuda, cuCtxSynchronize())?;
    let (start, mut launches) = (Instant::now(), 0);
    while start.elapsed() < time {
        kernel.launch(1, 1, ROUNDS)?;
        launches += 1;
    }
    call!(cuda, cuCtxSynchronize())?;
    Ok(f64::from(launches) / start.elapsed().as_secs_f64())
}
