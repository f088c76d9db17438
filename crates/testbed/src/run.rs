//! Running other programs, and waiting for conditions.

use std::{
    ffi::OsStr,
    io::Write,
    os::unix::process::ExitStatusExt,
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, getpid, kill_process};

/// Far more than anything takes on two busy cores.
const PATIENCE_SECONDS: u64 = 180;

pub trait Run {
    /// Adds arguments that are separated by spaces.
    fn words(&mut self, words: &str) -> &mut Self;
    /// Runs it with its output shown.
    fn run(&mut self) -> Result<()>;
    /// Returns its output, trimmed. A failure carries what it said.
    fn read(&mut self) -> Result<String> {
        self.feed("")
    }
    /// As [`Run::read`], with a text on its standard input, which it must read before it says much.
    fn feed(&mut self, input: &str) -> Result<String>;
}

impl Run for Command {
    fn words(&mut self, words: &str) -> &mut Self {
        self.args(words.split_whitespace())
    }

    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| missing(self))?;
        // sudo may give its command a terminal of its own, and then a Ctrl-C reaches only that.
        if status.signal() == Some(Signal::INT.as_raw()) {
            kill_process(getpid(), Signal::INT)?;
        }
        ensure!(status.success(), "`{}` ended with {status}", line(self));
        Ok(())
    }

    fn feed(&mut self, input: &str) -> Result<String> {
        self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.spawn().with_context(|| missing(self))?;
        child.stdin.take().context("no standard input")?.write_all(input.as_bytes())?;
        let output = child.wait_with_output()?;
        let [out, error] = [&output.stdout, &output.stderr]
            .map(|bytes| String::from_utf8_lossy(bytes).trim().to_owned());
        ensure!(
            output.status.success(),
            "`{}` ended with {}\n{out}\n{error}",
            line(self),
            output.status
        );
        Ok(out)
    }
}

fn line(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

fn missing(command: &Command) -> String {
    format!("cannot run {}; is it installed?", command.get_program().display())
}

pub fn on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let system = ["/usr/sbin", "/sbin"].map(Into::into);
    std::env::split_paths(&path).chain(system).any(|dir| dir.join(program).is_file())
}

/// Asks for a password where sudo wants one.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if rustix::process::geteuid().is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.args(["--prompt", "The local cluster needs root. Password for %p: ", "--"]).arg(program);
    sudo
}

/// Tries until it succeeds. A time-out carries the last error.
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let seconds =
        std::env::var("GPUYARD_PATIENCE").map_or(Ok(PATIENCE_SECONDS), |text| text.parse());
    let (start, patience) = (
        Instant::now(),
        Duration::from_secs(seconds.context("GPUYARD_PATIENCE is no number of seconds")?),
    );
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed() > patience => {
                bail!("gave up waiting for {what}: {error:#}")
            }
            Err(_) => sleep(
                (start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(500)),
            ),
        }
    }
}
