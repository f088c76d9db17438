//! The faults. Each acts inside the cluster's own namespaces.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use fastrand::Rng;
use serde_json::{Value, json};
use testbed::{
    cluster::{CONTROL_PLANE, Cluster},
    run::{Run, wait_for},
};

use super::{NODES, witness::REBOOTS};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    Agent,
    Worker,
    Leader,
    Kubelet,
    Containerd,
    ApiServer,
    CutOff,
    /// Until the control plane gives the node up.
    LongCutOff,
    Reboot,
    FullDisk,
    DamagedLedger,
    /// A value that the API server stores and gpuyard cannot read.
    UnreadablePolicy,
    UnreadableGpuNode,
    UnreadableNode,
}

/// Those that take long to get over come less often. With the API server lost every minute, Kubernetes' own
/// controllers back off until they make no pods.
const WEIGHTS: [(Fault, usize); 14] = [
    (Fault::Agent, 200),
    (Fault::Worker, 200),
    (Fault::Leader, 14),
    (Fault::Kubelet, 200),
    (Fault::Containerd, 200),
    (Fault::ApiServer, 4),
    (Fault::CutOff, 200),
    (Fault::LongCutOff, 1),
    (Fault::Reboot, 10),
    (Fault::FullDisk, 130),
    (Fault::DamagedLedger, 130),
    (Fault::UnreadablePolicy, 100),
    (Fault::UnreadableGpuNode, 100),
    (Fault::UnreadableNode, 100),
];
/// Its state lies in memory, where a disk can be filled without filling the machine's.
const SMALL_DISK: &str = NODES[0];
const MOVE_STATE: &str = "mkdir -p /dev/shm/gpuyard; ln -sfn /dev/shm/gpuyard /var/lib/gpuyard";

/// First the kinds that have not been dealt yet, so that a short run has all, and then by weight.
/// No fault comes twice for one victim, since the second would change nothing.
pub(super) fn batch<'a>(
    size: usize,
    nodes: &[&'a str],
    dealt: &BTreeMap<Fault, usize>,
    random: &mut Rng,
) -> Vec<(Fault, &'a str)> {
    let mut new = Vec::from_iter(
        WEIGHTS.into_iter().map(|(fault, _)| fault).filter(|it| !dealt.contains_key(it)),
    );
    random.shuffle(&mut new);
    let urn = Vec::from_iter(WEIGHTS.iter().flat_map(|&(fault, weight)| [fault].repeat(weight)));
    let mut batch = Vec::<(Fault, &str)>::new();
    while batch.len() < size {
        let fault = new.pop().unwrap_or_else(|| urn[random.usize(..urn.len())]);
        let node = nodes[random.usize(..nodes.len())];
        if !batch
            .iter()
            .any(|&(other, at)| other == fault && (at == node || fault.has_one_victim()))
        {
            batch.push((fault, node));
        }
    }
    batch
}

pub(super) fn prepare(cluster: &Cluster, nodes: &[&str]) -> Result<()> {
    cluster.shell(SMALL_DISK, MOVE_STATE)?;
    // Or a container that has been killed a few times would stay down for five minutes.
    let impatient = r"printf '  KubeletCrashLoopBackOffMax: true\ncrashLoopBackOff: {maxContainerRestartPeriod: 1s}\n' >>/etc/kubelet.yaml";
    let script = format!(
        "if kubelet --help | grep -q KubeletCrashLoopBackOffMax; then {impatient}; kill $(cat /run/kubelet.pid); fi"
    );
    nodes.iter().try_for_each(|node| cluster.shell(node, &script).map(drop))
}

/// Takes the maxima out of the CRDs, as a cluster has them that an upgrade has passed by.
pub fn loosen_crds(cluster: &Cluster) -> Result<()> {
    let crds = cluster
        .kubectl()
        .words("get crds gpunodes.gpuyard.io gpupolicies.gpuyard.io --output yaml")
        .read()?;
    let loose = Vec::from_iter(
        crds.lines()
            .filter(|line| !line.contains("maximum: 42949") && !line.contains("maximum: 4.2949")),
    )
    .join("\n");
    cluster.kubectl().words("replace -f -").feed(&loose).map(drop)
}

/// Kills those of the node's processes whose `file` in `/proc` has that entry. Fails if there is none.
fn kill(cluster: &Cluster, node: &str, file: &str, entry: &str) -> Result<String> {
    cluster.shell(
        node,
        &format!("kill -9 $(grep -lzx -- '{entry}' /proc/[0-9]*/{file} 2>/dev/null | cut -d/ -f3)"),
    )
}

impl Fault {
    fn has_one_victim(self) -> bool {
        matches!(self, Self::Leader | Self::ApiServer | Self::FullDisk | Self::UnreadablePolicy)
    }

    /// Makes an object unreadable, or readable again.
    fn mangle(self, cluster: &Cluster, node: &str, is_mangled: bool) -> Result<String> {
        let too_large = is_mangled.then_some(5_000_000_000_u64);
        let (object, patch): (_, Value) = match self {
            Self::UnreadablePolicy => (
                "gpupolicy/default --type merge".into(),
                json!({ "spec": { "health": { "ignoredXids": too_large.as_slice() } } }),
            ),
            Self::UnreadableGpuNode => {
                let order = too_large
                    .map(|tries| json!({ "action": "Release", "fault": 1, "tries": tries }));
                (
                    format!("gpunode/{node} --type merge"),
                    json!({ "spec": { "orders": { "none": order } } }),
                )
            }
            _ => {
                let year = if is_mangled { 9999 } else { 2000 };
                let condition = json!({ "type": "Other", "status": "True", "lastHeartbeatTime": format!("{year}-12-31T23:59:59Z") });
                (
                    format!("node/{node} --subresource status"),
                    json!({ "status": { "conditions": [condition] } }),
                )
            }
        };
        cluster
            .kubectl()
            .words("patch --request-timeout 3s")
            .words(&object)
            .arg("--patch")
            .arg(patch.to_string())
            .read()
    }

    /// Fails while its victim is not up.
    pub(super) fn deal(self, cluster: &Cluster, node: &str) -> Result<()> {
        let kill_agent = || kill(cluster, node, "cmdline", "--root=/hos[t]");
        match self {
            Self::Agent => kill_agent(),
            Self::Worker => kill(cluster, node, "cmdline", "driver-worke[r]"),
            Self::Leader => {
                let holder = cluster.get("--namespace gpuyard --request-timeout 3s lease/gpuyard-controller", "{.spec.holderIdentity}")?;
                let name = format!("HOSTNAME={}", holder.split('_').next().context("no leader")?);
                NODES.iter().find_map(|node| kill(cluster, node, "environ", &name).ok()).context("it does not run")
            }
            Self::Kubelet => cluster.shell(node, "kill -9 $(cat /run/kubelet.pid)"),
            Self::Containerd => cluster.shell(node, "kill -9 $(cat /run/containerd.pid)"),
            Self::ApiServer => cluster.shell(CONTROL_PLANE, &format!("kill -9 $(cat {}/{CONTROL_PLANE}/kube-apiserver.pid)", cluster.dir().display())),
            Self::CutOff | Self::LongCutOff => cluster.shell(CONTROL_PLANE, &format!("ip link set {node} down")),
            Self::Reboot => {
                cluster.shell(node, &format!("cat /proc/uptime >>{REBOOTS}"))?;
                cluster.reboot(node)?;
                cluster.shell(SMALL_DISK, MOVE_STATE)
            }
            Self::FullDisk => cluster.shell(SMALL_DISK, "mount -o remount,size=$(df -k --output=used /dev/shm | tail -1 | tr -d ' ' | sed 's/^0$/4/')k /dev/shm"),
            Self::UnreadablePolicy | Self::UnreadableGpuNode | Self::UnreadableNode => self.mangle(cluster, node, true),
            // The agent reads it only when it starts.
            Self::DamagedLedger => cluster.shell(node, "truncate -s 99 /var/lib/gpuyard/ledger.json").and_then(|_| kill_agent()),
        }
        .map(drop)
    }

    /// Most pass by themselves.
    pub(super) fn lift(self, cluster: &Cluster, node: &str) -> Result<()> {
        match self {
            Self::CutOff => {
                cluster.shell(CONTROL_PLANE, &format!("ip link set {node} up")).map(drop)
            }
            Self::LongCutOff => {
                // Another of its batch may have mended the link.
                self.deal(cluster, node)?;
                let ready = r#"{.status.conditions[?(@.type=="Ready")].status}"#;
                cluster.wait_until(&format!("node/{node}"), ready, "Unknown")?;
                Self::CutOff.lift(cluster, node)
            }
            Self::FullDisk => {
                cluster.shell(SMALL_DISK, "mount -o remount,size=1g /dev/shm").map(drop)
            }
            Self::UnreadablePolicy | Self::UnreadableGpuNode | Self::UnreadableNode => {
                wait_for("the API server", || self.mangle(cluster, node, false)).map(drop)
            }
            _ => Ok(()),
        }
    }
}
