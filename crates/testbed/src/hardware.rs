//! `cargo xtask hardware`: the kit that anybody with a GPU can run.

use std::{fs, path::Path};

use anyhow::{Result, ensure};

use crate::{
    build::{Profile, build, cargo, stripped},
    run::Run,
    step, target_dir,
};

const MAX_BYTES: u64 = 60_000_000;

/// Fills `folder` with `run` and the `gpuyard` that it tries.
pub fn pack(profile: Profile, folder: &Path) -> Result<()> {
    let gpuyard = build(profile)?.gpuyard;
    let run = match profile {
        Profile::Dev => stripped(&target_dir().join("debug/gpuyard-kit"))?,
        Profile::Dist => {
            cargo()?.words("build --profile dist --package gpuyard-kit").run()?;
            target_dir().join("dist/gpuyard-kit")
        }
    };
    fs::create_dir_all(folder)?;
    let bytes = fs::copy(run, folder.join("run"))? + fs::copy(gpuyard, folder.join("gpuyard"))?;
    ensure!(profile == Profile::Dev || bytes < MAX_BYTES, "the kit has grown to {bytes} bytes");
    step(format!("{} holds the kit, in {} MB", folder.display(), bytes.div_ceil(1_000_000)));
    Ok(())
}
