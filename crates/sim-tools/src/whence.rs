//! `whence`: says which library's function a program gets, to show what a preloaded one has replaced.
#![allow(unsafe_code)]

use std::{
    collections::BTreeSet,
    ffi::{CStr, c_void},
    fs::{self, File},
    os::unix::fs::FileExt,
};

use anyhow::{Context, Result};

use crate::cuda::{self, Route};

/// `FILE SYMBOL`, if a library exports that very address.
fn describe(address: *const c_void) -> Option<String> {
    // SAFETY: `Dl_info` is plain data, and on success the names that are not null are C strings.
    let [file, symbol] = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0
            && !info.dli_sname.is_null()
            && info.dli_saddr.cast_const() == address)
            .then(|| {
                [info.dli_fname, info.dli_sname].map(|name| CStr::from_ptr(name).to_string_lossy())
            })?
    };
    Some(format!("{} {symbol}", file.rsplit('/').next()?))
}

pub(crate) fn functions(route: &str, names: &[&str]) -> Result<()> {
    let route = Route::parse(route)?;
    for name in names {
        println!(
            "{name} {}",
            route.find(name).ok().and_then(|found| describe(found)).unwrap_or("- -".into())
        );
    }
    Ok(())
}

/// Prints the driver version of each library that the loader finds by these names.
pub(crate) fn versions(names: &[&str]) -> Result<()> {
    for name in names {
        let _library = cuda::load(name)?;
        let (maps, stem) = (fs::read_to_string("/proc/self/maps")?, name.trim_end_matches(".1"));
        let path = maps.split_whitespace().find(|word| word.contains(stem));
        println!(
            "{}",
            gpuyard_sim::library::version_of(path.context("it is not mapped")?.as_ref())
        );
    }
    Ok(())
}

/// The CUDA runtime looks up the whole driver API at its first call. This reads what it has stored.
pub(crate) fn runtime(path: &str) -> Result<()> {
    // The runtime closes the driver when it finds no GPU.
    let (_driver, runtime) = (cuda::load("libcuda.so.1")?, cuda::load(path)?);
    // SAFETY: the signature is the one in cuda_runtime_api.h. It may well fail, for want of a GPU.
    unsafe { runtime.get::<unsafe extern "C" fn(&mut i32) -> u32>(b"cudaGetDeviceCount")?(&mut 0) };
    let (maps, memory) = (fs::read_to_string("/proc/self/maps")?, File::open("/proc/self/mem")?);
    let lines = Vec::from_iter(maps.lines());
    let last =
        lines.iter().rposition(|line| line.contains("libcudart")).context("it is not mapped")?;
    let mut found = BTreeSet::new();
    // Its data, and the zeroed part after that.
    for line in lines.iter().skip(last).take(2) {
        let bounds = Vec::from_iter(
            line.split(['-', ' ']).take(2).flat_map(|hex| u64::from_str_radix(hex, 16)),
        );
        let mut bytes = vec![0; (bounds[1] - bounds[0]) as usize];
        memory.read_exact_at(&mut bytes, bounds[0])?;
        let words = bytes.as_chunks().0.iter().map(|&word| usize::from_ne_bytes(word));
        found.extend(
            words.filter(|&word| word != 0).filter_map(|word| describe(word as *const c_void)),
        );
    }
    found.iter().for_each(|line| println!("{line}"));
    Ok(())
}
