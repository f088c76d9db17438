//! Serves `gpuyard ui` on this machine's loopback, from within the cluster's network.

use std::{
    fs::File,
    io,
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    os::fd::AsFd,
    thread,
};

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{CONTROL_PLANE, Cluster};
use crate::run::Run;

/// A socket stays in the network in which it was made, so the listener comes first.
pub(super) fn serve(cluster: &Cluster, port: u16) -> Result<()> {
    let address = (Ipv4Addr::LOCALHOST, port);
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on port {port}; choose another with --port"))?;
    let network = File::open(format!("/proc/{}/ns/net", cluster.init_pid(CONTROL_PLANE)?))?;
    move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
    thread::spawn(move || {
        for outer in listener.incoming().flatten() {
            thread::spawn(move || TcpStream::connect(address).map(|inner| relay(&outer, &inner)));
        }
    });
    cluster.kubectl().words(&format!("gpuyard ui --port {port}")).run()
}

fn relay(outer: &TcpStream, inner: &TcpStream) {
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        _ = io::copy(&mut from, &mut to);
        _ = to.shutdown(Shutdown::Write);
    };
    thread::scope(|scope| {
        scope.spawn(|| copy(outer, inner));
        copy(inner, outer);
    });
}
