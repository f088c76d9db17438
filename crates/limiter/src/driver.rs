//! The calls that the limiter makes for itself. They go straight to the driver.

use core::ffi::c_char;

use crate::{
    abi::*,
    lookup::{Symbol, call, signature},
};

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        $(pub(crate) fn $name($($argument: $type),*) -> Status {
            static REAL: Symbol = Symbol::new(concat!(stringify!($name), "\0"));
            call!(REAL, ($($argument: $type),*))
        })*

        pub(crate) const SIGNATURES: &[Signature] = &[$(signature!($name($($argument: $type),*))),*];
    };
}

functions! {
    cuCtxDestroy_v2(context: Handle);
    cuCtxGetCurrent(context: Out<Handle>);
    cuCtxGetDevice(device: Out<i32>);
    cuDeviceGetDefaultMemPool(pool: Out<Handle>, device: i32);
    cuDeviceGetGraphMemAttribute(device: i32, attribute: u32, value: Opaque);
    cuDeviceGetMemPool(pool: Out<Handle>, device: i32);
    cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32);
    cuDeviceGraphMemTrim(device: i32);
    cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, is_active: Out<i32>);
    cuDevicePrimaryCtxRelease_v2(device: i32);
    cuGraphGetNodes(graph: Handle, nodes: Out<Handle>, count: Out<usize>);
    cuGraphMemAllocNodeGetParams(node: Handle, parameters: Out<AllocationNode>);
    cuGraphNodeGetType(node: Handle, kind: Out<u32>);
    cuMemFreeAsync(address: u64, stream: Handle);
    cuMemPoolGetAttribute(pool: Handle, attribute: u32, value: Opaque);
    cuMemPoolTrimTo(pool: Handle, bytes: u64);
    cuPointerGetAttribute(value: Opaque, attribute: u32, address: u64);
    cuStreamGetDevice(stream: Handle, device: Out<i32>);
    cuStreamIsCapturing(stream: Handle, state: Out<u32>);
    cuStreamSynchronize(stream: Handle);
    cuThreadExchangeStreamCaptureMode(mode: Out<u32>);
    nvmlDeviceGetComputeRunningProcesses_v2(device: Handle, count: Out<u32>, list: Out<GpuProcess>);
    nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: Out<Handle>);
    nvmlDeviceGetMemoryInfo(device: Handle, memory: Out<Memory>);
    nvmlDeviceGetUUID(device: Handle, buffer: Opaque, length: u32);
    nvmlInit_v2();
}

/// The one result of a call, if it succeeds.
pub(crate) fn ask<T: Default>(call: impl FnOnce(Out<T>) -> Status) -> Option<T> {
    let mut value = T::default();
    (call(Out::to(&mut value)) == SUCCESS).then_some(value)
}

/// While one thread captures a stream, calls that look harmless in any other can break the capture.
/// In this mode they cannot.
pub(crate) fn sparing_captures<T>(calls: impl FnOnce() -> T) -> T {
    const RELAXED: u32 = 2;
    let mut mode = RELAXED;
    let is_exchanged = cuThreadExchangeStreamCaptureMode(Out::to(&mut mode)) == SUCCESS;
    let result = calls();
    if is_exchanged {
        cuThreadExchangeStreamCaptureMode(Out::to(&mut mode));
    }
    result
}
