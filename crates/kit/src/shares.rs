//! Holds a program to shares, as the agent does, and measures what it gets.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::Command,
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use gpuyard_core::{
    model::{gpu::Gpu, units::Mib},
    sharing::pace::Pacer,
};
use gpuyard_host::{
    Root,
    governor::{Governed, Governor, TICK},
    limits::{self, Limits},
};
use tempfile::TempDir;

use crate::{
    Child,
    machine::Machine,
    program::{self, Program},
    report::{Recorder, judge, skip},
    workload::{Allocator, READY, STEP_MIB, Task},
};

const SHARE_MIB: u64 = 3072;
/// Of a share, what a program's context and libraries may take.
const MAX_OVERHEAD_MIB: u64 = 1024;
/// With company, the driver's samples mean something only over several seconds.
const SECONDS: u64 = 15;
const TOLERANCE_POINTS: f64 = 8.0;
/// Each program's percent of the time. One with none is not limited at all.
const MIXES: [(&str, &[Option<u32>]); 3] = [
    ("30% alone", &[Some(30)]),
    ("30% beside a busy program", &[Some(30), None]),
    ("20% beside 60%", &[Some(20), Some(60)]),
];

struct Bench<'a> {
    machine: &'a Machine,
    gpu: &'a Gpu,
    command: &'a dyn Fn(Task) -> Result<Command>,
}

/// A program's limiter and its files.
struct Share {
    folder: TempDir,
    limits: Limits,
}

pub(crate) fn check_cuda(machine: &Machine, gpu: &Gpu, recorder: &Recorder) {
    use Allocator::*;
    let command = &|task| machine.child(&Child::Workload(task), gpu);
    Bench { machine, gpu, command }.check(&[Plain, Pool, Virtual, Managed], recorder);
}

pub(crate) fn check_pytorch(machine: &Machine, gpu: &Gpu, recorder: &Recorder) {
    use Allocator::*;
    // It keeps the user's variables, which may be what finds PyTorch.
    let python = |script: &str| {
        let mut python = Command::new("python3");
        python.args(["-c", script]).env("CUDA_VISIBLE_DEVICES", &*gpu.uuid);
        python
    };
    let version =
        "import torch; assert torch.version.cuda, 'it has no CUDA'; print(torch.__version__)";
    match program::run(&mut python(version)) {
        Ok(version) => recorder.note("PyTorch", Ok(version)),
        Err(error) => {
            return recorder.record("PyTorch", skip(format!("python3 has none: {error:#}")));
        }
    }
    let command = &|task| {
        let mut command = python(include_str!("workload.py"));
        command.arg(serde_json::to_string(&task)?);
        Ok(command)
    };
    Bench { machine, gpu, command }.check(&[Plain, Pool, Virtual], recorder);
}

fn figures<const N: usize>(program: &mut Program) -> Result<[f64; N]> {
    let output = program.finish()?;
    let figures: Vec<f64> = serde_json::from_str(output.lines().last().unwrap_or_default())?;
    figures.try_into().ok().with_context(|| format!("the program answered {output}"))
}

impl Bench<'_> {
    fn check(&self, allocators: &[Allocator], recorder: &Recorder) {
        for &allocator in allocators {
            let name = format!("memory cap, {allocator:?} allocator").to_lowercase();
            recorder.record(name, self.memory_cap(allocator));
        }
        recorder.note("cost of a launch", self.launch_cost());
        match self.start(Task::Load { seconds: 3 }, None).and_then(|mut free| figures(&mut free)) {
            Ok([full_speed]) => MIXES.iter().for_each(|(name, percents)| {
                recorder.record(format!("compute, {name}"), self.compute(percents, full_speed));
            }),
            Err(error) => recorder.record("compute", Err(error)),
        }
    }

    fn share(&self, mib: u64) -> Result<Share> {
        let (root, folder) = (&Root::this_machine(), tempfile::tempdir()?);
        limits::prepare(root, folder.path(), &[(self.gpu.uuid.clone(), Mib(mib))])?;
        Ok(Share { limits: Limits::open(root, folder.path())?, folder })
    }

    /// Returns once it has its context. It goes on when its input is closed.
    fn start(&self, task: Task, share: Option<&Share>) -> Result<Program> {
        let mut command = (self.command)(task)?;
        command.envs(share.map(|share| ("LD_PRELOAD", limits::preload_path(share.folder.path()))));
        let mut program = Program::start(&mut command)?;
        if program.wait(|output| output.contains(READY))?.is_some() {
            program.finish()?;
        }
        Ok(program)
    }

    fn memory_cap(&self, allocator: Allocator) -> Result<String> {
        let mib = SHARE_MIB.min(self.gpu.sellable().0 * 3 / 4);
        let (share, task) = (self.share(mib)?, Task::Fill { allocator, most_mib: mib + STEP_MIB });
        let [total, got] = figures(&mut self.start(task, Some(&share))?)?.map(|mib| mib as u64);
        judge(
            total == mib && got < mib && got + MAX_OVERHEAD_MIB >= mib,
            format!("a share of {mib} MiB looked like {total} MiB, and gave {got} MiB"),
        )
    }

    fn launch_cost(&self) -> Result<String> {
        let share = self.share(self.gpu.sellable().0)?;
        let [bare] = figures(&mut self.start(Task::Launch, None)?)?;
        let [limited] = figures(&mut self.start(Task::Launch, Some(&share))?)?;
        let launches = share.limits.counters(&self.gpu.uuid).unwrap_or_default().launches;
        ensure!(launches > 0, "the limiter saw none of the launches");
        Ok(format!("{bare:.2} µs without the limiter, and {limited:.2} µs with it"))
    }

    fn listed_pids(&self) -> Result<BTreeSet<u32>> {
        Ok(self.machine.connect().processes(&self.gpu.uuid)?.iter().map(|used| used.pid).collect())
    }

    fn compute(&self, percents: &[Option<u32>], full_speed: f64) -> Result<String> {
        let (mut programs, mut shares, mut owners) = (Vec::new(), Vec::new(), BTreeMap::new());
        for percent in percents {
            let share = percent.map(|_| self.share(self.gpu.sellable().0)).transpose()?;
            // In a container the driver may list the host's PIDs, so a program is known by what it adds.
            let before = self.listed_pids()?;
            programs.push(self.start(Task::Load { seconds: SECONDS }, share.as_ref())?);
            let added = &self.listed_pids()? - &before;
            if added.is_empty() {
                return skip("the driver does not tell the programs apart here");
            }
            if let Some((share, percent)) = share.zip(*percent) {
                owners.extend(added.into_iter().map(|pid| (pid, shares.len())));
                shares.push((share, Pacer::new(percent, 0)));
            }
        }

        let (mut governor, mut nvml) = (Governor::new(&self.gpu.uuid), self.machine.connect());
        let mut governed = Vec::from_iter(
            shares.iter_mut().map(|(share, pacer)| Governed { limits: &share.limits, pacer }),
        );
        let mut next_step = Instant::now();
        while programs.iter_mut().any(|program| matches!(program.status(), Ok(None))) {
            governor.step(&mut nvml, &mut governed, |pid| owners.get(&pid).copied());
            programs.iter_mut().for_each(Program::close_input);
            next_step += TICK;
            thread::sleep(next_step.saturating_duration_since(Instant::now()));
        }

        let (mut seen, mut is_held) = (Vec::new(), true);
        for (program, asked) in programs.iter_mut().zip(percents) {
            let [speed] = figures(program)?;
            let percent = 100.0 * speed / full_speed;
            is_held &=
                asked.is_none_or(|asked| (percent - f64::from(asked)).abs() <= TOLERANCE_POINTS);
            seen.push(format!("{percent:.1}%"));
        }
        judge(is_held, format!("{} of the card's speed", seen.join(" and ")))
    }
}
