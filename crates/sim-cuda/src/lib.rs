//! The simulated `libcuda.so.1`: starting, devices and contexts, failing as the real one does.
//!
//! Pointers arrive as `Option<&mut T>`, which has a nullable pointer's ABI. Callers owe what
//! `cuda.h` asks of them.
#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc)]

use std::{
    cell::Cell,
    ffi::{c_char, c_void},
    sync::OnceLock,
    thread::sleep,
    time::Duration,
};

use gpuyard_sim::{
    library::{Refusal, Session, copy_text},
    machine::{Gpu, uuid_bytes},
};

const INIT: Duration = Duration::from_millis(120);
const CONTEXT: Duration = Duration::from_millis(150);

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Status {
    Success = 0,
    InvalidValue = 1,
    NotInitialized = 3,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidContext = 201,
    JitCompilerNotFound = 221,
    DriverMismatch = 803,
    Unknown = 999,
}

/// As with the real driver, a failed start is final for the process.
static SESSION: OnceLock<Result<Session, Status>> = OnceLock::new();

thread_local! {
    /// A context is its device's ordinal plus one.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

fn start() -> Result<Session, Status> {
    sleep(INIT);
    let session = Session::open().map_err(|refusal| match refusal {
        Refusal::NoDriver => Status::NoDevice,
        Refusal::VersionMismatch => Status::DriverMismatch,
    })?;
    if !session.state.uvm_major.is_some_and(|major| session.may_open("nvidia-uvm", major)) {
        return Err(Status::Unknown);
    }
    if session.gpus.is_empty() { Err(Status::NoDevice) } else { Ok(session) }
}

fn with_session(call: impl FnOnce(&Session) -> Result<(), Status>) -> Status {
    let session = SESSION.get().and_then(|started| started.as_ref().ok());
    session.ok_or(Status::NotInitialized).and_then(call).err().unwrap_or(Status::Success)
}

fn with_gpu(device: i32, call: impl FnOnce(&Session, &Gpu) -> Result<(), Status>) -> Status {
    with_session(|session| {
        call(session, session.gpus.get(device as usize).ok_or(Status::InvalidDevice)?)
    })
}

fn put<T>(out: Option<&mut T>, value: T) -> Result<(), Status> {
    out.map(|out| *out = value).ok_or(Status::InvalidValue)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: u32) -> Status {
    SESSION.get_or_init(start).as_ref().err().copied().unwrap_or(Status::Success)
}

/// Works before `cuInit`, and gives 0 without a driver.
#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(out: Option<&mut i32>) -> Status {
    let version = Session::open().ok().and_then(|session| session.state.machine.cuda_version);
    put(out, version.unwrap_or(0)).err().unwrap_or(Status::Success)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(out: Option<&mut i32>) -> Status {
    with_session(|session| put(out, session.gpus.len() as i32))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(out: Option<&mut i32>, ordinal: i32) -> Status {
    with_gpu(ordinal, |_, _| put(out, ordinal))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetName(buffer: *mut c_char, length: i32, device: i32) -> Status {
    with_gpu(device, |_, gpu| {
        // SAFETY: the caller gives a buffer of that length.
        let copied = unsafe { copy_text(&gpu.name, buffer, length.max(0) as usize) };
        copied.then_some(()).ok_or(Status::InvalidValue)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid_v2(out: Option<&mut [u8; 16]>, device: i32) -> Status {
    with_gpu(device, |_, gpu| put(out, uuid_bytes(&gpu.uuid)))
}

/// Unlike NVML's total, this leaves out the driver's reserve.
#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceTotalMem_v2(out: Option<&mut u64>, device: i32) -> Status {
    with_gpu(device, |_, gpu| {
        put(out, gpu.memory_mib.unwrap_or(0).saturating_sub(gpu.reserved_mib.unwrap_or(0)) << 20)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(out: Option<&mut usize>, device: i32) -> Status {
    with_gpu(device, |session, gpu| {
        sleep(CONTEXT);
        session.create_context(gpu).or(Err(Status::Unknown))?;
        put(out, device as usize + 1)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: usize) -> Status {
    with_session(|session| {
        (context <= session.gpus.len()).then(|| CURRENT.set(context)).ok_or(Status::InvalidContext)
    })
}

/// Takes any image for PTX, which needs the compiler: the real one too loads that by its bare name.
#[unsafe(no_mangle)]
pub extern "C" fn cuModuleLoadData(out: Option<&mut usize>, image: *const c_void) -> Status {
    with_session(|_| {
        if CURRENT.get() == 0 {
            return Err(Status::InvalidContext);
        }
        // SAFETY: the compiler's initialisers are harmless.
        unsafe { libloading::Library::new("libnvidia-ptxjitcompiler.so.1") }
            .or(Err(Status::JitCompilerNotFound))?;
        put(out.filter(|_| !image.is_null()), image.addr())
    })
}
