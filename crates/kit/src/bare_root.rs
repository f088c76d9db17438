//! Runs CUDA in a root that has glibc, `/proc`, `/sys` and gpuyard's edits, and nothing else.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use gpuyard_core::{
    container::{
        capability::Capabilities,
        edits::{Access, Edits, Files, container_edits},
        loader,
    },
    driver::device_nodes,
    model::gpu::{DeviceRef, Gpu},
};
use gpuyard_host::{
    Root,
    device_nodes::present,
    selftest::{self, ProbeFailure},
    stage,
};
use rustix::{
    mount::{MountPropagationFlags, mount_bind_recursive, mount_change},
    process::{chroot, getegid, geteuid},
    thread::{CapabilitySet, UnshareFlags, remove_capability_from_bounding_set, unshare_unsafe},
};
use serde::{Deserialize, Serialize};

use crate::{
    Child,
    machine::Machine,
    program,
    report::{Recorder, judge, skip},
};

const PROGRAM: &str = "/gpuyard";
const LOADER: &str = if cfg!(target_arch = "aarch64") {
    "/lib/ld-linux-aarch64.so.1"
} else {
    "/lib64/ld-linux-x86-64.so.2"
};
/// What NVIDIA's libraries and gpuyard need of an image.
const GLIBC: [&str; 7] = [
    "libc.so.6",
    "libdl.so.2",
    "libgcc_s.so.1",
    "libm.so.6",
    "libpthread.so.0",
    "librt.so.1",
    "libutil.so.1",
];

#[derive(Serialize, Deserialize)]
pub(crate) struct Plan {
    root: PathBuf,
    /// Each target's source.
    mounts: BTreeMap<PathBuf, PathBuf>,
    env: BTreeMap<String, String>,
    has_hook: bool,
}

pub(crate) fn check(machine: &Machine, gpu: &Gpu, recorder: &Recorder) {
    let host = &Root::this_machine();
    let with_edits = |is_staged: bool, check: &dyn Fn(Edits) -> Result<String>| {
        let (folder, mut resources) = (tempfile::tempdir()?, machine.resources.clone());
        // The first CUDA program on a machine makes the UVM nodes.
        resources.nodes = present(host);
        let files = if is_staged {
            stage::stage(host, &resources.driver, folder.path())?;
            Files::Staged(folder.path())
        } else {
            stage::link(host, &resources.driver, Capabilities::DEFAULT, folder.path())?;
            Files::Installed(Capabilities::DEFAULT, folder.path())
        };
        let devices = &[DeviceRef { gpu, mig: None }];
        let edits = container_edits(&resources, Access { devices, extras: &[], files });
        stage::complete(host, &edits)?;
        check(edits)
    };
    let works = |edits, has_hook| {
        let threads = run_kernel(machine, gpu, edits, has_hook)??;
        Ok(format!("{} threads gave the right results", threads.first().unwrap_or(&0.0)))
    };
    recorder.record(
        "a pod's edits, by the device plugin",
        with_edits(true, &|edits| works(edits, false)),
    );
    recorder.record("a pod's edits, with the hook", with_edits(true, &|edits| works(edits, true)));
    recorder
        .record("the shim's edits, with the hook", with_edits(false, &|edits| works(edits, true)));

    // `explain` knows these faults by their codes, and they show that the root has nothing else to draw on.
    let fails_with = |code: u32, edits| match run_kernel(machine, gpu, edits, false)? {
        Err(failure) => judge(failure.cuda_error == Some(code), failure.message),
        Ok(_) => judge(false, "it worked".into()),
    };
    let without_uvm = |mut edits: Edits| {
        edits.devices.retain(|node, _| !node.starts_with(device_nodes::UVM));
        fails_with(999, edits)
    };
    let without_compiler = |mut edits: Edits| {
        edits.mounts.retain(|mount| !mount.target.to_string_lossy().contains("ptxjitcompiler"));
        fails_with(221, edits)
    };
    recorder.record("error 999 without the UVM nodes", with_edits(false, &without_uvm));
    recorder.record("error 221 without the PTX compiler", with_edits(false, &without_compiler));
}

/// The answer of `selftest`'s CUDA program.
fn run_kernel(
    machine: &Machine,
    gpu: &Gpu,
    edits: Edits,
    has_hook: bool,
) -> Result<Result<Vec<f64>, ProbeFailure>> {
    let own = ["/proc", "/sys", "/dev/null", LOADER].map(PathBuf::from).into_iter();
    let same_path = own.chain(glibc()?).chain(edits.devices.keys().map(Into::into));
    let mut mounts = BTreeMap::from_iter(same_path.map(|path| (path.clone(), path)));
    mounts.insert(PROGRAM.into(), machine.gpuyard.clone());
    mounts.extend(edits.mounts.into_iter().map(|mount| (mount.target, mount.source)));

    let (root, mut env) = (tempfile::tempdir()?, edits.env);
    // All are made before the first mount, so that none can land in a folder of the host.
    for (target, source) in &mounts {
        let point = inside(root.path(), target);
        if source.is_dir() {
            fs::create_dir_all(point)?;
        } else {
            fs::create_dir_all(point.parent().unwrap_or(&point))?;
            fs::write(point, "")?;
        }
    }
    // No cgroup hides the other cards here, and CUDA fails on a card whose node is missing.
    env.insert("CUDA_VISIBLE_DEVICES".into(), gpu.uuid.to_string());
    if has_hook {
        env.extend(loader::search_paths(|_| None));
    }
    let plan = Child::BareRoot(Plan { root: root.path().into(), mounts, env, has_hook });
    match serde_json::from_str(&program::run(&mut plan.command()?)?)? {
        Some(answer) => Ok(answer),
        None => skip("this user may not mount, also not in a user namespace"),
    }
}

fn inside(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

/// From the folders where this process has found its own.
fn glibc() -> Result<BTreeSet<PathBuf>> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let mapped = maps.lines().filter_map(|line| Path::new(&line[line.find('/')?..]).parent());
    let candidates = mapped.flat_map(|folder| GLIBC.map(|name| folder.join(name)));
    Ok(candidates.filter(|path| path.exists()).collect())
}

impl Plan {
    /// Prints the probe's answer, or `null` where it may not mount. The mounts end with this process.
    pub(crate) fn enter(self) -> Result<()> {
        if own_mounts().is_err() {
            println!("null");
            return Ok(());
        }
        for (target, source) in &self.mounts {
            mount_bind_recursive(source, inside(&self.root, target))
                .with_context(|| format!("cannot mount {}", source.display()))?;
        }
        chroot(&self.root)?;
        env::set_current_dir("/")?;
        // As root, libcuda would make each node that the edits lack.
        remove_capability_from_bounding_set(CapabilitySet::MKNOD)?;
        if self.has_hook {
            fs::create_dir_all(loader::SCRATCH)?;
            let status = Command::new(loader::HOOK).env_clear().status()?;
            ensure!(status.success(), "the hook ended with {status}");
        }
        let mut probe = Command::new(PROGRAM);
        probe.arg(selftest::SUBCOMMAND).arg(serde_json::to_string(&selftest::Probe::Kernel)?);
        Err(probe.env_clear().envs(self.env).exec().into())
    }
}

fn own_mounts() -> Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsound.
    let unshare = |flags| unsafe { unshare_unsafe(flags) };
    if unshare(UnshareFlags::NEWNS).is_err() {
        let (user, group) = (geteuid().as_raw(), getegid().as_raw());
        unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    Ok(mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}
