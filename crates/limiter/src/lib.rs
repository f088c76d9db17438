//! The library that is preloaded into a share's container, and stands between it and the driver.
//!
//! `build.rs` compiles it with `cfg(preload)`, which exports the hooks. The ordinary build exports
//! nothing, and gives the rest of gpuyard that [`LIBRARY`] and the [`layout`] of its files.
//!
//! It lives in strangers' processes. So it has no constructor, thread or signal handler, and no code
//! that can panic: a test checks that the optimiser has removed the handler below.
#![no_std]
// All of it is at the C boundary. Callers owe what `cuda.h` and `nvml.h` ask of them.
#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

pub mod abi;
pub mod hooks;
pub mod layout;

mod account;
mod allocations;
mod arrays;
mod caches;
mod contexts;
mod driver;
mod launches;
mod lookup;
mod measure;
mod process;
mod reports;
mod sys;
mod table;

#[cfg(not(preload))]
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/limiter.so"));

#[cfg(preload)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
