//! Container engines' configuration: which program runs a container that names no runtime.

use std::path::{Path, PathBuf};

use toml_edit::{DocumentMut, Item};

use crate::Root;

const CONTAINERD: [&str; 5] = [
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/var/snap/microk8s/current/args/containerd.toml",
    "/etc/k0s/containerd.toml",
    "/etc/containerd/config.toml",
];
const CRI_PLUGINS: [&str; 3] = ["cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"];

/// NVIDIA's runtime as the default gives every GPU to any pod whose image sets
/// `NVIDIA_VISIBLE_DEVICES=all`, as CUDA images do. Returns the evidence.
pub fn leftover_default_runtime(root: &Root) -> Option<String> {
    let containerd = CONTAINERD.iter().filter_map(|path| containerd_default(root, path.as_ref()));
    let mut defaults = containerd.chain(crio_default(root)).chain(docker_default(root));
    let (config, program) = defaults.find(|(_, program)| obeys_variables(root, program))?;
    Some(format!(
        "{} makes {program} the default runtime, so pods that ask for no GPU can take any through NVIDIA_VISIBLE_DEVICES",
        config.display()
    ))
}

fn obeys_variables(root: &Root, program: &str) -> bool {
    let program = Path::new(program);
    let is_nvidias = program
        .file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"nvidia-container-runtime"));
    // The GPU Operator keeps the settings beside the program.
    let settings = [program.with_file_name(".config"), "/etc".into()];
    let settings = settings
        .iter()
        .find_map(|base| toml(root, &base.join("nvidia-container-runtime/config.toml")));
    let accepts = |settings: DocumentMut| {
        settings.get("accept-nvidia-visible-devices-envvar-when-unprivileged")?.as_bool()
    };
    is_nvidias && settings.and_then(accepts).unwrap_or(true)
}

fn toml(root: &Root, path: &Path) -> Option<DocumentMut> {
    root.read(path).ok()?.parse().ok()
}

/// The text at a key in the last file that has it, with that file.
fn last<'a>(files: &'a [(PathBuf, DocumentMut)], keys: &[&str]) -> Option<(&'a PathBuf, &'a str)> {
    files.iter().rev().find_map(|(path, document)| {
        let item = keys.iter().try_fold(document.as_item(), |item, key| item.get(key));
        Some((path, item.and_then(Item::as_str)?))
    })
}

fn load(root: &Root, paths: impl IntoIterator<Item = PathBuf>) -> Vec<(PathBuf, DocumentMut)> {
    paths
        .into_iter()
        .filter_map(|path| toml(root, &path).map(|document| (path, document)))
        .collect()
}

fn containerd_default(root: &Root, config: &Path) -> Option<(PathBuf, String)> {
    let main = toml(root, config)?;
    let imports = main.get("imports").and_then(Item::as_array).into_iter().flatten();
    let imports = imports
        .filter_map(|pattern| pattern.as_str())
        .flat_map(|pattern| root.glob(config.with_file_name(pattern)));
    let files = load(root, [config.to_owned()].into_iter().chain(imports));
    let get = |keys: &[&str]| {
        CRI_PLUGINS
            .iter()
            .rev()
            .find_map(|cri| last(&files, &[&["plugins", cri, "containerd"], keys].concat()))
    };
    let name = get(&["default_runtime_name"]).map_or("runc", |(_, name)| name);
    let (path, program) = get(&["runtimes", name, "options", "BinaryName"])?;
    Some((path.clone(), program.to_owned()))
}

fn crio_default(root: &Root) -> Option<(PathBuf, String)> {
    let files = load(
        root,
        ["/etc/crio/crio.conf", "/etc/crio/crio.conf.d/*"]
            .iter()
            .flat_map(|pattern| root.glob(pattern)),
    );
    let (path, name) = last(&files, &["crio", "runtime", "default_runtime"])?;
    let (_, program) = last(&files, &["crio", "runtime", "runtimes", name, "runtime_path"])?;
    Some((path.clone(), program.to_owned()))
}

fn docker_default(root: &Root) -> Option<(PathBuf, String)> {
    const CONFIG: &str = "/etc/docker/daemon.json";
    // Docker runs pods only behind cri-dockerd.
    root.exists("/run/cri-dockerd.sock").then_some(())?;
    let config: serde_json::Value =
        serde_json::from_str(root.read(CONFIG).ok()?.trim_start_matches('\u{feff}')).ok()?;
    let program = config["runtimes"][config["default-runtime"].as_str()?]["path"].as_str()?;
    Some((CONFIG.into(), program.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tests::machine;

    const RUNTIME: &str = "[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.nvidia.options]\n\
                           BinaryName = '/usr/bin/nvidia-container-runtime'\n";
    const DEFAULT: &str =
        "[plugins.'io.containerd.grpc.v1.cri'.containerd]\ndefault_runtime_name = 'nvidia'\n";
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
