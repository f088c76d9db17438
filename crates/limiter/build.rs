//! Builds this crate a second time, as the shared library that the first build carries.
//! It calls rustc itself, since `cargo install` builds no library of another crate type or profile.

use std::{env, path::Path, process::Command};

const OPTIONS: &str = "--crate-type cdylib --crate-name limiter --edition 2024 --cfg preload \
    -C opt-level=2 -C lto -C codegen-units=1 -C panic=abort -C strip=symbols";
/// Without libc at hand, the linker ties no symbol to this machine's version of it. Before glibc
/// 2.34, `dlvsym` is in libdl.
const LINKER_OPTIONS: &str = "-nostdlib -Wl,-Bsymbolic -Wl,--no-as-needed -l:libdl.so.2";

fn main() {
    println!("cargo::rustc-check-cfg=cfg(preload)");
    println!("cargo::rerun-if-changed=src");
    let variable = |name| env::var(name).expect("cargo sets it");
    let status = Command::new(variable("RUSTC"))
        .args(OPTIONS.split_whitespace())
        .args(sysroot())
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args([&format!("-Clink-args={LINKER_OPTIONS}"), "--target", &variable("TARGET")])
        .args(["src/lib.rs", "-o"])
        .arg(Path::new(&variable("OUT_DIR")).join("limiter.so"))
        .status();
    assert!(status.is_ok_and(|status| status.success()), "cannot build the limiter");
}

/// A build for another processor may bring a standard library of its own.
fn sysroot() -> Option<String> {
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").ok()?;
    flags.split('\x1f').find(|flag| flag.starts_with("--sysroot=")).map(Into::into)
}
