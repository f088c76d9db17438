//! The shipped chart and binary on a real kubelet, containerd and scheduler.
//!
//! A cluster takes half a minute to start, so each test tells one story in several steps.

mod browser;
mod contention;
mod diagnosis;
mod dra;
mod drivers;
mod enforcement;
mod engines;
mod faults;
mod habits;
mod hardened;
mod hardware;
mod harness;
mod images;
mod mig;
mod mishaps;
mod monitoring;
mod node_life;
mod offers;
mod packages;
mod production;
mod prometheus;
mod promises;
mod queues;
mod requests;
mod room;
mod shares;
mod support;
mod teams;
mod upgrade;
mod whole_gpus;
