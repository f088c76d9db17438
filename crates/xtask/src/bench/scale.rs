//! The controller in a large cluster, and what it costs a pod to have a GPU.

mod client;
mod fed;
mod live;
mod objects;
mod start;
mod stub;

use std::{
    fs,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::{
    build::Profile,
    cluster::{CONTROL_PLANE, Cluster, Containerd, Options},
    run::Run,
};

/// Each runs on the control plane of a fresh cluster, where the controller's ports are free.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Part {
    Fed,
    Start,
    Without,
    With,
}

/// `GPUYARD_PARTS` may name some of them.
pub(super) fn run() -> Result<()> {
    let chosen = std::env::var("GPUYARD_PARTS").ok();
    for &part in Part::value_variants() {
        let name = format!("{part:?}").to_lowercase();
        if chosen.as_ref().is_some_and(|chosen| !chosen.split(',').any(|own| own == name)) {
            continue;
        }
        let nodes: &[_] = if part == Part::Start { &["t4*4"] } else { &[] };
        let cluster = Cluster::named("bench")?
            .start(&Options { profile: Profile::Dist, ..Options::new(Containerd::V2, nodes) })?;
        match part {
            Part::Start => cluster.install_for_shares("--set controller.replicas=1")?,
            Part::Without | Part::With => live::prepare(&cluster)?,
            Part::Fed => {}
        }
        cluster.xtask_on(CONTROL_PLANE)?.args(["bench-scale", &name]).run()?;
        cluster.end();
    }
    Ok(())
}

pub fn inside(cluster: &Cluster, part: Part) -> Result<()> {
    let _proxy = spawn(cluster, "kubectl", "proxy")?;
    match part {
        Part::Fed => fed::run(cluster),
        Part::Start => start::run(cluster),
        Part::Without | Part::With => live::run(cluster, part == Part::With),
    }
}

/// Ends with its owner.
struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn program(cluster: &Cluster, name: &str) -> Command {
    let mut command = Command::new(cluster.dir().join("bin").join(name));
    command
        .env_clear()
        .env("KUBECONFIG", cluster.kubeconfig())
        .env("HOME", cluster.dir().join("home"));
    command
}

fn spawn(cluster: &Cluster, name: &str, words: &str) -> Result<Daemon> {
    let log = fs::File::create(cluster.dir().join(format!("bench-{name}.log")))?;
    program(cluster, name)
        .words(words)
        .stdout(Stdio::null())
        .stderr(log)
        .spawn()
        .map(Daemon)
        .context("cannot start it")
}
