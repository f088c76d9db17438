//! Starting, stopping, and finding devices.

use std::{
    ffi::{CStr, c_char},
    sync::Once,
    thread::sleep,
    time::Duration,
};

use gpuyard_sim::library::{Refusal, Session, occupy};

use crate::{
    Library, library, put, put_text,
    types::{Handle, Status},
    with_gpu, with_library,
};

const INIT: Duration = Duration::from_millis(19);
const FIRST_HANDLE: Duration = Duration::from_millis(7);
const RESIDENT_MIB: usize = 20;

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> Status {
    let mut library = library();
    if let Some(library) = &mut *library {
        library.inits += 1;
        return Status::Success;
    }
    sleep(INIT);
    // A shutdown gives none of it back.
    static OCCUPIED: Once = Once::new();
    OCCUPIED.call_once(|| occupy(RESIDENT_MIB));
    match Session::open() {
        Ok(session) => {
            *library =
                Some(Library { attached: vec![false; session.gpus.len()], session, inits: 1 })
        }
        Err(Refusal::NoDriver) => return Status::DriverNotLoaded,
        Err(Refusal::VersionMismatch | Refusal::NotForwardCompatible) => {
            return Status::VersionMismatch;
        }
    }
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInitWithFlags(_flags: u32) -> Status {
    nvmlInit_v2()
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> Status {
    let mut library = library();
    let Some(Library { inits, .. }) = &mut *library else { return Status::Uninitialized };
    *inits -= 1;
    library.take_if(|library| library.inits == 0);
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlErrorString(status: u32) -> *const c_char {
    let text = match status {
        0 => c"Success",
        1 => c"Uninitialized",
        2 => c"Invalid Argument",
        3 => c"Not Supported",
        6 => c"Not Found",
        7 => c"Insufficient Size",
        9 => c"Driver Not Loaded",
        13 => c"Function Not Found",
        15 => c"GPU is lost",
        18 => c"Driver/library version mismatch",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlSystemGetDriverVersion(buffer: *mut c_char, length: u32) -> Status {
    // SAFETY: the caller gives a buffer of that length.
    with_library(|library| unsafe {
        put_text(library.session.state.module.as_deref().unwrap_or_default(), buffer, length)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlSystemGetCudaDriverVersion(out: Option<&mut i32>) -> Status {
    with_library(|library| {
        put(out, library.session.state.machine.cuda_version.ok_or(Status::NotSupported)?)
    })
}

/// Loads libcuda by its bare name, as the real one does.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlSystemGetCudaDriverVersion_v2(out: Option<&mut i32>) -> Status {
    // SAFETY: libcuda's initialisers are harmless.
    match unsafe { libloading::Library::new("libcuda.so.1") } {
        Ok(cuda) => std::mem::forget(cuda),
        Err(_) => return Status::LibraryNotFound,
    }
    nvmlSystemGetCudaDriverVersion(out)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCount_v2(out: Option<&mut u32>) -> Status {
    with_library(|library| put(out, library.session.gpus.len() as u32))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: Option<&mut Handle>) -> Status {
    with_library(|library| put(out, attach(library, index as usize)?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByUUID(
    uuid: *const c_char,
    out: Option<&mut Handle>,
) -> Status {
    // SAFETY: the caller gives a C string, or null.
    let uuid = (!uuid.is_null()).then(|| unsafe { CStr::from_ptr(uuid) }.to_bytes());
    // It asks each card in turn for its UUID, so one that hangs holds up the search.
    for index in 0.. {
        let mut is_it = false;
        let status = with_gpu(Handle::new(index), |_, gpu| {
            is_it = Some(gpu.uuid.as_bytes()) == uuid;
            Ok(())
        });
        match status {
            Status::Success if is_it => return nvmlDeviceGetHandleByIndex_v2(index as u32, out),
            Status::Success | Status::GpuLost | Status::Unknown => {}
            Status::InvalidArgument if uuid.is_some() => break,
            status => return status,
        }
    }
    Status::NotFound
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(
    address: *const c_char,
    out: Option<&mut Handle>,
) -> Status {
    // SAFETY: the caller gives a C string.
    let address = unsafe { CStr::from_ptr(address) }.to_string_lossy().to_lowercase();
    with_library(|library| {
        let index =
            library.session.gpus.iter().position(|gpu| address.ends_with(&gpu.pci.address()));
        put(out, attach(library, index.ok_or(Status::NotFound)?)?)
    })
}

fn attach(library: &mut Library, index: usize) -> Result<Handle, Status> {
    if !std::mem::replace(library.attached.get_mut(index).ok_or(Status::InvalidArgument)?, true) {
        sleep(FIRST_HANDLE);
        library.session.monitor(&library.session.gpus[index]);
    }
    Ok(Handle::new(index))
}
