//! What the shim adds to the life of a container that runs `true`.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::Result;
use serde_json::{Value, json};
use testbed::{
    build::Profile,
    cluster::{Cluster, Containerd, Options},
    image,
    run::Run,
};

use super::{driver_start, median, summary};

const RUNS: usize = 201;
const BUNDLE: &str = "/run/bundle";

pub(super) fn run() -> Result<()> {
    let options = Options { profile: Profile::Dist, ..Options::new(Containerd::V2, &["t4*2"]) };
    let cluster = Cluster::named("bench")?.start(&options)?;
    cluster.xtask_on("node1")?.arg("bench-shim").run()?;
    cluster.end();
    Ok(())
}

pub fn on_node() -> Result<()> {
    let shell = |script: &str| Command::new("sh").args(["-ec", script]).read();
    shell(&format!(
        "gpuyard runtime configure --engine containerd; mkdir -p {BUNDLE}/rootfs /run/image; cd {BUNDLE}; runc spec
         ctr --namespace k8s.io images mount {} /run/image",
        image::WORKLOAD
    ))?;
    let config = Path::new(BUNDLE).join("config.json");
    let mut spec: Value = serde_json::from_slice(&fs::read(&config)?)?;
    spec["process"]["terminal"] = false.into();
    spec["process"]["args"] = json!(["/bin/true"]);

    let mut time = |runtime: &str, env: &[&str]| {
        spec["process"]["env"] = json!(env);
        fs::write(&config, spec.to_string())?;
        // A fresh root each time, since making the mount points is part of the cost.
        shell(&format!(
            "cd {BUNDLE}; mkdir upper work; mount -t overlay -o lowerdir=/run/image,upperdir=upper,workdir=work overlay rootfs"
        ))?;
        let start = Instant::now();
        Command::new(runtime)
            .args(["run", "--bundle", BUNDLE, "bench"])
            .stdin(Stdio::null())
            .run()?;
        let time = start.elapsed();
        shell(&format!("cd {BUNDLE}; umount rootfs; rm -r upper work")).map(|_| time)
    };
    let mut times: [Vec<Duration>; 4] = Default::default();
    // In turns, so that a busy moment hits each alike.
    for _ in 0..RUNS {
        let round = [
            time("runc", &[])?,
            time("gpuyard-runtime", &[])?,
            time("gpuyard-runtime", &["NVIDIA_VISIBLE_DEVICES=0"])?,
            driver_start()?,
        ];
        times.iter_mut().zip(round).for_each(|(times, time)| times.push(time));
    }

    println!("\n`run` of a container, from exec to exit");
    for (name, times) in
        ["runc", "shim, no GPU", "shim, one GPU", "  the driver's own"].iter().zip(&mut times)
    {
        println!("  {name:24} {}", summary(times));
    }
    let [bare, plain, gpu, driver] = times.map(|mut times| median(&mut times).as_secs_f64() * 1e3);
    println!(
        "Added by the shim\n  with no GPU              {:6.1} ms\n  with one, less the driver{:6.1} ms",
        plain - bare,
        gpu - bare - driver
    );
    Ok(())
}
