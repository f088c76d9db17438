//! Stream capture and graphs. A capture is as brittle as the real one: most calls, from any thread, break it.

use std::{cell::Cell, collections::HashMap};

use crate::{
    Done, Error, kernels,
    memory::{ON_DEVICE, Properties},
    process::{Process, process},
    put,
};

const RELAXED: u32 = 2;
const USED: u32 = 0;

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(0) };
}

#[derive(Default)]
pub(crate) struct Graphs {
    /// By stream.
    captures: HashMap<u64, Vec<Node>>,
    is_broken: bool,
    /// Also the executable ones. A node's handle is its graph's, plus its place, plus one.
    graphs: HashMap<u64, Vec<Node>>,
}

#[derive(Clone, Copy)]
enum Node {
    Kernel { nanos: u64 },
    Allocation { device: i32, address: u64, bytes: u64 },
}

#[repr(C)]
#[derive(Default)]
struct AllocationNode {
    properties: Properties,
    unused: [u64; 11],
    bytes: u64,
    address: u64,
}

api! {
    cuStreamCreate: (out: Option<&mut u64>, _flags: u32) { put(out, process()?.handle(0)) }
    cuStreamIsCapturing: (stream: u64, out: Option<&mut u32>) { put(out, process()?.graphs.is_capturing(stream).into()) }

    cuThreadExchangeStreamCaptureMode: (mode: &mut u32) {
        *mode = MODE.replace(*mode);
        Ok(())
    }

    cuStreamBeginCapture_v2: (stream: u64, _mode: u32) {
        process()?.graphs.captures.insert(stream, Vec::new());
        Ok(())
    }

    cuStreamEndCapture: (stream: u64, out: Option<&mut u64>) {
        let mut process = process()?;
        let nodes = process.graphs.captures.remove(&stream).ok_or(Error::InvalidValue)?;
        let is_broken = std::mem::take(&mut process.graphs.is_broken);
        if is_broken { Err(Error::CaptureInvalidated) } else { put(out, process.add_graph(nodes)) }
    }

    cuGraphGetNodes: (graph: u64, out: *mut u64, count: &mut usize) {
        let length = process()?.nodes(graph)?.len();
        *count = if out.is_null() { length } else { length.min(*count) };
        for at in (0..*count).filter(|_| !out.is_null()) {
            // SAFETY: the caller gives room for that many.
            unsafe { out.add(at).write(graph + 1 + at as u64) };
        }
        Ok(())
    }

    cuGraphNodeGetType: (node: u64, out: Option<&mut u32>) {
        put(out, if matches!(process()?.node(node)?, Node::Kernel { .. }) { 0 } else { 10 })
    }

    cuGraphMemAllocNodeGetParams: (node: u64, out: Option<&mut AllocationNode>) {
        let Node::Allocation { device, address, bytes } = process()?.node(node)? else { return Err(Error::InvalidValue) };
        let properties = Properties { kinds: [1, 0], location_kind: ON_DEVICE, device };
        put(out, AllocationNode { properties, bytes, address, ..AllocationNode::default() })
    }

    cuGraphInstantiateWithFlags: (out: Option<&mut u64>, graph: u64, _flags: u64) {
        let mut process = process()?;
        let nodes = process.nodes(graph)?.to_vec();
        put(out, process.add_graph(nodes))
    }

    cuGraphDestroy | cuGraphExecDestroy: (graph: u64) {
        process()?.graphs.graphs.remove(&graph).map(drop).ok_or(Error::InvalidValue)
    }

    /// Its allocations are taken to be freed within it, so graphs share one reserve.
    cuGraphLaunch | cuGraphLaunch_ptsz: (graph: u64, _stream: u64) {
        let (mut process, mut all_nanos, mut all_bytes) = (process()?, 0, 0);
        for node in process.nodes(graph)? {
            match node {
                Node::Kernel { nanos } => all_nanos += nanos,
                Node::Allocation { bytes, .. } => all_bytes += bytes,
            }
        }
        let pool = process.device().and_then(|device| process.graph_pool(device))?;
        let size = process.pool(pool)?.reserved.max(all_bytes);
        process.resize(pool, size)?;
        drop(process);
        kernels::submit(all_nanos)
    }

    cuDeviceGetGraphMemAttribute: (device: i32, attribute: u32, out: Option<&mut u64>) {
        let mut process = process()?;
        let pool = process.outside_captures()?.graph_pool(device)?;
        put(out, if attribute == USED { 0 } else { process.pool(pool)?.reserved })
    }

    cuDeviceGraphMemTrim: (device: i32) {
        let mut process = process()?;
        let pool = process.outside_captures()?.graph_pool(device)?;
        process.trim(pool, 0)
    }
}

impl Graphs {
    pub(crate) fn is_capturing(&self, stream: u64) -> bool {
        self.captures.contains_key(&stream)
    }

    pub(crate) fn capture_kernel(&mut self, stream: u64, nanos: u64) -> bool {
        self.captures.get_mut(&stream).map(|nodes| nodes.push(Node::Kernel { nanos })).is_some()
    }

    pub(crate) fn capture_allocation(
        &mut self,
        stream: u64,
        device: i32,
        address: u64,
        bytes: u64,
    ) -> bool {
        self.captures
            .get_mut(&stream)
            .map(|nodes| nodes.push(Node::Allocation { device, address, bytes }))
            .is_some()
    }
}

impl Process {
    pub(crate) fn outside_captures(&mut self) -> Done<&mut Self> {
        if self.graphs.captures.is_empty() || MODE.get() == RELAXED {
            return Ok(self);
        }
        self.graphs.is_broken = true;
        Err(Error::CaptureUnsupported)
    }

    fn graph_pool(&mut self, device: i32) -> Done<u64> {
        self.own_pool(device, 0x200, u64::MAX)
    }

    fn add_graph(&mut self, nodes: Vec<Node>) -> u64 {
        let handle = self.handle(nodes.len() as u64);
        self.graphs.graphs.insert(handle, nodes);
        handle
    }

    fn nodes(&self, graph: u64) -> Done<&[Node]> {
        Ok(self.graphs.graphs.get(&graph).ok_or(Error::InvalidValue)?)
    }

    fn node(&self, node: u64) -> Done<Node> {
        let mut graphs = self.graphs.graphs.iter();
        graphs
            .find_map(|(graph, nodes)| nodes.get(node.checked_sub(graph + 1)? as usize).copied())
            .ok_or(Error::InvalidValue)
    }
}
