//! The CUDA program that the shares hold. `workload.py` does the same tasks with PyTorch.
//!
//! Each prints `ready` once it has its context, waits for the end of its input, and then prints a list of numbers.
#![allow(unsafe_code)]

use std::{
    io,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use gpuyard_host::{
    call,
    cuda::{Cuda, Failure, Kernel, OUT_OF_MEMORY},
};
use serde::{Deserialize, Serialize};

pub(crate) const READY: &str = "ready\n";
pub(crate) const STEP_MIB: u64 = 32;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(tag = "task", rename_all = "lowercase")]
pub(crate) enum Task {
    /// Allocates until it is refused, or has that many MiB. Gives the card's MiB and those that it got.
    Fill { allocator: Allocator, most_mib: u64 },
    /// Gives the kernels a second that it ran.
    Load { seconds: u64 },
    /// Gives the microseconds that a launch takes.
    Launch,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Allocator {
    Plain,
    Pool,
    Virtual,
    Managed,
}

/// `CUmemAllocationProp`, in words: pinned memory on device 0.
pub(crate) const ON_THE_CARD: [u32; 8] = [1, 0, 1, 0, 0, 0, 0, 0];

impl Task {
    pub(crate) fn run(self) -> Result<()> {
        let cuda = Cuda::start()?.with_context()?;
        let kernel = Kernel::new(cuda, 1)?;
        print!("{READY}");
        io::read_to_string(io::stdin())?;
        let figures = match self {
            Self::Fill { allocator, most_mib } => fill(cuda, allocator, most_mib)?.into(),
            Self::Load { seconds } => vec![kernel.keep_busy(Duration::from_secs(seconds))?],
            Self::Launch => vec![launch_micros(cuda, &kernel)?],
        };
        println!("{}", serde_json::to_string(&figures)?);
        Ok(())
    }
}

fn fill(cuda: &Cuda, allocator: Allocator, most_mib: u64) -> Result<[f64; 2]> {
    const ATTACH_GLOBAL: u32 = 1;
    let (bytes, mut block, mut got) = (STEP_MIB << 20, 0_u64, 0);
    while got < most_mib {
        let status = match allocator {
            Allocator::Plain => call!(cuda, cuMemAlloc_v2(&mut block, bytes)),
            Allocator::Pool => call!(cuda, cuMemAllocAsync(&mut block, bytes, 0_usize)),
            Allocator::Virtual => call!(cuda, cuMemCreate(&mut block, bytes, &ON_THE_CARD, 0_u64)),
            Allocator::Managed => call!(cuda, cuMemAllocManaged(&mut block, bytes, ATTACH_GLOBAL)),
        };
        match status {
            Ok(()) => got += STEP_MIB,
            Err(Failure(_, OUT_OF_MEMORY)) => break,
            Err(failure) => bail!(failure),
        }
    }
    let [_, total] = cuda.free_and_total()?;
    Ok([total >> 20, got].map(|mib| mib as f64))
}

/// The best of many batches, each too short to fill the driver's queue.
fn launch_micros(cuda: &Cuda, kernel: &Kernel<'_>) -> Result<f64> {
    const BATCH: u32 = 200;
    let mut best = Duration::MAX;
    for _ in 0..100 {
        let start = Instant::now();
        (0..BATCH).try_for_each(|_| kernel.launch(1, 1, 1))?;
        best = best.min(start.elapsed());
        call!(cuda, cuCtxSynchronize())?;
    }
    Ok(best.as_secs_f64() * 1e6 / f64::from(BATCH))
}
