//! Tells the tests what this machine lacks, so that those which need it show as ignored.

use std::{env, fs, path::PathBuf, process::Command};

fn main() {
    println!("cargo::rerun-if-env-changed=GPUYARD_DATA");
    let data: PathBuf = env::var_os("GPUYARD_DATA").unwrap_or("../../../shared/data".into()).into();
    let os = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let shallow = Command::new("git").args(["rev-parse", "--is-shallow-repository"]).output();
    for (name, holds) in [
        ("has_data", data.is_dir()),
        ("is_debian", os.lines().any(|line| line == "ID=debian")),
        ("has_history", shallow.is_ok_and(|answer| answer.stdout == b"false\n")),
    ] {
        println!("cargo::rustc-check-cfg=cfg({name})");
        if holds {
            println!("cargo::rustc-cfg={name}");
        }
    }
}
