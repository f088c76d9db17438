//! Which program runs the pods that name no runtime.

use std::path::{Path, PathBuf};

use gpuyard_core::{
    container::oci::Trust,
    engine::{NVIDIA_SHIM, containerd, crio, docker, toml::TomlFile},
};

use super::{files, install};
use crate::{Root, programs};

/// Each engine's, with the file that names it.
fn default_programs(root: &Root) -> impl Iterator<Item = (PathBuf, String)> {
    let owned = |(file, program): (&TomlFile, &str)| (file.path.clone(), program.to_owned());
    let containerd =
        files::CONTAINERD_IN_USE.iter().filter(|path| root.exists(path)).filter_map(move |path| {
            containerd::Config::new(&files::containerd(root, path.as_ref(), false).ok()?)
                .default_program()
                .map(owned)
        });
    let crio = files::open_all(root, &files::crio(root))
        .ok()
        .and_then(|files| crio::default_program(&files).map(owned));
    containerd.chain(crio)
}

fn is_shim(root: &Root, program: &Path) -> bool {
    let path = if program.is_absolute() {
        Some(program.to_owned())
    } else {
        program.to_str().and_then(|name| programs::find(root, name))
    };
    path.is_some_and(|path| root.exists(&path) && install::is_ours(root, &path))
}

pub fn default_is_shim(root: &Root) -> bool {
    default_programs(root).any(|(_, program)| is_shim(root, program.as_ref()))
}

/// NVIDIA's runtime as the default gives every GPU to any pod whose image sets
/// `NVIDIA_VISIBLE_DEVICES=all`, as CUDA images do. Returns the evidence, if that is so here.
pub fn leftover_default_runtime(root: &Root) -> Option<String> {
    let mut defaults = default_programs(root).chain(docker_default(root));
    let (config, program) =
        defaults.find(|(_, program)| obeys_variables(root, program.as_ref()))?;
    Some(format!(
        "{} makes {program} the default runtime, so pods that ask for no GPU can take any through NVIDIA_VISIBLE_DEVICES",
        config.display()
    ))
}

fn docker_default(root: &Root) -> Option<(PathBuf, String)> {
    // Docker runs pods only behind cri-dockerd.
    root.exists("/run/cri-dockerd.sock").then_some(())?;
    let config = docker::parse(root.read(files::DOCKER).ok().as_deref()).ok()?;
    Some((files::DOCKER.into(), docker::default_program(&config)?.to_owned()))
}

fn obeys_variables(root: &Root, program: &Path) -> bool {
    let is_nvidias = program
        .file_name()
        .and_then(|name| name.to_str())
        .is_some_and(|name| name.starts_with(NVIDIA_SHIM));
    is_nvidias && !is_shim(root, program) && trust(root, program).unprivileged_variables
}

/// Reads the trust from the settings of NVIDIA's runtime at `program`, or its defaults.
pub(crate) fn trust(root: &Root, program: &Path) -> Trust {
    // The GPU Operator keeps the settings beside the program.
    let settings = [program.with_file_name(".config"), "/etc".into()]
        .map(|base| base.join("nvidia-container-runtime/config.toml"));
    let settings = settings
        .iter()
        .find(|path| root.exists(path))
        .and_then(|path| files::open(root, path).ok());
    let accepts = |what| {
        settings.as_ref()?.get(&[&format!("accept-nvidia-visible-devices-{what}")])?.as_bool()
    };
    let feature = |name| settings.as_ref()?.get(&["features", name])?.as_bool();
    Trust {
        unprivileged_variables: accepts("envvar-when-unprivileged").unwrap_or(true),
        mounts: accepts("as-volume-mounts").unwrap_or(false),
        imex_requests: feature("ignore-imex-channel-requests") != Some(true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tests::machine;

    const RUNTIME: &str = "[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.nvidia.options]\n\
                           BinaryName = '/usr/bin/nvidia-container-runtime'\n";
    const DEFAULT: &str = "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.containerd]\ndefault_runtime_name = 'nvidia'\n";
    const CONFIG: &str = "/etc/containerd/config.toml";

    fn reported(files: &[(&str, &str)]) -> bool {
        leftover_default_runtime(&machine(files).1).is_some()
    }

    #[test]
    fn only_a_default_that_obeys_variables_is_reported() {
        let both = format!("\u{feff}{DEFAULT}{RUNTIME}").replace('\n', "\r\n");
        let strict = "accept-nvidia-visible-devices-envvar-when-unprivileged = false";
        assert!(reported(&[(CONFIG, &both)]));
        assert!(!reported(&[(CONFIG, RUNTIME)]));
        assert!(!reported(&[
            (CONFIG, &both),
            ("/etc/nvidia-container-runtime/config.toml", strict)
        ]));
    }

    #[test]
    fn our_shim_under_nvidias_name_is_no_leftover() {
        let (_dir, root) =
            machine(&[(CONFIG, &format!("{DEFAULT}{RUNTIME}")), ("/usr/bin/gpuyard", "")]);
        std::os::unix::fs::symlink("gpuyard", root.local("/usr/bin/nvidia-container-runtime"))
            .unwrap();
        assert_eq!(leftover_default_runtime(&root), None);
    }

    #[test]
    fn drop_ins_count() {
        let drop_in = format!("{DEFAULT}{RUNTIME}");
        for imports in
            ["imports = ['conf.d/*.toml']", "imports = ['/etc/containerd/conf.d/*.toml']"]
        {
            assert!(reported(&[
                (CONFIG, imports),
                ("/etc/containerd/conf.d/99-nvidia.toml", &drop_in)
            ]));
        }
        let crio = "[crio.runtime]\ndefault_runtime = 'nvidia'\nruntimes.nvidia.runtime_path = '/bin/nvidia-container-runtime'";
        assert!(reported(&[("/etc/crio/crio.conf.d/99-nvidia.toml", crio)]));
    }

    #[test]
    fn docker_counts_only_where_it_runs_pods() {
        let daemon = (
            "/etc/docker/daemon.json",
            r#"{"default-runtime":"n","runtimes":{"n":{"path":"nvidia-container-runtime"}}}"#,
        );
        assert!(!reported(&[daemon]));
        assert!(reported(&[daemon, ("/run/cri-dockerd.sock", "")]));
    }
}
