//! The shim, the hook and the limiter in a container for Arm, which the real runc starts.

use std::{fs, os::unix::fs::symlink, process::Command};

use gpuyard_sim::install::Layout;
use serde_json::{Value, json};
use testbed::{arm, run::Run, tools};

use crate::{BUILT, Sim};

/// Shows the simulated machine in `$1` as this one, and runs the bundle in `$2` through the shim.
const RUN: &str = r#"mount -t overlay none -o "lowerdir=$1/usr:/usr" /usr
    for node in null zero full random urandom tty; do touch "$1/dev/$node"; mount --bind /dev/$node "$1/dev/$node"; done
    for path in dev run proc/devices proc/driver sys/bus/pci/devices; do mount --rbind "$1/$path" /$path; done
    "$2/nvidia-persistenced" &
    until [ -S /run/nvidia-persistenced/door ]; do sleep 0.1; done
    "$2/gpuyard-runtime" --root "$2/state" run --bundle "$2" arm"#;

#[test]
#[cfg_attr(not(target_arch = "aarch64"), ignore = "the cluster tests cover x86-64")]
fn a_container_gets_its_card_and_its_cap() {
    let (sim, bundle) = (Sim::new("t4*2", Layout::Ubuntu), tempfile::tempdir().unwrap());
    let (bundle, runc) = (bundle.path(), tools::RUNC.program("runc").unwrap());
    symlink(&BUILT.gpuyard, bundle.join("gpuyard-runtime")).unwrap();
    symlink(&BUILT.sim.tools, bundle.join("nvidia-persistenced")).unwrap();
    symlink(&runc, sim.dir().join("usr/bin/runc")).unwrap();

    // An image of the Debian family, with no ldconfig.
    let image = bundle.join("rootfs");
    fs::create_dir_all(image.join("usr/lib")).unwrap();
    let glibc = image.join("usr/lib/aarch64-linux-gnu");
    Command::new("cp").arg("-RL").args([arm::libraries().unwrap(), glibc]).run().unwrap();
    symlink("usr/lib", image.join("lib")).unwrap();
    let loader = "ld-linux-aarch64.so.1";
    symlink(format!("aarch64-linux-gnu/{loader}"), image.join("usr/lib").join(loader)).unwrap();
    fs::copy(&BUILT.sim.tools, image.join("cuda-client")).unwrap();

    Command::new(runc).words("spec --rootless").current_dir(bundle).run().unwrap();
    let config = bundle.join("config.json");
    let mut spec: Value = serde_json::from_slice(&fs::read(&config).unwrap()).unwrap();
    spec["process"]["terminal"] = false.into();
    spec["process"]["args"] = json!(["/cuda-client", "info", "linear=2048", "linear=2048"]);
    spec["process"]["env"] = json!(["NVIDIA_VISIBLE_DEVICES=1", "GPUYARD_GPU_MEMORY=3072"]);
    // The tests have a user namespace already, and in another runc may not mount `/proc`.
    spec["linux"] = json!({ "namespaces": [{ "type": "mount" }, { "type": "pid" }, { "type": "ipc" }, { "type": "uts" }] });
    fs::write(&config, spec.to_string()).unwrap();

    let mut unshare = Command::new("unshare");
    let output = unshare
        .words("--mount-proc --pid --fork timeout 60 sh -ec")
        .args([RUN, "sh"])
        .args([sim.dir(), bundle]);
    let output = output.output().unwrap();
    let steps = "info: 2546 of 3072 MiB free\nlinear=2048: ok\nlinear=2048: cuMemAlloc_v2 gave 2\n";
    assert_eq!(String::from_utf8_lossy(&output.stdout), steps, "{output:?}");
    let edited = fs::read_to_string(config).unwrap();
    for part in ["startContainer", "/usr/lib/aarch64-linux-gnu/libcuda.so.1"] {
        assert!(edited.contains(part), "{edited}");
    }
}
