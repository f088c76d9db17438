//! Pools and graphs. They keep what is freed in them, so what counts is what they have reserved.

use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::{
    abi::{Handle, Opaque, Out, PoolProperties, SUCCESS, Status},
    account::{Account, Claim},
    allocations,
    driver::{self, ask, sparing_captures},
    process::with_process,
    sys,
    table::{Entry, Kind, Table},
};

const MAX_DEVICES: i32 = 64;

/// Spares most programs a look at the table with each launch of a graph.
static HAS_GRAPH_MEMORY: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
enum Cache {
    Pool(Handle),
    /// All of a device's graphs draw on one.
    Graphs(i32),
}

impl Cache {
    fn of(entry: &Entry) -> Self {
        if entry.kind == Kind::Pool {
            Self::Pool(entry.key as Handle)
        } else {
            Self::Graphs(entry.device)
        }
    }

    fn reserved(self) -> u64 {
        self.attribute(5, 2)
    }

    fn idle(self) -> u64 {
        self.reserved().saturating_sub(self.attribute(7, 0))
    }

    fn attribute(self, of_pool: u32, of_graphs: u32) -> u64 {
        let mut bytes = 0_u64;
        let value: Opaque = (&raw mut bytes).cast();
        sparing_captures(|| match self {
            Self::Pool(pool) => driver::cuMemPoolGetAttribute(pool, of_pool, value),
            Self::Graphs(device) => driver::cuDeviceGetGraphMemAttribute(device, of_graphs, value),
        });
        bytes
    }
}

fn each_cache(table: &mut Table, mut visit: impl FnMut(i32, Cache)) {
    for kind in [Kind::Pool, Kind::GraphMemory] {
        table.from(kind, 0).for_each(|entry| visit(entry.device, Cache::of(entry)));
    }
}

pub(crate) fn recount() {
    let mut sums = [None; MAX_DEVICES as usize];
    with_process(|process| {
        each_cache(&mut process.table, |device, cache| {
            if let Some(sum) = sums.get_mut(device as usize) {
                *sum = Some(sum.unwrap_or(0) + cache.reserved());
            }
        });
    });
    for (device, sum) in (0..MAX_DEVICES).zip(sums) {
        if let Some(sum) = sum
            && let Some(still) = Account::of(device).and_then(Account::hold_still)
        {
            still.holding.cached.store(sum, SeqCst);
        }
    }
}

/// Gives back what is idle, as the driver does before it says that a card is full.
pub(crate) fn trim() {
    with_process(|process| {
        each_cache(&mut process.table, |_, cache| {
            sparing_captures(|| match cache {
                Cache::Pool(pool) => driver::cuMemPoolTrimTo(pool, 0),
                Cache::Graphs(device) => driver::cuDeviceGraphMemTrim(device),
            });
        });
    });
}

pub(crate) fn trimmed(status: Status) -> Status {
    recount();
    status
}

pub(crate) fn add_pool(
    pool: Out<Handle>,
    properties: Option<&PoolProperties>,
    status: Status,
) -> Status {
    // A managed pool's location is only a preference, and NVML does not count what it reserves.
    const MANAGED: u32 = 2;
    if status == SUCCESS
        && let Some(device) = properties
            .filter(|properties| properties.kind != MANAGED)
            .and_then(|properties| properties.location.device())
    {
        // Also the device's own, so that there is one left to count once this is destroyed.
        let own = sparing_captures(|| ask(|pool| driver::cuDeviceGetDefaultMemPool(pool, device)));
        for pool in own.into_iter().chain([pool.get()]) {
            with_process(|process| {
                process.table.insert(Entry::new(Kind::Pool, pool as u64, device))
            });
        }
    }
    status
}

pub(crate) fn forget(kind: Kind, handle: Handle, call: impl FnOnce() -> Status) -> Status {
    let Some(entry) = with_process(|process| process.table.remove(kind, handle as u64)) else {
        return call();
    };
    let status = call();
    if status != SUCCESS {
        with_process(|process| process.table.insert(entry));
    }
    trimmed(status)
}

/// Nothing for a pool of the host's memory, a managed one or an imported one.
fn device_of(pool: Handle) -> Option<i32> {
    with_process(|process| {
        if let Some(entry) = process.table.get(Kind::Pool, pool as u64) {
            return Some(entry.device);
        }
        let default = |device| {
            sparing_captures(|| ask(|pool| driver::cuDeviceGetDefaultMemPool(pool, device)))
        };
        let (device, _) = (0..MAX_DEVICES)
            .map_while(|device| Some((device, default(device)?)))
            .find(|found| found.1 == pool)?;
        process.table.insert(Entry::new(Kind::Pool, pool as u64, device));
        Some(device)
    })
}

pub(crate) fn allocate(
    address: Out<u64>,
    bytes: u64,
    pool: Option<Handle>,
    stream: Handle,
    call: impl FnOnce() -> Status,
) -> Status {
    // In a capture it only makes a node, which gets its memory when the graph is launched.
    if ask(|state| driver::cuStreamIsCapturing(stream, state)) != Some(0) {
        return call();
    }
    let pool = pool.or_else(|| {
        let device = ask(|device| driver::cuStreamGetDevice(stream, device))
            .or_else(|| ask(driver::cuCtxGetDevice))?;
        sparing_captures(|| ask(|pool| driver::cuDeviceGetMemPool(pool, device)))
    });
    let Some((pool, account)) =
        pool.and_then(|pool| Some((Cache::Pool(pool), Account::of(device_of(pool)?)?)))
    else {
        return admit_if_managed(address, bytes, stream, call());
    };
    let before = pool.reserved();
    let claim = match claim_beyond(account, bytes, || pool.idle()) {
        Ok(claim) => claim,
        Err(refusal) => return refusal,
    };
    let status = call();
    let has_grown = pool.reserved() != before;
    if has_grown {
        recount();
    }
    drop(claim);
    // A pool grows in large steps, and what it has idle may lie in pieces.
    if status == SUCCESS && has_grown && account.used() > account.limit() && account.is_overdrawn()
    {
        sparing_captures(|| {
            (driver::cuMemFreeAsync(address.get(), stream), driver::cuStreamSynchronize(stream))
        });
        trim();
        recount();
        return account.refuse(bytes);
    }
    status
}

/// Only the pointer tells that its pool is a managed one. Until it is touched, it takes none of the card.
fn admit_if_managed(address: Out<u64>, bytes: u64, stream: Handle, status: Status) -> Status {
    const IS_MANAGED: u32 = 8;
    let mut is_managed = 0_u32;
    if status == SUCCESS {
        let value: Opaque = (&raw mut is_managed).cast();
        sparing_captures(|| driver::cuPointerGetAttribute(value, IS_MANAGED, address.get()));
    }
    if is_managed == 0 {
        return status;
    }
    let status = allocations::managed(address, bytes, || SUCCESS);
    if status != SUCCESS {
        sparing_captures(|| driver::cuMemFreeAsync(address.get(), stream));
    }
    status
}

/// Making room may trim the very memory that was to be reused, and then more is needed.
fn claim_beyond(account: Account, bytes: u64, reusable: impl Fn() -> u64) -> Result<Claim, Status> {
    let before = reusable();
    let claim = account.claim(bytes.saturating_sub(before))?;
    if bytes <= before || reusable() >= before {
        return Ok(claim);
    }
    drop(claim);
    account.claim(bytes.saturating_sub(reusable()))
}

pub(crate) fn add_graph(exec: Out<Handle>, graph: Handle, status: Status) -> Status {
    if status == SUCCESS
        && let Some((device, bytes)) = memory_of(graph)
    {
        HAS_GRAPH_MEMORY.store(true, SeqCst);
        with_process(|process| {
            process.table.insert(Entry::new(Kind::GraphMemory, device as u64, device));
            process.table.insert(Entry {
                bytes,
                uses: 0,
                ..Entry::new(Kind::Graph, exec.get() as u64, device)
            })
        });
    }
    status
}

/// The span of its allocations' addresses, since those that do not live together share theirs.
fn memory_of(graph: Handle) -> Option<(i32, u64)> {
    const ALLOCATION: u32 = 10;
    let mut count = ask(|count| driver::cuGraphGetNodes(graph, Out::null(), count))?;
    let mut ranges = Table::new();
    sys::with_scratch(count, |nodes| {
        driver::cuGraphGetNodes(graph, Out::to_first(nodes), Out::to(&mut count));
        for &node in nodes.iter().take(count) {
            if ask(|kind| driver::cuGraphNodeGetType(node, kind)) == Some(ALLOCATION)
                && let Some(node) =
                    ask(|parameters| driver::cuGraphMemAllocNodeGetParams(node, parameters))
                && let Some(device) = node.pool.location.device()
                && ranges
                    .get(Kind::Pointer, node.address)
                    .is_none_or(|known| known.bytes < node.bytes)
            {
                ranges.insert(Entry {
                    bytes: node.bytes,
                    ..Entry::new(Kind::Pointer, node.address, device)
                });
            }
        }
    });
    let (bytes, _) = ranges.entries().iter().fold((0_u64, 0), |(bytes, covered), range| {
        let end = range.key.saturating_add(range.bytes).max(covered);
        (bytes.saturating_add(end - range.key.max(covered)), end)
    });
    Some((ranges.entries().first()?.device, bytes))
}

/// For a launch or an upload, which is when a graph gets its memory.
#[inline]
pub(crate) fn back_graph(exec: Handle, call: impl FnOnce() -> Status) -> Status {
    let graph = HAS_GRAPH_MEMORY
        .load(SeqCst)
        .then(|| with_process(|process| process.table.get(Kind::Graph, exec as u64).copied()));
    let Some((graph, account)) =
        graph.flatten().and_then(|graph| Some((graph, Account::of(graph.device)?)))
    else {
        return call();
    };
    let cache = Cache::of(&graph);
    // One that has run before still has its memory, unless that was trimmed.
    let reusable = || if graph.uses == 0 { cache.idle() } else { cache.reserved() };
    let _claim = match claim_beyond(account, graph.bytes, reusable) {
        Ok(claim) => claim,
        Err(refusal) => return refusal,
    };
    let status = call();
    with_process(|process| process.table.get(Kind::Graph, graph.key).map(|graph| graph.uses = 1));
    trimmed(status)
}
