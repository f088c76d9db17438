//! What each installed engine's config says of the runtime `nvidia`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use gpuyard_core::{
    diagnosis::doctor::engines::Engine,
    engine::{containerd, crio, docker},
};

use super::{files, install};
use crate::{Root, process, programs};

/// Its program if there is such a runtime, and whether it is the default.
type Runtime = (Option<String>, bool);

/// The engines, with the reasons why others could not be read.
pub(crate) fn survey(root: &Root) -> (Vec<Engine>, Vec<String>) {
    let in_use = files::CONTAINERD_IN_USE
        .into_iter()
        .find(|path| root.exists(path))
        .unwrap_or(files::CONTAINERD);
    let readers: [(_, _, _, &dyn Fn() -> Result<Runtime>); 3] = [
        ("docker", "dockerd", files::DOCKER, &|| {
            Ok(docker::runtime(&docker::parse(
                root.read_if_there(files::DOCKER.as_ref())?.as_deref(),
            )?))
        }),
        ("containerd", "containerd", in_use, &|| {
            Ok(containerd::Config::new(&files::containerd(root, in_use.as_ref(), false)?).runtime())
        }),
        ("crio", "crio", "/etc/crio", &|| {
            Ok(crio::runtime_of(&files::open_all(root, &files::crio(root))?))
        }),
    ];
    let (mut engines, mut unread) = (Vec::new(), Vec::new());
    for (name, daemon, config, read) in readers {
        if !root.exists(config) && programs::find(root, daemon).is_none() {
            continue;
        }
        let (program, is_default) = match read() {
            Ok(runtime) => runtime,
            Err(error) => {
                // Its first line, since the rest may quote the file.
                unread.push(format!(
                    "{config} cannot be read: {}",
                    error.to_string().lines().next().unwrap_or_default()
                ));
                continue;
            }
        };
        let found = program.as_deref().and_then(|program| locate(root, program));
        let changed = root.local(config).metadata().and_then(|file| file.modified()).ok();
        let started = process::find(root, daemon).and_then(|pid| process::started(root, pid));
        engines.push(Engine {
            name,
            config: config.into(),
            is_default,
            is_shim: found.as_ref().is_some_and(|path| install::is_ours(root, path)),
            runtime: program.map(|program| (program, found.is_some())),
            started_before_config: started
                .zip(changed)
                .is_some_and(|(started, changed)| started + process::START_SLACK < changed),
        });
    }
    (engines, unread)
}

fn locate(root: &Root, program: &str) -> Option<PathBuf> {
    if Path::new(program).is_absolute() {
        root.exists(program).then(|| program.into())
    } else {
        programs::find(root, program)
    }
}
