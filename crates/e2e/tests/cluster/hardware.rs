//! The hardware kit on the simulator, which so keeps to the driver contract.

use anyhow::Result;
use testbed::{
    build::Profile,
    cluster::{Cluster, Containerd, Options},
    hardware,
};

use crate::support::Steps;

#[test]
fn the_kit_passes_as_any_user_and_reports_a_broken_machine() -> Result<()> {
    let cluster =
        Cluster::named("test-hardware")?.start(&Options::new(Containerd::V2, &["h100*2"]))?;
    let folder = tempfile::tempdir_in(testbed::target_dir())?;
    hardware::pack(Profile::Dev, folder.path())?;
    let copy = format!("cp -r {} /opt/kit; chown -R 1000 /opt/kit", folder.path().display());
    cluster.on_node("node1", &copy)?;
    // As on any machine that has run CUDA, the device nodes are there.
    cluster.on_node("node1", "gpuyard cdi generate")?;
    let run = || {
        let script = "setpriv --reuid 1000 --regid 1000 --clear-groups /opt/kit/run /opt/kit/out >/dev/null 2>&1 && code=0 || code=$?
            cat /opt/kit/out/gpuyard-hardware.md; echo $code";
        cluster.on_node("node1", script)
    };

    let report = run()?;
    assert!(report.contains(" passed, 0 failed, ") && report.ends_with("\n0"), "{report}");
    let mut skipped =
        report.lines().filter(|line| line.starts_with("skipped") || line.contains("(skipped: "));
    assert!(skipped.all(|line| line.starts_with("skipped PyTorch")), "{report}");
    for section in ["```diff", "metrics, GPU 1", "a pod's edits", "compute, 20% beside 60%"] {
        assert!(report.contains(section), "{report}");
    }

    let script = "nvidia-smi -i 1 -mig 1; /opt/kit/run --make-mig-instances /opt/kit/mig";
    let report = cluster.on_node("node1", script)?;
    assert!(report.contains("25 instances"), "{report}");

    cluster.install_driver("node1", "590.48.01", gpuyard_sim::install::Layout::Ubuntu)?;
    let report = run()?;
    assert!(report.contains("driver-library-mismatch") && report.ends_with("\n1"), "{report}");
    cluster.end();
    Ok(())
}
