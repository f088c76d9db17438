//! The NRI plugin. NRI fails open, so it also stops the containers that started without it.

mod adjustment;
mod framing;
mod ttrpc;

use std::{convert::Infallible, fs, time::Duration};

use anyhow::{Result, bail};
use gpuyard_api::nri as wire;
use gpuyard_core::{
    container::{edits::Edits, loader},
    driver::device_nodes::card_minor,
    request::{GRANTED, MARKER, REQUESTED},
};
use gpuyard_host::{agent_socket::Question, namespaces};
use prost::Message;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::net::UnixStream;

use self::ttrpc::{Connection, Incoming};
use crate::shares::Handler;

pub(crate) const SOCKET: &str = "/run/nri/nri.sock";
/// After 2 s the runtime would drop the plugin and start the container as it is. An error in time is
/// retried, even for a pod that never restarts.
const ANSWER_WITHIN: Duration = Duration::from_secs(1);
const UNIMPLEMENTED: i32 = 12;
const UNAVAILABLE: i32 = 14;

/// Calls `on_ready` once the runtime sends us its containers.
pub(crate) async fn session(
    socket: UnixStream,
    handler: &Handler,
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
            "Configure" => {
                let wanted =
                    [wire::CREATE_CONTAINER, wire::START_CONTAINER, wire::POST_START_CONTAINER];
                let events = wanted.iter().map(|event| 1 << (event - 1)).sum();
                Ok(wire::Subscription { events }.encode_to_vec())
            }
            "Synchronize" => {
                existing.more = false;
                existing.merge(payload)?;
                let more = existing.more;
                if !more {
                    let wire::Existing { pods, containers, .. } = std::mem::take(&mut existing);
                    for container in containers {
                        stop_if_slipped(
                            handler,
                            pods.iter().find(|pod| pod.id == container.pod_id),
                            Some(&container),
                        );
                    }
                    on_ready();
                }
                Ok(wire::ExistingNoted { more }.encode_to_vec())
            }
            "CreateContainer" => create(handler, wire::Event::decode(payload)?)
                .await
                .map_err(|reason| (UNAVAILABLE, format!("gpuyard: {reason}"))),
            "StartContainer" => {
                before_start(handler, wire::Event::decode(payload)?.container.as_ref());
                Ok(Vec::new())
            }
            "PostStartContainer" => {
                let wire::Event { pod, container } = Message::decode(payload)?;
                stop_if_slipped(handler, pod.as_ref(), container.as_ref());
                Ok(Vec::new())
            }
            "StateChange" => {
                let wire::StateChange { event, pod, container } = Message::decode(payload)?;
                match event {
                    wire::START_CONTAINER => before_start(handler, container.as_ref()),
                    _ => stop_if_slipped(handler, pod.as_ref(), container.as_ref()),
                }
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
    (adjustment::variable(container, MARKER)? == REQUESTED).then_some(Question {
        pod_uid: pod?.uid.as_str().into(),
        container: container.name.clone(),
        minors: Vec::new(),
    })
}

fn whole_cards(container: &wire::Container) -> Option<Question> {
    let linux =
        container.linux.as_ref().filter(|_| adjustment::has_mount(container, loader::HOOK))?;
    let minors = Vec::from_iter(linux.devices.iter().filter_map(|it| card_minor(&it.path)));
    (!minors.is_empty()).then(|| Question { minors, ..Question::default() })
}

async fn create(handler: &Handler, wire::Event { pod, container }: wire::Event) -> Result<Vec<u8>> {
    let container = container.unwrap_or_default();
    let edits = match question(pod.as_ref(), &container).or_else(|| whole_cards(&container)) {
        Some(question) => {
            handler.answer(&question, ANSWER_WITHIN).await.map_err(anyhow::Error::msg)?
        }
        None => None,
    };
    // A container with whole cards has its mounts from the device plugin.
    let edits =
        edits.or_else(|| adjustment::has_mount(&container, loader::HOOK).then(Edits::default));
    Ok(wire::Created { adjustment: edits.map(|edits| adjustment::of(edits, &container)) }
        .encode_to_vec())
}

fn before_start(handler: &Handler, container: Option<&wire::Container>) {
    if let Some(container) =
        container.filter(|container| adjustment::has_mount(container, loader::HOOK))
        && let Err(error) = namespaces::mask_driver_parameters(&handler.config.root, container.pid)
    {
        tracing::info!("container {} sees the driver's own parameters: {error:#}", container.name);
    }
}

/// NRI's own eviction does nothing, so this kills the process; the kubelet makes the container anew.
fn stop_if_slipped(
    handler: &Handler,
    pod: Option<&wire::Pod>,
    container: Option<&wire::Container>,
) {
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
        fs::read(handler.config.root.local(format!("/proc/{pid}/environ"))).unwrap_or_default();
    // The shim may have served it, which NRI does not see.
    if String::from_utf8_lossy(&environment).contains(&format!("{MARKER}={GRANTED}")) {
        return;
    }
    let handler = handler.clone();
    tokio::spawn(async move {
        if handler.answer(&question, Duration::from_secs(30)).await != Ok(None)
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
