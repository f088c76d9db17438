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

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use testbed::{
    build::Profile,
    cluster::{CONTROL_PLANE, Cluster, Containerd, Options},
    run::Run,
};

/// Each runs on the control plane of a fresh cluster, where the controller's ports are free.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Part {
    Fed,
    Start,
    Packing,
    RateWithout,
    RateWith,
}

/// A machine's speed drifts by more than the difference that is sought.
const PAIRS: usize = 5;

const ALL: &str = "fed,start,packing,rate";

/// `GPUYARD_PARTS` may name some of [`ALL`].
pub(super) fn run() -> Result<()> {
    for name in std::env::var("GPUYARD_PARTS").as_deref().unwrap_or(ALL).split(',') {
        match Part::from_str(name, false) {
            Ok(part) => println!("\n{}", part.measure()?),
            Err(_) if name == "rate" => compare_rates()?,
            Err(_) => bail!("GPUYARD_PARTS names {name:?}; give some of {ALL}"),
        }
    }
    Ok(())
}

fn compare_rates() -> Result<()> {
    let mut ratios = Vec::new();
    for _ in 0..PAIRS {
        let rate = |part: Part| anyhow::Ok(part.measure()?.parse::<f64>()?);
        let (without, with) = (rate(Part::RateWithout)?, rate(Part::RateWith)?);
        println!("{without:.0} pods a second without the extender, and {with:.0} with it");
        ratios.push(with / without);
    }
    ratios.sort_by(f64::total_cmp);
    println!("{:.2} times the rate, of {ratios:.2?}", ratios[PAIRS / 2]);
    Ok(())
}

impl Part {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    /// What [`inside`] prints.
    fn measure(self) -> Result<String> {
        let nodes: &[_] = if self == Self::Start { &["t4*4"] } else { &[] };
        let cluster = Cluster::named("bench")?
            .start(&Options { profile: Profile::Dist, ..Options::new(Containerd::V2, nodes) })?;
        match self {
            Self::Fed => {}
            Self::Start => cluster.install_for_shares("--set controller.replicas=1")?,
            Self::Packing | Self::RateWithout | Self::RateWith => live::prepare(&cluster)?,
        }
        let result = cluster.xtask_on(CONTROL_PLANE)?.args(["bench-scale", &self.name()]).read()?;
        cluster.end();
        Ok(result)
    }
}

pub fn inside(cluster: &Cluster, part: Part) -> Result<()> {
    let _proxy = spawn(cluster, "kubectl", "proxy")?;
    match part {
        Part::Fed => fed::run(cluster),
        Part::Start => start::run(cluster),
        Part::Packing => live::packing(cluster),
        Part::RateWithout | Part::RateWith => live::rate(cluster, part == Part::RateWith),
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
