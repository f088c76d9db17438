//! Builds this crate a second time, as the program that the first build carries.
//! It calls rustc itself, since `cargo install` builds no second program, and none that is static.

use std::{env, path::Path, process::Command};

/// Static, so that it starts in any image and loads nothing of it.
const OPTIONS: &str = "--crate-type bin --crate-name hook --edition 2024 --cfg program \
    -C target-feature=+crt-static -C relocation-model=static \
    -C opt-level=z -C lto -C codegen-units=1 -C panic=abort -C strip=symbols";

fn main() {
    println!("cargo::rustc-check-cfg=cfg(program)");
    println!("cargo::rerun-if-changed=src");
    let variable = |name| env::var(name).expect("cargo sets it");
    let status = Command::new(variable("RUSTC"))
        .args(OPTIONS.split_whitespace())
        .args(sysroot())
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(["--target", &variable("TARGET"), "src/lib.rs", "-o"])
        .arg(Path::new(&variable("OUT_DIR")).join("hook"))
        .status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "cannot build the hook, which needs glibc's static libraries: libc6-dev or glibc-static"
    );
}

/// A build for another processor may bring a standard library of its own.
fn sysroot() -> Option<String> {
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").ok()?;
    flags.split('\x1f').find(|flag| flag.starts_with("--sysroot=")).map(Into::into)
}
