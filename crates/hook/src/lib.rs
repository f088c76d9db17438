//! The one program of ours that runs in a GPU container: as its `startContainer` hook, and as `ldconfig`.
//!
//! The runtime starts such a hook after it has dropped to the container's user, capabilities and
//! seccomp filter. So this can do nothing to the image that the container could not do itself.
//!
//! `build.rs` compiles the crate with `cfg(program)`, and with no dependency. The ordinary build gives
//! the rest of gpuyard that [`PROGRAM`], and the paths that both sides must agree on.

pub mod compat;
pub mod egl;

mod ldconfig;

use std::{
    env, fs, io,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::ExitCode,
};

#[cfg(not(program))]
pub const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hook"));

/// Where a container has the program.
pub const PATH: &str = "/usr/lib/gpuyard/hook";
/// The argument that says that only a CDI spec has edited the container.
pub const FROM_CDI: &str = "cdi";
/// The host's libraries.
pub const LIBRARIES: &str = "/usr/local/nvidia/lib64";
/// Holds the host's driver version. It is mounted only for cards that allow a newer libcuda.
pub const FORWARD_COMPATIBLE: &str = "/usr/lib/gpuyard/forward-compatible";
/// A tmpfs, since the container's own files may be read-only, or another user's.
pub const SCRATCH: &str = "/usr/lib/gpuyard/run";
/// A link to the image's cuda-compat, where that is to be used. Every search tries it before [`LIBRARIES`].
pub const CHOSEN_COMPAT: &str = "/usr/lib/gpuyard/run/loader/compat";

/// Has an entry for each ResourceClaim that gives the container a share.
pub const CLAIMS: &str = "/usr/lib/gpuyard/claims";
/// The shim mounts it when it caps a container.
const BUDGET: &str = "/usr/lib/gpuyard/budget";
/// `off` keeps a container on the host's libcuda.
const COMPAT_VARIABLE: &str = "GPUYARD_CUDA_COMPAT";
pub const CAP_VARIABLES: [&str; 2] = ["GPUYARD_GPU_MEMORY", "GPUYARD_GPU_MILLI"];

pub fn main() -> ExitCode {
    let mut words = env::args_os();
    if Path::new(&words.next().unwrap_or_default()).ends_with("ldconfig") {
        return ldconfig::stand_in(&Vec::from_iter(words));
    }
    if words.any(|word| word == FROM_CDI) {
        if let Some(name) = unheld_cap() {
            eprintln!(
                "gpuyard: {name} is set, but CDI alone cannot cap a container; add --runtime=nvidia, or unset it [cap-needs-the-shim]"
            );
            return ExitCode::FAILURE;
        }
        // A container mounts one budget, so a second claim's would lift the first one's caps.
        if fs::read_dir(CLAIMS).is_ok_and(|claims| claims.count() > 1) {
            eprintln!(
                "gpuyard: the container has shares from several claims; put their requests in one claim [claim-not-prepared]"
            );
            return ExitCode::FAILURE;
        }
        _ = egl::write_profile();
    }
    // A failure would stop the container, and most images work without these steps.
    _ = choose_compat();
    _ = ldconfig::refresh_cache();
    ExitCode::SUCCESS
}

fn unheld_cap() -> Option<&'static str> {
    let is_set = |name: &&str| env::var(name).is_ok_and(|value| !value.trim().is_empty());
    CAP_VARIABLES.into_iter().find(is_set).filter(|_| !Path::new(BUDGET).exists())
}

fn choose_compat() -> io::Result<()> {
    // The folder is made in any case, so that no other user of the container can plant the link.
    let folder = Path::new(CHOSEN_COMPAT).with_file_name("");
    fs::create_dir(&folder)?;
    fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
    let is_off =
        env::var(COMPAT_VARIABLE).is_ok_and(|value| value.trim().eq_ignore_ascii_case("off"));
    if !is_off
        && compat::suits(compat::FOLDER.as_ref(), fs::read_to_string(FORWARD_COMPATIBLE)?.trim())
    {
        symlink(compat::FOLDER, CHOSEN_COMPAT)?;
    }
    Ok(())
}
