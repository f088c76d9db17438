//! The OCI runtime shim: edits a bundle that wants GPUs, then hands over to runc or crun.

mod bundle;

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};
use gpuyard_core::{
    container::{
        oci::Spec,
        runc::{Exec, Invocation},
    },
    model::cause,
};
use serde_json::{Value, json};

use crate::{
    Root,
    engine::{WRAPPED, is_ours},
    namespaces, programs,
};

/// The marks lie at fixed paths, since the shim has no configuration, and on disk, since after a reboot pods start
/// before the agent does. Either counts, since `/var` may be full or not outlast the engine's config.
pub const SERVED: [&str; 2] = ["/var/lib/gpuyard/served", "/etc/gpuyard/served"];
/// CRI-O's packages keep their runtimes off the `PATH`.
const CRIO_RUNTIMES: &str = "/usr/libexec/crio";

/// From now on, variables grant pods nothing.
pub fn mark_served(root: &Root) -> Result<()> {
    let text = "While this file exists, gpuyard-runtime gives pods no GPU for their variables.\n";
    let [first, second] =
        SERVED.map(|mark| if root.exists(mark) { Ok(()) } else { root.write(mark, text) });
    first.or(second)
}

pub(crate) fn is_served(root: &Root) -> bool {
    SERVED.iter().any(|mark| root.exists(mark))
}

/// A failure is by then also in the engine's log file.
pub fn run(arguments: &[OsString]) -> Result<ExitCode> {
    let invocation = Invocation::parse(arguments);
    run_runtime(&Root::this_machine(), &invocation, arguments).inspect_err(|error| {
        let open = |path| File::options().create(true).append(true).open(path).ok();
        if let Some(mut log) = invocation.log.as_ref().and_then(open) {
            _ = writeln!(
                log,
                "{}",
                json!({ "level": "error", "msg": format!("gpuyard: {error:#}") })
            );
        }
    })
}

fn run_runtime(root: &Root, invocation: &Invocation, arguments: &[OsString]) -> Result<ExitCode> {
    let runtime = find_runtime(root, invocation.prefers_crun)?;
    let has_gpus = match &invocation.bundle {
        Some(bundle) => bundle::edit(root, &std::path::absolute(bundle)?)?,
        None => false,
    };
    if let Some(exec) = &invocation.exec {
        // The process is better off without the variables than not run.
        _ = lend_variables(root, &runtime, &arguments[..exec.globals], exec);
    }
    let (mut command, cannot_run) =
        (Command::new(&runtime), || format!("cannot run {}", runtime.display()));
    command.args(arguments);
    // Sockets that systemd has passed on are for this very PID.
    let may_wait = has_gpus && env::var_os("LISTEN_PID").is_none();
    let Some(pid_file) = invocation.waiting_pid_file.as_ref().filter(|_| may_wait) else {
        return Err(command.exec()).with_context(cannot_run);
    };
    let status = command.status().with_context(cannot_run)?;
    if status.success()
        && let Some(pid) =
            root.read(std::path::absolute(pid_file)?).ok().and_then(|text| text.trim().parse().ok())
    {
        // The container works without, and a rootless engine cannot do it.
        _ = namespaces::mask_driver_parameters(root, pid);
    }
    Ok(status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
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

fn lend_variables(root: &Root, runtime: &Path, globals: &[OsString], exec: &Exec) -> Result<()> {
    let text = fs::read_to_string(&exec.process)?;
    if !Spec::may_want_gpus(&text) {
        return Ok(());
    }
    let state = Command::new(runtime).args(globals).arg("state").arg(&exec.container).output()?;
    let state: Value = serde_json::from_slice(&state.stdout)?;
    let config = Path::new(state["bundle"].as_str().context("no bundle")?).join("config.json");
    let mut process = serde_json::from_str(&text)?;
    Spec(serde_json::from_str(&root.read(config)?)?).lend_variables(&mut process);
    root.write(std::path::absolute(&exec.process)?, &process.to_string())
}
