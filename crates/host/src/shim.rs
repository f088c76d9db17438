//! The OCI runtime shim: edits a bundle that wants GPUs, then becomes runc or crun.

use std::{
    convert::Infallible,
    ffi::OsString,
    fs::{self, File},
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use gpuyard_core::{
    cause,
    edits::{Files, Request, container_edits},
    oci::Spec,
    runc::{Exec, Invocation},
    share,
};
use serde_json::{Value, json};

use crate::{
    Root,
    agent_socket::{self, Question},
    engine::{WRAPPED, is_ours, trust},
    limits, programs,
};

/// At a fixed path, since the shim has no configuration, and on disk, since after a reboot pods start
/// before the agent does.
pub const SERVED: &str = "/var/lib/gpuyard/served";
/// Where the GPU Operator puts NVIDIA's runtime and its settings.
const OPERATORS_RUNTIME: &str = "/usr/local/nvidia/toolkit/nvidia-container-runtime";
/// CRI-O's packages keep their runtimes off the `PATH`.
const CRIO_RUNTIMES: &str = "/usr/libexec/crio";

/// From now on, variables grant pods nothing.
pub fn mark_served(root: &Root) -> Result<()> {
    if root.exists(SERVED) {
        return Ok(());
    }
    root.write(
        SERVED,
        "While this file exists, gpuyard-runtime gives pods no GPU for their variables.\n",
    )
}

pub(crate) fn is_served(root: &Root) -> bool {
    root.exists(SERVED)
}

/// Returns only with a failure, which by then is also in the engine's log file.
pub fn run(arguments: &[OsString]) -> anyhow::Error {
    let invocation = Invocation::parse(arguments);
    let Err(error) = become_runtime(&Root::this_machine(), &invocation, arguments);
    if let Some(mut log) =
        invocation.log.and_then(|path| File::options().create(true).append(true).open(path).ok())
    {
        _ = writeln!(log, "{}", json!({ "level": "error", "msg": format!("gpuyard: {error:#}") }));
    }
    error
}

fn become_runtime(
    root: &Root,
    invocation: &Invocation,
    arguments: &[OsString],
) -> Result<Infallible> {
    let runtime = find_runtime(root, invocation.prefers_crun)?;
    if let Some(bundle) = &invocation.bundle {
        edit(root, &bundle.join("config.json"))?;
    }
    if let Some(exec) = &invocation.exec {
        // The process is better off without the variables than not run.
        _ = lend_variables(root, &runtime, &arguments[..exec.globals], exec);
    }
    Err(Command::new(&runtime).args(arguments).exec())
        .with_context(|| format!("cannot run {}", runtime.display()))
}

fn find_runtime(root: &Root, prefers_crun: bool) -> Result<PathBuf> {
    let names = if prefers_crun { ["crun", "runc"] } else { ["runc", "crun"] };
    let places = |name| {
        let crios =
            std::iter::once(Path::new(CRIO_RUNTIMES).join(name)).filter(|path| path.exists());
        programs::find_all(root, name).chain(crios)
    };
    // An admin may have put us in runc's place.
    let found = fs::read_link(WRAPPED)
        .ok()
        .filter(|path| path.exists())
        .into_iter()
        .chain(names.into_iter().flat_map(places))
        .find(|path| !is_ours(root, path));
    Ok(found.ok_or_else(|| {
        cause::OCI_RUNTIME_MISSING.found("neither runc nor crun is on this host's PATH")
    })?)
}

fn edit(root: &Root, config: &Path) -> Result<()> {
    // What cannot be read is for the runtime to complain of.
    let text = fs::read_to_string(config).ok().filter(|text| Spec::may_want_gpus(text));
    let Some(mut spec) = text.and_then(|text| serde_json::from_str(&text).ok()).map(Spec) else {
        return Ok(());
    };

    let had_hook = spec.strip_hook();
    if let Some((pod_uid, container)) = spec.awaited_share()
        && let Some(edits) = agent_socket::ask(
            root,
            &Question { pod_uid: pod_uid.into(), container: container.into() },
        )?
    {
        spec.apply(&edits);
        return root.write(std::path::absolute(config)?, &spec.0.to_string());
    }
    let wish = spec
        .wish(trust(root, OPERATORS_RUNTIME.as_ref()))
        .filter(|_| !(spec.is_in_a_pod() && root.exists(SERVED)))
        .transpose()?;
    if let Some(wish) = &wish {
        let (supply, inventory) = crate::prepare(root, None, wish.capabilities)?;
        let request = Request {
            devices: &wish.grant(&inventory)?,
            extras: &[],
            files: Files::Installed(wish.capabilities),
        };
        let mut edits = container_edits(&supply, request);
        let caps = wish.caps(request.devices)?;
        if !caps.is_empty() {
            // In the bundle, which the engine removes with the container.
            edits.mounts.extend(limits::prepare(
                root,
                &std::path::absolute(config)?.with_file_name("gpuyard"),
                &caps,
            )?);
        }
        spec.apply(&edits);
    }
    if had_hook || wish.is_some() {
        root.write(std::path::absolute(config)?, &spec.0.to_string())?;
    }
    Ok(())
}

fn lend_variables(root: &Root, runtime: &Path, globals: &[OsString], exec: &Exec) -> Result<()> {
    let text = fs::read_to_string(&exec.process)?;
    if !text.contains(share::MARKER) {
        return Ok(());
    }
    let state = Command::new(runtime).args(globals).arg("state").arg(&exec.container).output()?;
    let state: Value = serde_json::from_slice(&state.stdout)?;
    let config = Path::new(state["bundle"].as_str().context("no bundle")?).join("config.json");
    let mut process = serde_json::from_str(&text)?;
    Spec(serde_json::from_str(&root.read(config)?)?).lend_variables(&mut process);
    root.write(std::path::absolute(&exec.process)?, &process.to_string())
}
