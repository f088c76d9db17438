//! The one state of a machine.
//!
//! It lies where the persistence daemon's socket would, since every GPU container is given that. It
//! is a plain file, so that a machine needs no daemon, and it is changed in place, so that containers
//! keep seeing it.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::machine::Machine;

pub const PATH: &str = "run/nvidia-persistenced/socket";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct State {
    pub machine: Machine,
    /// The version of the loaded `nvidia` module.
    pub module: Option<String>,
    /// Set while `nvidia-uvm` is loaded.
    pub uvm_major: Option<u32>,
}

impl State {
    pub fn load(root: &Path) -> Result<Self> {
        File::open(root.join(PATH))
            .and_then(|file| Self::read(&file))
            .context("this machine has no simulated GPU")
    }

    pub(crate) fn read(file: &File) -> io::Result<Self> {
        file.lock_shared()?;
        let mut bytes = vec![0; file.metadata()?.len() as usize];
        file.read_exact_at(&mut bytes, 0)?;
        file.unlock()?;
        Ok(serde_json::from_slice(&bytes)?)
    }

    pub fn save(&self, root: &Path) -> Result<()> {
        fs::create_dir_all(root.join(PATH).parent().context("no folder")?)?;
        self.write(&open(root)?)
    }

    pub(crate) fn write(&self, file: &File) -> Result<()> {
        let mut bytes = serde_json::to_vec(self)?;
        let length = bytes.len();
        file.lock()?;
        // A writer may be killed between the two steps, so the first covers all of the old state.
        bytes.resize(length.max(file.metadata()?.len() as usize), b' ');
        file.write_all_at(&bytes, 0)?;
        file.set_len(length as u64)?;
        Ok(file.unlock()?)
    }
}

pub(crate) fn open(root: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).open(root.join(PATH))
}
