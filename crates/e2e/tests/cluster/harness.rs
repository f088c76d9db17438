//! The local cluster leaves the machine as it was.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use testbed::{
    build::{Profile, build},
    run::{Run, wait_for},
    target_dir,
};

#[test]
fn a_killed_owner_leaves_nothing_behind() -> Result<()> {
    let dir = Path::new("/var/cache/gpuyard-cluster-test-crash");
    let cgroups = || {
        Command::new("find").words("/sys/fs/cgroup -ignore_readdir_race -maxdepth 8 -name gpuyard-test-crash-* -print -quit").output()
    };
    build(Profile::Dev)?;
    let mut owner = Command::new(target_dir().join("debug/xtask"))
        .args(["cluster", "up"])
        .env("GPUYARD_CLUSTER", "test-crash")
        .spawn()?;
    let booted = wait_for("the node", || {
        Ok(fs::metadata(dir.join("node1/ready"))
            .and(fs::read_to_string(dir.join("node1/init.pid")))?)
    });
    let had_cgroups = !cgroups()?.stdout.is_empty();
    owner.kill()?;
    owner.wait()?;

    let init = Path::new("/proc").join(booted?);
    wait_for("the keeper to clean up", || {
        ensure!(
            !dir.exists() && !init.exists() && cgroups()?.stdout.is_empty(),
            "something is left"
        );
        Ok(())
    })?;
    assert!(had_cgroups);
    Ok(())
}
