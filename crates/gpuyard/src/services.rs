//! What the chart runs: `gpuyard agent`, `controller` and `leave`

use std::{
    env,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, Result};
use gpuyard_http::monitoring::Endpoint;
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::options::{Machine, STATE_DIR, absolute};

#[derive(clap::Args)]
pub(crate) struct Agent {
    /// The name of this machine's Node
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node_name: String,
    /// The UID of the agent's own pod; without it, the node gets no shares
    #[arg(
        long,
        value_name = "UID",
        env = "POD_UID",
        default_value = "",
        hide_default_value = true
    )]
    pod_uid: String,
    #[command(flatten)]
    machine: Machine,
    /// Where the ledger and the staged driver are kept
    #[arg(long, value_name = "DIR", default_value = STATE_DIR, value_parser = absolute)]
    state_dir: PathBuf,
    /// The kubelet's --root-dir, unless the running kubelet shows another
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet", value_parser = absolute)]
    kubelet_dir: PathBuf,
    /// Where the runtime has no NRI, make the shim its default and restart it, so that shares work
    #[arg(long)]
    configure_runtime: bool,
    /// Also serve the metrics under Huawei CCE's names
    #[arg(long)]
    cce_metrics: bool,
    /// Serve the metrics only over TLS, on port 9401, with the tls.crt and tls.key in this folder
    #[arg(long, value_name = "DIR")]
    metrics_tls: Option<PathBuf>,
    /// Keep an NRI plugin on the host that holds shares back while the agent is away
    #[arg(long)]
    nri_validator: bool,
    /// Read the Node and its pods as that node, by impersonation
    #[arg(long)]
    read_as_node: bool,
}

#[derive(clap::Args)]
pub(crate) struct Controller {
    /// The name of the webhook's Service, Secret and configuration
    #[arg(long)]
    name: String,
    /// Serve gpushare's extender routes on port 12345
    #[arg(long)]
    gpushare_routes: bool,
    /// Serve no webhook, as on a cluster that is too old for shares
    #[arg(long)]
    no_shares: bool,
    /// Where the API server calls the webhook
    #[arg(long, value_name = "PORT", default_value_t = 8443)]
    webhook_port: u16,
    /// Where the scheduler calls the extender, on the loopback address
    #[arg(long, value_name = "PORT", default_value_t = 8080)]
    extender_port: u16,
    /// Where the metrics and the probes are served
    #[arg(long, value_name = "PORT", default_value_t = 9400)]
    metrics_port: u16,
    /// Serve the metrics only over TLS, on the next port, with the tls.crt and tls.key in this folder
    #[arg(long, value_name = "DIR")]
    metrics_tls: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct Leave {
    /// Where gpuyard is installed
    #[arg(short, long)]
    namespace: String,
}

/// A node that is down must not stop the uninstall.
pub(crate) fn leave(Leave { namespace }: Leave) -> Result<()> {
    gpuyard_controller::release::leave(&namespace)?
        .iter()
        .for_each(|note| eprintln!("note: {note}"));
    Ok(writeln!(io::stdout(), "gpuyard has left the nodes; its objects can now be deleted")?)
}

fn start_logging() -> Result<()> {
    let levels: Targets = env::var("RUST_LOG")
        .as_deref()
        .unwrap_or("info")
        .parse()
        .context("RUST_LOG is no list of levels, such as info,gpuyard=debug")?;
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    tracing_subscriber::registry().with(lines).with(levels).init();
    tracing::info!("gpuyard {}", env!("CARGO_PKG_VERSION"));
    Ok(())
}

pub(crate) fn agent(args: Agent) -> Result<()> {
    let Agent {
        node_name,
        pod_uid,
        machine: Machine { root, driver_root },
        state_dir,
        kubelet_dir,
        configure_runtime,
        cce_metrics,
        metrics_tls,
        nri_validator,
        read_as_node,
    } = args;
    start_logging()?;
    gpuyard_agent::run(gpuyard_agent::Config {
        node_name,
        root,
        driver_root,
        state_dir,
        kubelet_dir,
        pod_uid,
        configures_runtime: configure_runtime,
        serves_cce: cce_metrics,
        metrics_tls,
        runs_validator: nri_validator,
        reads_as_node: read_as_node,
    })
}

pub(crate) fn controller(args: Controller) -> Result<()> {
    let Controller {
        name,
        gpushare_routes,
        no_shares,
        webhook_port,
        extender_port,
        metrics_port,
        metrics_tls,
    } = args;
    start_logging()?;
    gpuyard_controller::run(&gpuyard_controller::Config {
        name,
        serves_gpushare: gpushare_routes,
        serves_shares: !no_shares,
        webhook_port,
        extender_port,
        metrics: Endpoint { port: metrics_port, tls: metrics_tls },
    })
}

/// The program of reservations and stand-ins. As a container's first process, it ends only on a signal that it handles.
pub(crate) fn pause() -> Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    gpuyard_client::block_on(async {
        signal(SignalKind::terminate())?.recv().await;
        Ok(())
    })
}
