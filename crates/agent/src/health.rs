//! Finds faulty cards, says so, and carries out their repairs. `core::health` makes the judgements.

mod announce;
mod examine;
mod foreign;
mod prove;
mod repair;
mod reports;

use std::{thread::Thread, time::SystemTime};

pub(crate) use self::{announce::announce, prove::prove, repair::repair};
use crate::Node;

/// Returns the thread that polls, which looks again at once when it is unparked.
pub(crate) fn start(node: &Node) -> Thread {
    reports::start(node);
    node.spawn(|node| examine::run(node))
}

/// The time, which serves as a fault's id.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
