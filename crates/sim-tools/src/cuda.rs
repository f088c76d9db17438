//! A client of the CUDA driver API.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_void},
    ptr,
};

use anyhow::{Result, ensure};
use libloading::Library;

const PTX: &CStr =
    c".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }\n";

pub(crate) fn load(name: &str) -> Result<Library> {
    // SAFETY: running the library's initialisers is the point.
    Ok(unsafe { Library::new(name) }?)
}

/// On each device: makes a context, compiles a kernel, and prints a line.
pub(crate) fn run() -> Result<()> {
    let cuda = Box::leak(Box::new(load("libcuda.so.1")?));
    macro_rules! call {
        ($name:ident($($argument:expr => $type:ty),*)) => {{
            // SAFETY: the signature is the one in cuda.h, and each pointer is to a live local.
            let status = unsafe { cuda.get::<unsafe extern "C" fn($($type),*) -> u32>(stringify!($name).as_bytes())?($($argument),*) };
            ensure!(status == 0, "{} gave {status}", stringify!($name));
        }};
    }
    let mut count = 0;
    call!(cuInit(0 => u32));
    call!(cuDeviceGetCount(&mut count => *mut i32));
    for ordinal in 0..count {
        let (mut device, mut name, mut bytes) = (0, [0_u8; 96], 0);
        let (mut context, mut module) = (ptr::null_mut(), ptr::null_mut());
        call!(cuDeviceGet(&mut device => *mut i32, ordinal => i32));
        call!(cuDeviceGetName(name.as_mut_ptr() => *mut u8, 96 => i32, device => i32));
        call!(cuDeviceTotalMem_v2(&mut bytes => *mut usize, device => i32));
        call!(cuDevicePrimaryCtxRetain(&mut context => *mut *mut c_void, device => i32));
        call!(cuCtxSetCurrent(context => *mut c_void));
        call!(cuModuleLoadData(&mut module => *mut *mut c_void, PTX.as_ptr() => *const c_char));
        println!(
            "CUDA device {ordinal}: {}, {} MiB",
            CStr::from_bytes_until_nul(&name)?.to_string_lossy(),
            bytes >> 20
        );
    }
    Ok(())
}
