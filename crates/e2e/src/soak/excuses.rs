//! Why a container may have stopped though nobody deleted its pod, by the logs of Kubernetes and containerd.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use anyhow::Result;
use serde_json::Value;
use testbed::cluster::Cluster;

use super::{KINDS, NODES};

fn logs(cluster: &Cluster, name: &str) -> [String; NODES.len()] {
    let log = |node| fs::read_to_string(cluster.dir().join(node).join("var/log").join(name));
    NODES.map(|node| log(node).unwrap_or_default())
}

fn between<'a>(line: &'a str, before: &str, after: char) -> Option<&'a str> {
    Some(line.split_once(before)?.1.split_once(after)?.0)
}

/// The pods with whole GPUs that a kubelet has failed at admission, as one that restarts can (kubernetes#118559).
/// Only its log has them all: a pod's status can lose the reason, and events expire.
pub(super) fn refused(cluster: &Cluster) -> BTreeSet<String> {
    let logs = logs(cluster, "kubelet.log");
    logs.iter().flat_map(|log| log.lines()).filter_map(refused_pod).map(Into::into).collect()
}

fn refused_pod(line: &str) -> Option<&str> {
    let (_, fields) = line.split_once(r#""Pod admission denied""#)?;
    let pod = between(fields, r#" pod="default/"#, '"')?;
    let (kind, _) = pod.rsplit_once('-')?;
    KINDS.iter().any(|&(name, _, milli)| name == kind && milli >= 1000).then_some(pod)
}

/// The pods with a container whose start containerd never finished, since it or the kubelet was killed meanwhile.
/// The container's command may have begun, and containerd then ends it.
pub(super) fn half_started(cluster: &Cluster) -> BTreeSet<String> {
    let logs = logs(cluster, "containerd.log");
    logs.iter().flat_map(|log| half_started_in(log)).map(Into::into).collect()
}

fn half_started_in(log: &str) -> Vec<&str> {
    let (mut pods, mut starting) = (BTreeMap::new(), BTreeSet::new());
    for line in log.lines() {
        let id = |after: &str| between(line, &format!(r#"{after} \""#), '\\');
        if let Some(sandbox) = id("returns sandbox id") {
            pods.extend(between(line, "{Name:", ',').map(|pod| (sandbox, pod)));
        } else if let Some(container) = id("returns container id") {
            let pod = id("within sandbox").and_then(|sandbox| pods.get(sandbox).copied());
            pods.extend(pod.map(|pod| (container, pod)));
        } else if let Some(container) = id("StartContainer for") {
            match line.contains("returns successfully") {
                true => starting.remove(container),
                false => starting.insert(container),
            };
        }
    }
    starting.into_iter().filter_map(|container| pods.get(container).copied()).collect()
}

/// The pods that gpuyard has asked to evict. The audit log has them also if the controller died before it wrote the event.
pub(super) fn evicted(cluster: &Cluster) -> Result<BTreeSet<String>> {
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
    fn only_a_whole_pod_is_excused_by_the_kubelets_refusal() {
        let line = |pod| {
            format!(
                r#"I1230 a.go:1] "Pod admission denied" podUID="1" pod="default/{pod}" reason="OutOfnvidia.com/gpu""#
            )
        };
        assert_eq!(refused_pod(&line("two-abcde")), Some("two-abcde"));
        assert_eq!(refused_pod(&line("half-abcde")), None);
    }

    #[test]
    fn only_a_start_that_never_returned_is_half_done() {
        let start = |pod| {
            format!(
                r#"msg="RunPodSandbox for &PodSandboxMetadata{{Name:{pod},Uid:1,}} returns sandbox id \"s{pod}\""
                msg="CreateContainer within sandbox \"s{pod}\" for &ContainerMetadata{{Name:main,}} returns container id \"c{pod}\""
                msg="StartContainer for \"c{pod}\""
                "#
            )
        };
        let log =
            start("a") + &start("b") + r#"msg="StartContainer for \"ca\" returns successfully""#;
        assert_eq!(half_started_in(&log), ["b"]);
    }
}
