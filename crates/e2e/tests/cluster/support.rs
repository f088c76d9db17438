//! Pods and nodes, in the words that the tests use.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testbed::{
    cluster::Cluster,
    image,
    run::{Run, wait_for},
};

pub(crate) const ALLOCATABLE: &str = r"{.status.allocatable.nvidia\.com/gpu}";

pub(crate) const AGENTS: &str =
    "--namespace gpuyard pod --selector app.kubernetes.io/component=agent";

/// A sleeping pod with a read-only root and a writable `/tmp`.
pub(crate) fn pod(name: &str, gpus: u32) -> Value {
    let limits = if gpus == 0 { json!({}) } else { json!({ "nvidia.com/gpu": gpus }) };
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "name": name, "labels": { "app": name } },
        "spec": {
            "terminationGracePeriodSeconds": 1,
            "volumes": [{ "name": "tmp", "emptyDir": {} }],
            "containers": [{
                "name": "main", "image": image::WORKLOAD,
                "command": ["sh", "-c", "trap exit TERM; sleep 2147483647 & wait"],
                "resources": { "limits": limits },
                "securityContext": { "readOnlyRootFilesystem": true },
                "volumeMounts": [{ "name": "tmp", "mountPath": "/tmp" }],
            }],
        },
    })
}

/// As [`pod`], with these limits. It logs its cards when it starts.
pub(crate) fn pod_with(name: &str, limits: Value) -> Value {
    let mut pod = pod(name, 0);
    container(&mut pod)["resources"]["limits"] = limits;
    container(&mut pod)["command"][2] =
        "nvidia-smi -L; trap exit TERM; sleep 2147483647 & wait".into();
    pod
}

/// As [`pod_with`], but it runs these steps of `cuda-client`.
pub(crate) fn busy(name: &str, limits: Value, steps: &str) -> Value {
    let mut pod = pod_with(name, limits);
    container(&mut pod)["command"] =
        json!(Vec::from_iter(["cuda-client"].into_iter().chain(steps.split(' '))));
    pod
}

pub(crate) fn list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items) })
}

/// A workload of that kind around the pod.
pub(crate) fn workload(kind: &str, pod: &Value) -> Value {
    let (name, labels) = (&pod["metadata"]["name"], &pod["metadata"]["labels"]);
    let mut template = json!({ "metadata": { "labels": labels }, "spec": pod["spec"] });
    if kind.ends_with("Job") {
        template["spec"]["restartPolicy"] = "Never".into();
    }
    let (version, key, body) = match kind {
        "PodTemplate" => ("v1", "template", template),
        "ReplicationController" => ("v1", "spec", json!({ "template": template })),
        "Job" => ("batch/v1", "spec", json!({ "backoffLimit": 0, "template": template })),
        "CronJob" => (
            "batch/v1",
            "spec",
            json!({ "schedule": "@yearly", "jobTemplate": { "spec": { "template": template } } }),
        ),
        _ => (
            "apps/v1",
            "spec",
            json!({ "selector": { "matchLabels": labels }, "template": template }),
        ),
    };
    json!({ "apiVersion": version, "kind": kind, "metadata": { "name": name }, key: body })
}

/// The YAML examples of a page of the docs.
pub(crate) fn examples(page: &str) -> Vec<&str> {
    page.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect()
}

pub(crate) fn container(pod: &mut Value) -> &mut Value {
    &mut pod["spec"]["containers"][0]
}

pub(crate) trait Steps {
    fn apply(&self, object: &Value) -> Result<()>;
    /// Applies a pod, and waits until it runs.
    fn run_pod(&self, pod: &Value) -> Result<()>;
    fn running(&self, pod: &str) -> Result<()>;
    fn delete(&self, objects: &str) -> Result<()>;
    fn in_pod(&self, pod: &str, script: &str) -> Result<String>;
    fn logs(&self, pod: &str) -> Result<String>;
    fn on_node(&self, node: &str, script: &str) -> Result<String>;
    /// The UUIDs that NVML shows in the pod.
    fn cards_of(&self, pod: &str) -> Result<Vec<String>>;
    fn json(&self, object: &str) -> Result<Value>;
    /// Merges into the GpuPolicy's spec.
    fn set_policy(&self, spec: Value) -> Result<()>;
    /// Waits for the driver's condition on node1 to have that reason, and returns its message.
    fn condition(&self, reason: &str) -> Result<String>;
    /// What `kubectl gpuyard` prints, also when it has found a problem.
    fn diagnose(&self, words: &str) -> Result<String>;
    /// Waits for that condition of the GpuPolicy, as an admin would.
    fn policy_is(&self, condition: &str) -> Result<()>;
    /// What of a node's labels, conditions, taints and resources is about GPUs.
    fn traces(&self, node: &str) -> Result<Vec<String>>;
}

impl Steps for Cluster {
    fn policy_is(&self, condition: &str) -> Result<()> {
        self.kubectl()
            .words("wait gpupolicy/default --timeout 3m --for")
            .arg(format!("condition={condition}"))
            .read()
            .map(drop)
    }

    fn traces(&self, node: &str) -> Result<Vec<String>> {
        let node = self.json(&format!("node/{node}"))?;
        let maps = ["/metadata/labels", "/status/capacity", "/status/allocatable"]
            .map(|path| node.pointer(path)?.as_object());
        // The kubelet keeps a plugin's resource at 0.
        let pairs = maps
            .into_iter()
            .flatten()
            .flatten()
            .filter(|(_, value)| *value != "0")
            .map(|(name, _)| name.clone());
        let lists =
            ["/status/conditions", "/spec/taints"].map(|path| node.pointer(path)?.as_array());
        let all = pairs.chain(lists.into_iter().flatten().flatten().map(Value::to_string));
        Ok(all
            .filter(|text| ["gpu", "nvidia"].iter().any(|word| text.to_lowercase().contains(word)))
            .collect())
    }

    fn apply(&self, object: &Value) -> Result<()> {
        self.kubectl().words("apply -f -").feed(&object.to_string()).map(drop)
    }

    fn run_pod(&self, pod: &Value) -> Result<()> {
        self.apply(pod)?;
        self.running(pod["metadata"]["name"].as_str().context("no name")?)
    }

    fn running(&self, pod: &str) -> Result<()> {
        self.wait_until(&format!("pod/{pod}"), "{.status.containerStatuses[0].ready}", "true")
    }

    fn delete(&self, objects: &str) -> Result<()> {
        self.kubectl().arg("delete").words(objects).read().map(drop)
    }

    fn in_pod(&self, pod: &str, script: &str) -> Result<String> {
        self.kubectl().args(["exec", pod, "--", "sh", "-ec", script]).read()
    }

    fn logs(&self, pod: &str) -> Result<String> {
        self.kubectl().args(["logs", pod]).read()
    }

    fn on_node(&self, node: &str, script: &str) -> Result<String> {
        self.shell(node, script)
    }

    fn cards_of(&self, pod: &str) -> Result<Vec<String>> {
        let listing = self.in_pod(pod, "nvidia-smi -L")?;
        Ok(listing
            .split(['(', ')'])
            .filter_map(|part| part.strip_prefix("UUID: "))
            .map(Into::into)
            .collect())
    }

    fn json(&self, object: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl().words("get --output json").words(object).read()?)?)
    }

    fn set_policy(&self, spec: Value) -> Result<()> {
        self.kubectl()
            .words("patch gpupolicy default --type merge --patch")
            .arg(json!({ "spec": spec }).to_string())
            .read()
            .map(drop)
    }

    fn diagnose(&self, words: &str) -> Result<String> {
        let output = self.kubectl().arg("gpuyard").words(words).output()?;
        Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
    }

    fn condition(&self, reason: &str) -> Result<String> {
        let field = |name| format!(r#"{{.status.conditions[?(@.type=="GpuDriverReady")].{name}}}"#);
        self.wait_until("node/node1", &field("reason"), reason)?;
        self.get("node/node1", &field("message"))
    }
}

/// The lines of one metric, as the node's agent serves them.
pub(crate) fn series(cluster: &Cluster, node: &str, metric: &str) -> Result<String> {
    let on_node = format!("{AGENTS} --field-selector spec.nodeName={node}");
    let agent = cluster.get(&on_node, "{.items[0].metadata.name}")?;
    let path = format!("/api/v1/namespaces/gpuyard/pods/{agent}:9400/proxy/metrics");
    let page = cluster.kubectl().args(["get", "--raw", &path]).read()?;
    Ok(Vec::from_iter(page.lines().filter(|line| line.starts_with(metric))).join("\n"))
}

/// Replaces the agents, and returns when node1's has reported.
pub(crate) fn restart_agents(cluster: &Cluster) -> Result<()> {
    cluster.delete(AGENTS)?;
    wait_for("the new agent", || {
        let agent = cluster.get(
            &format!("{AGENTS} --field-selector spec.nodeName=node1"),
            "{.items[0].metadata.uid}",
        )?;
        ensure!(cluster.get("gpunode/node1", "{.status.sharing.agent}")? == agent, "not yet");
        Ok(())
    })
}

/// Waits until the text that `read` gives contains `part`.
pub(crate) fn eventually(part: &str, read: impl Fn() -> Result<String>) -> Result<()> {
    wait_for(part, || {
        let text = read()?;
        ensure!(text.contains(part), "got {text}");
        Ok(())
    })
}

/// Asserts that a step has failed, and for that reason.
#[track_caller]
pub(crate) fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, reason: &str) {
    // The first line has the command, which may hold the very words.
    let error = format!("{:#}", outcome.expect_err(reason));
    assert!(error.lines().skip(1).any(|line| line.contains(reason)), "{error}");
}
