//! Keeps a card busy, and times launches.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_void},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};

use crate::cuda::{Route, call};

const NAP: &CStr =
    c".version 6.3\n.target sm_70\n.address_size 64\n.visible .entry nap(.param .u32 nanos) {\n\
    .reg .b32 n; ld.param.u32 n, [nanos]; nanosleep.u32 n; ret; }\n";
const KERNELS_A_GRAPH: u32 = 10;

/// An executable graph of what `record` does on the stream.
pub(crate) fn graph(route: Route, stream: u64, record: impl FnOnce() -> Result<()>) -> Result<u64> {
    let (mut graph, mut exec) = (0_u64, 0_u64);
    call!(route, cuStreamBeginCapture_v2(stream, 0))?;
    record().and(call!(route, cuStreamEndCapture(stream, &mut graph)))?;
    call!(route, cuGraphInstantiateWithFlags(&mut exec, graph, 0_u64)).map(|()| exec)
}

/// Says how much of the time its kernels ran, from the first launch until the last has ended.
pub(crate) fn burn(route: Route, stream: u64, how: &str) -> Result<String> {
    let [micros, seconds, manner @ ..] = &how.split(',').collect::<Vec<_>>()[..] else {
        bail!("give MICROS,SECONDS[,sync|graph]")
    };
    let (nanos, time) =
        (micros.parse::<u32>()? * 1000, Duration::try_from_secs_f64(seconds.parse()?)?);
    let (mut module, mut function) = (0_u64, 0_u64);
    call!(route, cuModuleLoadData(&mut module, NAP.as_ptr()))?;
    call!(route, cuModuleGetFunction(&mut function, module, c"nap".as_ptr()))?;
    let kernel =
        || call!(route, cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, &[&nanos], 0_u64));
    let exec = graph(route, stream, || (0..KERNELS_A_GRAPH).try_for_each(|_| kernel()))?;

    let (start, mut kernels) = (Instant::now(), 0);
    while start.elapsed() < time {
        kernels += match manner {
            ["graph"] => call!(route, cuGraphLaunch(exec, stream)).map(|()| KERNELS_A_GRAPH),
            ["sync"] => kernel().and(call!(route, cuCtxSynchronize())).map(|()| 1),
            _ => kernel().map(|()| 1),
        }?;
    }
    call!(route, cuCtxSynchronize())?;
    Ok(format!(
        "{:.1}%",
        f64::from(kernels) * f64::from(nanos) / 1e7 / start.elapsed().as_secs_f64()
    ))
}

/// The best of several rounds of a launch that the simulated driver answers at once.
pub(crate) fn time_launch(route: Route) -> Result<String> {
    const CALLS: u32 = 1_000_000;
    // SAFETY: the signature is the one in cuda.h.
    let launch = unsafe {
        std::mem::transmute::<*mut c_void, extern "C" fn(u64) -> u32>(route.find("cuLaunch")?)
    };
    let round = |_| {
        let start = Instant::now();
        (0..CALLS).for_each(|_| _ = launch(0));
        start.elapsed()
    };
    let best = (0..15).map(round).min().unwrap_or_default();
    Ok(format!("{:.1} ns", best.as_secs_f64() * 1e9 / f64::from(CALLS)))
}
