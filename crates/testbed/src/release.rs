//! The last release, built from the repository's own history.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::{build, run::Run, step, target_dir, tools, workspace};

pub const VERSION: &str = "0.2.0";
pub const COMMIT: &str = "a39fefc";
/// The tag of its image, on a cluster that was started [`with_release`](crate::cluster::Options).
pub const TAG: &str = "released";

pub struct Release {
    pub gpuyard: PathBuf,
    pub source: PathBuf,
}

/// Builds it once, into the tools' cache.
pub fn build() -> Result<Release> {
    let source = tools::cache()?.join(format!("gpuyard-{COMMIT}"));
    let gpuyard = source.join("gpuyard");
    let lock = fs::File::create(source.with_added_extension("lock"))?;
    lock.lock()?;
    if !gpuyard.exists() {
        step(format!("building release {VERSION}"));
        fs::create_dir_all(&source)?;
        let (archive, target) = (source.join("source.tar"), source.join("target"));
        Command::new("git")
            .current_dir(workspace())
            .args(["archive", COMMIT, "--output"])
            .arg(&archive)
            .read()
            .context("this checkout lacks the release's commit; run `git fetch --unshallow`")?;
        tar::Archive::new(fs::File::open(archive)?).unpack(&source)?;
        let mut cargo = build::cargo()?;
        // It shares most dependencies with today's code. Cargo tells the two workspaces' own crates apart by version alone.
        if VERSION != env!("CARGO_PKG_VERSION") {
            cargo.env("CARGO_BUILD_BUILD_DIR", target_dir());
        }
        cargo.env("CARGO_INCREMENTAL", "0");
        cargo.current_dir(&source).words("build --locked --workspace --bin gpuyard --target-dir");
        cargo.arg(&target).run()?;
        fs::rename(build::stripped(&target.join("debug/gpuyard"))?, &gpuyard)?;
        fs::remove_dir_all(target)?;
    }
    Ok(Release { gpuyard, source })
}
