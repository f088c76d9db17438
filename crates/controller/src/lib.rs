//! What runs once for a cluster: the admission webhook, the scheduler's extender, and the operator.
//!
//! Each replica has a kube-scheduler beside it, and those elect the leader. So every replica keeps
//! the whole picture, and one that never gets a call has nothing to hand over.

pub mod release;

mod autoscaling;
mod certificate;
mod cluster;
mod constraints;
mod dra;
mod extender;
mod gpushare;
mod kueue;
mod metrics;
mod operator;
mod quota;
mod room;
mod views;
mod warnings;
mod watch;
mod webhook;

use std::sync::Arc;

use anyhow::Result;
use gpuyard_client::{Target, block_on};
use gpuyard_http::monitoring::Endpoint;
use tokio::signal::unix::{SignalKind, signal};

use crate::cluster::Cluster;

const GPUSHARE_PORT: u16 = 12345;

#[derive(Debug)]
pub struct Config {
    /// The name of the webhook's Service, Secret and configuration alike.
    pub name: String,
    /// Whether to serve gpushare's extender routes, to anyone who can reach the pod.
    pub serves_gpushare: bool,
    /// Off where the cluster is too old for the webhook.
    pub serves_shares: bool,
    pub webhook_port: u16,
    /// The port on the loopback address, which only the scheduler in the same pod needs.
    pub extender_port: u16,
    pub metrics: Endpoint,
}

/// Runs until it is told to stop.
pub fn run(config: &Config) -> Result<()> {
    block_on(async {
        let client = Target::default().connect().await?;
        let (unreadable, inbox) = warnings::channel();
        let cluster =
            Arc::new(Cluster::new(client.clone(), config.serves_gpushare, config.serves_shares));
        let mut terminate = signal(SignalKind::terminate())?;
        let (identity, served) = tokio::sync::watch::channel(None);
        let (reviews, unreviewed) = quota::channel();
        let release = config.name.trim_end_matches("-controller");
        tokio::select! {
            _ = terminate.recv() => Ok(()),
            never = cluster.follow(&unreadable) => match never {},
            never = warnings::post(&cluster.client, inbox) => match never {},
            never = cluster.constraints.follow(&cluster.client, &unreadable), if config.serves_shares => match never {},
            never = extender::wake_pods(&cluster) => match never {},
            never = operator::run(&cluster, release) => match never {},
            never = quota::review(&cluster, &config.name, unreviewed), if config.serves_shares => match never {},
            never = autoscaling::run(&cluster, release), if config.serves_shares => match never {},
            never = room::run(&cluster, &config.name), if config.serves_shares => match never {},
            never = dra::run(&cluster) => match never {},
            never = views::run(&cluster.client) => match never {},
            never = certificate::keep(client, &config.name, identity), if config.serves_shares => match never {},
            failed = extender::serve(cluster.clone(), config.extender_port) => failed.map(|never| match never {}),
            failed = metrics::serve(cluster.clone(), config.metrics.clone()) => failed.map(|never| match never {}),
            failed = webhook::serve(cluster.clone(), reviews, config.webhook_port, served), if config.serves_shares => failed.map(|never| match never {}),
            failed = gpushare::serve(cluster.clone()), if config.serves_gpushare => failed.map(|never| match never {}),
        }
    })
}
