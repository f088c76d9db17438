//! The simulated driver speaks NVIDIA's ABI, and fails where the real one does.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use gpuyard_sim::{install::Layout, kernel};
use serde_json::{Value, json};
use testbed::run::Run;

use crate::{BUILT, LIBRARIES, Sim};

fn cuda_client(sim: &Sim) -> Command {
    let mut client = Command::new(&BUILT.sim.tools);
    client.arg0("cuda-client").env("LD_LIBRARY_PATH", sim.dir().join(LIBRARIES));
    client
}

#[test]
fn nvidias_python_binding_reads_it() {
    let sim = Sim::new("h100*2", Layout::Ubuntu);
    // It holds a context on each card once it has printed both lines.
    let mut holder = cuda_client(&sim).arg("hold").stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(holder.stdout.take().unwrap()).lines().take(2).count();
    let mut python = Command::new("python3");
    python.args(["-B", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/machine/nvml_client.py")]);
    let output = python
        .env("PYTHONPATH", testbed::tools::PYTHON.fetch().unwrap())
        .env("LD_LIBRARY_PATH", sim.dir().join(LIBRARIES))
        .read();
    holder.kill().and_then(|()| holder.wait()).unwrap();

    let expected = json!({
        "driver": "580.178.04", "cuda": 13000, "count": 2, "index": 1, "name": "NVIDIA H100 80GB HBM3", "minor": 0,
        "pci": ["00000000:21:00.0", 0x2330_10de], "capability": [9, 0], "mig": [0, 0],
        "memory": [81559, 480 + 526], "memoryV2": [81559, 480, 526], "oneSwitch": true,
        "nvlink": [1, "00000000:FE:00.0"], "processes": [[holder.id(), 526]], "pastTheEnd": "Invalid Argument",
    });
    assert_eq!((lines, serde_json::from_str::<Value>(&output.unwrap()).unwrap()), (2, expected));
}

#[test]
fn cuda_fails_as_on_a_real_machine() {
    let sim = Sim::new("t4", Layout::Ubuntu);
    let fails_with = |text: &str| {
        let error = cuda_client(&sim).read().unwrap_err().to_string();
        assert!(error.contains(text), "{error}");
    };
    assert_eq!(cuda_client(&sim).read().unwrap(), "CUDA device 0: Tesla T4, 14912 MiB");
    sim.remove_library("libnvidia-ptxjitcompiler");
    fails_with("cuModuleLoadData gave 221");
    fs::remove_file(sim.dir().join("dev/nvidia0")).unwrap();
    fails_with("cuInit gave 100");
    kernel::unload(sim.dir()).and_then(|()| kernel::load(sim.dir(), false)).unwrap();
    fails_with("cuInit gave 999");
}
