//! Gives each machine a cgroup tree of its own, under version 1 or 2.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    process,
};

use anyhow::{Context, Result};

use super::init::mount;
use crate::run::wait_for;

const ROOT: &str = "/sys/fs/cgroup";

/// Each hierarchy's controllers (none for version 2), and this process's place in it.
fn memberships() -> Result<Vec<(String, String)>> {
    let parse = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        Some((controllers.to_owned(), path.trim_start_matches('/').to_owned()))
    };
    Ok(fs::read_to_string("/proc/self/cgroup")?.lines().filter_map(parse).collect())
}

fn is_version_2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

fn mount_point(controllers: &str) -> PathBuf {
    Path::new(ROOT).join(if controllers.is_empty() {
        "unified"
    } else {
        controllers.trim_start_matches("name=")
    })
}

/// Moves this process into fresh cgroups of that name, and adds them to the file `list`.
pub(super) fn join(name: &str, list: &Path) -> Result<()> {
    let parents: Vec<PathBuf> = if is_version_2() {
        // The caller's own cgroup has processes in it, and so cannot hand controllers down.
        delegate(ROOT.as_ref())?;
        vec![ROOT.into()]
    } else {
        // Below the caller's, so that its limits still hold.
        memberships()?
            .iter()
            .map(|(controllers, path)| mount_point(controllers).join(path))
            .filter(|path| path.exists())
            .collect()
    };
    for parent in parents {
        let cgroup = parent.join(name);
        File::options()
            .create(true)
            .append(true)
            .open(list)?
            .write_all(format!("{}\n", cgroup.display()).as_bytes())?;
        wait_for("the last boot's processes to end", || Ok(remove_tree(&cgroup)?))?;
        fs::create_dir(&cgroup)
            .with_context(|| format!("cannot make the cgroup {}", cgroup.display()))?;
        for file in ["cpuset.cpus", "cpuset.mems"] {
            if let Ok(value) = fs::read(parent.join(file)) {
                fs::write(cgroup.join(file), value)?;
            }
        }
        fs::write(cgroup.join("cgroup.procs"), process::id().to_string())?;
    }
    Ok(())
}

/// Hands a version 2 cgroup's controllers to its children, as far as the kubelet needs them.
fn delegate(cgroup: &Path) -> Result<()> {
    let available = fs::read_to_string(cgroup.join("cgroup.controllers"))?;
    for controller in available
        .split_whitespace()
        .filter(|name| ["cpu", "cpuset", "memory", "pids"].contains(name))
    {
        fs::write(cgroup.join("cgroup.subtree_control"), format!("+{controller}")).with_context(
            || format!("cannot enable the {controller} controller in {}", cgroup.display()),
        )?;
    }
    Ok(())
}

/// In a machine: mounts a fresh `/sys`, whose cgroup root is the machine's own.
pub(super) fn mount_sys() -> Result<()> {
    let (is_version_2, memberships) = (is_version_2(), memberships()?);
    rustix::mount::unmount("/sys", rustix::mount::UnmountFlags::DETACH)?;
    mount("sysfs", "/sys", "")?;
    if is_version_2 {
        mount("cgroup2", ROOT, "")?;
        // A cgroup that hands controllers down can hold no process itself.
        let leaf = Path::new(ROOT).join("init");
        fs::create_dir(&leaf)?;
        fs::write(leaf.join("cgroup.procs"), process::id().to_string())?;
        return delegate(ROOT.as_ref());
    }
    mount("tmpfs", ROOT, "mode=755")?;
    for (controllers, _) in memberships.iter().filter(|(controllers, _)| !controllers.is_empty()) {
        let none = if controllers.starts_with("name=") { "none," } else { "" };
        mount("cgroup", mount_point(controllers), &format!("{none}{controllers}"))?;
        for alias in controllers.split(',').filter(|alias| alias != controllers) {
            std::os::unix::fs::symlink(controllers, mount_point(alias))?;
        }
    }
    Ok(())
}

pub(super) fn remove(list: &Path) -> Result<()> {
    Ok(fs::read_to_string(list)
        .unwrap_or_default()
        .lines()
        .try_for_each(|cgroup| remove_tree(cgroup.as_ref()))?)
}

/// Under version 1, a frozen process outlives SIGKILL, and runc may have been killed while it held one so.
pub(super) fn thaw(name: &str, list: &Path) {
    fn thaw_tree(cgroup: &Path) {
        if fs::write(cgroup.join("freezer.state"), "THAWED").is_ok() {
            fs::read_dir(cgroup)
                .into_iter()
                .flatten()
                .flatten()
                .for_each(|it| thaw_tree(&it.path()));
        }
    }
    let list = fs::read_to_string(list).unwrap_or_default();
    list.lines().map(Path::new).filter(|cgroup| cgroup.ends_with(name)).for_each(thaw_tree);
}

fn remove_tree(cgroup: &Path) -> io::Result<()> {
    let Ok(entries) = fs::read_dir(cgroup) else { return Ok(()) };
    entries
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.is_dir())
        .try_for_each(|child| remove_tree(&child))?;
    fs::remove_dir(cgroup)
}
