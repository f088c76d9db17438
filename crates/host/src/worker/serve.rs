//! The worker's side: a thread for each connection that arrives on its standard input.

use std::{
    io::{self, BufRead, BufReader, IoSliceMut, Write},
    mem::MaybeUninit,
    os::unix::net::UnixStream,
    path::Path,
    sync::Arc,
    thread,
};

use anyhow::Result;
use gpuyard_core::{driver::files, model::cause::Finding};
use nvml_wrapper::error::NvmlError;
use rustix::{
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg},
    process::{Signal, set_parent_process_death_signal},
};
use serde_json::{Value, json};

use super::connection::{Question, Request};
use crate::nvml::{
    self, Handles,
    health::{self, Xids},
    meter::Meter,
    mig, raw, usage,
};

/// Returns when the parent hangs up.
pub fn serve(libraries: &Path) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let handles = Arc::new(nvml::open(&libraries.join(files::NVML)).map(Handles::new));
    while let Some(socket) = next_line()? {
        let handles = handles.clone();
        thread::spawn(move || converse(&socket, (*handles).as_ref()));
    }
    Ok(())
}

/// What a connection keeps between its requests.
#[derive(Default)]
struct Memory {
    xids: Option<Xids<'static>>,
    meter: Meter<'static>,
}

fn converse(mut socket: &UnixStream, handles: Result<&Handles, &Finding>) -> io::Result<()> {
    let mut memory = Memory::default();
    for request in BufReader::new(socket).lines() {
        let request = serde_json::from_str(&request?)?;
        let reply = handles
            .map_err(Finding::clone)
            .and_then(|handles| answer(handles, &mut memory, request));
        socket.write_all((serde_json::to_string(&reply)? + "\n").as_bytes())?;
    }
    Ok(())
}

fn next_line() -> io::Result<Option<UnixStream>> {
    let mut space = [MaybeUninit::uninit(); 64];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        recvmsg(io::stdin(), &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())
    })?;
    let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
        return Ok(None);
    };
    Ok(files.next().map(Into::into))
}

fn answer(
    handles: &Handles,
    Memory { xids, meter }: &mut Memory,
    request: Request,
) -> Result<Value, Finding> {
    match request {
        Request::Inventory { with_links, hung } => {
            Ok(json!(nvml::inventory(handles, with_links, &hung)?))
        }
        Request::Reading { uuid, address } => Ok(json!(health::reading(handles, &uuid, &address))),
        Request::Xids => {
            let subscribed = xids.take().map_or_else(|| Xids::subscribe(handles.nvml), Ok);
            let waited = subscribed.and_then(|new| Ok(json!(xids.insert(new).wait()?)));
            waited.map_err(|error| nvml::failed("wait for events", &error))
        }
        Request::Card(uuid, question) => {
            let action = match &question {
                Question::CreateInstance(partition) => format!("make {partition}"),
                Question::DestroyInstance(partition) => format!("destroy {partition}"),
                _ => format!("read {uuid}"),
            };
            about_card(handles, meter, &uuid, question)
                .map_err(|error| nvml::failed(&action, &error))
        }
    }
}

fn about_card(
    handles: &Handles,
    meter: &mut Meter<'static>,
    uuid: &str,
    question: Question,
) -> Result<Value, NvmlError> {
    let device = &*handles.get(uuid)?;
    Ok(match question {
        Question::Meter => json!(meter.read(device)?),
        Question::Processes => json!(usage::processes(device)?),
        Question::Samples { after_micros } => json!(usage::samples(device, after_micros)?),
        Question::CapCgroup { path, bytes } => json!(raw::cap_cgroup(device, &path, bytes)?),
        Question::CreateInstance(partition) => json!(mig::create(device, partition)?),
        Question::DestroyInstance(partition) => json!(mig::destroy(device, partition)?),
    })
}
