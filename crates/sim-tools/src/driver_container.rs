//! The steps of the stand-in driver image that its script cannot do.

use std::{env, path::Path};

use anyhow::{Result, bail, ensure};
use gpuyard_sim::{
    install::{self, Binaries, Layout},
    kernel,
};

/// The simulated kernel lies in the node's files, which the host's PIDs lead to.
const NODE: &str = "/proc/1/root";

pub(crate) fn run(step: &str) -> Result<()> {
    let (node, version) = (Path::new(NODE), env::var("DRIVER_VERSION")?);
    match step {
        "unload" => {
            ensure!(!kernel::is_in_use(node)?, "the modules are in use, and cannot be unloaded");
            kernel::unload(node)
        }
        "install" => {
            ensure!(
                env::var_os("FAILS_TO_BUILD").is_none(),
                "the modules of {version} do not build for this kernel"
            );
            let binaries = Binaries {
                nvml: "/opt/nvml.so".into(),
                cuda: "/opt/cuda.so".into(),
                tools: env::current_exe()?,
            };
            install::install("/".as_ref(), &binaries, Layout::Ubuntu, &version)
        }
        "load" => kernel::insert(node, &version),
        _ => bail!("usage: driver-steps unload|install|load"),
    }
}
