//! The build script of everything that runs outside its own image.

use std::env;

fn main() {
    // A program needs the glibc that it was linked with, so `cargo xtask` points this at an old one.
    println!("cargo::rerun-if-env-changed=GPUYARD_SYSROOT");
    // The compiler for Arm brings an old one itself.
    if let Ok(sysroot) = env::var("GPUYARD_SYSROOT")
        && env::var("TARGET") == env::var("HOST")
    {
        println!("cargo::rustc-link-arg=--sysroot={sysroot}");
        // Debian's gcc would still look in its own folders first.
        for option in ["-B", "-L"] {
            println!("cargo::rustc-link-arg={option}{sysroot}/usr/lib64");
        }
        // This machine's libgcc_s needs this machine's glibc, but it is not the one that will be loaded.
        println!("cargo::rustc-link-arg=-Wl,--allow-shlib-undefined");
    }

    let soname = match env::var("CARGO_PKG_NAME").as_deref() {
        Ok("gpuyard-sim-nvml") => "libnvidia-ml.so.1",
        Ok("gpuyard-sim-cuda") => "libcuda.so.1",
        _ => return,
    };
    println!("cargo::rustc-link-arg=-Wl,-soname,{soname}");
    // As in the real ones, a call from within never reaches a preloaded library.
    println!("cargo::rustc-link-arg=-Wl,-Bsymbolic");
}
