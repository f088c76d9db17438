//! Finding the driver's files.

use std::{fs, path::Path};

use gpuyard_core::driver::files::{Driver, Role};
use gpuyard_host::{Root, driver_files::Search};
use gpuyard_sim::install::Layout;

use crate::{LIBRARIES, Sim, real_driver};

fn staged_names(driver: &Driver) -> Vec<String> {
    driver.staging_plan().keys().map(|path| path.display().to_string()).collect()
}

#[test]
fn every_layout_gives_the_same_files() {
    let expected = staged_names(&Sim::new("t4", Layout::Ubuntu).resources().driver);
    let one_of_each_kind = [
        "bin/nvidia-smi",
        "lib64/libnvidia-ptxjitcompiler.so.1",
        "lib64/libvdpau_nvidia.so.1",
        "lib64/libnvidia-glcore.so.580.178.04",
        "firmware/580.178.04/gsp_ga10x.bin",
        "fixed/etc/vulkan/icd.d/nvidia_icd.json",
        "fixed/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
    ];
    for name in one_of_each_kind {
        assert!(expected.contains(&name.into()), "{name}");
    }
    for layout in Layout::ALL {
        let driver = Sim::new("t4", layout).resources().driver;
        assert_eq!(staged_names(&driver), expected, "{layout:?}");
        assert_eq!(
            driver.files.iter().filter(|file| matches!(file.role, Role::Library { .. })).count(),
            27
        );
        assert_eq!(driver.sockets[0].target, "/run/nvidia-persistenced");
    }
}

#[test]
#[cfg_attr(not(is_debian), ignore = "needs a Debian machine's mirror")]
fn debians_real_packages_are_understood() {
    let driver = real_driver();
    let root = Root::open(&driver).unwrap();
    let search = Search::new(&root, None);
    let version = &search.installed_versions()[0];
    let driver = search.driver(version).unwrap();
    let found: Vec<_> = driver
        .files
        .iter()
        .map(|file| format!("{} <- {}", driver.staged_path(file).display(), file.path.display()))
        .collect();
    let current = Path::new("/usr/lib/x86_64-linux-gnu/nvidia/current").display();
    let expected = [
        format!("lib64/libcuda.so.1 <- {current}/libcuda.so.{version}"),
        format!("lib64/libnvidia-ml.so.1 <- {current}/libnvidia-ml.so.{version}"),
        "bin/nvidia-smi <- /usr/lib/nvidia/current/nvidia-smi".into(),
    ];
    assert_eq!(found, expected);
}

#[test]
fn the_libraries_are_found_where_talos_and_bottlerocket_keep_them() {
    for folder in ["usr/local/glibc/usr/lib", "usr/lib/nvidia/tesla"] {
        let sim = Sim::new("t4", Layout::Ubuntu);
        let moved = sim.dir().join(folder);
        fs::create_dir_all(moved.with_file_name("")).unwrap();
        fs::rename(sim.dir().join(LIBRARIES), &moved).unwrap();
        assert!(
            sim.resources()
                .driver
                .library("libcuda.so.1")
                .unwrap()
                .path
                .starts_with(format!("/{folder}"))
        );
    }
}
