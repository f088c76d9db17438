//! Reads a period's bill from Prometheus.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpuyard_core::{
    metrics::bill::{self, Bill, Period, Sample},
    model::policy::Labels,
};
use kube::{Client, Config};
use serde::Deserialize;
use tokio::time::timeout;

/// Prometheus itself gives up after two minutes.
const PATIENCE: Duration = Duration::from_secs(150);

pub struct Usage {
    pub bill: Bill,
    /// Whether Prometheus has gpuyard's series from before the period.
    pub is_covered: bool,
}

#[derive(Deserialize)]
struct Reply {
    data: Data,
}

#[derive(Deserialize)]
struct Data {
    result: Vec<Series>,
}

#[derive(Deserialize)]
struct Series {
    metric: Labels,
    value: (f64, String),
}

/// `label` is the pods' label to group by, if not their namespace.
pub fn load(
    prometheus: &str,
    token: Option<String>,
    period: Period,
    label: Option<&str>,
) -> Result<Usage> {
    let address = prometheus.trim_end_matches('/').parse::<http::Uri>().ok();
    let address = address
        .filter(|it| matches!(it.scheme_str(), Some("http" | "https")) && it.query().is_none());
    let address = address.context("--prometheus takes an address such as http://localhost:9090")?;
    ensure!(
        address.authority().is_some_and(|it| !it.as_str().contains('@')),
        "--prometheus takes no password; put a bearer token in PROMETHEUS_TOKEN, or use `kubectl port-forward`"
    );
    let mut config = Config::new(address);
    config.auth_info.token = token.map(Into::into);
    crate::block_on(async {
        let client = gpuyard_api::client(config)?;
        let ask = async |query: &str| {
            let samples = timeout(PATIENCE, ask(&client, query, period.to))
                .await
                .context("it takes too long")
                .flatten();
            samples.with_context(|| format!("cannot ask Prometheus at {prometheus}"))
        };
        let mut results: [Vec<Sample>; bill::QUERIES] = Default::default();
        for (result, query) in results.iter_mut().zip(bill::queries(period, label)) {
            *result = ask(&query).await?;
        }
        let is_covered = !ask(&bill::coverage_query(period)).await?.is_empty();
        Ok(Usage { bill: bill::bill(period, label, &results), is_covered })
    })
}

async fn ask(client: &Client, query: &str, time: i64) -> Result<Vec<Sample>> {
    let form = form_urlencoded::Serializer::new(String::new())
        .append_pair("query", query)
        .append_pair("time", &time.to_string())
        .finish();
    let text = match client
        .request_text(http::Request::get(format!("/api/v1/query?{form}")).body(Vec::new())?)
        .await
    {
        Ok(text) => text,
        Err(kube::Error::Api(status)) => bail!(
            "it answers {}: {:.300}",
            status.code,
            status.message.trim().escape_debug().to_string()
        ),
        Err(error) => return Err(error.into()),
    };
    let reply: Reply = serde_json::from_str(&text)
        .context("that is no answer of Prometheus's API; check the address")?;
    let sample = |Series { metric, value }| Ok(Sample { labels: metric, value: value.1.parse()? });
    reply.data.result.into_iter().map(sample).collect()
}
