//! A child process with a deadline, since anything that calls the driver may hang.

use std::{
    fs,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

const DEADLINE: Duration = Duration::from_secs(90);

/// Dropping it ends the process.
pub(crate) struct Program {
    child: Child,
    started_at: Instant,
    output: NamedTempFile,
    errors: NamedTempFile,
}

/// The output of a program that succeeds.
pub(crate) fn run(command: &mut Command) -> Result<String> {
    Program::start(command)?.finish()
}

impl Program {
    pub(crate) fn start(command: &mut Command) -> Result<Self> {
        let (output, errors) = (NamedTempFile::new()?, NamedTempFile::new()?);
        command.stdin(Stdio::piped()).stdout(output.reopen()?).stderr(errors.reopen()?);
        let child = command
            .spawn()
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Self { child, started_at: Instant::now(), output, errors })
    }

    pub(crate) fn output(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.output)?).into())
    }

    pub(crate) fn close_input(&mut self) {
        self.child.stdin = None;
    }

    /// Nothing while it runs.
    pub(crate) fn status(&mut self) -> Result<Option<ExitStatus>> {
        let status = self.child.try_wait()?;
        ensure!(
            status.is_some() || self.started_at.elapsed() < DEADLINE,
            "it did not end in {DEADLINE:?}"
        );
        Ok(status)
    }

    /// Returns early when `is_enough` accepts its output so far.
    pub(crate) fn wait(&mut self, is_enough: impl Fn(&str) -> bool) -> Result<Option<ExitStatus>> {
        loop {
            let status = self.status()?;
            if status.is_some() || is_enough(&self.output()?) {
                return Ok(status);
            }
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// Its output. A failure carries the last line of its complaint.
    pub(crate) fn finish(&mut self) -> Result<String> {
        self.close_input();
        if let Some(status) = self.wait(|_| false)?.filter(|status| !status.success()) {
            let errors = fs::read(&self.errors)?;
            match String::from_utf8_lossy(&errors).trim().lines().last() {
                Some(complaint) => bail!("{complaint}"),
                None => bail!("it ended with {status}"),
            }
        }
        self.output()
    }

    /// Its output, also where it has found a fault and failed.
    pub(crate) fn findings(mut self) -> Result<String> {
        self.finish().or_else(|error| self.output().ok().filter(|o| !o.is_empty()).ok_or(error))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // Not waited for: a process that is stuck in the kernel may never die.
        _ = self.child.kill();
    }
}
