//! Proves a card with a CUDA program, and the limiter with it. It changes no setting of the card.

mod probe;

use std::{
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use gpuyard_core::{
    model::{cause::Finding, gpu::Gpu, units::Mib},
    sharing::pace::Pacer,
};
use tempfile::TempDir;

use self::probe::STEP_MIB;
use crate::{
    Root, cuda,
    governor::{Governed, Governor, TICK},
    limits::{self, Limits},
    programs,
    worker::{self, WorkerConnection},
};

pub use self::probe::{Probe, ProbeFailure, serve};

/// The hidden subcommand that must lead to [`serve`].
pub const SUBCOMMAND: &str = "cuda-probe";

const DEADLINE: Duration = Duration::from_secs(60);
const SHARE_MIB: u64 = 1536;
const SHARE_PERCENT: u32 = 30;
/// Wide, since the run is short.
const TOLERANCE_POINTS: f64 = 7.0;

/// Whether a failure only means that the card is busy, or its fabric is still coming up.
pub fn may_pass_later(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref::<ProbeFailure>().and_then(|failure| failure.cuda_error);
    matches!(code, Some(cuda::OUT_OF_MEMORY | cuda::BUSY | cuda::FABRIC_NOT_READY))
}

/// Each check says what it saw, or what was wrong.
pub struct Bench<'a> {
    /// A folder of the driver's libraries.
    pub libraries: &'a Path,
    pub gpu: &'a Gpu,
}

impl Bench<'_> {
    /// Makes no context, so it takes nothing from the card's users.
    pub fn start(&self) -> Result<()> {
        run(self.command(Probe::Start)?, || {}).map(|[]| ())
    }

    pub fn kernel(&self) -> Result<String> {
        let [threads] = run(self.command(Probe::Kernel)?, || {})?;
        Ok(format!("{threads} threads gave the right results"))
    }

    pub fn memory_cap(&self) -> Result<String> {
        let share = SHARE_MIB.min(self.gpu.sellable().0 * 3 / 4);
        let (_folder, command) = self.limited(Probe::Fill { most_mib: share }, share)?;
        let [total, free, got] = run(command, || {})?.map(|mib| mib as u64);
        ensure!(total == share, "a share of {share} MiB looked like {total} MiB");
        ensure!(
            got <= free && got < share,
            "it got {got} MiB, with {free} of its {share} MiB free"
        );
        ensure!(
            got + 2 * STEP_MIB > free,
            "it got only {got} MiB, with {free} of its {share} MiB free"
        );
        Ok(format!("a share of {share} MiB gave {got} MiB beside its context, and no more"))
    }

    pub fn compute_cap(&self, nvml: &mut WorkerConnection) -> Result<String> {
        let blind = |finding: Finding| {
            anyhow!("the driver does not report each process's use: {}", finding.evidence)
        };
        Governor::check(nvml, &self.gpu.uuid).map_err(blind)?;
        let [free] = run(self.command(Probe::Load { millis: 1000 })?, || {})?;
        let (folder, command) =
            self.limited(Probe::Load { millis: 5000 }, self.gpu.sellable().0)?;
        let limits = Limits::open(&Root::this_machine(), folder.path())?;
        let (mut governor, mut pacer) =
            (Governor::new(&self.gpu.uuid), Pacer::new(SHARE_PERCENT, 0));
        let mut stepped = Instant::now();
        // In a container, the driver may list the child by a PID that we do not know. The card is idle.
        let [held] = run(command, || {
            if stepped.elapsed() >= TICK {
                stepped += TICK;
                governor.step(nvml, &mut [Governed { limits: &limits, pacer: &mut pacer }], |_| {
                    Some(0)
                });
            }
        })?;
        let percent = 100.0 * held / free;
        let seen = format!("a share of {SHARE_PERCENT}% ran at {percent:.0}% of the card's speed");
        ensure!((percent - f64::from(SHARE_PERCENT)).abs() <= TOLERANCE_POINTS, seen);
        Ok(seen)
    }

    fn command(&self, probe: Probe) -> Result<Command> {
        // CUDA cannot use a card in MIG mode whole.
        let device = self.gpu.mig_instances.first().map_or(&self.gpu.uuid, |mig| &mig.uuid);
        let mut command = worker::own_program(SUBCOMMAND, self.libraries);
        command
            .arg(serde_json::to_string(&probe)?)
            .env("CUDA_VISIBLE_DEVICES", &**device)
            .env("CUDA_CACHE_DISABLE", "1");
        Ok(command)
    }

    fn limited(&self, probe: Probe, mib: u64) -> Result<(TempDir, Command)> {
        let folder = tempfile::tempdir()
            .context("cannot make a temporary folder; set TMPDIR to a writable one")?;
        let flags = rustix::fs::statvfs(folder.path())?.f_flag;
        ensure!(
            !flags.contains(rustix::fs::StatVfsMountFlags::NOEXEC),
            "the temporary folder is mounted noexec; set TMPDIR to another"
        );
        limits::prepare(
            &Root::this_machine(),
            folder.path(),
            &[(self.gpu.uuid.clone(), Mib(mib))],
        )?;
        let mut command = self.command(probe)?;
        command.env("LD_PRELOAD", limits::preload_path(folder.path()));
        Ok((folder, command))
    }
}

fn run<const N: usize>(command: Command, meanwhile: impl FnMut()) -> Result<[f64; N]> {
    let (status, output) =
        programs::run_within(command, DEADLINE, meanwhile).context("the CUDA program")?;
    let answer: Result<Vec<f64>, ProbeFailure> = serde_json::from_str(&output)
        .map_err(|_| anyhow!("the CUDA program ended with {status}"))?;
    answer?.try_into().map_err(|_| anyhow!("the CUDA program answered {output}"))
}
