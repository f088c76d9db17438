//! Pods with whole cards, on an untouched container runtime.

use anyhow::Result;
use gpuyard_sim::install::Layout;
use serde_json::json;
use testbed::{
    cluster::{Cluster, Containerd, Options},
    image,
    run::{Run, wait_for},
};

use crate::support::{AGENTS, ALLOCATABLE, Steps, container, eventually, pod};

#[test]
fn on_containerd_1_6() -> Result<()> {
    story("test-1-6", Containerd::V1_6, "containerd://1.6")
}

#[test]
fn on_containerd_2() -> Result<()> {
    story("test-2", Containerd::V2, "containerd://2.")
}

fn story(name: &str, containerd: Containerd, version: &str) -> Result<()> {
    let cluster = Cluster::named(name)?.start(&Options::new(containerd, &["t4*2"]))?;
    cluster.install_chart("")?;
    assert!(
        cluster
            .get("node/node1", "{.status.nodeInfo.containerRuntimeVersion}")?
            .starts_with(version)
    );

    // Whole GPUs need no controller, and a node that cannot share says why.
    cluster.kubectl().words("--namespace gpuyard scale deployment --all --replicas 0").read()?;
    let (via, cause) =
        if containerd == Containerd::V2 { ("NRI", "") } else { ("", "sharing-unavailable") };
    cluster.wait_until(
        "gpunode/node1",
        "{.status.sharing.via},{.status.findings[*].cause}",
        &format!("{via},{cause}"),
    )?;
    assert!(!cluster.on_node("node1", "cat /etc/containerd/config.toml")?.contains("gpuyard/1"));

    two_pods_get_different_cards(&cluster)?;
    libraries_are_found_and_linked(&cluster, "debian", "/usr/lib/x86_64-linux-gnu")?;
    libraries_are_found_and_linked(&cluster, "rhel", "/usr/lib64")?;
    a_pod_that_asks_for_none_gets_none(&cluster)?;
    restarts_leave_pods_alone(&cluster)?;
    a_pod_too_many_waits_for_a_card(&cluster)?;
    a_container_restarts_after_a_driver_upgrade(&cluster)?;
    a_workload_returns_after_an_upgrade_and_a_reboot(&cluster)?;
    cluster.end();
    Ok(())
}

fn two_pods_get_different_cards(cluster: &Cluster) -> Result<()> {
    let mut rhel = pod("rhel", 1);
    container(&mut rhel)["image"] = image::WORKLOAD_RHEL.into();
    cluster.apply(&rhel)?;
    cluster.run_pod(&pod("debian", 1))?;
    cluster.running("rhel")?;
    let [first, second] = [cluster.cards_of("debian")?, cluster.cards_of("rhel")?];
    assert!(first.len() == 1 && second.len() == 1 && first != second, "{first:?} {second:?}");

    let other = cluster
        .get("gpunode/node1", &format!(r#"{{.status.cards[?(@.uuid=="{}")].minor}}"#, second[0]))?;
    let opened = cluster.in_pod(
        "debian",
        &format!("mknod /dev/nvidia{other} c 195 {other}; cat /dev/nvidia{other} 2>&1 || true"),
    )?;
    assert!(opened.contains("Operation not permitted"), "{opened}");
    assert_eq!(cluster.cards_of("debian")?, first);

    let grant = |pod: &str| format!(r#"{{.status.grants[?(@.pod=="{pod}")].card}}"#);
    cluster.wait_until("gpunode/node1", &grant("debian"), &first[0])?;
    cluster.wait_until("gpunode/node1", &grant("rhel"), &second[0])?;
    eventually(r#""pod": "rhel""#, || {
        cluster.on_node("node1", "cat /var/lib/gpuyard/ledger.json")
    })?;

    // NVML names a process as the asker's namespace does.
    let inside = cluster.in_pod("debian", "cuda-client hold >/tmp/held 2>&1 & echo $!")?;
    eventually(&format!("Process: {inside}"), || cluster.in_pod("debian", "nvidia-smi"))?;
    assert_eq!(
        cluster.on_node("node1", "cat /proc/$(nvidia-smi | sed -n 's/.*Process: //p')/comm")?,
        "cuda-client"
    );
    Ok(())
}

fn libraries_are_found_and_linked(cluster: &Cluster, pod: &str, folder: &str) -> Result<()> {
    let script = format!(
        "for file in /written $(find /usr/local/nvidia {folder}/tls -type f); do (: >>$file) 2>/dev/null && exit 1; done
         env -i /usr/bin/cuda-client
         env -i /usr/bin/load-library libGLX_nvidia.so.0 libEGL_nvidia.so.0 libnvidia-encode.so.1 libvdpau_nvidia.so.1
         ld -nostdlib -shared -L{folder} --require-defined=cuInit -lcuda -o /tmp/linked.so
         grep -q libcuda.so.1 /tmp/linked.so
         test -f $TRITON_LIBCUDA_PATH/libcuda.so.1 -a -f /etc/vulkan/icd.d/nvidia_icd.json -a -x /usr/local/nvidia/bin/nvidia-smi
         test -f /usr/lib64/libGLX_nvidia.so.0
         ls /lib/firmware/nvidia; echo $NVIDIA_VISIBLE_DEVICES"
    );
    assert_eq!(
        cluster.in_pod(pod, &script)?,
        "CUDA device 0: Tesla T4, 14912 MiB\n580.178.04\nvoid"
    );
    Ok(())
}

fn a_pod_that_asks_for_none_gets_none(cluster: &Cluster) -> Result<()> {
    let mut greedy = pod("greedy", 0);
    container(&mut greedy)["env"] = json!([{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" }]);
    greedy["spec"]["runtimeClassName"] = "nvidia".into();
    cluster.run_pod(&greedy)?;
    assert_eq!(
        cluster.in_pod("greedy", "find /dev /usr -name '*nvidia*' -o -name 'libcuda*'")?,
        ""
    );
    cluster.delete("pod/greedy --wait=false")
}

fn restarts_leave_pods_alone(cluster: &Cluster) -> Result<()> {
    let containers = || {
        cluster.get(
            "pod/debian pod/rhel",
            "{.items[*].status.containerStatuses[0]['containerID','restartCount','ready']}",
        )
    };
    let (before, cards) = (containers()?, cluster.cards_of("debian")?);
    let log = || cluster.kubectl().words("logs --namespace gpuyard daemonset/gpuyard-agent").read();

    cluster.on_node("node1", "kill -KILL $(cat /run/kubelet.pid)")?;
    eventually("2 registrations", || {
        Ok(format!("{} registrations", log()?.matches("serving nvidia.com/gpu").count()))
    })?;
    // With the kubelet frozen, only the agent can tell the scheduler that it is going.
    cluster.wait_until("node/node1", ALLOCATABLE, "2")?;
    cluster.on_node("node1", "kill -STOP $(cat /run/kubelet.pid)")?;
    cluster.on_node(
        "node1",
        "kill $(grep -slzx -- '--root=/hos[t]' /proc/[0-9]*/cmdline | cut -d/ -f3)",
    )?;
    cluster.wait_until("node/node1", ALLOCATABLE, "0")?;
    cluster.on_node("node1", "kill -CONT $(cat /run/kubelet.pid)")?;
    cluster.delete(AGENTS)?;
    eventually("serving nvidia.com/gpu", log)?;

    cluster.wait_until("node/node1", ALLOCATABLE, "2")?;
    eventually(&before, containers)?;
    assert_eq!(cluster.cards_of("debian")?, cards);
    cluster.in_pod("debian", "cuda-client").map(drop)
}

/// The waiting pod is written as for NVIDIA's stack, and as for GKE.
fn a_pod_too_many_waits_for_a_card(cluster: &Cluster) -> Result<()> {
    let mut third = pod("third", 1);
    third["spec"]["runtimeClassName"] = "nvidia".into();
    third["spec"]["securityContext"] = json!({ "runAsUser": 1000 });
    container(&mut third)["env"] = json!([
        { "name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64" },
        { "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" },
    ]);
    // A kubelet that restarts is briefly not ready, and the scheduler would give that reason.
    cluster.wait_until("node/node1", "{.spec.taints}", "")?;
    cluster.apply(&third)?;
    eventually("Insufficient nvidia.com/gpu", || {
        cluster.get("pod/third", "{.status.conditions[*].message}")
    })?;

    let freed = cluster.cards_of("rhel")?;
    cluster.delete("pod/rhel")?;
    cluster.running("third")?;
    assert_eq!(cluster.cards_of("third")?, freed);
    cluster.in_pod("third", "cuda-client")?;
    cluster.delete("pod/third")?;
    cluster.wait_until("gpunode/node1", "{.status.grants[*].pod}", "debian")
}

/// The kubelet does not ask again: it replays the reply that it got under the old driver.
fn a_container_restarts_after_a_driver_upgrade(cluster: &Cluster) -> Result<()> {
    let cards = cluster.cards_of("debian")?;
    // The same version again, as a package's reinstallation does it.
    let stamp = "stat -c %y /usr/local/nvidia/lib64/libnvidia-ml.so.1";
    cluster.install_driver("node1", "580.178.04", Layout::Ubuntu)?;
    let reinstalled = cluster
        .on_node("node1", "TZ=UTC stat -Lc %y /usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1")?;
    eventually(&reinstalled, || cluster.in_pod("debian", stamp))?;
    cluster.in_pod("debian", "cuda-client; nvidia-smi")?;

    cluster.install_driver("node1", "590.48.01", Layout::Ubuntu)?;
    cluster.condition("DriverLibraryMismatch")?;
    cluster.in_pod("debian", "cuda-client")?;

    cluster.on_node("node1", "modprobe -r nvidia; modprobe nvidia")?;
    cluster.wait_until(
        "node/node1",
        r"{.metadata.labels.nvidia\.com/cuda\.driver-version\.full}",
        "590.48.01",
    )?;
    // The exec may end with the container.
    _ = cluster.in_pod("debian", "kill 1");
    cluster.wait_until(
        "pod/debian",
        "{.status.containerStatuses[0]['restartCount','ready']}",
        "1 true",
    )?;
    assert_eq!(cluster.cards_of("debian")?, cards);
    works_with_driver(cluster, "debian", "590.48.01")?;
    cluster.delete("pod/debian")
}

fn a_workload_returns_after_an_upgrade_and_a_reboot(cluster: &Cluster) -> Result<()> {
    cluster
        .kubectl()
        .words("apply -f examples/whole-gpu.yaml")
        .current_dir(testbed::workspace())
        .read()?;
    cluster.wait_until("deployment/whole-gpu", "{.status.readyReplicas}", "1")?;
    cluster.install_driver("node1", "595.91.07", Layout::Rhel)?;
    cluster.reboot("node1")?;
    wait_for("the workload to run again", || {
        works_with_driver(cluster, "deployment/whole-gpu", "595.91.07")
    })?;
    assert_eq!(cluster.cards_of("deployment/whole-gpu")?.len(), 1);
    let pods = cluster.get("pods", "{.items[*].status.phase}")?;
    assert!(pods.matches("Failed").count() <= 1, "{pods}");
    Ok(())
}

fn works_with_driver(cluster: &Cluster, pod: &str, version: &str) -> Result<()> {
    let script = format!(
        "cuda-client; load-library libGLX_nvidia.so.0; nvidia-smi | grep {version}; ls /lib/firmware/nvidia/{version}"
    );
    cluster.in_pod(pod, &script).map(drop)
}
