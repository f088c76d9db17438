//! Makes and destroys MIG instances with the product's own calls. Only `--make-mig-instances` runs it.

use anyhow::{Context, Result, ensure};
use gpuyard_core::model::{gpu::Gpu, mig::Partition};
use gpuyard_host::nvml::mig;

use crate::{
    Child, contract,
    machine::Machine,
    program,
    report::{Outcome, Recorder},
};

/// It changes no card's mode, and touches no instance that exists.
pub(crate) fn check(machine: &Machine, recorder: &Recorder) {
    let mut gpus = machine.inventory.gpus.iter();
    let found = gpus.find(|gpu| {
        gpu.is_in_mig_mode() && gpu.mig.gpu_instances.is_empty() && !gpu.mig.profiles.is_empty()
    });
    let outcome = found.context(
        "no card is in MIG mode with no instance; as root, run `nvidia-smi -i INDEX -mig 1` first",
    );
    let outcome =
        outcome.and_then(|gpu| program::run(&mut machine.child(&Child::Mig(gpu.clone()), gpu)?));
    recorder.record(
        "Each MIG profile can be made at each of its offsets, and destroyed",
        Outcome::from(outcome),
    );
}

/// The child's side.
pub(crate) fn exercise(gpu: &Gpu) -> Result<()> {
    let nvml = contract::start_nvml()?;
    let card = nvml.device_by_index(gpu.index)?;
    let existing =
        || Vec::from_iter(mig::geometry(&card).gpu_instances.iter().map(|it| it.partition));
    let all = Vec::<Partition>::from_iter(
        gpu.mig.profiles.iter().flat_map(|profile| profile.partitions()),
    );
    for &partition in &all {
        let (made, found) = (mig::create(&card, partition), existing());
        mig::destroy(&card, partition).with_context(|| format!("cannot destroy {partition}"))?;
        made.with_context(|| format!("cannot make {partition}"))?;
        ensure!(
            found == [partition] && existing().is_empty(),
            "after {partition} was made, the card had {found:?}"
        );
    }
    println!("{} instances", all.len());
    Ok(())
}
