//! The NRI plugin. NRI fails open, so it also stops the containers that started without it and the validator.

pub(crate) mod validator;

mod adjustment;
mod framing;
mod session;
mod ttrpc;

use std::{convert::Infallible, fs, time::Duration};

use anyhow::Result;
use gpuyard_api::nri as wire;
use gpuyard_core::{
    container::{edits::Edits, loader},
    driver::device_nodes::card_minor,
    engine,
    request::{GRANTED, MARKER, NO_SHARE, NRI_PLUGIN, REQUESTED},
};
use gpuyard_host::{Root, agent_socket::Question, namespaces, process};
use prost::Message;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::net::UnixStream;

use self::session::{Request, Session};
use crate::shares::Handler;

/// After 2 s the runtime would drop the plugin and go on without it.
const ANSWER_WITHIN: Duration = Duration::from_secs(1);

pub(crate) struct Plugin(Session);

impl Plugin {
    /// Nothing for a runtime that does not run the agent's own pod, and so is not the kubelet's.
    pub(crate) async fn register(socket: UnixStream, handler: &Handler) -> Result<Option<Self>> {
        let events = [wire::CREATE_CONTAINER, wire::START_CONTAINER, wire::POST_START_CONTAINER];
        let mut session = Session::open(socket, "50", NRI_PLUGIN, &events).await?;
        let Request::Existing(wire::Existing { pods, containers, .. }) = session.next().await?
        else {
            anyhow::bail!("it has not listed its containers");
        };
        session.answer(Ok(Vec::new())).await?;
        if pods.iter().all(|pod| pod.uid != handler.config.pod_uid) {
            return Ok(None);
        }
        for container in containers {
            let pod = pods.iter().find(|pod| pod.id == container.pod_id);
            stop_if_slipped(handler, pod, Some(&container));
        }
        Ok(Some(Self(session)))
    }

    pub(crate) fn runtime_survives_failed_plugins(&self) -> bool {
        engine::survives_failed_plugins(&self.0.runtime.name, &self.0.runtime.version)
    }

    pub(crate) async fn serve(mut self, handler: &Handler) -> Result<Infallible> {
        loop {
            let mut outcome = Ok(Vec::new());
            match self.0.next().await? {
                Request::Create(event) => outcome = create(handler, event).await,
                Request::Start(event) => before_start(handler, event.container.as_ref()),
                Request::PostStart(wire::Event { pod, container }) => {
                    stop_if_slipped(handler, pod.as_ref(), container.as_ref())
                }
                Request::Existing(_) => {}
            }
            self.0.answer(outcome).await?;
        }
    }
}

fn awaits_share(container: &wire::Container) -> bool {
    adjustment::variable(container, MARKER) == Some(REQUESTED)
}

/// CRI-O up to 1.35 tells no PID.
fn processes(root: &Root, container: &wire::Container) -> Vec<u32> {
    if container.pid == 0 {
        process::of_container(root, &container.id)
    } else {
        vec![container.pid]
    }
}

/// Nothing for a container that waits for no share, so that ordinary pods never wait for us.
fn question(pod: Option<&wire::Pod>, container: &wire::Container) -> Option<Question> {
    awaits_share(container).then_some(Question {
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
    // The validator would refuse a container that has set the marker by itself.
    let has_forged_marker = edits.is_none() && awaits_share(&container);
    // A container with whole cards has its mounts from the device plugin.
    let edits =
        edits.or_else(|| adjustment::has_mount(&container, loader::HOOK).then(Edits::default));
    let mut adjustment = edits.map(|edits| adjustment::of(edits, &container));
    if has_forged_marker {
        adjustment
            .get_or_insert_default()
            .env
            .push(wire::Variable { name: MARKER.into(), value: NO_SHARE.into() });
    }
    Ok(wire::Created { adjustment }.encode_to_vec())
}

fn before_start(handler: &Handler, container: Option<&wire::Container>) {
    if let Some(container) =
        container.filter(|container| adjustment::has_mount(container, loader::HOOK))
        && let Some(&pid) = processes(&handler.config.root, container).first()
        && let Err(error) = namespaces::mask_driver_parameters(&handler.config.root, pid)
    {
        tracing::info!("container {} sees the driver's own parameters: {error:#}", container.name);
    }
}

/// NRI's own eviction does nothing, so this kills the processes; the kubelet makes the container anew.
fn stop_if_slipped(
    handler: &Handler,
    pod: Option<&wire::Pod>,
    container: Option<&wire::Container>,
) {
    let root = &handler.config.root;
    let Some((question, pids)) = container
        .and_then(|container| Some((question(pod, container)?, processes(root, container))))
    else {
        return;
    };
    // They are held from now on, so that a number cannot come to mean another process.
    let open = |&pid: &u32| pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok();
    let held = Vec::from_iter(pids.iter().filter_map(open));
    // The shim may have served it, which NRI does not see.
    let is_served = |pid: &u32| {
        let environment = fs::read(root.local(format!("/proc/{pid}/environ"))).unwrap_or_default();
        String::from_utf8_lossy(&environment).contains(&format!("{MARKER}={GRANTED}"))
    };
    if held.is_empty() || pids.iter().any(is_served) {
        return;
    }
    let handler = handler.clone();
    tokio::spawn(async move {
        if handler.answer(&question, Duration::from_secs(30)).await != Ok(None)
            && held.iter().filter(|it| pidfd_send_signal(it, Signal::KILL).is_ok()).count() > 0
        {
            tracing::warn!(
                "stopped container {} of pod {}, which had started without its share",
                question.container,
                question.pod_uid
            );
        }
    });
}
