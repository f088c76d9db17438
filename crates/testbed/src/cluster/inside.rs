//! The hidden commands by which the harness calls itself as root, and within its namespaces.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpuyard_sim::{
    health,
    install::{self, Layout},
};

use super::{Cluster, control_plane, keeper, node, page, plan::Plan, systemctl};

#[derive(clap::Subcommand)]
pub enum Command {
    Launch { plan: PathBuf },
    Keep,
    Isolate { machine: String },
    Confine { machine: String },
    Init { machine: String },
    Reboot { node: String },
    Driver { version: String, layout: Layout },
    Systemctl { verb: String, unit: Option<String> },
    Fault { gpu: String, kind: String },
    Page { port: u16 },
    Down,
}

pub fn run(cluster: Cluster, command: Command) -> Result<()> {
    let plan = || Plan::load(&cluster.dir().join("plan.json"));
    match command {
        Command::Launch { plan } => keeper::launch(&cluster, Plan::load(&plan)?),
        Command::Keep => keeper::keep(&cluster, &plan()?),
        Command::Isolate { machine } => keeper::isolate(&cluster, &machine),
        Command::Confine { machine } => keeper::confine(&cluster, &machine),
        Command::Init { machine } if machine == control_plane::NAME => {
            control_plane::init(&cluster, &plan()?)
        }
        Command::Init { machine } => {
            let plan = plan()?;
            node::init(
                &cluster,
                &plan,
                plan.nodes.iter().find(|node| node.name == machine).context("no such node")?,
            )
        }
        Command::Reboot { node } => keeper::reboot(&cluster, &node),
        Command::Driver { version, .. } if version == "none" => install::uninstall(Path::new("/")),
        Command::Driver { version, layout } => {
            install::install(Path::new("/"), &plan()?.sim, layout, &version)
        }
        Command::Systemctl { verb, unit } => {
            systemctl::run(&cluster, &verb, &unit.unwrap_or_default())
        }
        Command::Fault { gpu, kind } => health::inject(Path::new("/"), &gpu, &kind),
        Command::Page { port } => page::serve(&cluster, port),
        Command::Down => keeper::down(&cluster),
    }
}
