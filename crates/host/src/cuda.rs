//! Calls CUDA, for the self-test and the hardware kit. Each does so in a process that sees one card.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_void},
    time::{Duration, Instant},
};

use anyhow::Result;
use gpuyard_core::driver::files;
use libloading::{Library, Symbol};

const PTX: &str = include_str!("kernel.ptx");
pub const OUT_OF_MEMORY: u32 = 2;
pub const BUSY: u32 = 46;
pub const FABRIC_NOT_READY: u32 = 802;
/// Between half a millisecond and two, on the cards that there are.
pub const BUSY_ROUNDS: u32 = 100_000;

pub struct Cuda(pub Library);

/// Calls a function of [`Cuda`] by its name. Each argument has the size that `cuda.h` gives it.
#[macro_export]
macro_rules! call {
    ($cuda:expr, $name:ident($($argument:expr),*)) => {{
        let (library, name) = (&$cuda.0, stringify!($name));
        // SAFETY: the signature is the one in cuda.h, and each pointer is to a live local.
        let function = unsafe { library.get(name.as_bytes())? };
        let function: extern "C" fn($($crate::call!(@blank $argument)),*) -> u32 = *function;
        $crate::cuda::Failure::check(name, function($($argument),*))
    }};
    (@blank $argument:expr) => { _ };
}

/// A function, and the code that it gave.
#[derive(Debug)]
pub struct Failure(pub &'static str, pub u32);

impl Failure {
    pub fn check(function: &'static str, status: u32) -> Result<(), Self> {
        if status == 0 { Ok(()) } else { Err(Self(function, status)) }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let meaning = match self.1 {
            OUT_OF_MEMORY => " (out of memory)",
            BUSY => " (the card is busy or unavailable)",
            100 => " (no device)",
            214 => " (uncorrectable ECC error)",
            221 => " (libnvidia-ptxjitcompiler is missing)",
            FABRIC_NOT_READY => " (the fabric is not ready)",
            803 => " (libcuda is not the kernel module's version)",
            _ => "",
        };
        write!(f, "{} gave CUDA error {}{meaning}", self.0, self.1)
    }
}

impl std::error::Error for Failure {}

impl Cuda {
    /// Makes no context.
    pub fn start() -> Result<&'static Self> {
        // SAFETY: loading the driver is the point. It is never unloaded, since it starts threads.
        let cuda = Box::leak(Box::new(Self(unsafe { Library::new(files::CUDA) }?)));
        call!(cuda, cuInit(0_u32))?;
        Ok(cuda)
    }

    /// Gives this thread the first card's primary context.
    pub fn with_context(&self) -> Result<&Self> {
        let mut context = 0_usize;
        call!(self, cuDevicePrimaryCtxRetain(&mut context, 0_i32))?;
        call!(self, cuCtxSetCurrent(context))?;
        Ok(self)
    }

    /// Nothing for a function that this driver lacks.
    pub fn address(&self, name: &str) -> Option<usize> {
        // SAFETY: the address is only compared.
        unsafe { self.0.get::<usize>(name.as_bytes()) }.ok().map(|symbol| *symbol)
    }

    /// The memory, in bytes.
    pub fn free_and_total(&self) -> Result<[u64; 2]> {
        let (mut free, mut total) = (0_u64, 0_u64);
        call!(self, cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok([free, total])
    }
}

/// The one in `kernel.ptx`.
pub struct Kernel<'a> {
    launch: Symbol<'a, Launch>,
    cuda: &'a Cuda,
    function: usize,
    /// The address of each thread's number.
    pub results: u64,
}

type Launch = extern "C" fn(
    usize,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    usize,
    &[*const c_void; 2],
    usize,
) -> u32;

impl<'a> Kernel<'a> {
    pub fn new(cuda: &'a Cuda, threads: u32) -> Result<Self> {
        let (ptx, mut module, mut function, mut results) = (CString::new(PTX)?, 0_usize, 0, 0);
        call!(cuda, cuModuleLoadData(&mut module, ptx.as_ptr()))?;
        call!(cuda, cuModuleGetFunction(&mut function, module, c"churn".as_ptr()))?;
        call!(cuda, cuMemAlloc_v2(&mut results, 4 * threads as usize))?;
        // SAFETY: the signature is the one in cuda.h. It is looked up once, since launches are timed.
        let launch = unsafe { cuda.0.get(b"cuLaunchKernel")? };
        Ok(Self { launch, cuda, function, results })
    }

    pub fn launch(&self, blocks: u32, threads: u32, rounds: u32) -> Result<()> {
        let parameters = [(&raw const self.results).cast(), (&raw const rounds).cast()];
        let status =
            (self.launch)(self.function, blocks, 1, 1, threads, 1, 1, 0, 0, &parameters, 0);
        Ok(Failure::check("cuLaunchKernel", status)?)
    }

    /// Returns the kernels a second that it ran.
    pub fn keep_busy(&self, time: Duration) -> Result<f64> {
        self.launch(1, 1, BUSY_ROUNDS)?;
        call!(self.cuda, cuCtxSynchronize())?;
        let (start, mut launches) = (Instant::now(), 0);
        while start.elapsed() < time {
            self.launch(1, 1, BUSY_ROUNDS)?;
            launches += 1;
        }
        call!(self.cuda, cuCtxSynchronize())?;
        Ok(f64::from(launches) / start.elapsed().as_secs_f64())
    }
}
