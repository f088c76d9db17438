//! `cargo xtask bench`: the figures in `docs/figures.md`.

pub mod agent;
mod diagnosis;
mod dra;
pub mod health;
pub mod join;
mod limiter;
mod mig;
mod packing;
mod room;
pub mod scale;
pub mod shim;

use std::{path::PathBuf, process::Command, time::Duration};

use anyhow::Result;
use testbed::{cluster::Cluster, run::Run};

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Bench {
    Agent,
    Dra,
    Shim,
    Packing,
    Room,
    Mig,
    Limiter,
    Health,
    Diagnosis,
    Join,
    Scale,
}

/// The part of a benchmark that runs on one of the cluster's machines.
#[derive(clap::Subcommand)]
pub enum Inside {
    #[command(subcommand, name = "bench-agent")]
    Agent(agent::OnNode),
    #[command(name = "bench-shim")]
    Shim,
    #[command(name = "bench-health")]
    Health,
    #[command(name = "bench-scale")]
    Scale { part: scale::Part },
    #[command(name = "bench-join")]
    Join { kubeconfig: PathBuf },
}

impl Inside {
    pub fn run(self, cluster: &Cluster) -> Result<()> {
        match self {
            Self::Agent(what) => agent::on_node(what),
            Self::Shim => shim::on_node(),
            Self::Health => health::on_node(),
            Self::Scale { part } => scale::inside(cluster, part),
            Self::Join { kubeconfig } => join::on_node(&kubeconfig),
        }
    }
}

/// Runs one, or all.
pub fn run(only: Option<Bench>) -> Result<()> {
    let all = <Bench as clap::ValueEnum>::value_variants().iter();
    all.filter(|&&bench| only.is_none_or(|only| only == bench)).try_for_each(|bench| match bench {
        Bench::Agent => agent::run(),
        Bench::Dra => dra::run(),
        Bench::Shim => shim::run(),
        Bench::Packing => packing::run(),
        Bench::Room => room::run(),
        Bench::Mig => mig::run(),
        Bench::Limiter => limiter::run(),
        Bench::Health => health::run(),
        Bench::Diagnosis => diagnosis::run(),
        Bench::Join => join::run(),
        Bench::Scale => scale::run(),
    })
}

/// What the simulated driver takes to start on this node, timed within a client.
fn driver_start() -> Result<Duration> {
    Ok(Duration::from_micros(Command::new("nvidia-smi").arg("time").read()?.parse()?))
}

/// The median, then the whole range.
fn summary(times: &mut [Duration]) -> String {
    let ms = |time: Duration| time.as_secs_f64() * 1e3;
    let median = median(times);
    format!(
        "{:6.1} ms  ({:.1} to {:.1}, {} runs)",
        ms(median),
        ms(times[0]),
        ms(times[times.len() - 1]),
        times.len()
    )
}

fn median(times: &mut [Duration]) -> Duration {
    times.sort();
    times[times.len() / 2]
}
