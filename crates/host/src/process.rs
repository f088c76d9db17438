//! The machine's processes.

use std::fs;

use crate::Root;

/// The kernel keeps 15 bytes of a name.
const FABRIC_MANAGER: &str = "nv-fabricmanage";

pub fn name(root: &Root, pid: u32) -> Option<String> {
    let bytes = fs::read(root.unresolved(format!("/proc/{pid}/comm").as_ref())).ok()?;
    Some(String::from_utf8_lossy(&bytes).replace(char::is_control, ""))
}

/// `last` is where it was found before, which spares a search.
pub fn fabric_manager(root: &Root, last: Option<u32>) -> Option<u32> {
    let is_it = |pid: &u32| name(root, *pid).is_some_and(|name| name == FABRIC_MANAGER);
    let search = || root.list("/proc").iter().filter_map(|name| name.parse().ok()).find(is_it);
    last.filter(is_it).or_else(search)
}
