//! Making room for a waiting pod. Preemption, defragmenting and the eviction of idle pods differ only in
//! who may be evicted, and in whether a victim must have a place to go.

pub mod budgets;
pub mod picture;
pub mod planner;
pub mod plans;
pub mod site;
#[cfg(test)]
mod tests;
