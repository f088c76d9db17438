//! The simulated `libnvidia-ml.so.1`: NVML's C ABI, with the costs measured on a real H200.
//!
//! Pointers arrive as `Option<&mut T>`, which has a nullable pointer's ABI. Callers owe what
//! `nvml.h` asks of them.
#![allow(unsafe_code, non_snake_case, unreachable_pub, clippy::missing_safety_doc)]

mod device;
mod health;
mod instances;
mod meters;
mod mig;
mod system;
mod types;
mod usage;

use std::{
    ffi::c_char,
    sync::{Mutex, MutexGuard},
    thread::sleep,
    time::Duration,
};

use gpuyard_sim::{
    library::{Session, copy_text},
    machine::Gpu,
};

use crate::types::{Handle, Status};

struct Library {
    session: Session,
    /// Each init needs its own shutdown.
    inits: u32,
    attached: Vec<bool>,
}

fn library() -> MutexGuard<'static, Option<Library>> {
    static LIBRARY: Mutex<Option<Library>> = Mutex::new(None);
    LIBRARY.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn with_library(call: impl FnOnce(&mut Library) -> Result<(), Status>) -> Status {
    let mut library = library();
    let library = library.as_mut().ok_or(Status::Uninitialized);
    let outcome = library.and_then(|library| {
        library.session.refresh();
        call(library)
    });
    outcome.err().unwrap_or(Status::Success)
}

fn with_gpu(handle: Handle, call: impl FnOnce(&Session, &Gpu) -> Result<(), Status>) -> Status {
    // Outside the lock, so that other threads can go on with other cards.
    while matches!(with_library(|library| is_well(&library.session, handle)), Status::Timeout) {
        sleep(Duration::from_millis(100));
    }
    with_library(|Library { session, .. }| {
        is_well(session, handle).and_then(|()| call(session, gpu(session, handle)?))
    })
}

fn is_well(session: &Session, handle: Handle) -> Result<(), Status> {
    match &gpu(session, handle)?.health {
        health if health.is_hung => Err(Status::Timeout),
        health if health.is_lost => Err(Status::GpuLost),
        health if health.is_unreadable => Err(Status::Unknown),
        _ => Ok(()),
    }
}

fn gpu(session: &Session, handle: Handle) -> Result<&Gpu, Status> {
    session.gpus.get(handle.index()).ok_or(Status::InvalidArgument)
}

fn put<T>(out: Option<&mut T>, value: T) -> Result<(), Status> {
    out.map(|out| *out = value).ok_or(Status::InvalidArgument)
}

/// # Safety
/// `buffer` is null, or points to `length` writable bytes.
unsafe fn put_text(text: &str, buffer: *mut c_char, length: u32) -> Result<(), Status> {
    // SAFETY: passed on from the caller.
    match unsafe { copy_text(text, buffer, length as usize) } {
        true => Ok(()),
        false if buffer.is_null() => Err(Status::InvalidArgument),
        false => Err(Status::InsufficientSize),
    }
}
