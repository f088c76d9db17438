//! The self-test's CUDA program. It runs in a process of its own, which sees one card.
#![allow(unsafe_code)]

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::{
    call,
    cuda::{Cuda, Failure, Kernel, OUT_OF_MEMORY},
};

pub(super) const STEP_MIB: u64 = 32;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Probe {
    /// The probe only starts the driver.
    Start,
    /// Checks each thread's result. Answers with their number.
    Kernel,
    /// Allocates until it is refused, or has that many MiB. Answers with the MiB that the card was
    /// said to have, that were said to be free, and that it got.
    Fill { most_mib: u64 },
    /// Answers with the kernels a second that it ran.
    Load { millis: u64 },
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct ProbeFailure {
    pub message: String,
    pub cuda_error: Option<u32>,
}

/// The child's side: `request` is JSON, and so is what it prints.
pub fn serve(request: &str) -> Result<()> {
    let answer = run(serde_json::from_str(request)?).map_err(|error| ProbeFailure {
        message: format!("{error:#}"),
        cuda_error: error.downcast_ref().map(|Failure(_, code)| *code),
    });
    println!("{}", serde_json::to_string(&answer)?);
    Ok(())
}

fn run(probe: Probe) -> Result<Vec<f64>> {
    let cuda = Cuda::start()?;
    if let Probe::Start = probe {
        return Ok(Vec::new());
    }
    cuda.with_context()?;
    match probe {
        Probe::Start | Probe::Kernel => check_results(cuda).map(|threads| vec![threads.into()]),
        Probe::Fill { most_mib } => {
            fill(cuda, most_mib).map(|figures| figures.map(|mib| mib as f64).into())
        }
        Probe::Load { millis } => {
            Ok(vec![Kernel::new(cuda, 1)?.keep_busy(Duration::from_millis(millis))?])
        }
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
    let ([free, total], mut got) = (cuda.free_and_total()?, 0);
    while got < most_mib {
        match call!(cuda, cuMemAlloc_v2(&mut 0_u64, STEP_MIB << 20)) {
            Ok(()) => got += STEP_MIB,
            Err(Failure(_, OUT_OF_MEMORY)) => break,
            Err(failure) => bail!(failure),
        }
    }
    Ok([total >> 20, free >> 20, got])
}
