//! `cargo xtask`: arguments in, one library call out.

mod demo;
mod fuzz;
mod test;

use std::{ffi::OsString, fs, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{Parser, Subcommand};
use e2e::bench::{self, Bench};
use gpuyard_sim::{install::Layout, machine::Machine};
use testbed::{
    build::{Profile, build},
    cluster::{self, Cluster, pass_through},
    image, step,
};

/// gpuyard's own tooling
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start a local cluster, install the chart, run the example and show the results
    Demo {
        /// Leave the cluster up
        #[arg(long)]
        keep: bool,
    },
    /// Check format and lints, and run every test
    Test,
    /// Build for Arm, and run the unit, limiter and shim tests under qemu
    Arm,
    /// Run libFuzzer on the parsers
    Fuzz(fuzz::Options),
    /// A real Kubernetes cluster on this machine, with simulated GPUs. GPUYARD_CLUSTER names another
    #[command(subcommand)]
    Cluster(ClusterTask),
    /// Lay out a simulated machine for `gpuyard --root DIR`
    Sim {
        /// t4*2, h100*8, none, or the path of `nvidia-smi -q -x` output
        spec: String,
        dir: PathBuf,
        /// ubuntu, debian, rhel, usr-local, gke or container
        #[arg(long, default_value = "ubuntu")]
        layout: Layout,
    },
    /// Build the agent's image as a tar file
    Image,
    /// Build the packages, in target/dist
    Dist(testbed::dist::Options),
    /// Build the kit that tries gpuyard on a real GPU, in target/hardware
    Hardware,
    /// Break a cluster again and again under pod churn, and check what the containers saw
    Soak(e2e::soak::Options),
    /// Measure the figures in the docs
    Bench { name: Option<Bench> },
    #[command(hide = true)]
    Inside {
        cluster: String,
        #[command(subcommand)]
        command: Inside,
    },
}

/// What the harness runs as root, and within the cluster's namespaces.
#[derive(Subcommand)]
enum Inside {
    #[command(flatten)]
    Cluster(cluster::inside::Command),
    #[command(flatten)]
    Bench(bench::Inside),
}

#[derive(Subcommand)]
enum ClusterTask {
    /// Build, start the nodes and install the chart
    Up(cluster::Options),
    /// Run kubectl
    #[command(disable_help_flag = true)]
    Kubectl(Rest),
    /// Run helm, in the namespace gpuyard
    #[command(disable_help_flag = true)]
    Helm(Rest),
    /// Serve the page of `gpuyard ui` on this machine's loopback
    Ui {
        #[arg(long, default_value_t = 9401, value_parser = clap::value_parser!(u16).range(1..))]
        port: u16,
    },
    /// Run a command on a node
    Exec {
        node: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Cut a node's power and boot it again
    Reboot { node: String },
    /// Replace a node's driver files; the loaded module stays until a reboot or `modprobe -r nvidia`
    Driver {
        node: String,
        /// Such as 590.48.01, or none
        version: String,
        /// ubuntu, debian, rhel, usr-local or container
        #[arg(long, default_value = "ubuntu")]
        layout: Layout,
    },
    /// Give a simulated card a fault
    Fault {
        node: String,
        /// Its index or UUID
        gpu: String,
        #[arg(help = gpuyard_sim::health::KINDS)]
        kind: String,
    },
    /// End the cluster and remove all that it made
    Down,
}

#[derive(clap::Args)]
struct Rest {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

fn main() -> ExitCode {
    run(Task::parse())
        .map_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo { keep } => demo::run(keep),
        Task::Test => test::run(),
        Task::Arm => testbed::arm::test(),
        Task::Fuzz(options) => fuzz::run(options),
        Task::Cluster(task) => run_on(&Cluster::chosen()?, task),
        Task::Sim { spec, dir, layout } => {
            testbed::sim::lay_out(
                &dir,
                &Machine::from_spec(&spec, "sim")?,
                layout,
                &build(Profile::Dev)?.sim,
            )?;
            step(format!("try `cargo run --package gpuyard -- gpus --root {}`", dir.display()));
            Ok(())
        }
        Task::Image => {
            let path = testbed::target_dir().join("dist/gpuyard-image.tar");
            fs::write(&path, image::archive(&[image::agent(&build(Profile::Dist)?)?])?)?;
            step(format!("{} holds {}", path.display(), image::AGENT));
            Ok(())
        }
        Task::Dist(options) => testbed::dist::run(&options),
        Task::Hardware => {
            testbed::hardware::pack(Profile::Dist, &testbed::target_dir().join("hardware"))
        }
        Task::Soak(options) => e2e::soak::run("soak", options),
        Task::Bench { name } => bench::run(name),
        Task::Inside { cluster, command } => match command {
            Inside::Cluster(command) => cluster::inside::run(Cluster::named(&cluster)?, command),
            Inside::Bench(part) => part.run(&Cluster::named(&cluster)?),
        },
    }
}

fn run_on(cluster: &Cluster, task: ClusterTask) -> Result<()> {
    if !matches!(task, ClusterTask::Up(_) | ClusterTask::Down) {
        cluster.ensure_up()?;
    }
    match task {
        ClusterTask::Up(options) => {
            let lease = cluster.start(&options)?;
            lease.install_for_shares(if options.dra { "--set policy.dra=true" } else { "" })?;
            step("the cluster is up");
            lease.keep()
        }
        ClusterTask::Kubectl(rest) => pass_through(cluster.kubectl().args(rest.arguments)),
        ClusterTask::Helm(rest) => pass_through(cluster.helm().args(rest.arguments)),
        ClusterTask::Ui { port } => pass_through(&mut cluster.page(port)),
        ClusterTask::Exec { node, command } => pass_through(cluster.on(&node)?.args(command)),
        ClusterTask::Reboot { node } => cluster.reboot(&node),
        ClusterTask::Driver { node, version, layout } => {
            cluster.install_driver(&node, &version, layout)
        }
        ClusterTask::Fault { node, gpu, kind } => {
            pass_through(cluster.xtask_on(&node)?.args(["fault", &gpu, &kind]))
        }
        ClusterTask::Down => cluster.down(),
    }
}
