//! How long `doctor` takes, and what `explain` needs for a large log.

use std::{
    fs,
    io::Write,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use gpuyard_sim::{install::Layout, machine::Machine};
use testbed::{
    build::{Profile, build},
    run::Run,
    sim,
};

use super::summary;

const LOG_BYTES: usize = 100_000_000;
const LINES: [&str; 3] = [
    r#"Oct 02 10:11:12 node1 kubelet[812]: I1002 pod_workers.go:1301] "Syncing pod" pod="ml/train" err="\"nvidia\" runtime is ready""#,
    "\x1b[32m[ 1843.308145]\x1b[0m NVRM: Xid (PCI:0000:3b:00): 13, pid=1896, name=python3, Graphics SM Warp\n    Exception on (GPC 8, TPC 5, SM 0)",
    r#"time="2026-10-02T10:11:12Z" level=info msg="StartContainer for \"4f2a9c\" returns successfully""#,
];

pub(super) fn run() -> Result<()> {
    let (built, folder) = (build(Profile::Dist)?, tempfile::tempdir()?);
    let machine = folder.path().join("machine");
    sim::lay_out(&machine, &Machine::from_spec("h100*8", "bench")?, Layout::Ubuntu, &built.sim)?;
    let doctor = |_| {
        let start = Instant::now();
        Command::new(&built.gpuyard)
            .words("doctor --root")
            .arg(&machine)
            .read()
            .map(|_| start.elapsed())
    };
    println!(
        "\ndoctor, 8 GPUs             {}",
        summary(&mut (0..11).map(doctor).collect::<Result<Vec<_>>>()?)
    );

    let piece = LINES.join("\n") + "\n";
    let wide = Vec::from_iter(piece.encode_utf16().flat_map(u16::to_le_bytes));
    for (name, piece) in [("UTF-8 ", piece.into_bytes()), ("UTF-16", wide)] {
        let (log, mut peak) = (piece.repeat(LOG_BYTES / piece.len()), String::new());
        let explain = |_| {
            let start = Instant::now();
            let mut child = Command::new(&built.gpuyard)
                .arg("explain")
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?;
            child.stdin.as_ref().context("no pipe")?.write_all(&log)?;
            // It still waits for the end of its input.
            peak = fs::read_to_string(format!("/proc/{}/status", child.id()))?;
            drop(child.stdin.take());
            ensure!(
                String::from_utf8(child.wait_with_output()?.stdout)?.contains("application-xid"),
                "it missed the Xids"
            );
            Ok(start.elapsed())
        };
        let times = summary(&mut (0..5).map(explain).collect::<Result<Vec<_>>>()?);
        let peak =
            peak.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default().trim();
        println!("explain, 100 MB of {name}  {times}, at most {peak}");
    }
    Ok(())
}
