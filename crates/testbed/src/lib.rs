//! Where the product is tried: builds, images, simulated machines and the local cluster.

pub mod arm;
pub mod build;
pub mod cluster;
pub mod dist;
pub mod hardware;
pub mod image;
pub mod release;
pub mod run;
pub mod sim;
pub mod tools;

use std::{
    env,
    path::{Path, PathBuf},
};

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate lies in crates/")
}

/// Found from this program's own path, so that `CARGO_TARGET_DIR` is honoured.
pub fn target_dir() -> PathBuf {
    let exe = env::current_exe().unwrap_or_default();
    let debug = exe.ancestors().find(|dir| dir.ends_with("debug"));
    debug.and_then(Path::parent).map_or_else(|| workspace().join("target"), Path::to_owned)
}

/// Real captures and traces are not part of the project. `GPUYARD_DATA` names a folder of them.
pub fn data_dir() -> PathBuf {
    env::var_os("GPUYARD_DATA").map_or_else(|| workspace().join("../shared/data"), PathBuf::from)
}

/// Announces a step that may take a while.
pub fn step(text: impl std::fmt::Display) {
    eprintln!("==> {text}");
}
