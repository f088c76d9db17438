//! A real Kubernetes cluster on one machine, in namespaces of its own.
//!
//! This file is the outside view, which runs as the user. [`inside`] is what runs as root.

pub mod inside;

mod cgroups;
mod control_plane;
mod init;
mod keeper;
mod node;
mod page;
mod plan;
mod systemctl;

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{self, Command},
};

use anyhow::{Context, Result, ensure};
use gpuyard_sim::{install::Layout, machine::DEFAULT_DRIVER};

pub use self::control_plane::NAME as CONTROL_PLANE;
use self::plan::Plan;
pub use self::plan::{Containerd, Options};
use crate::{
    image,
    run::{Run, as_root, on_path, wait_for},
    step, target_dir, workspace,
};

#[derive(Debug, Clone)]
pub struct Cluster {
    name: String,
}

/// Takes the cluster down when dropped. Should this process be killed instead, the keeper does.
/// Unless it was ended or kept, something has failed, and it first shows what the cluster knows.
#[must_use]
pub struct Lease {
    cluster: Cluster,
    plan: Plan,
    done: bool,
}

impl Cluster {
    pub fn named(name: &str) -> Result<Self> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        ensure!(
            is_plain && (1..=20).contains(&name.len()),
            "a cluster's name is up to 20 letters, digits and dashes"
        );
        Ok(Self { name: name.into() })
    }

    /// The one that `GPUYARD_CLUSTER` names, or else `dev`.
    pub fn chosen() -> Result<Self> {
        Self::named(env::var("GPUYARD_CLUSTER").as_deref().unwrap_or("dev"))
    }

    /// Only root can write in its parent, and nodes do not mount over it.
    pub fn dir(&self) -> PathBuf {
        format!("/var/cache/gpuyard-cluster-{}", self.name).into()
    }

    fn is_up(&self) -> bool {
        fs::File::open(self.dir().join("lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    /// Builds everything and returns when the nodes are Ready, with nothing installed.
    pub fn start(&self, options: &Options) -> Result<Lease> {
        ensure!(
            !self.is_up(),
            "the cluster {} is up already; `cargo xtask cluster down` ends it",
            self.name
        );
        for program in ["ip", "unshare", "nsenter"] {
            ensure!(
                on_path(program),
                "the local cluster needs `{program}`; install iproute2 and util-linux"
            );
        }
        let scratch = target_dir().join("cluster").join(&self.name);
        let lease = Lease {
            cluster: self.clone(),
            plan: Plan::prepare(options, &scratch, process::id())?,
            done: false,
        };
        step(format!("starting the control plane and {} node(s)", lease.plan.nodes.len()));
        self.inside(&["launch"]).arg(&lease.plan.lease).run()?;
        for node in lease.plan.nodes.iter().filter(|node| !node.is_late) {
            self.wait_for_node(&node.name)?;
        }
        wait_for("the default service account", || {
            self.kubectl().words("get serviceaccount default").read()
        })?;
        Ok(lease)
    }

    fn wait_for_node(&self, node: &str) -> Result<()> {
        self.wait_until(
            &format!("node/{node}"),
            r#"{.status.conditions[?(@.type=="Ready")].status}"#,
            "True",
        )
    }

    /// Starts a late node's kubelet.
    pub fn join(&self, node: &str) -> Result<()> {
        self.on(node)?.args(["touch", node::JOINED]).run()?;
        self.wait_for_node(node)
    }

    pub fn down(&self) -> Result<()> {
        if self.dir().exists() { self.inside(&["down"]).run() } else { Ok(()) }
    }

    fn inside(&self, arguments: &[&str]) -> Command {
        let mut command = as_root(target_dir().join("debug/xtask"));
        command.args(["inside", &self.name]).args(arguments);
        command
    }

    /// Runs with the control plane's network and the caller's files.
    fn client(&self, program: &str) -> Command {
        let dir = self.dir();
        let mut command = as_root("nsenter");
        command
            .arg(format!("--net=/proc/{}/ns/net", self.init_pid(control_plane::NAME).unwrap_or(0)))
            .arg("env");
        command.args(
            [("KUBECONFIG", "admin.conf"), ("HOME", "home")]
                .map(|(name, path)| format!("{name}={}", dir.join(path).display())),
        );
        // kubectl finds its plugins there.
        command.arg(format!("PATH={}/bin:{}", dir.display(), init::PATH));
        // A client ends too soon to gain from collecting garbage, and tests start thousands.
        command.args(["NO_PROXY=*", "GOGC=400"]).arg(dir.join("bin").join(program));
        command
    }

    pub fn kubectl(&self) -> Command {
        self.client("kubectl")
    }

    /// The command that serves `gpuyard ui` on this machine's loopback.
    pub fn page(&self, port: u16) -> Command {
        self.inside(&["page", &port.to_string()])
    }

    pub fn helm(&self) -> Command {
        let mut helm = self.client("helm");
        helm.args(["--namespace", "gpuyard"]);
        helm
    }

    /// Add the program and its arguments.
    pub fn on(&self, node: &str) -> Result<Command> {
        let mut command = as_root("nsenter");
        command.args([
            "--all",
            "--target",
            &self.init_pid(node)?.to_string(),
            "env",
            &format!("PATH={}", init::PATH),
        ]);
        Ok(command)
    }

    /// Runs a shell script there, and returns its output.
    pub fn shell(&self, machine: &str, script: &str) -> Result<String> {
        self.on(machine)?.args(["sh", "-ec", script]).read()
    }

    /// Add one of the [`inside`] commands.
    pub fn xtask_on(&self, node: &str) -> Result<Command> {
        let mut command = self.on(node)?;
        command.arg(self.dir().join("bin/xtask")).args(["inside", &self.name]);
        Ok(command)
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir().join("admin.conf")
    }

    pub fn ensure_up(&self) -> Result<()> {
        ensure!(
            self.is_up(),
            "the cluster {} is not up; `cargo xtask cluster up` starts it",
            self.name
        );
        Ok(())
    }

    fn init_pid(&self, machine: &str) -> Result<u32> {
        self.ensure_up()?;
        let pid = fs::read_to_string(self.dir().join(machine).join("init.pid"));
        Ok(pid
            .with_context(|| {
                format!("there is no running node {machine}; nodes are named node1, node2, …")
            })?
            .parse()?)
    }

    /// Cuts the node's power, and returns when it has booted again.
    pub fn reboot(&self, node: &str) -> Result<()> {
        self.init_pid(node)?;
        self.inside(&["reboot", node]).run()
    }

    /// Through the node's simulated driver and its own kernel log.
    pub fn fault(&self, node: &str, gpu: &str, kind: &str) -> Result<()> {
        self.xtask_on(node)?.args(["fault", gpu, kind]).read().map(drop)
    }

    /// Replaces the driver's files, as a package upgrade does: the loaded module stays.
    pub fn install_driver(&self, node: &str, version: &str, layout: Layout) -> Result<()> {
        ensure!(
            layout != Layout::Gke,
            "nodes share this machine's /home; use `cargo xtask sim` for GKE's layout"
        );
        let layout = serde_json::to_value(layout)?;
        self.xtask_on(node)?.args(["driver", version, layout.as_str().unwrap_or_default()]).run()
    }

    /// Waits for a field of an object, which need not exist yet, to have a value.
    pub fn wait_until(&self, object: &str, json_path: &str, wanted: &str) -> Result<()> {
        wait_for(&format!("{json_path} of {object} to be {wanted:?}"), || {
            let value = self.get(object, json_path)?;
            ensure!(value == wanted, "it is {value:?}");
            Ok(())
        })
    }

    pub fn get(&self, object: &str, json_path: &str) -> Result<String> {
        self.kubectl().arg("get").words(object).arg(format!("--output=jsonpath={json_path}")).read()
    }
}

impl Lease {
    /// Installs the chart, and returns when every node's GPUs can be scheduled.
    pub fn install_chart(&self, helm_options: &str) -> Result<()> {
        step("installing the chart");
        let mut helm = self.helm();
        helm.words("install gpuyard --create-namespace --wait --timeout 3m").arg(chart());
        if self.plan.nodes.iter().any(|node| node.layout.is_none()) {
            helm.args([
                "--set",
                &format!(
                    "policy.driver.repository={},policy.driver.version={DEFAULT_DRIVER}",
                    image::DRIVER
                ),
            ]);
        }
        helm.words(helm_options).read()?;
        self.wait_for_cards(r"nvidia\.com/gpu")
    }

    /// As [`Self::install_chart`], with runtime edits allowed, and returns when shares can be scheduled too.
    pub fn install_for_shares(&self, helm_options: &str) -> Result<()> {
        self.install_chart(&format!("--set runtime.configure=true {helm_options}"))?;
        self.wait_for_cards(r"aliyun\.com/gpu-count")
    }

    /// Until each node counts its whole cards under that name, or has published them through DRA.
    fn wait_for_cards(&self, resource: &str) -> Result<()> {
        for plan::Node { name, machine, .. } in self.gpu_nodes() {
            let whole = machine.gpus.iter().filter(|gpu| gpu.mig_enabled != Some(true)).count();
            wait_for(&format!("the {resource} of {name}"), || {
                let count = self
                    .get(&format!("node/{name}"), &format!("{{.status.allocatable.{resource}}}"))?;
                let has_slice =
                    || self.get(&format!("resourceslice/{name}-gpu.nvidia.com"), "{.kind}").is_ok();
                ensure!(
                    count == whole.to_string() || (!self.plan.gates.is_empty() && has_slice()),
                    "it is {count:?}"
                );
                Ok(())
            })?;
        }
        Ok(())
    }

    fn gpu_nodes(&self) -> impl Iterator<Item = &plan::Node> {
        self.plan.nodes.iter().filter(|node| !node.machine.gpus.is_empty() && !node.is_late)
    }

    pub fn end(mut self) {
        self.done = true;
    }

    fn show_troubles(&self) {
        let questions = [
            "get pods,gpunodes --all-namespaces --output wide",
            "events --all-namespaces --types Warning",
            "logs --namespace gpuyard --selector app.kubernetes.io/name=gpuyard --prefix --tail 30",
        ];
        for question in questions {
            let answer = self.kubectl().words(question).arg("--request-timeout=5s").read();
            eprintln!("$ kubectl {question}\n{}", answer.unwrap_or_else(|error| error.to_string()));
        }
    }

    /// Lets the cluster outlive this process.
    pub fn keep(self) -> Result<()> {
        fs::remove_file(&self.plan.lease)?;
        std::mem::forget(self);
        Ok(())
    }
}

impl std::ops::Deref for Lease {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.done && self.is_up() {
            self.show_troubles();
        }
        if let Err(error) = self.cluster.down() {
            eprintln!("{error:#}");
        }
    }
}

pub fn chart() -> PathBuf {
    workspace().join("charts/gpuyard")
}

/// Becomes the command, so that its input, output and exit status are the caller's own.
pub fn pass_through(command: &mut Command) -> Result<()> {
    Err(command.exec()).with_context(|| format!("cannot run {}", command.get_program().display()))
}
