//! A simulated NVIDIA machine. It knows nothing of gpuyard, and is meant to be as awkward as a real one.

pub mod capture;
pub mod card;
pub mod health;
pub mod install;
pub mod kernel;
pub mod library;
pub mod live;
pub mod machine;
pub mod mig;
pub mod ptx;
pub mod readings;
pub mod state;

mod stub;

use std::{fs, os::unix::fs::symlink, path::Path};

use anyhow::{Context, Result};

/// Replaces a file with a new inode, as a package manager does.
fn put(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    make_room(path)
        .and_then(|()| fs::write(path, contents))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn link(path: &Path, target: impl AsRef<Path>) -> Result<()> {
    make_room(path)
        .and_then(|()| symlink(target, path))
        .with_context(|| format!("cannot link {}", path.display()))
}

fn make_room(path: &Path) -> std::io::Result<()> {
    _ = fs::remove_file(path);
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
