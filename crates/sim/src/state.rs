//! The one state of a machine.
//!
//! It lies where the persistence daemon's socket would, since every GPU container is given that. It
//! is a plain file, so that a machine needs no daemon, and it is changed in place, so that containers
//! keep seeing it.

use std::{
    fs::{self, File},
    io::{self, Write},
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
        let path = root.join(PATH);
        fs::create_dir_all(path.parent().context("no folder")?)?;
        let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
        file.lock()?;
        file.set_len(0)?;
        Ok(file.write_all(&serde_json::to_vec(self)?)?)
    }
}
