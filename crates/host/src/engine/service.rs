//! The engine's own programs: its parser, its service and its health.

use std::{
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use gpuyard_core::{
    engine::{RUNTIME, toml::is_template},
    model::version::Version,
};

use super::{Engine, files};
use crate::{Root, programs};

const COMES_UP_WITHIN: Duration = Duration::from_secs(30);
/// Catches an engine that starts and then falls over.
const STAYS_UP_FOR: Duration = Duration::from_secs(2);

pub(super) enum Verdict {
    Accepted,
    /// containerd passes over a plugin's table that is named for another config version.
    LacksRuntime,
    Refused(anyhow::Error),
    Unchecked,
}

pub(super) fn daemon(root: &Root, engine: Engine) -> Option<PathBuf> {
    match engine {
        Engine::Containerd => programs::find(root, "containerd"),
        Engine::Docker => programs::find(root, "dockerd"),
        Engine::Crio => programs::find(root, "crio"),
        // What they read is generated later.
        Engine::K3s | Engine::Rke2 | Engine::Microk8s | Engine::K0s => None,
    }
}

pub(super) fn containerd_version(root: &Root) -> Option<Version> {
    let line = programs::run(root, &daemon(root, Engine::Containerd)?, &["--version"]).ok()?;
    line.split([' ', '~', '+', '-', 'v']).filter(|word| word.contains('.')).find_map(Version::parse)
}

pub(super) fn check(root: &Root, engine: Engine, config: &Path) -> Verdict {
    let Some(daemon) = daemon(root, engine).filter(|_| root.exists(config) && !is_template(config))
    else {
        return Verdict::Unchecked;
    };
    let run = |arguments: &[&str]| programs::run(root, &daemon, arguments);
    let path = config.to_string_lossy();
    let output = match engine {
        Engine::Docker if run(&["--help"]).is_ok_and(|help| !help.contains("--validate")) => {
            return Verdict::Unchecked;
        }
        Engine::Docker => run(&["--validate", "--config-file", &path]),
        Engine::Crio if config.starts_with("/etc/crio") => run(&["config"]),
        Engine::Crio => run(&["--config", &path, "config"]),
        _ => run(&["--config", &path, "config", "dump"]),
    };
    match output {
        Ok(dump)
            if engine == Engine::Containerd && !dump.contains(&format!(".runtimes.{RUNTIME}")) =>
        {
            let is_default = dump
                .lines()
                .any(|line| line.contains("default_runtime_name") && line.contains(RUNTIME));
            match is_default {
                true => Verdict::Refused(anyhow!(
                    "it takes the default runtime but not its table; bring the file to this containerd's config version"
                )),
                false => Verdict::LacksRuntime,
            }
        }
        Ok(_) => Verdict::Accepted,
        Err(error) => Verdict::Refused(error),
    }
}

pub(super) struct Service<'a> {
    root: &'a Root,
    systemctl: PathBuf,
    unit: &'static str,
    /// containerd's client and socket. Its CRI plugin can fail while the daemon runs on.
    ctr: Option<(PathBuf, String)>,
    /// Plugins that were failing before we came.
    failing: Vec<String>,
}

impl<'a> Service<'a> {
    pub(super) fn find(root: &'a Root, engine: Engine, config: &Path) -> Result<Self> {
        let systemctl = programs::find(root, "systemctl")
            .context("--restart needs systemd; leave it out, and restart the engine yourself")?;
        let units: &[_] = match engine {
            Engine::Containerd => &["containerd"],
            Engine::Docker => &["docker"],
            Engine::Crio => &["crio"],
            Engine::K3s => &["k3s", "k3s-agent"],
            Engine::Rke2 => &["rke2-server", "rke2-agent"],
            Engine::Microk8s => &["snap.microk8s.daemon-containerd"],
            Engine::K0s => &["k0sworker", "k0scontroller"],
        };
        let active =
            units.iter().find(|unit| programs::run(root, &systemctl, &["is-active", unit]).is_ok());
        let socket = files::open(root, config)
            .ok()
            .and_then(|file| Some(file.get(&["grpc", "address"])?.as_str()?.to_owned()));
        let ctr = programs::find(root, "ctr").filter(|_| engine == Engine::Containerd);
        let ctr = ctr.map(|ctr| (ctr, socket.unwrap_or("/run/containerd/containerd.sock".into())));
        let mut service =
            Self { root, systemctl, unit: active.unwrap_or(&units[0]), ctr, failing: Vec::new() };
        if active.is_some() {
            service.failing = service.failing_plugins().unwrap_or_default();
        }
        Ok(service)
    }

    fn systemctl(&self, verb: &str) -> Result<String> {
        programs::run(self.root, &self.systemctl, &[verb, self.unit])
    }

    fn failing_plugins(&self) -> Result<Vec<String>> {
        let Some((ctr, socket)) = &self.ctr else { return Ok(Vec::new()) };
        let table = programs::run(
            self.root,
            ctr,
            &["--address", socket, "--timeout", "5s", "plugins", "ls"],
        )?;
        let failing =
            table.lines().filter(|line| line.trim_end().ends_with("error") && line.contains("cri"));
        Ok(failing
            .map(|line| line.split_whitespace().take(2).collect::<Vec<_>>().join("."))
            .collect())
    }

    /// Succeeds once the engine is up and healthy.
    pub(super) fn restart(&self) -> Result<()> {
        // After several failed starts systemd refuses another.
        _ = self.systemctl("reset-failed");
        let outcome = self.systemctl("restart").and_then(|_| {
            let start = Instant::now();
            loop {
                sleep(STAYS_UP_FOR);
                match self.systemctl("is-active").and_then(|_| self.failing_plugins()) {
                    Err(_) if start.elapsed() < COMES_UP_WITHIN => {}
                    answer => return answer,
                }
            }
        });
        let healthy = outcome.and_then(|mut failing| {
            failing.retain(|plugin| !self.failing.contains(plugin));
            ensure!(failing.is_empty(), "its plugin {} failed to load", failing.join(", "));
            Ok(())
        });
        healthy.with_context(|| {
            format!("{0} did not come up healthy (see `journalctl -u {0}`)", self.unit)
        })
    }
}
