//! Reaches the CUDA driver API by each of the routes that programs take.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};

use anyhow::{Result, bail, ensure};
use libloading::Library;

const EMPTY: &CStr =
    c".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }\n";

#[derive(Clone, Copy, Default)]
pub(crate) enum Route {
    /// `dlsym` on the library's handle.
    #[default]
    Handle,
    /// In the global scope, as the loader binds a program that was linked with it.
    Global,
    /// `cuGetProcAddress`, for that version of CUDA and with those flags.
    ProcAddress(i32, u64),
}

pub(crate) fn load(name: &str) -> Result<Library> {
    // SAFETY: running the library's initialisers is the point.
    Ok(unsafe { Library::new(name) }?)
}

impl Route {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        Ok(match text.split_once('/') {
            None if text == "handle" => Self::Handle,
            None if text == "global" => Self::Global,
            Some((version, flags)) => Self::ProcAddress(version.parse()?, flags.parse()?),
            None => bail!("a route is handle, global or VERSION/FLAGS"),
        })
    }

    pub(crate) fn find(self, name: &str) -> Result<*mut c_void> {
        type GetProcAddress =
            unsafe extern "C" fn(*const c_char, &mut *mut c_void, i32, u64, usize) -> u32;
        let library = if name.starts_with("nvml") { c"libnvidia-ml.so.1" } else { c"libcuda.so.1" };
        let (text, mut found) = (CString::new(name)?, std::ptr::null_mut());
        // SAFETY: the names are C strings, and the signature is the one in cuda.h.
        unsafe {
            let scope =
                if matches!(self, Self::Global) { libc::RTLD_GLOBAL } else { libc::RTLD_LOCAL };
            let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | scope);
            if handle.is_null() {
                bail!("{}", CStr::from_ptr(libc::dlerror()).to_string_lossy());
            }
            match self {
                Self::Handle => found = libc::dlsym(handle, text.as_ptr()),
                Self::Global => found = libc::dlsym(libc::RTLD_DEFAULT, text.as_ptr()),
                // As the CUDA runtime does, it first asks the function for itself.
                Self::ProcAddress(version, flags) => {
                    let first: GetProcAddress =
                        std::mem::transmute(Self::Handle.find("cuGetProcAddress_v2")?);
                    first(c"cuGetProcAddress".as_ptr(), &mut found, 12000, 0, 0);
                    let second: GetProcAddress = std::mem::transmute(std::mem::take(&mut found));
                    second(
                        CString::new(name.trim_end_matches("_v2"))?.as_ptr(),
                        &mut found,
                        version,
                        flags,
                        0,
                    );
                }
            }
        }
        ensure!(!found.is_null(), "there is no {name}");
        Ok(found)
    }
}

/// Calls a function with arguments that are each an integer or a pointer of the size that it takes.
macro_rules! call {
    ($route:expr, $name:ident($($argument:expr),*)) => {
        $route.find(stringify!($name)).and_then(|address| {
            // SAFETY: the arguments are those in cuda.h, and each pointer is to a live local.
            let status = unsafe {
                std::mem::transmute::<*mut std::ffi::c_void, unsafe extern "C" fn($(call!(@blank $argument)),*) -> u32>(address)($($argument),*)
            };
            anyhow::ensure!(status == 0, "{} gave {status}", stringify!($name));
            Ok(())
        })
    };
    (@blank $argument:expr) => { _ };
}

pub(crate) use call;

/// On each device: makes a context, compiles a kernel, and prints a line.
pub(crate) fn list_devices() -> Result<()> {
    let (route, mut count) = (Route::Handle, 0_i32);
    call!(route, cuInit(0))?;
    call!(route, cuDeviceGetCount(&mut count))?;
    for device in 0..count {
        let (mut name, mut bytes, mut context, mut module) = ([0_u8; 96], 0_u64, 0_u64, 0_u64);
        call!(route, cuDeviceGetName(&mut name, 96, device))?;
        call!(route, cuDeviceTotalMem_v2(&mut bytes, device))?;
        call!(route, cuDevicePrimaryCtxRetain(&mut context, device))?;
        call!(route, cuCtxSetCurrent(context))?;
        call!(route, cuModuleLoadData(&mut module, EMPTY.as_ptr()))?;
        let name = CStr::from_bytes_until_nul(&name)?.to_string_lossy();
        println!("CUDA device {device}: {name}, {} MiB", bytes >> 20);
    }
    Ok(())
}
