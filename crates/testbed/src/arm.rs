//! Builds for 64-bit Arm on an x86-64 machine, and runs the tests there under qemu.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{build, run::Run, step, target_dir, tools};

const TARGET: &str = "aarch64-unknown-linux-gnu";
/// The start of an ELF file for aarch64, and the bits of it that count, as binfmt_misc takes them.
const MAGIC: &str = r"\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00:\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff";
/// The tests that need no program or library of NVIDIA's or this machine's, which are for x86-64.
const TESTS: [&str; 2] = [
    "--lib -- --skip model_based",
    "--test machine -- limiter:: shim:: cdi:: staging:: gpus:: it_takes_little large_pages",
];

fn tool(name: &str) -> Result<PathBuf> {
    Ok(tools::ARM_COMPILER.fetch()?.join(format!("bin/aarch64-conda-linux-gnu-{name}")))
}

/// The folder of Debian's glibc.
pub fn libraries() -> Result<PathBuf> {
    Ok(tools::ARM_SYSTEM.fetch()?.join("usr/aarch64-linux-gnu/lib"))
}

fn cargo_with(flags: &str) -> Result<Command> {
    let (mut cargo, name) = (build::cargo()?, TARGET.replace('-', "_"));
    let setting = |key: &str| format!("CARGO_TARGET_{}_{key}", name.to_uppercase());
    cargo.env("CARGO_BUILD_TARGET", TARGET).env(setting("RUSTFLAGS"), flags);
    cargo.env(setting("LINKER"), tool("gcc")?).env("STRIP", tool("strip")?);
    cargo.env(format!("CC_{name}"), tool("gcc")?).env(format!("AR_{name}"), tool("ar")?);
    Ok(cargo)
}

/// rustc's flag for our own standard library, where the toolchain has none for Arm.
fn library_flag() -> Result<Option<String>> {
    let own = Command::new("rustc").words("--print target-libdir --target").arg(TARGET).read()?;
    let built = (!Path::new(&own).exists()).then(standard_library).transpose()?;
    Ok(built.map(|sysroot| format!("--sysroot={}", sysroot.display())))
}

fn cargo() -> Result<Command> {
    cargo_with(&library_flag()?.unwrap_or_default())
}

pub fn rustc() -> Result<Command> {
    let mut rustc = Command::new("rustc");
    rustc.args(["--target", TARGET]).args(library_flag()?);
    rustc.arg(format!("-Clinker={}", tool("gcc")?.display()));
    Ok(rustc)
}

/// For a toolchain that lacks the target. Cargo's `build-std` would not serve the limiter and the hook, which call rustc themselves.
fn standard_library() -> Result<PathBuf> {
    let version = tools::RUST_SOURCE.version();
    let sysroot = tools::cache()?.join(format!("rust-std-arm-{version}"));
    if sysroot.exists() {
        return Ok(sysroot);
    }
    ensure!(
        Command::new("rustc").arg("--version").read()?.contains(version),
        "Rust has no library for Arm here; run `rustup target add {TARGET}`, or use Rust {version}"
    );
    step("building Rust's standard library for Arm");
    let scratch = tempfile::tempdir_in(tools::cache()?)?;
    cargo_with("-Zforce-unstable-if-unmarked -Cembed-bitcode=yes")?
        .words("build --release --package sysroot --features panic-unwind,backtrace --target-dir")
        .arg(scratch.path())
        .env("RUSTC_BOOTSTRAP", "1")
        .current_dir(tools::RUST_SOURCE.fetch()?.join("lib/rustlib/src/rust/library"))
        .run()?;
    let draft = scratch.path().join("sysroot");
    let folder = draft.join(format!("lib/rustlib/{TARGET}"));
    fs::create_dir_all(&folder)?;
    fs::rename(scratch.path().join(TARGET).join("release/deps"), folder.join("lib"))?;
    fs::rename(draft, &sysroot)?;
    Ok(sysroot)
}

/// The binary as it ships.
pub fn build() -> Result<PathBuf> {
    step("building for Arm");
    cargo()?.words("build --profile dist --package gpuyard").run()?;
    Ok(target_dir().join(TARGET).join("dist/gpuyard"))
}

/// Gives a command that runs `inner` where programs for Arm start as this machine's own do.
/// It has namespaces of its own for that, which needs Linux 6.7.
pub fn emulating(inner: &Command) -> Result<Command> {
    let system = tools::ARM_SYSTEM.fetch()?;
    // qemu looks there for the loader, also in a program that has no variables.
    let etc = system.join("etc-overlay");
    fs::create_dir_all(etc.join("qemu-binfmt"))?;
    let prefix = etc.join("qemu-binfmt/aarch64");
    if !prefix.exists() {
        symlink(libraries()?.parent().context("no parent")?, prefix)?;
    }
    let script = r#"mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
        printf %s "$1" >/proc/sys/fs/binfmt_misc/register
        mount -t overlay none -o "lowerdir=$2:/etc" /etc
        shift 2; exec "$@""#;
    let qemu = system.join("usr/bin/qemu-aarch64-static");
    let mut command = Command::new("unshare");
    command.words("--user --map-root-user --mount sh -ec").args([script, "sh"]);
    // F has the kernel open qemu at once, so that it serves containers too.
    command.arg(format!(":arm:M::{MAGIC}:{}:PF", qemu.display())).arg(etc);
    command.arg(inner.get_program()).args(inner.get_args());
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.current_dir(crate::workspace());
    Ok(command)
}

/// `cargo xtask arm`
pub fn test() -> Result<()> {
    cargo()?.words("test --workspace --lib --test machine --no-run").run()?;
    cargo()?.words("build --workspace").run()?;
    let run =
        |tests| emulating(cargo()?.words("test --workspace --no-fail-fast").words(tests))?.run();
    TESTS.map(run).into_iter().collect()
}
