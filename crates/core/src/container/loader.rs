//! What leads an image's loader to the right driver, whatever the image's own cache says.
//!
//! The mounts work in every container. Where the spec can be edited, the hook and two search paths
//! follow. `gpuyard_hook` is the side that runs in the container.

use std::path::{Path, PathBuf};

use gpuyard_hook::{FORWARD_COMPATIBLE, LIBRARIES};

use crate::driver::files::{STAGED_CONFIG, STAGED_HOOK, STAGED_VERSION};

pub use gpuyard_hook::{PATH as HOOK, SCRATCH};

/// These options are for a tmpfs that the hook writes to, as whichever user the container has.
pub const SCRATCH_OPTIONS: [&str; 5] = ["nosuid", "nodev", "noexec", "mode=1777", "size=64k"];
/// Ahead of the image's own on the usual `PATH`.
pub(crate) const LDCONFIG: &str = "/usr/local/sbin/ldconfig";

const PROGRAMS: &str = "/usr/local/nvidia/bin";
/// It sorts before the `00-cuda-compat.conf` and `000_cuda.conf` of images.
pub(crate) const CONFIG: &str = "/etc/ld.so.conf.d/00-0-gpuyard.conf";

/// Each of the staged files that is also mounted by itself, and where.
pub(crate) fn mounts(is_forward_compatible: bool) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    let version = is_forward_compatible.then_some((STAGED_VERSION, FORWARD_COMPATIBLE));
    let all = [(STAGED_HOOK, HOOK), (STAGED_CONFIG, CONFIG)].into_iter().chain(version);
    all.map(|(source, target)| (source.into(), target.into()))
}

/// The variables to replace, in a container whose own are given by `own`.
///
/// The libraries go last: that still beats the cache, and a folder that the image names itself wins,
/// as it does under NVIDIA's toolkit. The programs go first, for `ldconfig`.
pub fn search_paths<'a>(own: impl Fn(&str) -> Option<&'a str>) -> Vec<(String, String)> {
    let lacks = |list: &str, folder: &str| !list.split(':').any(|entry| Path::new(entry) == folder);
    let libraries = match own("LD_LIBRARY_PATH").unwrap_or_default() {
        // An empty entry would mean the working folder.
        "" => Some(LIBRARIES.into()),
        list => lacks(list, LIBRARIES).then(|| format!("{list}:{LIBRARIES}")),
    };
    let programs = own("PATH").filter(|list| !list.is_empty() && lacks(list, PROGRAMS));
    [("LD_LIBRARY_PATH", libraries), ("PATH", programs.map(|list| format!("{PROGRAMS}:{list}")))]
        .into_iter()
        .filter_map(|(name, value)| Some((name.into(), value?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(own: &str, expected: &str) {
        let own =
            |name: &str| own.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let changed = search_paths(own).into_iter().map(|(name, value)| format!("{name}={value}"));
        assert_eq!(Vec::from_iter(changed).join(" "), expected);
    }

    #[test]
    fn the_images_own_paths_stay() {
        check("", "LD_LIBRARY_PATH=/usr/local/nvidia/lib64");
        check("LD_LIBRARY_PATH= PATH=", "LD_LIBRARY_PATH=/usr/local/nvidia/lib64");
        check(
            "LD_LIBRARY_PATH=/opt PATH=/bin",
            "LD_LIBRARY_PATH=/opt:/usr/local/nvidia/lib64 PATH=/usr/local/nvidia/bin:/bin",
        );
        check("LD_LIBRARY_PATH=/usr/local/nvidia/lib64/:/opt PATH=/bin:/usr/local/nvidia/bin", "");
    }
}
