//! Notices another plugin that serves the cards.
//!
//! The kubelet listens to whoever registered last, and takes all devices for unhealthy when either hangs
//! up. So an agent that is registered already goes silent, and holds on until the other has gone.

use std::{
    convert::Infallible,
    fs,
    os::unix::net::UnixStream,
    time::{Duration, Instant},
};

use tokio::time::sleep;

use crate::{
    Config,
    state::{self, Shared},
};

const EVERY: Duration = Duration::from_secs(2);
/// A shorter absence is only its restart, or the kubelet's.
const GONE_AFTER: Duration = Duration::from_secs(6);

/// NVIDIA's, HAMi's and GKE's sockets all begin so. Asking one what it serves would take its health events.
fn find(config: &Config, shared: &Shared) -> Option<String> {
    let mut entries = fs::read_dir(super::folder(config, shared)).ok()?.flatten();
    entries.find_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let is_theirs = name.starts_with("nvidia") && !name.starts_with("nvidia-vgpu");
        (is_theirs && UnixStream::connect(entry.path()).is_ok()).then_some(name)
    })
}

/// Tells whether there is one.
pub(super) fn look(config: &Config, shared: &Shared) -> bool {
    let found = find(config, shared);
    if found.is_some() && shared.read(|state| state.checkpoint.other_plugin.is_none()) {
        shared.update(|state| state.checkpoint.other_plugin.clone_from(&found));
    }
    found.is_some()
}

pub(super) async fn watch(config: &Config, shared: &Shared) -> Infallible {
    let mut last_seen = Instant::now();
    loop {
        sleep(EVERY).await;
        if look(config, shared) {
            last_seen = Instant::now();
        } else if last_seen.elapsed() > GONE_AFTER
            && shared.read(|state| state.checkpoint.other_plugin.is_some())
        {
            shared.update(|state| state.checkpoint.other_plugin = None);
        }
    }
}

pub(super) async fn come_and_go(shared: &Shared) {
    let mut changes = shared.subscribe();
    state::until(&mut changes, |state| state.checkpoint.other_plugin.is_some()).await;
    state::until(&mut changes, |state| state.checkpoint.other_plugin.is_none()).await;
}
