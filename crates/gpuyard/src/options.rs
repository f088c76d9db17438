//! Options that several commands share.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use gpuyard_host::Root;

pub(crate) const STATE_DIR: &str = "/var/lib/gpuyard";

#[derive(Args)]
pub(crate) struct Machine {
    /// Where the machine's file system is mounted
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = root)]
    pub(crate) root: Root,
    /// Where the driver lies on the machine [default: search the usual places]
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    pub(crate) driver_root: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Output {
    Table,
    Json,
}

pub(crate) fn root(text: &str) -> Result<Root, String> {
    Root::open(text.as_ref()).map_err(|error| format!("{error:#}"))
}

pub(crate) fn absolute(text: &str) -> Result<PathBuf, &'static str> {
    if text.starts_with('/') {
        Ok(text.into())
    } else {
        Err("give the machine's own path, starting with /")
    }
}
