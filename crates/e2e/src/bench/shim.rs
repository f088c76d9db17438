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

    // With no variables to set, the bundle stays as the last run has left it.
    let mut time = |runtime: &str, env: Option<&[&str]>| {
        if let Some(env) = env {
            spec["process"]["env"] = json!(env);
            fs::write(&config, spec.to_string())?;
            shell(&format!("rm -rf {BUNDLE}/gpuyard*"))?;
        }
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
    let mut times: [Vec<Duration>; 5] = Default::default();
    // In turns, so that a busy moment hits each alike.
    for _ in 0..RUNS {
        let round = [
            time("runc", Some(&[]))?,
            time("gpuyard-runtime", Some(&[]))?,
            time("gpuyard-runtime", Some(&["NVIDIA_VISIBLE_DEVICES=0"]))?,
            time("runc", None)?,
            driver_start()?,
        ];
        times.iter_mut().zip(round).for_each(|(times, time)| times.push(time));
    }

    println!("\n`run` of a container, from exec to exit");
    let names =
        ["runc", "shim, no GPU", "shim, one GPU", "runc, on its edits", "the driver's own start"];
    for (name, times) in names.iter().zip(&mut times) {
        println!("  {name:24} {}", summary(times));
    }
    let [bare, plain, gpu, edited, driver] =
        times.map(|mut times| median(&mut times).as_secs_f64() * 1e3);
    println!(
        "Added by the shim\n  with no GPU              {:6.1} ms\n  with one, less the driver{:6.1} ms\n    of which runc's own    {:6.1} ms",
        plain - bare,
        gpu - bare - driver,
        edited - bare
    );
    Ok(())
}
