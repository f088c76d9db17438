//! `gpuyard cdi`

use std::{
    io::{self, Write},
    path::{PathBuf, absolute},
};

use anyhow::Result;
use gpuyard_core::container::{capability::Capabilities, cdi};
use gpuyard_host::Root;

use crate::options::Machine;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Write a spec of nvidia.com/gpu devices: by index, by UUID, and all
    Generate {
        #[command(flatten)]
        machine: Machine,
        /// Such as /etc/cdi/gpuyard.json [default: standard output]
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

pub(crate) fn run(Command::Generate { machine, output }: Command) -> Result<()> {
    let (resources, inventory) =
        gpuyard_host::prepare(&machine.root, machine.driver_root.as_deref(), Capabilities::ALL)?;
    let spec = gpuyard_host::cdi::generate(&machine.root, &resources, &inventory).unwrap_or_else(|error| {
        eprintln!("note: the spec has no hook, which some images need; run this as root for one ({error:#})");
        cdi::spec(&resources, &inventory, false)
    });
    let Some(path) = output.map(absolute).transpose()? else {
        return Ok(io::stdout().write_all(spec.as_bytes())?);
    };

    let here = Root::this_machine();
    gpuyard_host::output::write(&path, spec.as_bytes(), 0o644)?;
    let (path, specs) = (here.resolve(path), gpuyard_host::cdi::specs(&here));
    for (other, ..) in
        specs.iter().filter(|(other, ..)| *other != path && other.parent() == path.parent())
    {
        eprintln!(
            "note: {} names the same devices, which makes them unusable; delete one of the two",
            other.display()
        );
    }
    Ok(())
}
