//! The hidden commands by which the harness calls itself as root, and within its namespaces.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpuyard_sim::{
    health,
    install::{self, Layout},
};

use super::{Cluster, control_plane, keeper, node, plan::Plan, systemctl};
use crate::bench;

#[derive(clap::Args)]
pub struct Args {
    cluster: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Launch {
        plan: PathBuf,
    },
    Keep,
    Isolate {
        machine: String,
    },
    Confine {
        machine: String,
    },
    Init {
        machine: String,
    },
    Reboot {
        node: String,
    },
    Driver {
        version: String,
        layout: Layout,
    },
    #[command(subcommand)]
    BenchAgent(bench::agent::OnNode),
    BenchShim,
    BenchHealth,
    BenchScale {
        part: bench::scale::Part,
    },
    BenchJoin {
        kubeconfig: PathBuf,
    },
    Systemctl {
        verb: String,
        unit: Option<String>,
    },
    Fault {
        gpu: String,
        kind: String,
    },
    Down,
}

pub fn run(Args { cluster, command }: Args) -> Result<()> {
    let cluster = Cluster::named(&cluster)?;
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
        Command::BenchAgent(what) => bench::agent::on_node(what),
        Command::BenchShim => bench::shim::on_node(),
        Command::Systemctl { verb, unit } => {
            systemctl::run(&cluster, &verb, &unit.unwrap_or_default())
        }
        Command::Fault { gpu, kind } => health::inject(Path::new("/"), &gpu, &kind),
        Command::BenchHealth => bench::health::on_node(),
        Command::BenchJoin { kubeconfig } => bench::join::on_node(&kubeconfig),
        Command::BenchScale { part } => bench::scale::inside(&cluster, part),
        Command::Down => keeper::down(&cluster),
    }
}
