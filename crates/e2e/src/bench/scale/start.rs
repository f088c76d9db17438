//! From a pod's creation until its command runs, on a real kubelet.

use std::{fs, time::SystemTime};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use testbed::{cluster::Cluster, image, run::wait_for};

use super::client::call;
use crate::bench::{median, summary};

const ROUNDS: usize = 15;
const PODS: &str = "/api/v1/namespaces/default/pods";

pub(super) fn run(cluster: &Cluster) -> Result<()> {
    let start = |name: &str, limits: Value| {
        let container = json!({
            "name": "main", "image": image::WORKLOAD, "resources": { "limits": limits },
            "command": ["sh", "-c", format!(": >/out/{name}; trap exit TERM; sleep 9999 & wait")],
            "volumeMounts": [{ "name": "out", "mountPath": "/out" }],
        });
        let spec = json!({ "containers": [container], "volumes": [{ "name": "out", "hostPath": { "path": "/var/log" } }] });
        let asked = SystemTime::now();
        call("POST", PODS, &json!({ "metadata": { "name": name }, "spec": spec }))?;
        let ran = wait_for("the pod", || {
            Ok(fs::metadata(cluster.dir().join("node1/var/log").join(name))?.modified()?)
        })?;
        anyhow::Ok(ran.duration_since(asked)?)
    };
    let remove = |name: &str| {
        let path = format!("{PODS}/{name}");
        call("DELETE", &path, &Value::Null)?;
        wait_for("the pod to go", || {
            ensure!(call("GET", &path, &Value::Null).is_err(), "it is still there");
            Ok(())
        })
    };
    wait_for("the proxy", || call("GET", PODS, &Value::Null))?;
    start("neighbour", json!({ "nvidia.com/gpu": "0.5" }))?;
    let kinds = [
        ("a plain pod", json!({})),
        ("a whole GPU", json!({ "nvidia.com/gpu": "1" })),
        ("a share beside another", json!({ "nvidia.com/gpu": "0.25" })),
        ("a share of an idle card", json!({ "nvidia.com/gpu": "0.75" })),
    ];
    let mut times = vec![Vec::new(); kinds.len()];
    for round in 0..ROUNDS {
        for (at, (_, limits)) in kinds.iter().enumerate() {
            let name = format!("pod-{round}-{at}");
            times[at].push(start(&name, limits.clone())?);
            remove(&name)?;
        }
    }
    println!("From a pod's creation until its command runs");
    let plain = median(&mut times[0]);
    for ((kind, _), times) in kinds.iter().zip(&mut times) {
        println!(
            "  {kind:24} {}  {:.2} times",
            summary(times),
            median(times).div_duration_f64(plain)
        );
    }
    Ok(())
}
