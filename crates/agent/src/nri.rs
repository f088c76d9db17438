//! The NRI plugin. NRI fails open, so it also stops the containers that started without it.

mod ttrpc;

use std::{convert::Infallible, fs, path::Path, time::Duration};

use anyhow::{Result, bail};
use gpuyard_api::nri as wire;
use gpuyard_core::{
    edits::{Edits, TRITON_PATH},
    share::{GRANTED, MARKER, REQUESTED},
};
use gpuyard_host::agent_socket::Question;
use prost::Message;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::net::UnixStream;

use self::ttrpc::{Connection, Incoming};
use crate::shares::Desk;

pub(crate) const SOCKET: &str = "/run/nri/nri.sock";
/// After 2 s the runtime would drop the plugin and start the container as it is. An error in time is
/// retried, even for a pod that never restarts.
const ANSWER_WITHIN: Duration = Duration::from_secs(1);
const UNIMPLEMENTED: i32 = 12;
const UNAVAILABLE: i32 = 14;

/// Calls `on_ready` once the runtime sends us its containers.
pub(crate) async fn session(
    socket: UnixStream,
    desk: &Desk,
    on_ready: impl Fn(),
) -> Result<Infallible> {
    let mut connection = Connection::new(socket);
    let payload = wire::Registration { name: "gpuyard".into(), index: "50".into() }.encode_to_vec();
    connection
        .call(&wire::Call {
            service: wire::RUNTIME_SERVICE.into(),
            method: "RegisterPlugin".into(),
            payload,
        })
        .await?;

    // The list comes in pieces, and a container's pod may be in another.
    let mut existing = wire::Existing::default();
    loop {
        let (stream, call) = match connection.receive().await? {
            Incoming::Call(stream, call) => (stream, call),
            Incoming::Reply(wire::Reply { status: Some(status), .. }) if status.code != 0 => {
                bail!("it refuses the plugin: {}", status.message)
            }
            Incoming::Reply(_) => continue,
        };
        let payload = &call.payload[..];
        let outcome = match call.method.as_str() {
            "Configure" => Ok(wire::Subscription {
                events: 1 << (wire::CREATE_CONTAINER - 1) | 1 << (wire::POST_START_CONTAINER - 1),
            }
            .encode_to_vec()),
            "Synchronize" => {
                existing.more = false;
                existing.merge(payload)?;
                let more = existing.more;
                if !more {
                    let wire::Existing { pods, containers, .. } = std::mem::take(&mut existing);
                    for container in containers {
                        stop_if_slipped(
                            desk,
                            pods.iter().find(|pod| pod.id == container.pod_id),
                            Some(&container),
                        );
                    }
                    on_ready();
                }
                Ok(wire::ExistingNoted { more }.encode_to_vec())
            }
            "CreateContainer" => create(desk, wire::Event::decode(payload)?)
                .await
                .map_err(|reason| (UNAVAILABLE, format!("gpuyard: {reason}"))),
            "PostStartContainer" => {
                let wire::Event { pod, container } = Message::decode(payload)?;
                stop_if_slipped(desk, pod.as_ref(), container.as_ref());
                Ok(Vec::new())
            }
            "StateChange" => {
                let wire::StateChange { pod, container } = Message::decode(payload)?;
                stop_if_slipped(desk, pod.as_ref(), container.as_ref());
                Ok(Vec::new())
            }
            "Shutdown" => Ok(Vec::new()),
            other => Err((UNIMPLEMENTED, other.into())),
        };
        let reply = match outcome {
            Ok(payload) => wire::Reply { status: Some(wire::Status::default()), payload },
            Err((code, message)) => {
                wire::Reply { status: Some(wire::Status { code, message }), payload: Vec::new() }
            }
        };
        connection.reply(stream, &reply).await?;
    }
}

/// Nothing for a container that waits for no share, so that ordinary pods never wait for us.
fn question(pod: Option<&wire::Pod>, container: &wire::Container) -> Option<Question> {
    let marker =
        container.env.iter().rev().find_map(|pair| pair.strip_prefix(MARKER)?.strip_prefix('='))?;
    (marker == REQUESTED)
        .then_some(Question { pod_uid: pod?.uid.clone(), container: container.name.clone() })
}

async fn create(
    desk: &Desk,
    wire::Event { pod, container }: wire::Event,
) -> Result<Vec<u8>, String> {
    let container = container.unwrap_or_default();
    let edits = match question(pod.as_ref(), &container) {
        Some(question) => desk.answer(&question, ANSWER_WITHIN).await?,
        None => None,
    };
    Ok(wire::Created { adjustment: edits.map(|edits| adjustment(edits, &container)) }
        .encode_to_vec())
}

fn adjustment(
    Edits { devices, mut mounts, mut env }: Edits,
    container: &wire::Container,
) -> wire::Adjustment {
    mounts.retain(|mount| {
        container.mounts.iter().all(|own| Path::new(&own.destination) != mount.target)
    });
    if container.env.iter().any(|pair| pair.split('=').next() == Some(TRITON_PATH)) {
        env.remove(TRITON_PATH);
    }
    let mounts = mounts.iter().map(|mount| wire::Mount {
        destination: mount.target.display().to_string(),
        kind: "bind".into(),
        source: mount.source.display().to_string(),
        options: mount.options().map(Into::into).into(),
    });
    let devices = devices.into_iter().map(|(path, number)| wire::Device {
        path,
        kind: "c".into(),
        major: number.major.into(),
        minor: number.minor.into(),
        mode: Some(wire::Mode { value: 0o666 }),
    });
    wire::Adjustment {
        mounts: mounts.collect(),
        env: env.into_iter().map(|(name, value)| wire::Variable { name, value }).collect(),
        linux: Some(wire::LinuxAdjustment { devices: devices.collect() }),
    }
}

/// NRI's own eviction does nothing, so this kills the process; the kubelet makes the container anew.
fn stop_if_slipped(desk: &Desk, pod: Option<&wire::Pod>, container: Option<&wire::Container>) {
    let Some((question, pid)) =
        container.and_then(|container| Some((question(pod, container)?, container.pid)))
    else {
        return;
    };
    // Held from now on, so that the number cannot come to mean another process.
    let Some(process) =
        Pid::from_raw(pid as i32).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok())
    else {
        return;
    };
    let environment =
        fs::read(desk.config.root.local(format!("/proc/{pid}/environ"))).unwrap_or_default();
    // The shim may have served it, which NRI does not see.
    if String::from_utf8_lossy(&environment).contains(&format!("{MARKER}={GRANTED}")) {
        return;
    }
    let desk = desk.clone();
    tokio::spawn(async move {
        if desk.answer(&question, Duration::from_secs(30)).await != Ok(None)
            && pidfd_send_signal(process, Signal::KILL).is_ok()
        {
            tracing::warn!(
                "stopped container {} of pod {}, which had started without its share",
                question.container,
                question.pod_uid
            );
        }
    });
}
