//! Everything that root needs to start a cluster, prepared beforehand as the user.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use gpuyard_sim::{
    install::{Binaries, Layout},
    machine::Machine,
};
use serde::{Deserialize, Serialize};

use crate::{
    build::{Profile, build},
    image,
    run::on_path,
    step, tools,
};

const MAX_NODES: usize = 32;
const DRA_GATES: &str = "--feature-gates DRAConsumableCapacity=true,DRAPartitionableDevices=true,ResourceHealthStatus=true";

#[derive(Debug, Clone, clap::Args)]
pub struct Options {
    /// One node: t4*2, h100*8, none, or the path of `nvidia-smi -q -x` output. With bare: before it, it has no driver. Repeat it for more
    #[arg(long = "node", value_name = "SPEC", default_value = "t4*2")]
    pub nodes: Vec<String>,
    #[arg(long, default_value = "2")]
    pub containerd: Containerd,
    /// Also run dockerd on each node
    #[arg(long)]
    pub docker: bool,
    /// Turn on the feature gate for shares through DRA; `cluster up` also sets policy.dra
    #[arg(long)]
    pub dra: bool,
    /// How to build gpuyard
    #[arg(long, default_value = "dev")]
    pub profile: Profile,
    /// Nodes whose kubelets start only at [`join`](super::Cluster::join).
    #[arg(skip)]
    pub late: Vec<String>,
    /// Whether the nodes also have the last release's image.
    #[arg(skip)]
    pub with_release: bool,
    /// Whether they have the images with a cuda-compat, which few tests need and each node must unpack.
    /// It is no flag, and `cluster up` has it on.
    #[arg(skip = true)]
    pub with_cuda_images: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Containerd {
    #[value(name = "1.6")]
    V1_6,
    #[value(name = "1.7")]
    V1_7,
    #[value(name = "2")]
    V2,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Plan {
    /// The cluster ends with this process, unless `lease` has been deleted by then.
    pub(super) owner: u32,
    /// This plan's own file.
    pub(super) lease: PathBuf,
    pub(super) nodes: Vec<Node>,
    pub(super) programs: BTreeMap<String, PathBuf>,
    /// Unpacked packages, which nodes see as if they were installed.
    pub(super) packages: Vec<PathBuf>,
    pub(super) images: PathBuf,
    pub(super) sim: Binaries,
    /// A flag for the control plane's services, or nothing.
    pub(super) gates: String,
    /// `GOGC` of Kubernetes' and containerd's programs.
    pub(super) go_gc_percent: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Node {
    pub(super) name: String,
    pub(super) number: usize,
    pub(super) machine: Machine,
    /// Absent where it has no driver.
    pub(super) layout: Option<Layout>,
    pub(super) is_late: bool,
}

impl Options {
    pub fn new(containerd: Containerd, nodes: &[&str]) -> Self {
        Self {
            nodes: nodes.iter().map(|&spec| spec.into()).collect(),
            containerd,
            docker: false,
            dra: false,
            profile: Profile::Dev,
            late: Vec::new(),
            with_release: false,
            with_cuda_images: false,
        }
    }
}

impl Plan {
    pub(super) fn prepare(options: &Options, scratch: &Path, owner: u32) -> Result<Self> {
        ensure!(options.nodes.len() <= MAX_NODES, "a local cluster has at most {MAX_NODES} nodes");
        let node = |(spec, number): (&String, usize)| {
            let name = format!("node{number}");
            let layout = [Layout::Ubuntu, Layout::Debian, Layout::Rhel][(number - 1) % 3];
            let (spec, layout) =
                spec.strip_prefix("bare:").map_or((&**spec, Some(layout)), |spec| (spec, None));
            Ok(Node {
                machine: Machine::from_spec(spec, &name)?,
                is_late: options.late.contains(&name),
                name,
                number,
                layout,
            })
        };
        let nodes = options.nodes.iter().zip(1..).map(node).collect::<Result<Vec<_>>>()?;

        let containerd = match options.containerd {
            Containerd::V1_6 => tools::CONTAINERD_1_6,
            Containerd::V1_7 => tools::CONTAINERD_1_7,
            Containerd::V2 => tools::CONTAINERD_2,
        };
        let wanted = [
            (
                tools::kubernetes()?,
                "kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubeadm kubectl",
            ),
            (tools::HELM, "helm"),
            (tools::ETCD, "etcd"),
            (containerd, "containerd containerd-shim-runc-v2 ctr"),
            (tools::RUNC, "runc"),
            (tools::CNI, "bridge host-local loopback"),
        ];
        let mut programs = BTreeMap::new();
        for (tool, names) in wanted
            .into_iter()
            .chain(options.docker.then_some((tools::DOCKER, "dockerd docker docker-proxy")))
        {
            for name in names.split(' ') {
                programs.insert(name.to_owned(), tool.program(name)?);
            }
        }
        let packages =
            Vec::from_iter((!on_path("iptables")).then(|| tools::IPTABLES.fetch()).transpose()?);

        let built = build(options.profile)?;
        for name in ["gpuyard", "kubectl-gpuyard", "kubectl-inspect-gpushare"] {
            programs.insert(name.into(), built.gpuyard.clone());
        }
        step("building the images");
        fs::create_dir_all(scratch)?;
        let (images, lease) = (scratch.join("images.tar"), scratch.join("plan.json"));
        // A running cluster may have a hard link to the old one.
        _ = fs::remove_file(&images);
        let mut all = image::all(&built, options.with_cuda_images)?;
        if nodes.iter().any(|node| node.layout.is_none()) {
            all.extend(image::drivers(&built)?);
        }
        if options.with_release {
            all.push(image::release(&built)?);
        }
        fs::write(&images, image::archive(&all)?)?;

        let gates = if options.dra { DRA_GATES } else { "" }.into();
        // Tests are short of CPU and not of memory. A benchmark's services keep Go's default, as real ones do.
        let go_gc_percent = if options.profile == Profile::Dev { 300 } else { 100 };
        let plan = Self {
            gates,
            go_gc_percent,
            owner,
            lease,
            nodes,
            programs,
            packages,
            images,
            sim: built.sim,
        };
        plan.save(&plan.lease)?;
        Ok(plan)
    }

    pub(super) fn load(path: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(path)?)?)
    }

    pub(super) fn save(&self, path: &Path) -> Result<()> {
        Ok(fs::write(path, serde_json::to_vec(self)?)?)
    }
}
