//! A container's edits, in NRI's words.

use std::path::Path;

use gpuyard_api::nri as wire;
use gpuyard_core::container::{
    edits::{Edits, TRITON_PATH, inside_volumes},
    loader,
};

pub(super) fn has_mount(container: &wire::Container, target: impl AsRef<Path>) -> bool {
    container.mounts.iter().any(|own| Path::new(&own.destination) == target.as_ref())
}

/// The last of a name wins.
pub(super) fn variable<'a>(container: &'a wire::Container, name: &str) -> Option<&'a str> {
    container.env.iter().rev().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

/// The adjustment, with the hook and its search paths, which every GPU container gets.
pub(super) fn of(
    Edits { devices, mut mounts, mut env, .. }: Edits,
    container: &wire::Container,
) -> wire::Adjustment {
    let own = || container.mounts.iter().map(|own| Path::new(&own.destination));
    mounts.retain(|mount| !own().any(|own| mount.gives_way_to(own)));
    if variable(container, TRITON_PATH).is_some() {
        env.remove(TRITON_PATH);
    }
    env.extend(loader::search_paths(|name| variable(container, name)));
    let mounts = mounts.iter().map(|mount| wire::Mount {
        destination: mount.target.display().to_string(),
        kind: "bind".into(),
        source: mount.source.display().to_string(),
        options: mount.options().into_iter().map(Into::into).collect(),
    });
    // NRI takes out a mount whose destination is given with a dash before it.
    let removals = inside_volumes(&Vec::from_iter(own())).into_iter().map(|target| wire::Mount {
        destination: format!("-{}", target.display()),
        ..Default::default()
    });
    // A CDI spec of ours brings both.
    let needs_hook = !has_mount(container, loader::SCRATCH);
    let scratch = needs_hook.then(|| wire::Mount {
        destination: loader::SCRATCH.into(),
        kind: "tmpfs".into(),
        source: "tmpfs".into(),
        options: loader::SCRATCH_OPTIONS.map(Into::into).into(),
    });
    let hook = wire::Hook { path: loader::HOOK.into(), args: vec![loader::HOOK.into()] };
    let devices = devices.into_iter().map(|(path, number)| wire::Device {
        path,
        kind: "c".into(),
        major: number.major.into(),
        minor: number.minor.into(),
        mode: Some(wire::Mode { value: 0o666 }),
    });
    wire::Adjustment {
        mounts: mounts.chain(scratch).chain(removals).collect(),
        env: env.into_iter().map(|(name, value)| wire::Variable { name, value }).collect(),
        hooks: needs_hook.then(|| wire::Hooks { start_container: vec![hook] }),
        linux: Some(wire::LinuxAdjustment { devices: devices.collect() }),
    }
}
