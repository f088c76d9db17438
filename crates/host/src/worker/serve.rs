//! The worker's side: a thread for each line that arrives on its standard input.

use std::{
    io::{self, BufRead, BufReader, IoSliceMut, Write},
    mem::MaybeUninit,
    os::unix::net::UnixStream,
    path::Path,
    sync::Arc,
    thread,
};

use anyhow::Result;
use gpuyard_core::{cause::Finding, driver};
use nvml_wrapper::{Nvml, error::NvmlError};
use rustix::{
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg},
    process::{Signal, set_parent_process_death_signal},
};
use serde_json::{Value, json};

use super::line::{Question, Request};
use crate::nvml::{
    self,
    health::{self, Xids},
    meter::Meter,
    raw, usage,
};

/// Returns when the parent hangs up.
pub fn serve(libraries: &Path) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let nvml = Arc::new(nvml::open(&libraries.join(driver::NVML)));
    while let Some(socket) = next_line()? {
        let nvml = nvml.clone();
        thread::spawn(move || converse(&socket, (*nvml).as_ref()));
    }
    Ok(())
}

/// What a line keeps between its requests.
#[derive(Default)]
struct Memory<'a> {
    xids: Option<Xids<'a>>,
    meter: Meter<'a>,
}

fn converse(mut socket: &UnixStream, nvml: Result<&Nvml, &Finding>) -> io::Result<()> {
    let mut memory = Memory::default();
    for request in BufReader::new(socket).lines() {
        let request = serde_json::from_str(&request?)?;
        let reply =
            nvml.map_err(Finding::clone).and_then(|nvml| answer(nvml, &mut memory, request));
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

fn answer<'a>(
    nvml: &'a Nvml,
    Memory { xids, meter }: &mut Memory<'a>,
    request: Request,
) -> Result<Value, Finding> {
    match request {
        Request::Inventory { with_links, hung } => {
            Ok(json!(nvml::inventory(nvml, with_links, &hung)?))
        }
        Request::Reading(uuid) => Ok(json!(health::reading(nvml, &uuid))),
        Request::Xids => {
            let subscribed = xids.take().map_or_else(|| Xids::subscribe(nvml), Ok);
            let waited = subscribed.and_then(|new| Ok(json!(xids.insert(new).wait()?)));
            waited.map_err(|error| nvml::failed("wait for events", &error))
        }
        Request::Card(uuid, question) => about_card(nvml, meter, &uuid, question)
            .map_err(|error| nvml::failed(&format!("read {uuid}"), &error)),
    }
}

fn about_card<'a>(
    nvml: &'a Nvml,
    meter: &mut Meter<'a>,
    uuid: &str,
    question: Question,
) -> Result<Value, NvmlError> {
    let device = &nvml.device_by_uuid(uuid)?;
    Ok(match question {
        Question::Meter => json!(meter.read(device)?),
        Question::Processes => json!(usage::processes(device)?),
        Question::Samples { after_micros } => json!(usage::samples(device, after_micros)?),
        Question::CapCgroup { path, bytes } => json!(raw::cap_cgroup(device, &path, bytes)?),
    })
}
