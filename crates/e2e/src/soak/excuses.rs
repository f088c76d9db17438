//! Why a container may have stopped though nobody deleted its pod, by what Kubernetes and containerd have recorded.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde_json::Value;
use testbed::cluster::Cluster;

use super::{KINDS, LAYOUT, NODES, SLICED, witness};

fn logs(cluster: &Cluster, name: &str) -> [String; NODES.len()] {
    let log = |node| fs::read_to_string(cluster.dir().join(node).join("var/log").join(name));
    NODES.map(|node| log(node).unwrap_or_default())
}

fn between<'a>(line: &'a str, before: &str, after: char) -> Option<&'a str> {
    Some(line.split_once(before)?.1.split_once(after)?.0)
}

/// The pods with the device plugin's devices that a kubelet has failed at admission, as one that restarts can (kubernetes#118559).
/// Only its log has them all: a pod's status can lose the reason, and events expire.
pub(super) fn refused(cluster: &Cluster) -> BTreeSet<String> {
    let logs = logs(cluster, "kubelet.log");
    logs.iter().flat_map(|log| log.lines()).filter_map(refused_pod).map(Into::into).collect()
}

fn refused_pod(line: &str) -> Option<&str> {
    let (_, fields) = line.split_once(r#""Pod admission denied""#)?;
    let pod = between(fields, r#" pod="default/"#, '"')?;
    let (kind, _) = pod.rsplit_once('-')?;
    let is_whole = KINDS.iter().any(|&(name, _, milli)| name == kind && milli >= 1000);
    (is_whole || [LAYOUT, SLICED].contains(&kind)).then_some(pod)
}

/// The starts that containerd never finished, since it or the kubelet was killed meanwhile: each pod, with the machine's
/// uptime then. The container's command may have begun, and containerd then ends it.
pub(super) fn half_starts(cluster: &Cluster) -> Result<Vec<(String, f64)>> {
    let (logs, uptime, now) = (logs(cluster, "containerd.log"), witness::now()?, Timestamp::now());
    let starts = logs.iter().flat_map(|log| half_starts_in(log));
    Ok(starts
        .map(|(pod, at)| (pod.into(), uptime - now.duration_since(at).as_secs_f64()))
        .collect())
}

fn half_starts_in(log: &str) -> Vec<(&str, Timestamp)> {
    let (mut pods, mut starting) = (BTreeMap::new(), BTreeMap::new());
    for line in log.lines() {
        let id = |after: &str| between(line, &format!(r#"{after} \""#), '\\');
        if let Some(sandbox) = id("returns sandbox id") {
            pods.extend(between(line, "{Name:", ',').map(|pod| (sandbox, pod)));
        } else if let Some(container) = id("returns container id") {
            let pod = id("within sandbox").and_then(|sandbox| pods.get(sandbox).copied());
            pods.extend(pod.map(|pod| (container, pod)));
        } else if let Some(container) = id("StartContainer for") {
            if line.ends_with(r#"\"""#) {
                let at = between(line, r#"time=""#, '"').and_then(|at| at.parse().ok());
                starting.extend(at.map(|at| (container, at)));
            } else if !line.contains("context canceled") {
                starting.remove(container);
            }
        }
    }
    starting.into_iter().filter_map(|(container, at)| Some((*pods.get(container)?, at))).collect()
}

/// The pods that gpuyard has evicted to make room. A fault can cost such a pod its event, but not its line in the audit log.
/// Fails if an event tells of another reason to evict, since no card is faulty and no pod overruns.
pub(super) fn evicted(cluster: &Cluster) -> Result<BTreeSet<String>> {
    for reason in ["GpuIsolated", "GpuRepair", "GpuShareOverrun"] {
        let events = format!("events --all-namespaces --field-selector reason={reason}");
        let messages = cluster.get(&events, "{.items[*].message}")?;
        ensure!(messages.is_empty(), "{reason}, with no cause: {messages}");
    }
    let mut pods = BTreeSet::new();
    for file in fs::read_dir(cluster.dir())?.flatten() {
        let name = file.file_name().to_string_lossy().into_owned();
        if name.starts_with("audit") && name.ends_with(".log") {
            let log = fs::read_to_string(file.path())?;
            let lines = log.lines().filter(|line| line.contains(r#""subresource":"eviction""#));
            let requests = lines.filter_map(|line| serde_json::from_str::<Value>(line).ok());
            pods.extend(requests.filter_map(|it| it["objectRef"]["name"].as_str().map(Into::into)));
        }
    }
    Ok(pods)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_share_is_excused_by_the_kubelets_refusal() {
        let line = |pod| {
            format!(
                r#"I1230 a.go:1] "Pod admission denied" podUID="1" pod="default/{pod}" reason="OutOfnvidia.com/gpu""#
            )
        };
        assert_eq!(refused_pod(&line("two-abcde")), Some("two-abcde"));
        assert_eq!(refused_pod(&line("half-abcde")), None);
    }

    #[test]
    fn only_a_start_that_was_cut_short_is_half_done() {
        let start = |(pod, end): (&str, Option<&str>)| {
            let start =
                format!(r#"time="2026-01-01T00:00:00Z" msg="StartContainer for \"c{pod}\""#);
            [
                format!(
                    r#"RunPodSandbox for &PodSandboxMetadata{{Name:{pod},}} returns sandbox id \"s{pod}\""#
                ),
                format!(
                    r#"CreateContainer within sandbox \"s{pod}\" returns container id \"c{pod}\""#
                ),
                format!("{start}\""),
                end.map(|end| format!("{start} {end}")).unwrap_or_default(),
            ]
        };
        let ends = [
            ("a", Some("returns successfully")),
            ("b", None),
            ("c", Some("failed: error running hook")),
            ("d", Some("failed: context canceled")),
        ];
        let log = ends.map(start).concat().join("\n");
        assert_eq!(Vec::from_iter(half_starts_in(&log).iter().map(|start| start.0)), ["b", "d"]);
    }
}
