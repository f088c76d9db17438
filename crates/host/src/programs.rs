//! Runs the machine's own programs, which know its configuration and its libraries.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, OsStr},
    io,
    os::unix::{ffi::OsStringExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

use crate::Root;

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Every program of that name, on our own `PATH` where the machine is this one, then on the system's.
pub(crate) fn find_all<'a>(root: &'a Root, name: &'a str) -> impl Iterator<Item = PathBuf> + 'a {
    let own = std::env::var_os("PATH").filter(|_| root.is_this_machine()).unwrap_or_default();
    let folders: Vec<_> =
        std::env::split_paths(&own).chain(std::env::split_paths(SYSTEM_PATH)).collect();
    folders
        .into_iter()
        .map(move |folder| folder.join(name))
        .filter(|path| path.is_absolute() && root.local(path).is_file())
}

pub(crate) fn find(root: &Root, name: &str) -> Option<PathBuf> {
    find_all(root, name).next()
}

/// Returns its output. A failure carries the last line of its complaint.
pub(crate) fn run(root: &Root, program: &Path, arguments: &[impl AsRef<OsStr>]) -> Result<String> {
    let mut command = Command::new(program);
    command.args(arguments).env_clear().env("PATH", SYSTEM_PATH).stdin(Stdio::null());
    if !root.is_this_machine() {
        let path = CString::new(root.local("/").into_os_string().into_vec())?;
        let enter = move || {
            rustix::process::chroot(path.as_c_str())?;
            Ok(rustix::process::chdir(c"/")?)
        };
        // SAFETY: between fork and exec the closure makes two system calls and allocates nothing.
        unsafe { command.pre_exec(enter) };
    }
    let output = command.output().with_context(|| format!("cannot run {}", program.display()))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{}",
        complaint
            .trim()
            .lines()
            .last()
            .map_or(format!("{} ended with {}", program.display(), output.status), Into::into)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Runs a program that calls the driver, and so may hang. Returns how it ended, and its short output.
pub(crate) fn run_within(
    mut command: Command,
    deadline: Duration,
    meanwhile: impl FnMut(),
) -> Result<(ExitStatus, String)> {
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let output = child.stdout.take().context("no output")?;
    Ok((wait(child, deadline, meanwhile)?, io::read_to_string(output)?))
}

fn wait(mut child: Child, deadline: Duration, mut meanwhile: impl FnMut()) -> Result<ExitStatus> {
    let start = Instant::now();
    while start.elapsed() < deadline {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        meanwhile();
        thread::sleep(Duration::from_millis(5));
    }
    end(child, ());
    bail!("it did not end in {deadline:?}")
}

/// `token` is dropped when it has gone.
pub(crate) fn end(mut child: Child, token: impl Send + 'static) {
    _ = child.kill();
    // A process that is stuck in the kernel may never die.
    thread::spawn(move || (child.wait(), token));
}
