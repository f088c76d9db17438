//! How soon a fatal Xid reaches a real kubelet, and what a storm in the kernel log costs.

use std::{
    fs,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use gpuyard_sim::health::inject;
use testbed::{
    build::Profile,
    cluster::{Cluster, Containerd, Options},
    run::Run,
};

use super::{
    agent::{CHECKPOINT, memory},
    summary,
};

const CARDS: usize = 16;
const STORM: usize = 100_000;

pub(super) fn run() -> Result<()> {
    let options = Options {
        profile: Profile::Dist,
        ..Options::new(Containerd::V2, &[&format!("t4*{CARDS}")])
    };
    let cluster = Cluster::named("bench")?.start(&options)?;
    cluster.install_chart("--set controller.enabled=false")?;
    cluster.xtask_on("node1")?.arg("bench-health").run()?;
    cluster.wait_until("gpunode/node1", "{.status.offered}", "0")?;
    let events = cluster.get("events --field-selector reason=GpuXid", "{.items[*].reason}")?;
    println!("  events for the storm     {:6}", events.split_whitespace().count());
    cluster.end();
    Ok(())
}

pub fn on_node() -> Result<()> {
    // The kubelet's checkpoint lists the healthy cards.
    let isolate = |card: usize| {
        let start = Instant::now();
        inject(Path::new("/"), &card.to_string(), "xid=79")?;
        while fs::read_to_string(CHECKPOINT)?.matches("GPU-").count() >= CARDS - card {
            ensure!(start.elapsed() < Duration::from_secs(30), "the kubelet has not heard of it");
            sleep(Duration::from_micros(200));
        }
        let time = start.elapsed();
        // For what follows a fault to end. Uneven, so that no timer of the agent's keeps step.
        sleep(Duration::from_millis(500 + 7 * card as u64));
        Ok(time)
    };
    let mut times = (0..CARDS - 1).map(isolate).collect::<Result<Vec<_>>>()?;
    println!(
        "\nFrom an Xid 79 until the kubelet has stored it\n                           {}",
        summary(&mut times)
    );

    println!("Resident memory before a storm of {STORM} lines");
    memory()?;
    inject(Path::new("/"), &(CARDS - 1).to_string(), &format!("storm={STORM}"))?;
    sleep(Duration::from_secs(2));
    isolate(CARDS - 1)?;
    println!("And after it");
    memory()
}
