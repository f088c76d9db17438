//! The page of `gpuyard ui` in a real Chromium. Both run on node1, and so end with it.

use std::{env, fs};

use anyhow::{Context, Result};
use testbed::{cluster::Cluster, run::Run, target_dir, tools, workspace};

use crate::support::{Steps, eventually};

/// Starts `gpuyard ui` with `options`, and plays a scenario of `page.cjs` on it.
pub(crate) fn play(cluster: &Cluster, scenario: &str, options: &str) -> Result<()> {
    let (kubeconfig, log) = (cluster.kubeconfig(), format!("/var/log/ui-{scenario}.log"));
    let start = format!(
        "gpuyard ui --port 0 --kubeconfig {} {options} >{log} 2>&1 & echo $!",
        kubeconfig.display()
    );
    let pid = cluster.on_node("node1", &start)?;
    let said = || cluster.on_node("node1", &format!("cat {log}"));
    eventually("http://127.0.0.1", said)?;
    let said = said()?;
    let url = said.split(' ').find(|word| word.starts_with("http")).context("no address")?;
    let find = |name: &str| {
        let folders = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&folders)
            .map(|folder| folder.join(name))
            .find(|path| path.exists())
            .with_context(|| format!("install {name}"))
    };
    let screenshots = target_dir().join("screenshots");
    fs::create_dir_all(&screenshots)?;
    let mut node = cluster.on("node1")?;
    node.arg(format!("NODE_PATH={}/node_modules", tools::WEB.fetch()?.display()))
        .words("HOME=/run NO_PROXY=*");
    node.arg(find("node")?).arg(workspace().join("crates/e2e/tests/cluster/page.cjs"));
    node.args([scenario, url]).arg(find("chromium")?).arg(screenshots).read()?;
    cluster.on_node("node1", &format!("kill {pid}")).map(drop)
}
