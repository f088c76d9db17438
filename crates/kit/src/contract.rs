//! The driver contract: what the product assumes of NVML and CUDA, and no header promises.
//!
//! The same list runs on the simulator and on a real driver, so that it also keeps the two alike.

mod cuda;
mod nvml;

use anyhow::{Context, Result};
use gpuyard_core::{driver::files, model::gpu::Gpu};
use gpuyard_host::cuda::Cuda;
use nvml_wrapper::{Device, Nvml};

use crate::{
    Child,
    machine::Machine,
    program,
    report::{Outcome, Recorder},
};

/// A claim, and the check that says what it saw.
type Assumption = (&'static str, fn(&Card<'_>) -> Result<String>);

/// Each check has a process of its own, so that a crash or a context of one does not touch the next.
struct Card<'a> {
    /// As the product has read it.
    gpu: &'a Gpu,
    device: Device<'a>,
}

fn assumptions() -> impl Iterator<Item = &'static Assumption> {
    nvml::ASSUMPTIONS.iter().chain(cuda::ASSUMPTIONS)
}

pub(crate) fn check(machine: &Machine, gpu: &Gpu, recorder: &Recorder) {
    for (index, (claim, _)) in assumptions().enumerate() {
        let ask = || {
            let mut command = machine.child(&Child::Assumption(index, gpu.clone()), gpu)?;
            Ok(serde_json::from_str(&program::run(&mut command)?)?)
        };
        recorder.record(claim, ask().unwrap_or_else(|error| Outcome::from(Err(error))));
    }
}

/// The child's side.
pub(crate) fn observe(index: usize, gpu: &Gpu) -> Result<()> {
    let (_, check) = assumptions().nth(index).context("the contract has no such assumption")?;
    let nvml = start_nvml()?;
    let card = Card { gpu, device: nvml.device_by_index(gpu.index)? };
    println!("{}", serde_json::to_string(&Outcome::from(check(&card)))?);
    Ok(())
}

pub(crate) fn start_nvml() -> Result<Nvml> {
    Ok(Nvml::builder().lib_path(files::NVML.as_ref()).init()?)
}

impl Card<'_> {
    fn context(&self) -> Result<&'static Cuda> {
        Cuda::start()?.with_context()
    }

    /// What NVML counts for the card's processes. The card is idle but for this one, whose PID may be hidden.
    fn used_mib(&self) -> Result<i64> {
        let processes = gpuyard_host::nvml::usage::processes(&self.device)?;
        Ok((processes.iter().map(|process| process.bytes).sum::<u64>() >> 20) as i64)
    }

    /// By how much `work` changes that.
    fn growth_mib(&self, work: impl FnOnce() -> Result<()>) -> Result<i64> {
        let before = self.used_mib()?;
        work()?;
        Ok(self.used_mib()? - before)
    }
}
