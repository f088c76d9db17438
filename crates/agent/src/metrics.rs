//! Serves the metrics, and the same figures to `top` and `ui`, from what has been sampled already.

mod accounts;
mod sample;
mod snapshot;

use std::{
    collections::{BTreeMap, VecDeque},
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::SystemTime,
};

use gpuyard_api::{METRICS_PORT, USAGE_PATH, access};
use gpuyard_core::{
    metrics::{Readings, text},
    model::id::Uuid,
    node::state::{NodeState, ProcessOwner},
};
use gpuyard_host::limits::Counters;
use gpuyard_http as http;
use gpuyard_http::{
    Reply,
    monitoring::{self, Endpoint, HEALTH_PATH, READY_PATH},
};

use crate::Node;

pub(crate) use self::{
    accounts::{SharedAccounts, keep_accounts},
    sample::sample,
};

/// The meters, by card. They lie outside the state, whose every change wakes every task.
#[derive(Clone, Default)]
pub(crate) struct Meters(Arc<Mutex<BTreeMap<Uuid, Meter>>>);

#[derive(Default)]
pub(crate) struct Meter {
    readings: Readings,
    read_at: Option<SystemTime>,
    /// Absent where NVML does not tell.
    processes: Option<Vec<Process>>,
    /// Whether NVML tells the processes' use of time.
    has_samples: bool,
    is_by_period: bool,
    history: VecDeque<[u8; 2]>,
    xids: BTreeMap<u32, u64>,
    last_xid: Option<(u32, SystemTime)>,
    pub(crate) shares: BTreeMap<ProcessOwner, Counters>,
}

struct Process {
    pid: u32,
    owner: Option<ProcessOwner>,
    bytes: u64,
    /// The percentages are ordered as a sample's.
    percents: [f64; 4],
}

impl Meters {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<Uuid, Meter>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn change<T>(&self, card: &Uuid, change: impl FnOnce(&mut Meter) -> T) -> T {
        change(self.lock().entry(card.clone()).or_default())
    }
}

impl Meter {
    pub(crate) fn count_xid(&mut self, code: u32) {
        const MAX_CODES: usize = 256;
        if self.xids.len() < MAX_CODES || self.xids.contains_key(&code) {
            *self.xids.entry(code).or_default() += 1;
        }
        self.last_xid = Some((code, SystemTime::now()));
    }
}

/// This also serves a node with no GPU, where `node` stays empty, so that no scrape fails there.
pub(crate) async fn serve(tls: Option<PathBuf>, node: Arc<OnceLock<Node>>) {
    let route = move |path: &str| answer(node.get(), path);
    let Err(error) =
        monitoring::serve(Endpoint { port: METRICS_PORT, tls }, access::may_get, route).await;
    tracing::warn!("there will be no metrics: {error:#}");
}

fn answer(node: Option<&Node>, path: &str) -> Reply {
    match (node, path) {
        (Some(node), READY_PATH) => http::probe(
            (!node.shared.read(NodeState::is_examined)).then_some("the driver to be examined"),
        ),
        (_, HEALTH_PATH | READY_PATH) => http::probe(None),
        (None, "/metrics") => http::page(text::CONTENT_TYPE, ""),
        (Some(node), "/metrics") => {
            let cards = snapshot::with(node, |snapshot, _| snapshot.render(node.config.serves_cce));
            let pods = node.accounts.lock().render(&node.config.node_name, accounts::now());
            http::page(text::CONTENT_TYPE, cards + &pods)
        }
        (Some(node), USAGE_PATH) => snapshot::with(node, |snapshot, meters| {
            let glances = snapshot.cards.iter().map(|card| {
                let history = meters.get(&card.gpu.uuid).map(|meter| meter.history.clone().into());
                let mut glance = card.glance(history.unwrap_or_default());
                glance.records = node.accounts.lock().records(&glance, accounts::now());
                (&card.gpu.uuid, glance)
            });
            http::json(&BTreeMap::from_iter(glances))
        }),
        _ => Ok(None),
    }
}
