//! What the limiter assumes of CUDA, and of how NVML counts CUDA's memory.
#![allow(unsafe_code)]

use std::{
    collections::BTreeSet,
    ffi::CString,
    time::{Duration, Instant},
};

use anyhow::Result;
use gpuyard_host::{
    call,
    cuda::{BUSY_ROUNDS, Cuda, Failure, Kernel, OUT_OF_MEMORY},
};
use gpuyard_limiter::hooks::INTERCEPTED;

use super::{Assumption, Card};
use crate::{
    report::{judge, skip},
    workload::ON_THE_CARD,
};

pub(super) const ASSUMPTIONS: &[Assumption] = &[
    ("CUDA_VISIBLE_DEVICES takes NVML's UUID, and CUDA gives the same one back", uuid),
    ("cuGetProcAddress hands out only the exported functions that the limiter knows", proc_address),
    ("CUDA's total memory is NVML's without the reserve", total_memory),
    ("a context takes at most 750 MiB, and its release gives them back", context),
    ("NVML counts an allocation at once, and until it is freed", allocation),
    ("an allocation larger than the card gives error 2", too_large),
    ("NVML does not count managed memory that nothing has touched", managed),
    ("virtual memory lasts until it is both released and unmapped", virtual_memory),
    ("a pool keeps what is freed until it is trimmed, and NVML counts what it reserves", pool),
    ("a pointer from a managed pool says that it is managed", managed_pool),
    ("a pool can be read during a capture, by a thread in relaxed mode", relaxed_capture),
    ("a graph's memory is reserved at its launch, and kept until it is trimmed", graph_memory),
    ("a program cannot queue more than 2,000 launches", queue),
];

const MIB: i64 = 256;
const BYTES: u64 = (MIB as u64) << 20;
const NO_STREAM: usize = 0;
const POOL_RELEASE_THRESHOLD: u32 = 4;
const POOL_RESERVED: u32 = 5;

/// Whether NVML's count has moved by that much, give or take the driver's own pages.
fn is_near(mib: i64, expected: i64) -> bool {
    mib.abs_diff(expected) <= 34
}

fn uuid(card: &Card<'_>) -> Result<String> {
    let (cuda, mut count, mut bytes) = (Cuda::start()?, 0_i32, [0_u8; 16]);
    call!(cuda, cuDeviceGetCount(&mut count))?;
    call!(cuda, cuDeviceGetUuid_v2(&mut bytes, 0_i32))?;
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    let is_same = card.gpu.uuid.replace('-', "") == format!("GPU{hex}");
    judge(count == 1 && is_same, format!("{count} device(s), the first {hex}"))
}

/// A function that the limiter does not know by its address would pass it by.
fn proc_address(_: &Card<'_>) -> Result<String> {
    let (cuda, mut newest) = (Cuda::start()?, 0_i32);
    call!(cuda, cuDriverGetVersion(&mut newest))?;
    let names = || INTERCEPTED.iter().map(|hook| hook.name).filter(|name| name.starts_with("cu"));
    let known = BTreeSet::from_iter(names().filter_map(|name| cuda.address(name)));
    let (mut found, mut unknown) = (BTreeSet::new(), BTreeSet::new());
    for stem in BTreeSet::from_iter(names().filter_map(|name| name.split('_').next())) {
        let name = CString::new(stem)?;
        // The flags ask for the legacy stream, and for each thread's own.
        for (version, flags) in
            [11030, 12000, newest].into_iter().flat_map(|v| [(v, 1_u64), (v, 2)])
        {
            let mut address = 0_usize;
            _ = call!(cuda, cuGetProcAddress(name.as_ptr(), &mut address, version, flags));
            if known.contains(&address) {
                found.insert(address);
            } else if address != 0 {
                unknown.insert(format!("{stem} for CUDA {version}"));
            }
        }
    }
    let unknown = Vec::from_iter(unknown).join(", ");
    judge(
        unknown.is_empty() && !found.is_empty(),
        format!("{} known functions; unknown: [{unknown}]", found.len()),
    )
}

fn total_memory(card: &Card<'_>) -> Result<String> {
    let ([_, total], sellable) = (card.context()?.free_and_total()?, card.gpu.sellable().0);
    judge((total >> 20).abs_diff(sellable) <= 2, format!("{} and {sellable} MiB", total >> 20))
}

fn context(card: &Card<'_>) -> Result<String> {
    let cuda = Cuda::start()?;
    let taken = card.growth_mib(|| cuda.with_context().map(drop))?;
    let freed = -card.growth_mib(|| Ok(call!(cuda, cuDevicePrimaryCtxRelease_v2(0_i32))?))?;
    judge(
        (1..=750).contains(&taken) && is_near(freed, taken),
        format!("{taken} MiB, then {freed} back"),
    )
}

fn allocation(card: &Card<'_>) -> Result<String> {
    let (cuda, mut address) = (card.context()?, 0_u64);
    let taken = card.growth_mib(|| Ok(call!(cuda, cuMemAlloc_v2(&mut address, BYTES))?))?;
    let freed = -card.growth_mib(|| Ok(call!(cuda, cuMemFree_v2(address))?))?;
    judge(
        is_near(taken, MIB) && is_near(freed, MIB),
        format!("{MIB} MiB counted as {taken}, then {freed} back"),
    )
}

fn too_large(card: &Card<'_>) -> Result<String> {
    let (cuda, bytes) = (card.context()?, 1_u64 << 46);
    match call!(cuda, cuMemAlloc_v2(&mut 0_u64, bytes)) {
        Err(failure @ Failure(_, code)) => judge(code == OUT_OF_MEMORY, failure.to_string()),
        Ok(()) => judge(false, "it gave 64 TiB".into()),
    }
}

fn managed(card: &Card<'_>) -> Result<String> {
    let cuda = card.context()?;
    let taken =
        card.growth_mib(|| Ok(call!(cuda, cuMemAllocManaged(&mut 0_u64, BYTES, 1_u32))?))?;
    judge(is_near(taken, 0), format!("{MIB} MiB counted as {taken}"))
}

fn virtual_memory(card: &Card<'_>) -> Result<String> {
    let (cuda, mut block, mut address) = (card.context()?, 0_u64, 0_u64);
    let kept = card.growth_mib(|| {
        call!(cuda, cuMemCreate(&mut block, BYTES, &ON_THE_CARD, 0_u64))?;
        call!(cuda, cuMemAddressReserve(&mut address, BYTES, 0_u64, 0_u64, 0_u64))?;
        call!(cuda, cuMemMap(address, BYTES, 0_u64, block, 0_u64))?;
        Ok(call!(cuda, cuMemRelease(block))?)
    })?;
    let freed = -card.growth_mib(|| Ok(call!(cuda, cuMemUnmap(address, BYTES))?))?;
    judge(
        is_near(kept, MIB) && is_near(freed, MIB),
        format!("{kept} of {MIB} MiB stayed, then {freed} back"),
    )
}

fn default_pool(cuda: &Cuda) -> Result<usize> {
    let mut pool = 0_usize;
    match call!(cuda, cuDeviceGetDefaultMemPool(&mut pool, 0_i32)) {
        Err(failure @ Failure(_, 801)) => skip(failure),
        status => Ok(status.map(|()| pool)?),
    }
}

fn reserved_mib(cuda: &Cuda, pool: usize) -> Result<i64> {
    let mut bytes = 0_i64;
    call!(cuda, cuMemPoolGetAttribute(pool, POOL_RESERVED, &mut bytes))?;
    Ok(bytes >> 20)
}

fn pool(card: &Card<'_>) -> Result<String> {
    let (cuda, mut address) = (card.context()?, 0_u64);
    let pool = default_pool(cuda)?;
    call!(cuda, cuMemPoolSetAttribute(pool, POOL_RELEASE_THRESHOLD, &u64::MAX))?;
    let counted = card.growth_mib(|| {
        call!(cuda, cuMemAllocAsync(&mut address, BYTES, NO_STREAM))?;
        call!(cuda, cuMemFreeAsync(address, NO_STREAM))?;
        Ok(call!(cuda, cuCtxSynchronize())?)
    })?;
    let kept = reserved_mib(cuda, pool)?;
    call!(cuda, cuMemPoolTrimTo(pool, 0_u64))?;
    let left = reserved_mib(cuda, pool)?;
    judge(
        is_near(kept, MIB) && is_near(counted, kept) && left == 0,
        format!("it kept {kept} of {MIB} MiB, counted as {counted}, and {left} after the trim"),
    )
}

fn managed_pool(card: &Card<'_>) -> Result<String> {
    const DEVICE_0: [u32; 2] = [1, 0];
    const MANAGED: u32 = 2;
    const IS_MANAGED: u32 = 8;
    let (cuda, mut pool, mut address, mut is_managed) = (card.context()?, 0_usize, 0_u64, 0_u32);
    if cuda.address("cuMemGetDefaultMemPool").is_none() {
        return skip("managed pools came with CUDA 13");
    }
    call!(cuda, cuMemGetDefaultMemPool(&mut pool, &DEVICE_0, MANAGED))?;
    call!(cuda, cuMemAllocFromPoolAsync(&mut address, BYTES, pool, NO_STREAM))?;
    call!(cuda, cuPointerGetAttribute(&mut is_managed, IS_MANAGED, address))?;
    judge(is_managed != 0, format!("the attribute is {is_managed}"))
}

/// Captures `work` in the strictest mode, and returns the stream and the graph.
fn capture(cuda: &Cuda, work: impl FnOnce(usize) -> Result<()>) -> Result<(usize, usize)> {
    const NON_BLOCKING: u32 = 1;
    const GLOBAL: u32 = 0;
    let (mut stream, mut graph) = (0_usize, 0_usize);
    call!(cuda, cuStreamCreate(&mut stream, NON_BLOCKING))?;
    call!(cuda, cuStreamBeginCapture_v2(stream, GLOBAL))?;
    work(stream)?;
    call!(cuda, cuStreamEndCapture(stream, &mut graph))?;
    Ok((stream, graph))
}

fn relaxed_capture(card: &Card<'_>) -> Result<String> {
    const RELAXED: u32 = 2;
    let (cuda, mut mode) = (card.context()?, RELAXED);
    capture(cuda, |_| {
        call!(cuda, cuThreadExchangeStreamCaptureMode(&mut mode))?;
        reserved_mib(cuda, default_pool(cuda)?)?;
        Ok(call!(cuda, cuThreadExchangeStreamCaptureMode(&mut mode))?)
    })?;
    Ok("the capture ended well".into())
}

fn graph_memory(card: &Card<'_>) -> Result<String> {
    const GRAPHS_RESERVED: u32 = 2;
    let (cuda, mut address, mut exec) = (card.context()?, 0_u64, 0_usize);
    default_pool(cuda)?;
    let reserved = || -> Result<i64> {
        let mut bytes = 0_i64;
        call!(cuda, cuDeviceGetGraphMemAttribute(0_i32, GRAPHS_RESERVED, &mut bytes))?;
        Ok(bytes >> 20)
    };
    let (stream, graph) = capture(cuda, |stream| {
        call!(cuda, cuMemAllocAsync(&mut address, BYTES, stream))?;
        Ok(call!(cuda, cuMemFreeAsync(address, stream))?)
    })?;
    call!(cuda, cuGraphInstantiateWithFlags(&mut exec, graph, 0_u64))?;
    let made = reserved()?;
    call!(cuda, cuGraphLaunch(exec, stream))?;
    call!(cuda, cuStreamSynchronize(stream))?;
    let launched = reserved()?;
    call!(cuda, cuDeviceGraphMemTrim(0_i32))?;
    let trimmed = reserved()?;
    judge(
        made == 0 && is_near(launched, MIB) && trimmed == 0,
        format!(
            "{made} MiB before the launch, {launched} of {MIB} after it, and {trimmed} after the trim"
        ),
    )
}

/// Holding launches back acts only once the queue has run out.
fn queue(card: &Card<'_>) -> Result<String> {
    let cuda = card.context()?;
    let kernel = Kernel::new(cuda, 1)?;
    let (rate, start) = (kernel.keep_busy(Duration::from_millis(100))?, Instant::now());
    while start.elapsed() < Duration::from_millis(500) {
        kernel.launch(1, 1, BUSY_ROUNDS)?;
    }
    let waited = Instant::now();
    call!(cuda, cuCtxSynchronize())?;
    let queued = waited.elapsed().as_secs_f64() * rate;
    judge(queued <= 2000.0, format!("about {queued:.0}, of {:.1} ms each", 1e3 / rate))
}
