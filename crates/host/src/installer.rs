//! Whose driver a machine has: its own, a driver container's, or none.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use gpuyard_core::driver::installer::{Platform, ROOT, Survey, VARIABLE};

use crate::{Root, driver_files::Search, kernel};

/// By the images' contract, it holds the host PID of the container's first process.
const PID_FILE: &str = "/run/nvidia/nvidia-driver.pid";

pub fn survey(root: &Root, chosen_root: Option<&Path>) -> Survey {
    let os_release = root.read("/etc/os-release").or_else(|_| root.read("/usr/lib/os-release"));
    let has_module = kernel::has_module(root);
    let has_own = chosen_root.is_some_and(|chosen| chosen != ROOT)
        || Search::new(root, None).has_driver_outside(ROOT.as_ref())
        || kernel::has_source(root)
        || has_module == Some(true);
    let is_unexplained =
        || !has_own && kernel::loaded_version(root).is_some() && has_module.is_none();
    Survey {
        platform: Platform::parse(
            &os_release.unwrap_or_default(),
            &kernel::release(root).unwrap_or_default(),
        ),
        has_own,
        is_taken: container(root)
            .map_or_else(is_unexplained, |container| container.recipe.is_none()),
        has_module: has_module == Some(true),
        is_abandoned: !has_own
            && root.exists(PID_FILE)
            && container(root).is_none_or(|container| !container.is_mounted),
        running: running(root),
    }
}

/// Cheap enough to poll.
pub fn running(root: &Root) -> Option<String> {
    container(root).filter(|container| container.is_mounted)?.recipe
}

#[derive(PartialEq)]
pub struct Container {
    recipe: Option<String>,
    /// One that could not unload its driver leaves its root behind, which is not its successor's.
    is_mounted: bool,
}

pub fn container(root: &Root) -> Option<Container> {
    let pid: u32 = root.read(PID_FILE).ok()?.trim().parse().ok()?;
    let of_process = |name: &str| root.unresolved(format!("/proc/{pid}/{name}").as_ref());
    let environment = fs::read(of_process("environ")).ok()?;
    let variable = |name: &str| {
        let mut pairs =
            environment.split(|&byte| byte == 0).filter_map(|pair| str::from_utf8(pair).ok());
        pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(String::from)
    };
    // The number may be another process's by now.
    variable("DRIVER_VERSION").or_else(|| variable(VARIABLE))?;
    let identity = |path: &Path| fs::metadata(path).ok().map(|folder| (folder.dev(), folder.ino()));
    let own_root = identity(&of_process("root"))?;
    Some(Container {
        recipe: variable(VARIABLE),
        is_mounted: identity(&root.local(ROOT)) == Some(own_root),
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use gpuyard_core::driver::installer::Survey;

    use super::*;
    use crate::root::tests::machine;

    #[test]
    fn a_container_counts_once_its_own_root_is_mounted() {
        let (dir, root) = machine(&[
            (PID_FILE, "7\n"),
            ("/proc/7/environ", "DRIVER_VERSION=580\0GPUYARD_DRIVER=abc\0"),
            ("/run/nvidia/driver/usr/lib64/libcuda.so.580.1", ""),
            ("/elsewhere/file", ""),
        ]);
        for (own_root, expected) in [("elsewhere", None), ("run/nvidia/driver", Some("abc"))] {
            _ = fs::remove_file(dir.path().join("proc/7/root"));
            symlink(dir.path().join(own_root), dir.path().join("proc/7/root")).unwrap();
            let Survey { running, has_own, .. } = survey(&root, None);
            assert_eq!((running.as_deref(), has_own), (expected, false));
        }
        root.write("/proc/7/environ", "DRIVER_VERSION=580\0").unwrap();
        assert!(survey(&root, None).is_taken);
    }

    #[test]
    fn any_trace_of_a_hosts_driver_keeps_ours_away() {
        for trace in [
            ("/usr/lib64/libnvidia-ml.so.580.1", ""),
            ("/var/lib/dkms/nvidia/580/x", ""),
            ("/lib/modules/modules.dep", "extra/nvidia.ko:"),
        ] {
            assert!(survey(&machine(&[trace]).1, None).has_own, "{trace:?}");
        }
    }
}
