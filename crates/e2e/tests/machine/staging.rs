//! The staged folder. Copying from another file system is left to the cluster tests.

use std::{fs, os::unix::fs::MetadataExt};

use gpuyard_host::stage::stage;
use gpuyard_sim::{
    install::{Layout, install},
    kernel,
};

use crate::{BUILT, Sim};

#[test]
fn links_the_driver_and_follows_an_upgrade_in_place() {
    let sim = Sim::new("t4", Layout::Debian);
    let restage = || stage(&sim.root(), &sim.resources().driver, "/staged".as_ref()).unwrap();
    let staged = |name: &str| fs::metadata(sim.dir().join("staged").join(name));
    restage();
    assert_eq!(staged("lib64/libcuda.so").unwrap().nlink(), 2);
    let folders = || ["lib64", "bin", "firmware"].map(|name| staged(name).unwrap().ino());
    let before = folders();

    // What containerd leaves when it replays a mount whose source is missing.
    fs::remove_file(sim.dir().join("staged/bin/nvidia-smi")).unwrap();
    fs::create_dir(sim.dir().join("staged/bin/nvidia-smi")).unwrap();
    install(sim.dir(), &BUILT.sim, Layout::Debian, "590.48.01").unwrap();
    kernel::unload(sim.dir()).and_then(|()| kernel::load(sim.dir(), true)).unwrap();
    restage();

    assert_eq!(folders(), before, "containers have these mounted");
    assert!(
        staged("bin/nvidia-smi").unwrap().is_file()
            && staged("lib64/libnvidia-tls.so.590.48.01").is_ok()
    );
    assert_eq!(sim.root().list("/staged/firmware"), ["590.48.01"]);
    assert!(sim.root().list("/staged/lib64").iter().all(|name| !name.contains("580")));
}
