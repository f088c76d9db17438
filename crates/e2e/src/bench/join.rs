//! From a driver container's last step until the Node offers its 8 GPUs.

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serde_json::json;
use testbed::{
    build::Profile,
    cluster::{Cluster, Containerd, Options},
    run::{Run, wait_for},
};

use super::summary;

const RUNS: u32 = 7;
const REAL_SIZE_MIB: u32 = 700;

pub(super) fn run() -> Result<()> {
    let options =
        Options { profile: Profile::Dist, ..Options::new(Containerd::V2, &["bare:h100*8"]) };
    // A node's /opt is another mount than its /var/lib, so no link leads there.
    for (state_dir, staging) in [("/var/lib/gpuyard", "linked"), ("/opt/gpuyard", "copied")] {
        let cluster = Cluster::named("bench")?.start(&options)?;
        cluster.install_chart(&format!("--set controller.replicas=1,stateDir={state_dir}"))?;
        println!(
            "From the driver's root being mounted until the Node offers 8 GPUs, files {staging}"
        );
        cluster.xtask_on("node1")?.arg("bench-join").arg(cluster.kubeconfig()).run()?;
        cluster.end();
    }
    Ok(())
}

pub fn on_node(kubeconfig: &Path) -> Result<()> {
    let kubectl = |words: &str| {
        let mut kubectl = Command::new("kubectl");
        kubectl.env("KUBECONFIG", kubeconfig).env("HOME", "/run").words(words);
        kubectl
    };
    let offered = r#"--output=jsonpath={.status.allocatable.nvidia\.com/gpu}{"\n"}"#;
    let mut watch =
        kubectl("get node node1 --watch").arg(offered).stdout(Stdio::piped()).spawn()?;
    let mut counts =
        BufReader::new(watch.stdout.take().context("no output")?).lines().map_while(Result::ok);
    // Each new recipe is a new driver, to be staged and proven from scratch.
    let mut change = |run: u32, padding: u32| {
        let patch = json!({ "spec": { "driver": { "env": { "RUN": run.to_string(), "PAD_MIB": padding.to_string() } } } });
        let mounted = thread::spawn(|| {
            for wanted in [false, true] {
                while Path::new("/run/nvidia/driver/usr").exists() != wanted {
                    sleep(Duration::from_millis(2));
                }
            }
            Instant::now()
        });
        kubectl("patch gpupolicy default --type merge --patch").arg(patch.to_string()).read()?;
        counts
            .find(|count| count == "0")
            .and(counts.find(|count| count == "8"))
            .context("the watch has ended")?;
        let time = mounted.join().ok().context("the clock has panicked")?.elapsed();
        wait_for("the rollout", || {
            kubectl("wait gpupolicy/default --for condition=DriversCurrent").read()
        })
        .map(|_| time)
    };
    let mut time = |padding| (0..RUNS).map(|run| change(run, padding)).collect::<Result<Vec<_>>>();
    let (mut small, mut large) = (time(0)?, time(REAL_SIZE_MIB)?);
    watch.kill()?;
    watch.wait()?;

    println!("  the simulated driver's files {}", summary(&mut small));
    println!("  padded to {REAL_SIZE_MIB} MiB            {}", summary(&mut large));
    Ok(())
}
