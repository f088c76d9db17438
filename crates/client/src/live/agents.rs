//! Asks the agents what their cards are doing, through the API server's proxy.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use gpuyard_api::{METRICS_PORT, USAGE_PATH, error_text, pod::Pod};
use gpuyard_core::metrics::Glance;
use k8s_openapi::api::core::v1;
use kube::{Api, Client, ResourceExt, api::ListParams, core::Request};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

const AGENTS: &str = "app.kubernetes.io/name=gpuyard,app.kubernetes.io/component=agent";
const AT_ONCE: usize = 32;
const MAX_REPLY_BYTES: u64 = 16 << 20;
const AGENT_PATIENCE: Duration = Duration::from_secs(3);
/// The deadline is for all agents together, so that a firewall in front of a thousand costs no minutes.
const ROUND_PATIENCE: Duration = Duration::from_secs(20);

/// By the cards' UUIDs.
pub(super) type Glances = BTreeMap<String, Glance>;

/// Gives what the agents of `nodes` say, and why any have said nothing.
pub(super) async fn poll(client: &Client, nodes: &[&str]) -> (Glances, Option<String>) {
    let running = ListParams::default().labels(AGENTS).fields("status.phase=Running").match_any();
    let agents = match Api::<Pod>::all(client.clone()).list(&running).await {
        Ok(agents) => agents.items,
        Err(error) => {
            return (Glances::new(), Some(format!("Use is unknown: {}", error_text(&error))));
        }
    };
    let agents = HashMap::<_, _>::from_iter(
        agents.iter().filter_map(|agent| Some((agent.spec.node_name.as_deref()?, agent))),
    );
    let (mut glances, mut missing, mut failure) =
        (Glances::new(), nodes.len(), "no agent answers".to_owned());
    let questions =
        Vec::from_iter(nodes.iter().filter_map(|node| Some(ask(client, agents.get(node)?))));
    let round = stream::iter(questions).buffer_unordered(AT_ONCE).for_each(|outcome| {
        match outcome {
            Ok(own) => {
                glances.extend(own);
                missing -= 1;
            }
            Err(why) => failure = why,
        }
        std::future::ready(())
    });
    _ = timeout(ROUND_PATIENCE, round).await;
    (
        glances,
        (missing > 0)
            .then(|| format!("Use is unknown on {missing} of {} nodes: {failure}", nodes.len())),
    )
}

async fn ask(client: &Client, agent: &Pod) -> Result<Glances, String> {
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
            answer => answer.map_err(|error| error_text(&error)),
        }
    };
    let answer = timeout(AGENT_PATIENCE, ask).await;
    answer.or(Err(format!("the API server does not reach port {METRICS_PORT} of an agent")))?
}

async fn forward(client: &Client, agent: &Pod) -> Result<Glances> {
    let pods = Api::<v1::Pod>::namespaced(client.clone(), &agent.namespace().unwrap_or_default());
    let mut forwarder = pods.portforward(&agent.name_any(), &[METRICS_PORT]).await?;
    let mut stream = forwarder.take_stream(METRICS_PORT).context("there is no stream")?;
    stream.write_all(format!("GET {USAGE_PATH} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut reply = String::new();
    stream.take(MAX_REPLY_BYTES).read_to_string(&mut reply).await?;
    Ok(serde_json::from_str(reply.split_once("\r\n\r\n").context("there is no reply")?.1)?)
}
