//! A cluster that is locked down: the host's network, secured metrics, narrow tokens and user namespaces.

use anyhow::Result;
use serde_json::json;
use testbed::{
    cluster::{CONTROL_PLANE, Cluster, Containerd, Options, chart},
    run::{Run, wait_for},
    tools,
};

use crate::support::{AGENTS, Steps, eventually, pod_with};

const VALUES: &str = "--set controller.hostNetwork=true,controller.replicas=1,metrics.tlsSecret=metrics,agent.readAsNode=true \
    --set controller.ports.webhook=9443,controller.ports.metrics=9500,controller.ports.extender=9510 \
    --set policy.scheduling.wholeGpusAsShares=true";
const CONTROLLERS: &str =
    "--namespace gpuyard pod --selector app.kubernetes.io/component=controller";

#[test]
fn it_works_on_a_hardened_cluster() -> Result<()> {
    let cluster =
        Cluster::named("test-hardened")?.start(&Options::new(Containerd::V2, &["t4*2"]))?;
    prepare(&cluster)?;
    cluster.install_for_shares(VALUES)?;
    a_user_namespace_is_capped_and_labelled(&cluster)?;
    the_metrics_need_a_token(&cluster)?;
    it_renders_offline(&cluster)?;
    a_bare_pod_outlasts_a_reboot(&cluster)?;
    a_stuck_scheduler_is_not_ready(&cluster)?;
    cluster.end();
    Ok(())
}

fn kubectl(cluster: &Cluster, words: &str) -> Result<String> {
    cluster.kubectl().words("--namespace gpuyard").words(words).read()
}

fn prepare(cluster: &Cluster) -> Result<()> {
    // A user namespace needs a /proc and a /sys with nothing mounted over them. The host's own containerd
    // has NRI's usual socket. The folder stands for SELinux, whose labels are stored without it too.
    let runc = tools::PODMAN.program("runc")?;
    cluster.on_node("node1", &format!(r#"mkdir -p /run/bare/proc /run/bare/sys
        mount -t proc proc /run/bare/proc; mount -t sysfs sysfs /run/bare/sys
        mkdir /run/fs /run/fs/cgroup /run/fs/selinux; touch /run/fs/selinux/enforce
        mount --rbind /sys/fs/cgroup /run/fs/cgroup; mount --make-rprivate /run/fs/cgroup; mount --rbind /run/fs /sys/fs
        cp /etc/containerd/config.toml /etc/foreign.toml
        printf '%s\n' 'containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"' \
            'containerd.runtimes.runc.options.BinaryName = "{}"' \
            '[plugins."io.containerd.nri.v1.nri"]' 'socket_path = "/run/own/nri.sock"' >>/etc/containerd/config.toml
        systemctl restart containerd
        setsid containerd -c /etc/foreign.toml --root /var/lib/foreign --state /run/foreign -a /run/foreign/sock >/dev/null 2>&1 &"#, runc.display()))?;
    wait_for("the foreign runtime", || {
        cluster.on_node("node1", "grep -q run/nri/nri.sock /proc/net/unix")
    })?;

    let pki = cluster.dir().join("pki");
    cluster.kubectl().words("create namespace gpuyard").read()?;
    kubectl(
        cluster,
        &format!(
            "create secret tls metrics --cert {0}/apiserver.crt --key {0}/apiserver.key",
            pki.display()
        ),
    )?;
    // This API server has no constrained impersonation, so these stand in for it and the Node authorizer.
    for words in [
        "create clusterrole as-node --verb impersonate --resource users --resource-name system:node:node1",
        "create clusterrolebinding as-node --clusterrole as-node --serviceaccount gpuyard:gpuyard-agent",
        "create clusterrole own --verb list,watch --resource nodes,pods",
        "create clusterrolebinding own --clusterrole own --user system:node:node1",
    ] {
        kubectl(cluster, words)?;
    }
    Ok(())
}

fn a_user_namespace_is_capped_and_labelled(cluster: &Cluster) -> Result<()> {
    let mut pod = pod_with("apart", json!({ "nvidia.com/gpu": 0.5 }));
    pod["spec"]["hostUsers"] = false.into();
    cluster.run_pod(&pod)?;
    assert!(cluster.in_pod("apart", "cuda-client")?.ends_with(" 7456 MiB"));
    let files = [
        "/var/lib/gpuyard/limiter.so",
        "/var/lib/gpuyard/driver/lib64/libcuda.so.1",
        "/run/gpuyard/shares/*/main/usage",
    ];
    for pattern in files {
        let path = cluster.on_node("node1", &format!("echo {pattern}"))?;
        let label = cluster.on_node(
            "node1",
            &format!(
                "python3 -c 'import os; print(os.getxattr(\"{path}\", \"security.selinux\"))'"
            ),
        )?;
        assert!(label.contains("container_file_t"), "{path}: {label}");
    }
    for resource in ["pods", "nodes"] {
        let question = format!(
            "auth can-i list {resource} -A --as system:serviceaccount:gpuyard:gpuyard-agent"
        );
        assert_eq!(cluster.kubectl().words(&question).output()?.stdout, b"no\n");
    }
    Ok(())
}

fn the_metrics_need_a_token(cluster: &Cluster) -> Result<()> {
    for words in [
        "create serviceaccount prometheus",
        "create clusterrole metrics --verb get --non-resource-url /metrics",
        "create clusterrolebinding metrics --clusterrole metrics --serviceaccount gpuyard:prometheus",
    ] {
        kubectl(cluster, words)?;
    }
    let [allowed, other] = ["prometheus", "default"]
        .map(|account| kubectl(cluster, &format!("create token {account}")));
    let (allowed, other) = (allowed?, other?);
    for (pods, port) in [(AGENTS, 9400), (CONTROLLERS, 9500)] {
        let address = cluster.get(pods, "{.items[0].status.podIP}")?;
        let status = |scheme: &str, port: u16, token: &str| {
            let mut curl = cluster.on(CONTROL_PLANE)?;
            curl.words(
                "curl --silent --noproxy * --output /dev/null --write-out %{http_code} --cacert",
            )
            .arg(cluster.dir().join("pki/ca.crt"))
            .args([
                "--header",
                &format!("Authorization: {token}"),
                "--connect-to",
                &format!("::{address}:"),
            ])
            .arg(format!("{scheme}://kubernetes:{port}/metrics"))
            .read()
        };
        eventually("200", || status("https", port + 1, &format!("Bearer {allowed}")))?;
        assert_eq!(status("http", port, &format!("Bearer {allowed}"))?, "403");
        for (token, refusal) in [
            (format!("Bearer {other}"), "403"),
            ("Bearer junk".into(), "403"),
            (String::new(), "401"),
        ] {
            assert_eq!(status("https", port + 1, &token)?, refusal);
        }
    }
    eventually(r#""gaps": []"#, || cluster.diagnose("top -o json"))
}

fn it_renders_offline(cluster: &Cluster) -> Result<()> {
    for (version, tag) in [("1.33", "v1.33.0"), ("v1.31.7-eks-1", "v1.31.7")] {
        let options = format!(
            "template other --api-versions security.openshift.io/v1 --kube-version {version}"
        );
        let rendered = cluster.helm().words(&options).arg(chart()).read()?;
        assert!(rendered.contains(&format!("kube-scheduler:{tag}\"")), "{version}");
        let applied = cluster.kubectl().words("apply --dry-run=server -f -").feed(&rendered)?;
        assert!(
            applied.contains("other-scc-privileged") && applied.contains("poddisruptionbudget"),
            "{applied}"
        );
    }
    Ok(())
}

fn a_bare_pod_outlasts_a_reboot(cluster: &Cluster) -> Result<()> {
    cluster.delete("pod/apart")?;
    let pod = pod_with("bare", json!({ "nvidia.com/gpu": 2 }));
    cluster.run_pod(&pod)?;
    cluster.apply(&pod)?;
    let cards = cluster.cards_of("bare")?;
    cluster.reboot("node1")?;
    // A start with no GPU would count as another restart.
    cluster.wait_until(
        "pod/bare",
        "{.status.containerStatuses[0]['restartCount','ready']}",
        "1 true",
    )?;
    assert_eq!((cards.len(), cluster.cards_of("bare")?), (2, cards));
    Ok(())
}

/// It hangs as on an older API server, which cannot list one of the kinds that it waits for.
fn a_stuck_scheduler_is_not_ready(cluster: &Cluster) -> Result<()> {
    let image = "registry.k8s.io/kube-scheduler";
    let version = tools::kubernetes()?.version();
    cluster.on_node(
        "node1",
        &format!("ctr -n k8s.io images tag {image}:v{version} {image}:v1.99.0"),
    )?;
    if version.starts_with("1.30.") {
        eprintln!("skipped: this kube-scheduler has no /readyz");
        return Ok(());
    }
    cluster.delete("clusterrolebinding/gpuyard-controller-volumes")?;
    kubectl(
        cluster,
        &format!("set image deployment/gpuyard-controller scheduler={image}:v1.99.0"),
    )?;
    let events = |reason| {
        kubectl(
            cluster,
            &format!("get events --field-selector reason={reason} --output jsonpath={{..message}}"),
        )
    };
    eventually("kube-scheduler v1.99.0 is newer than the API server", || {
        events("SchedulerTooNew")
    })?;
    eventually("statuscode: 500", || events("Unhealthy"))?;
    eventually("set the chart's scheduler.image.tag", || cluster.diagnose("doctor"))
}
