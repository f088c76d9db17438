//! The control plane's PID 1: the network, certificates, etcd and Kubernetes' three services.

use std::{fs, process::Command};

use anyhow::Result;

use super::{
    Cluster,
    init::{self, NETWORK, Services},
    plan::Plan,
};
use crate::run::{Run, wait_for};

pub const NAME: &str = "control-plane";
/// Logs what gpuyard asks of the API server.
const AUDIT: &str = "apiVersion: audit.k8s.io/v1
kind: Policy
rules: [{level: Metadata, userGroups: ['system:serviceaccounts:gpuyard']}]";

pub(super) fn init(cluster: &Cluster, plan: &Plan) -> Result<()> {
    let (top, own) = (cluster.dir(), cluster.dir().join(NAME));
    let (bin, dir) = (top.join("bin"), top.display());

    // kubeadm wants a default route.
    let mut script = format!(
        "link set lo up\nlink add br0 type bridge\nlink set br0 address 02:00:00:00:01:00 up\naddr add {NETWORK}.1/24 dev br0\nroute add default dev br0\n"
    );
    script.extend(plan.nodes.iter().map(|node| {
        format!("route add 10.78.{0}.0/24 via {NETWORK}.{1}\n", node.number, 10 + node.number)
    }));
    init::ip(&mut Command::new("ip"), &script)?;
    fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    init::announce(&own)?;
    init::mount("proc", "/proc", "")?;

    let kubeadm = |words: &str| Command::new(bin.join("kubeadm")).words(words).read();
    let common = format!(
        "--cert-dir {dir}/pki --apiserver-advertise-address {NETWORK}.1 --kubernetes-version {}",
        kubeadm("version -o short")?
    );
    kubeadm(&format!("init phase certs all {common}"))?;
    kubeadm(&format!("init phase kubeconfig super-admin --kubeconfig-dir {dir} {common}"))?;
    fs::rename(top.join("super-admin.conf"), top.join("admin.conf"))?;

    fs::write(top.join("audit.yaml"), AUDIT)?;
    let mut services = Services::new(&own, &own);
    services.start(bin.join("etcd"), &format!("--data-dir {dir}/etcd --unsafe-no-fsync"))?;
    services.start(
        bin.join("kube-apiserver"),
        &format!(
            "--etcd-servers http://127.0.0.1:2379 --advertise-address {NETWORK}.1 --service-cluster-ip-range 10.96.0.0/16
             --client-ca-file {dir}/pki/ca.crt --tls-cert-file {dir}/pki/apiserver.crt --tls-private-key-file {dir}/pki/apiserver.key
             --kubelet-client-certificate {dir}/pki/apiserver-kubelet-client.crt --kubelet-client-key {dir}/pki/apiserver-kubelet-client.key
             --service-account-key-file {dir}/pki/sa.pub --service-account-signing-key-file {dir}/pki/sa.key
             --service-account-issuer https://kubernetes.default.svc --authorization-mode Node,RBAC --allow-privileged
             --kubelet-preferred-address-types InternalIP --enable-aggregator-routing
             --audit-policy-file {dir}/audit.yaml --audit-log-path {dir}/audit.log {}", plan.gates
        ),
    )?;
    let kubeconfig = format!("--kubeconfig {dir}/admin.conf");
    let kubectl = |words: &str| {
        Command::new(bin.join("kubectl"))
            .words(&kubeconfig)
            .words(words)
            .env("HOME", top.join("home"))
            .read()
    };
    wait_for("the API server", || kubectl("get --raw /readyz"))?;
    kubectl(
        "create clusterrolebinding kubelet-api --clusterrole system:kubelet-api-admin --user kube-apiserver-kubelet-client",
    )?;

    let alone = format!("{kubeconfig} --leader-elect=false --secure-port 0 {}", plan.gates);
    let keys = format!(
        "--service-account-private-key-file {dir}/pki/sa.key --root-ca-file {dir}/pki/ca.crt"
    );
    // It would otherwise make a folder for volume plugins in the machine's /usr.
    services.start(
        bin.join("kube-controller-manager"),
        &format!("{alone} {keys} --flex-volume-plugin-dir {dir}/volume-plugins"),
    )?;
    services.start(bin.join("kube-scheduler"), &alone)?;
    fs::write(own.join("ready"), "")?;
    services.supervise()
}
