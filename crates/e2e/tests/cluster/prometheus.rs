//! A real Prometheus on node1, with the chart's recording rules.

use anyhow::{Result, ensure};
use testbed::{
    cluster::{Cluster, chart},
    run::{Run, wait_for},
    tools,
};

pub(crate) const URL: &str = "http://127.0.0.1:9090";

/// As the usual chart of Prometheus heeds the annotations.
const SCRAPE: &str = "
global: { scrape_interval: 1s, evaluation_interval: 1s }
rule_files: [/run/rules.yaml]
scrape_configs:
  - job_name: pods
    honor_labels: true
    kubernetes_sd_configs: [{ role: pod, kubeconfig_file: /run/admin.conf }]
    relabel_configs:
      - { action: keep, source_labels: [__meta_kubernetes_pod_annotation_prometheus_io_scrape], regex: true }
      - { source_labels: [__meta_kubernetes_pod_ip, __meta_kubernetes_pod_annotation_prometheus_io_port], separator: ':', target_label: __address__ }
      - { source_labels: [__meta_kubernetes_pod_name], target_label: pod }
";

pub(crate) fn start(cluster: &Cluster) -> Result<()> {
    let start = format!(
        "cat >/run/prometheus.yaml; cp {} /run/admin.conf; cp {}/files/rules.yaml /run
         {} --config.file /run/prometheus.yaml --storage.tsdb.path /run/tsdb --web.listen-address 127.0.0.1:9090 >/var/log/prometheus.log 2>&1 &",
        cluster.kubeconfig().display(),
        chart().display(),
        tools::PROMETHEUS.program("prometheus")?.display()
    );
    cluster.on("node1")?.args(["sh", "-ec", &start]).feed(SCRAPE).map(drop)
}

/// Waits for the query to have a result.
pub(crate) fn holds(cluster: &Cluster, query: &str) -> Result<()> {
    let promtool = tools::PROMTOOL.program("promtool")?;
    wait_for(query, || {
        let result = cluster
            .on("node1")?
            .arg(&promtool)
            .args(["query", "instant", URL])
            .arg(query)
            .read()?;
        ensure!(
            result.lines().any(|line| line.contains("=>") && !line.contains("NaN")),
            "it gives {result:?}"
        );
        Ok(())
    })
}
