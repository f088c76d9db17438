//! Every function that the limiter stands in for. `call` is the driver's own, with the same arguments.

use core::ffi::c_char;

use crate::{
    abi::*,
    allocations, arrays, caches, contexts, driver, launches,
    lookup::{self, Hook, Symbol, call, signature},
    reports,
    table::Kind,
};

macro_rules! hook {
    ($name:ident($($argument:ident: $type:ty),* $(,)?) => |$call:ident| $body:expr) => {
        mod $name {
            pub(super) static REAL: super::Symbol = super::Symbol::new(concat!(stringify!($name), "\0"));
        }

        #[cfg_attr(preload, unsafe(no_mangle))]
        unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            let $call = move || call!($name::REAL, ($($argument: $type),*));
            $body
        }
    };
}

macro_rules! hooks {
    ($($($name:ident)|+: $arguments:tt => |$call:ident| $body:expr;)*) => {
        $($(hook!($name $arguments => |$call| $body);)+)*

        pub(crate) static HOOKS: &[Hook] = &[$($(Hook { real: &$name::REAL, ours: $name as Opaque },)+)*];
        pub const INTERCEPTED: &[Signature] = &[$($(signature!($name $arguments),)+)*];
    };
}

/// The driver's functions that the limiter calls by itself.
pub const CALLED: &[Signature] = driver::SIGNATURES;

/// What the null stream means to a `_ptsz` function.
fn per_thread(stream: Handle) -> Handle {
    if stream == 0 { 2 } else { stream }
}

hooks! {
    cuGetProcAddress: (name: *const c_char, found: Out<Opaque>, version: i32, flags: u64)
        => |call| lookup::proc_address(name, found, call());
    cuGetProcAddress_v2:
        (name: *const c_char, found: Out<Opaque>, version: i32, flags: u64, why: Opaque)
        => |call| lookup::proc_address(name, found, call());

    cuMemGetInfo: (free: Out<u32>, total: Out<u32>)
        => |call| reports::free_and_total(free, total, call());
    cuMemGetInfo_v2: (free: Out<u64>, total: Out<u64>)
        => |call| reports::free_and_total(free, total, call());
    cuDeviceTotalMem: (total: Out<u32>, device: i32)
        => |call| reports::total(total, device, call());
    cuDeviceTotalMem_v2: (total: Out<u64>, device: i32)
        => |call| reports::total(total, device, call());
    nvmlDeviceGetMemoryInfo: (device: Handle, memory: Out<Memory>)
        => |call| reports::nvml(device, memory, call());
    nvmlDeviceGetMemoryInfo_v2: (device: Handle, memory: Out<MemoryV2>)
        => |call| reports::nvml_v2(device, memory, call());

    cuDevicePrimaryCtxRetain: (context: Out<Handle>, device: i32)
        => |call| contexts::retain(context, device, call);
    cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2 | cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2:
        (device: i32) => |call| contexts::release(device, call());
    cuCtxCreate | cuCtxCreate_v2: (context: Out<Handle>, flags: u32, device: i32)
        => |call| contexts::create(context, device, call);
    cuCtxCreate_v3: (context: Out<Handle>, affinities: Opaque, count: i32, flags: u32, device: i32)
        => |call| contexts::create(context, device, call);
    cuCtxCreate_v4: (context: Out<Handle>, parameters: Opaque, flags: u32, device: i32)
        => |call| contexts::create(context, device, call);
    cuCtxDestroy | cuCtxDestroy_v2: (context: Handle) => |call| contexts::destroy(context, call());

    cuMemAlloc: (address: Out<u32>, bytes: u32) => |call| allocations::linear(address, bytes, call);
    cuMemAlloc_v2: (address: Out<u64>, bytes: u64)
        => |call| allocations::linear(address, bytes, call);
    cuMemAllocPitch: (address: Out<u32>, pitch: Out<u32>, width: u32, height: u32, element: u32)
        => |call| allocations::pitched(address, pitch, width, height, call);
    cuMemAllocPitch_v2: (address: Out<u64>, pitch: Out<u64>, width: u64, height: u64, element: u32)
        => |call| allocations::pitched(address, pitch, width, height, call);
    cuMemAllocManaged: (address: Out<u64>, bytes: u64, flags: u32)
        => |call| allocations::managed(address, bytes, call);
    cuMemFree: (address: u32) => |call| allocations::free(Kind::Pointer, address.into(), call);
    cuMemFree_v2: (address: u64) => |call| allocations::free(Kind::Pointer, address, call);
    cuMemFreeAsync | cuMemFreeAsync_ptsz: (address: u64, stream: Handle)
        => |call| allocations::free(Kind::Pointer, address, call);

    cuMemCreate:
        (handle: Out<u64>, bytes: u64, properties: Option<&AllocationProperties>, flags: u64)
        => |call| allocations::physical(handle, bytes, properties, call);
    cuMemRetainAllocationHandle: (handle: Out<u64>, address: Opaque)
        => |call| allocations::retain(handle, call());
    cuMemRelease: (handle: u64) => |call| allocations::free(Kind::Physical, handle, call);
    cuMemMap: (address: u64, bytes: u64, offset: u64, handle: u64, flags: u64)
        => |call| allocations::map(address, handle, call());
    cuMemUnmap: (address: u64, bytes: u64) => |call| allocations::unmap(address, bytes, call());

    cuArrayCreate: (array: Out<Handle>, shape: Option<&Array2d<u32>>)
        => |call| arrays::flat(array, shape, call);
    cuArrayCreate_v2: (array: Out<Handle>, shape: Option<&Array2d<u64>>)
        => |call| arrays::flat(array, shape, call);
    cuArray3DCreate: (array: Out<Handle>, shape: Option<&Array3d<u32>>)
        => |call| arrays::deep(array, shape, 1, call);
    cuArray3DCreate_v2: (array: Out<Handle>, shape: Option<&Array3d<u64>>)
        => |call| arrays::deep(array, shape, 1, call);
    cuMipmappedArrayCreate: (array: Out<Handle>, shape: Option<&Array3d<u64>>, levels: u32)
        => |call| arrays::deep(array, shape, levels, call);
    cuArrayDestroy | cuMipmappedArrayDestroy: (array: Handle)
        => |call| allocations::free(Kind::Array, array as u64, call);

    cuMemPoolCreate: (pool: Out<Handle>, properties: Option<&PoolProperties>)
        => |call| caches::add_pool(pool, properties, call());
    cuMemPoolDestroy: (pool: Handle) => |call| caches::forget(Kind::Pool, pool, call);
    cuMemPoolTrimTo: (pool: Handle, bytes: u64) => |call| caches::trimmed(call());
    cuMemAllocAsync: (address: Out<u64>, bytes: u64, stream: Handle)
        => |call| caches::allocate(address, bytes, None, stream, call);
    cuMemAllocAsync_ptsz: (address: Out<u64>, bytes: u64, stream: Handle)
        => |call| caches::allocate(address, bytes, None, per_thread(stream), call);
    cuMemAllocFromPoolAsync: (address: Out<u64>, bytes: u64, pool: Handle, stream: Handle)
        => |call| caches::allocate(address, bytes, Some(pool), stream, call);
    cuMemAllocFromPoolAsync_ptsz: (address: Out<u64>, bytes: u64, pool: Handle, stream: Handle)
        => |call| caches::allocate(address, bytes, Some(pool), per_thread(stream), call);

    cuGraphInstantiate | cuGraphInstantiate_v2:
        (exec: Out<Handle>, graph: Handle, culprit: Opaque, log: Opaque, length: u64)
        => |call| caches::add_graph(exec, graph, call());
    cuGraphInstantiateWithFlags: (exec: Out<Handle>, graph: Handle, flags: u64)
        => |call| caches::add_graph(exec, graph, call());
    cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz:
        (exec: Out<Handle>, graph: Handle, parameters: Opaque)
        => |call| caches::add_graph(exec, graph, call());
    cuGraphExecDestroy: (exec: Handle) => |call| caches::forget(Kind::Graph, exec, call);
    cuDeviceGraphMemTrim: (device: i32) => |call| caches::trimmed(call());
    cuGraphUpload | cuGraphUpload_ptsz: (exec: Handle, stream: Handle)
        => |call| caches::back_graph(exec, call);

    cuGraphLaunch | cuGraphLaunch_ptsz: (exec: Handle, stream: Handle)
        => |call| launches::in_turn(|| caches::back_graph(exec, call));
    cuLaunchKernel | cuLaunchKernel_ptsz: (
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared: u32, stream: Handle, parameters: Opaque, extra: Opaque,
    ) => |call| launches::in_turn(call);
    cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz: (
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared: u32, stream: Handle, parameters: Opaque,
    ) => |call| launches::in_turn(call);
    cuLaunchKernelEx | cuLaunchKernelEx_ptsz:
        (config: Opaque, function: Handle, parameters: Opaque, extra: Opaque)
        => |call| launches::in_turn(call);
    cuLaunchCooperativeKernelMultiDevice: (list: Opaque, count: u32, flags: u32)
        => |call| launches::in_turn(call);
    cuLaunch: (function: Handle) => |call| launches::in_turn(call);
    cuLaunchGrid: (function: Handle, width: i32, height: i32) => |call| launches::in_turn(call);
    cuLaunchGridAsync: (function: Handle, width: i32, height: i32, stream: Handle)
        => |call| launches::in_turn(call);
}
