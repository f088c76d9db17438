//! Undoes the agent's work on the machine, for an uninstall.

use std::{fs, io::ErrorKind};

use anyhow::{Context, Result};
use gpuyard_host::{
    agent_socket, cdi,
    engine::{self, Goal},
    limits, shim, validator,
};
use tokio::task::spawn_blocking;

use crate::{Node, dra, driver, plugin, runtime, state};

/// Returns if the uninstall is called off, after which only a fresh start will do.
pub(crate) async fn leave(node: &Node) {
    let own = node.clone();
    let outcome = spawn_blocking(move || driver::without_nvml(&own, || undo(&own))).await;
    let trouble =
        outcome.unwrap_or_else(|error| Err(error.into())).err().map(|error| format!("{error:#}"));
    tracing::info!("left this node: {}", trouble.as_deref().unwrap_or("all is undone"));
    node.shared.update(|state| state.observed.uninstall_report = Some(trouble.unwrap_or_default()));
    state::until(&mut node.shared.subscribe(), |state| state.desired.is_recalled).await;
}

fn undo(node @ Node { config, shared, .. }: &Node) -> Result<()> {
    let root = &config.root;
    let (has_edited, has_pods) = shared.read(|state| {
        (state.checkpoint.has_edited_runtime, !state.checkpoint.allocations.is_empty())
    });
    plugin::remove_all_sockets(config, shared);
    dra::remove_socket(node);
    validator::remove(root);
    cdi::withdraw(root);
    let state_file = |name| root.local(&config.state_dir).join(name);
    let mut files =
        Vec::from(["ledger.json", "ledger.json.damaged", limits::LIBRARY].map(state_file));
    files.push(root.local(agent_socket::FOLDER).join("ledger.json"));
    // Pods that were started through the shim go on calling it, and must not start to obey variables.
    if (has_edited || config.configures_runtime) && engine::default_is_shim(root) {
        let plan = engine::plan(root, runtime::engine(root), None, Goal::Remove)?;
        plan.apply(root, true).context("cannot take the shim out of the runtime's config")?;
    } else {
        files.extend(shim::SERVED.iter().map(|mark| root.local(mark)).filter(|mark| mark.exists()));
    }
    // Running containers have these mounted.
    let folders =
        [state_file("driver"), root.local(agent_socket::FOLDER)].into_iter().filter(|_| !has_pods);
    let outcomes = files.iter().map(fs::remove_file).chain(folders.map(fs::remove_dir_all));
    let failure =
        outcomes.filter_map(Result::err).find(|error| error.kind() != ErrorKind::NotFound);
    _ = fs::remove_dir(root.local(&config.state_dir));
    for mark in shim::SERVED {
        _ = fs::remove_dir(root.local(mark).with_file_name(""));
    }
    failure.map_or(Ok(()), Err).context("cannot remove its files")
}
