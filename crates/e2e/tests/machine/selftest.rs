//! `gpuyard selftest`

use std::process::Command;

use gpuyard_sim::install::Layout;
use serde_json::Value;
use testbed::{run::Run, tools, workspace};

use crate::Sim;

fn checks(sim: &Sim, options: &str) -> (Option<i32>, Vec<String>) {
    let output = sim.gpuyard(format!("selftest -o json {options}").trim());
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let line = |check: &Value| {
        ["check", "result", "detail"].map(|name| check[name].as_str().unwrap()).join(" ")
    };
    (output.status.code(), report["checks"].as_array().unwrap().iter().map(line).collect())
}

#[test]
fn a_good_card_runs_the_kernel_and_holds_both_caps() {
    let (_, checks) = checks(&Sim::new("t4*2", Layout::Debian), "--gpu 1");
    let expected = [
        "inventory passed driver 580.178.04 has 2 GPU(s)",
        "kernel passed 8192 threads gave the right results",
        "memory-cap passed a share of 1536 MiB gave 992 MiB beside its context, and no more",
    ];
    assert_eq!(checks[..3], expected);
    // How near it comes depends on how busy this machine is; `bench limiter` measures that.
    assert!(checks[3].contains("a share of 30% ran at"), "{checks:?}");
}

#[test]
fn a_failure_names_its_cause() {
    let sim = Sim::new("t4", Layout::Ubuntu);
    let fails_with = |options: &str, text: &str| {
        let (status, checks) = checks(&sim, options);
        assert!(status == Some(1) && checks.last().unwrap().contains(text), "{checks:?}");
    };
    fails_with("--gpu 7", "there is no GPU 7");
    sim.remove_library("libnvidia-ptxjitcompiler");
    fails_with("", "kernel failed cuModuleLoadData gave CUDA error 221");
    sim.remove_library("libcuda");
    fails_with("", "[libcuda-missing-on-host]");
}

#[test]
fn its_kernel_passes_ptxas() {
    for architecture in ["sm_52", "sm_75", "sm_90", "sm_120"] {
        let mut ptxas =
            Command::new(tools::CUDA.fetch().unwrap().join("nvidia/cuda_nvcc/bin/ptxas"));
        ptxas.args([
            "--warning-as-error",
            "--output-file",
            "/dev/null",
            "--gpu-name",
            architecture,
        ]);
        ptxas.arg(workspace().join("crates/host/src/kernel.ptx")).read().unwrap();
    }
}
