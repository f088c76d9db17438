//! Builds the product and the simulator, linked against glibc 2.17.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use gpuyard_sim::install::Binaries;

use crate::{run::Run, step, target_dir, tools, workspace};

#[derive(Debug, Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Profile {
    /// Quick to build
    #[default]
    Dev,
    /// As it ships
    Dist,
}

#[derive(Debug, Clone)]
pub struct Built {
    pub gpuyard: PathBuf,
    pub sim: Binaries,
}

pub fn sysroot() -> Result<PathBuf> {
    Ok(tools::SYSROOT.fetch()?.join("x86_64-conda-linux-gnu/sysroot"))
}

pub fn cargo() -> Result<Command> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(workspace()).env("GPUYARD_SYSROOT", sysroot()?);
    // These describe xtask, and build scripts that watch them would run again each time.
    let is_ours = |name: &str| {
        name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") || name == "OUT_DIR"
    };
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_ours)) {
        cargo.env_remove(name);
    }
    Ok(cargo)
}

pub fn build(profile: Profile) -> Result<Built> {
    step("building");
    cargo()?.words("build --workspace").run()?;
    let debug = target_dir().join("debug");
    let gpuyard = match profile {
        Profile::Dev => debug.join("gpuyard"),
        Profile::Dist => {
            cargo()?.words("build --profile dist --package gpuyard").run()?;
            target_dir().join("dist/gpuyard")
        }
    };
    let stripped = |name| stripped(&debug.join(name));
    let sim = Binaries {
        nvml: stripped("libgpuyard_sim_nvml.so")?,
        cuda: stripped("libgpuyard_sim_cuda.so")?,
        tools: stripped("gpuyard-sim-tools")?,
    };
    Ok(Built { gpuyard: self::stripped(&gpuyard)?, sim })
}

/// A copy without debug information and symbols, which are most of the file and would be copied many times.
pub(crate) fn stripped(path: &Path) -> Result<PathBuf> {
    let folder = path.with_file_name("stripped");
    std::fs::create_dir_all(&folder)?;
    let (draft, copy) = (
        tempfile::NamedTempFile::new_in(&folder)?.into_temp_path(),
        folder.join(path.file_name().unwrap_or_default()),
    );
    Command::new(env::var_os("STRIP").unwrap_or("strip".into()))
        .arg("--strip-all")
        .arg("-o")
        .arg(&draft)
        .arg(path)
        .run()?;
    std::fs::set_permissions(&draft, path.metadata()?.permissions())?;
    draft.persist(&copy)?;
    Ok(copy)
}
