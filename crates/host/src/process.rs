//! The machine's processes.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime},
};

use gpuyard_core::{container::cgroup, node::sockets::Listeners};

use crate::Root;

/// The kernel keeps 15 bytes of a name.
const FABRIC_MANAGER: &str = "nv-fabricmanage";
/// The boot's time is known only to the second.
pub(crate) const START_SLACK: Duration = Duration::from_secs(2);

pub fn name(root: &Root, pid: u32) -> Option<String> {
    let bytes = fs::read(root.unresolved(format!("/proc/{pid}/comm").as_ref())).ok()?;
    Some(String::from_utf8_lossy(&bytes).replace(char::is_control, ""))
}

pub(crate) fn find(root: &Root, wanted: &str) -> Option<u32> {
    let mut pids = root.list("/proc").into_iter().filter_map(|name| name.parse().ok());
    pids.find(|&pid| name(root, pid).is_some_and(|name| name == wanted))
}

/// The processes of the container with that id, for a runtime that tells no PID.
pub fn of_container(root: &Root, id: &str) -> Vec<u32> {
    let is_its = |pid: &u32| {
        root.read(format!("/proc/{pid}/cgroup"))
            .is_ok_and(|text| cgroup::is_in_container(&text, id))
    };
    root.list("/proc").iter().filter_map(|name| name.parse().ok()).filter(is_its).collect()
}

/// The kubelet's and the runtimes' sockets, in the folders that only root can write.
pub fn listeners(root: &Root) -> Listeners {
    let table = fs::read(root.unresolved("/proc/1/net/unix".as_ref())).unwrap_or_default();
    let is_roots = |folder: &Path| {
        fs::metadata(root.local(folder)).is_ok_and(|it| it.uid() == 0 && it.mode() & 0o002 == 0)
    };
    Listeners::parse(&String::from_utf8_lossy(&table), is_roots)
}

/// `last` is where it was found before, which spares a search.
pub fn fabric_manager(root: &Root, last: Option<u32>) -> Option<u32> {
    last.filter(|&pid| name(root, pid).is_some_and(|name| name == FABRIC_MANAGER))
        .or_else(|| find(root, FABRIC_MANAGER))
}

/// Up to [`START_SLACK`] early.
pub(crate) fn started(root: &Root, pid: u32) -> Option<SystemTime> {
    const MILLIS_A_TICK: u64 = 10;
    let (system, own) =
        (root.read("/proc/stat").ok()?, root.read(format!("/proc/{pid}/stat")).ok()?);
    let boot = system.lines().find_map(|line| line.strip_prefix("btime ")?.parse().ok())?;
    let ticks: u64 = own.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
    SystemTime::UNIX_EPOCH.checked_add(
        Duration::from_secs(boot)
            .saturating_add(Duration::from_millis(ticks.saturating_mul(MILLIS_A_TICK))),
    )
}
