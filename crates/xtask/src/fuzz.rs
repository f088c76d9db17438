//! `cargo xtask fuzz`: runs libFuzzer on the targets of `crates/fuzz`, with the stable toolchain.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};
use testbed::{build::cargo, run::Run, step, target_dir, workspace};

/// Naming the platform keeps these flags from build scripts, which do not link libFuzzer.
const PLATFORM: &str = "x86_64-unknown-linux-gnu";
const FLAGS: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares -Copt-level=2 -Cdebug-assertions";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A folder's name in crates/fuzz/seeds; all of them by default
    target: Option<String>,
    /// How long each target runs
    #[arg(long, default_value_t = 60)]
    seconds: u32,
}

pub(crate) fn run(Options { target, seconds }: Options) -> Result<()> {
    let seeds = workspace().join("crates/fuzz/seeds");
    let names =
        seeds.read_dir()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let names = Vec::from_iter(names.filter(|name| target.as_ref().is_none_or(|it| it == name)));
    ensure!(!names.is_empty(), "there is no such target; {} has their names", seeds.display());

    let build = format!("build --package fuzz --features libfuzzer --target {PLATFORM}");
    cargo()?.words(&build).env("RUSTFLAGS", FLAGS).run()?;
    for name in names {
        step(format!("fuzzing {name}"));
        let folder = target_dir().join("fuzz").join(&name);
        fs::create_dir_all(folder.join("corpus"))?;
        let mut fuzzer = Command::new(target_dir().join(PLATFORM).join("debug/fuzz"));
        fuzzer.words("-verbosity=0 -print_funcs=0 -print_final_stats=1 -timeout=10");
        fuzzer.arg(format!("-max_total_time={seconds}")).arg("corpus").arg(seeds.join(&name));
        let outcome = fuzzer.current_dir(&folder).env("GPUYARD_FUZZ", &name).run();
        outcome.with_context(|| format!("the input that fails is in {}", folder.display()))?;
    }
    Ok(())
}
