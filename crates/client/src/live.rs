//! The overview with what is in use right now, which each agent tells through the API server's proxy.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use gpuyard_api::{METRICS_PORT, USAGE_PATH, pod::Pod};
use gpuyard_core::metrics::Glance;
use k8s_openapi::api::core::v1;
use kube::{Api, Client, ResourceExt, api::ListParams, core::Request};
use serde::Serialize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{sleep, timeout},
};

use crate::{
    Target,
    overview::{self, Node, Scope},
};

const AGENTS: &str = "app.kubernetes.io/name=gpuyard,app.kubernetes.io/component=agent";
const AT_ONCE: usize = 32;
const MAX_REPLY_BYTES: u64 = 16 << 20;
const AGENT_PATIENCE: Duration = Duration::from_secs(3);
/// The deadline is for all agents together, so that a firewall in front of a thousand costs no minutes.
const ROUND_PATIENCE: Duration = Duration::from_secs(20);
const EVERY: Duration = Duration::from_secs(3);

#[derive(Debug, Serialize)]
pub struct Live {
    pub nodes: Vec<Node>,
    pub waiting: Vec<Waiting>,
    /// What could not be fetched, and why.
    pub gaps: Vec<String>,
}

/// A pod that asks for GPUs, and has no node.
#[derive(Debug, Serialize)]
pub struct Waiting {
    pub namespace: String,
    pub name: String,
    pub reason: String,
}

pub fn load(target: &Target, scope: &Scope) -> Result<Live> {
    crate::block_on(async { fetch(&target.connect().await?, scope).await })
}

/// Fetches again and again, the less often the longer it takes, until `each` says no.
pub async fn follow(
    target: &Target,
    scope: &Scope,
    mut each: impl FnMut(Result<Live>) -> bool,
) -> Result<()> {
    let client = target.connect().await?;
    loop {
        let start = Instant::now();
        if !each(fetch(&client, scope).await) {
            return Ok(());
        }
        sleep(EVERY.max(start.elapsed() * 2)).await;
    }
}

async fn fetch(client: &Client, scope: &Scope) -> Result<Live> {
    let (pods, mut gaps) = (Api::<Pod>::all(client.clone()), Vec::new());
    let lists = [
        ListParams::default().labels(AGENTS).fields("status.phase=Running"),
        ListParams::default().fields("status.phase=Pending,spec.nodeName="),
        ListParams::default().fields("spec.unschedulable=true"),
    ]
    .map(ListParams::match_any);
    let (nodes, agents, pending) = tokio::join!(
        overview::nodes(client, scope, lists[2].clone()),
        pods.list(&lists[0]),
        pods.list(&lists[1])
    );
    let mut nodes = nodes?;
    let (agents, pending) =
        agents.and_then(|agents| Ok((agents.items, pending?.items))).unwrap_or_else(|error| {
            gaps.push(format!("Use and waiting pods are unknown: {}", brief(&error)));
            Default::default()
        });

    let agents = HashMap::<_, _>::from_iter(
        agents.iter().filter_map(|agent| Some((agent.spec.node_name.as_deref()?, agent))),
    );
    let (count, mut answered, mut failure) = (nodes.len(), 0, "no agent answers".to_owned());
    let asked = nodes.iter_mut().filter_map(|node| Some((*agents.get(&*node.name)?, node)));
    let answers = stream::iter(asked)
        .map(async |(agent, node)| ask(client, agent).await.map(|glances| node.show(glances)));
    let round = answers.buffer_unordered(AT_ONCE).for_each(|outcome| {
        outcome.map_or_else(|why| failure = why, |()| answered += 1);
        std::future::ready(())
    });
    _ = timeout(ROUND_PATIENCE, round).await;
    if answered < count && gaps.is_empty() {
        gaps.push(format!("Use is unknown on {} of {count} nodes: {failure}", count - answered));
    }

    let waiting = pending
        .iter()
        .filter(|pod| pod.request().resources.wants_gpus() && !pod.spec.is_gated())
        .filter(|pod| scope.has(&pod.namespace().unwrap_or_default()))
        .map(|pod| Waiting {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            reason: pod.refusal().unwrap_or("no scheduler has looked at it yet").into(),
        });
    Ok(Live { nodes, waiting: waiting.collect(), gaps })
}

async fn ask(client: &Client, agent: &Pod) -> Result<BTreeMap<String, Glance>, String> {
    let pods =
        Request::new(format!("/api/v1/namespaces/{}/pods", agent.namespace().unwrap_or_default()));
    let request = pods.get_subresource(
        &format!("proxy{USAGE_PATH}"),
        &format!("{}:{METRICS_PORT}", agent.name_any()),
    );
    let request = request.map_err(|error| error.to_string())?;
    let ask = async {
        match client.request(request).await {
            // An agent with secured metrics answers only within its pod.
            Err(kube::Error::Api(refusal))
                if refusal.code == 403 && refusal.message.contains("over TLS") =>
            {
                forward(client, agent).await.map_err(|error| {
                    format!("the metrics are secured, and a port-forward fails: {error:#}")
                })
            }
            answer => answer.map_err(|error| brief(&error)),
        }
    };
    let answer = timeout(AGENT_PATIENCE, ask).await;
    answer.or(Err(format!("the API server does not reach port {METRICS_PORT} of an agent")))?
}

async fn forward(client: &Client, agent: &Pod) -> Result<BTreeMap<String, Glance>> {
    let pods = Api::<v1::Pod>::namespaced(client.clone(), &agent.namespace().unwrap_or_default());
    let mut forwarder = pods.portforward(&agent.name_any(), &[METRICS_PORT]).await?;
    let mut stream = forwarder.take_stream(METRICS_PORT).context("there is no stream")?;
    stream.write_all(format!("GET {USAGE_PATH} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut reply = String::new();
    stream.take(MAX_REPLY_BYTES).read_to_string(&mut reply).await?;
    Ok(serde_json::from_str(reply.split_once("\r\n\r\n").context("there is no reply")?.1)?)
}

fn brief(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        error => error.to_string(),
    }
}

impl Node {
    fn show(&mut self, mut glances: BTreeMap<String, Glance>) {
        for card in &mut self.cards {
            card.usage = glances.remove(&*card.uuid);
            let Some(Glance { pods, refusals, .. }) = &mut card.usage else { continue };
            let (used, refusals) = (std::mem::take(pods), std::mem::take(refusals));
            for pod in &mut card.pods {
                let name = format!("{}/{}", pod.namespace, pod.name);
                [pod.used_mib, pod.compute_used] = used.get(&name).copied().unwrap_or_default();
                pod.refusals = refusals.get(&name).copied();
            }
        }
    }
}
