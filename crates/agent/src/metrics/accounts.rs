//! Keeps each pod's account, and warns the pods that are idle.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::SystemTime,
};

use gpuyard_api::notice::Notice;
use gpuyard_core::metrics::accounts::Accounts;

use super::snapshot;
use crate::Node;

/// It is locked after the meters and the state, never before.
#[derive(Clone, Default)]
pub(crate) struct SharedAccounts(Arc<Mutex<Accounts>>);

impl SharedAccounts {
    pub(super) fn lock(&self) -> MutexGuard<'_, Accounts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// It follows the state, since a pod may come and go between two readings.
pub(crate) async fn keep_accounts(node: &Node) -> Infallible {
    let mut changes = node.shared.subscribe();
    loop {
        node.shared.read(|state| node.accounts.lock().observe(state, now()));
        _ = changes.changed().await;
    }
}

/// Charges the pods for the readings that have just been taken.
pub(super) fn charge(node: &Node) {
    let (cards, coding) = snapshot::with(node, |snapshot, _| {
        let processes = snapshot.cards.iter().flat_map(|card| &card.processes);
        let coding =
            processes.filter(|process| process.percents[1..3].iter().any(|&it| it > Some(0.0)));
        let coding =
            Vec::from_iter(coding.filter_map(|process| Some(process.allocation?.owner.clone())));
        (Vec::from_iter(snapshot.cards.iter().map(|card| card.glance(Vec::new()))), coding)
    });
    node.accounts.lock().read(&cards, &coding, now());

    let idle = node.shared.read(|state| {
        let policy =
            state.desired.settings.as_ref().map(|it| it.policy.idle_pods).unwrap_or_default();
        let accounts = node.accounts.lock();
        let idle = accounts
            .idle(policy.warn_after_seconds, now())
            .filter(|_| policy.warn_after_seconds > 0);
        BTreeMap::from_iter(idle.map(|pod| {
            let warned_at = state.observed.idle_pods.get(&pod.uid).copied().unwrap_or_else(|| {
                node.outbox.send(Notice::warning(Some(pod), "GpuIdle", policy.warning()));
                now() as u64
            });
            (pod.uid.clone(), warned_at)
        }))
    });
    node.shared.set(|state| &mut state.observed.idle_pods, idle);
}
