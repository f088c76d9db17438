//! What the control plane's and the nodes' PID 1 have in common.

use std::{
    collections::HashMap,
    ffi::CString,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::{
    mount::{MountFlags, mount_bind},
    process::{WaitOptions, wait},
};

use crate::run::Run;

pub(super) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The machines' own network. It leads nowhere else.
/// A range for examples, which no real network has. So a kubeconfig that is used outside reaches nobody.
pub(super) const NETWORK: &str = "198.51.100";
const RESTART_DELAY: Duration = Duration::from_millis(200);

pub(super) fn mount(kind: &str, target: impl AsRef<Path>, options: &str) -> Result<()> {
    let target = target.as_ref();
    fs::create_dir_all(target)?;
    rustix::mount::mount(kind, target, kind, MountFlags::empty(), &*CString::new(options)?)
        .with_context(|| format!("cannot mount {kind} on {}", target.display()))
}

/// Puts a plain file over one of the kernel's.
pub(super) fn cover(target: &str, scratch: &Path, contents: &str) -> Result<()> {
    let file = scratch.join(target.replace('/', "_"));
    fs::write(&file, contents)?;
    mount_bind(&file, target).with_context(|| format!("cannot cover {target}"))
}

/// Tells the outside this machine's PID. Must come before it mounts a `/proc` of its own.
pub(super) fn announce(dir: &Path) -> Result<()> {
    fs::write(dir.join("init.new"), fs::read_link("/proc/self")?.as_os_str().as_encoded_bytes())?;
    Ok(fs::rename(dir.join("init.new"), dir.join("init.pid"))?)
}

/// Runs `ip` commands, one a line.
pub(super) fn ip(command: &mut Command, script: &str) -> Result<()> {
    command.words("-batch -").feed(script).map(drop)
}

/// Daemons that are started again whenever they end. Each has `NAME.log` and `NAME.pid`.
pub(super) struct Services {
    logs: PathBuf,
    pids: PathBuf,
    running: HashMap<u32, Command>,
}

impl Services {
    pub(super) fn new(logs: &Path, pids: &Path) -> Self {
        Self { logs: logs.into(), pids: pids.into(), running: HashMap::new() }
    }

    pub(super) fn start(&mut self, program: impl AsRef<Path>, arguments: &str) -> Result<()> {
        let mut command = Command::new(program.as_ref());
        command.words(arguments);
        self.spawn(command)
    }

    fn spawn(&mut self, mut command: Command) -> Result<()> {
        let name = Path::new(command.get_program()).file_name().unwrap_or_default().to_owned();
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.logs.join(&name).with_extension("log"))?;
        let pid = command.stdout(log.try_clone()?).stderr(log).spawn()?.id();
        fs::write(self.pids.join(&name).with_extension("pid"), pid.to_string())?;
        self.running.insert(pid, command);
        Ok(())
    }

    /// Also reaps the machine's orphans.
    pub(super) fn supervise(mut self) -> Result<()> {
        loop {
            let ended = wait(WaitOptions::empty())?.map(|(pid, _)| pid.as_raw_pid().unsigned_abs());
            if let Some(command) = ended.and_then(|pid| self.running.remove(&pid)) {
                sleep(RESTART_DELAY);
                self.spawn(command)?;
            }
        }
    }
}
