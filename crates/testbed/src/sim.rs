//! Lays out a simulated machine in a folder, for `gpuyard --root`.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use gpuyard_sim::{
    install::{Binaries, Layout, install},
    kernel,
    machine::Machine,
};

/// A machine in good order: driver installed, modules loaded, device nodes made.
pub fn lay_out(dir: &Path, machine: &Machine, layout: Layout, binaries: &Binaries) -> Result<()> {
    let mut entries = fs::create_dir_all(dir)
        .and_then(|()| fs::read_dir(dir))
        .with_context(|| format!("cannot make {}", dir.display()))?;
    ensure!(entries.next().is_none(), "{} is not empty; name a new folder", dir.display());
    kernel::power_on(dir, machine)?;
    if !machine.gpus.is_empty() {
        install(dir, binaries, layout, &machine.driver_version)?;
        kernel::load(dir, true)?;
        kernel::make_nodes(dir)?;
    }
    if machine.gpus.iter().any(|gpu| gpu.nvlinks > 0) {
        fs::create_dir(dir.join("proc/900"))?;
        fs::write(dir.join("proc/900/comm"), "nv-fabricmanage\n")?;
    }
    Ok(())
}
