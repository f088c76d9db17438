//! How the shim asks the agent for a container's share: one line of JSON each way.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use gpuyard_core::{
    container::edits::Edits,
    model::{cause, id::PodUid},
};
use serde::{Deserialize, Serialize};

use crate::Root;

pub const FOLDER: &str = "/run/gpuyard";
pub const PATH: &str = "/run/gpuyard/agent.sock";
/// A failure here is a failed start, which ends a pod that never restarts. So the shim waits, for
/// nearly as long as the kubelet waits for it.
const PATIENCE: Duration = Duration::from_secs(100);

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Question {
    pub pod_uid: PodUid,
    pub container: String,
    /// The cards of a container that has them from the kubelet. It asks only whether their memory is free.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub minors: Vec<u32>,
}

/// No edits for a container that has no share. An error says why it cannot have its share yet, as text,
/// which the shims of all releases read.
pub type Answer = Result<Option<Edits>, String>;

pub(crate) fn ask(root: &Root, question: &Question) -> Result<Option<Edits>> {
    let ask_once = || {
        let mut socket = UnixStream::connect(root.local(PATH))?;
        socket.set_read_timeout(Some(Duration::from_secs(10)))?;
        socket.write_all((serde_json::to_string(question)? + "\n").as_bytes())?;
        let mut line = String::new();
        BufReader::new(socket).read_line(&mut line)?;
        anyhow::Ok(serde_json::from_str::<Answer>(&line)?)
    };
    let start = Instant::now();
    loop {
        let away = |error| {
            // Whole cards need no agent.
            if !question.minors.is_empty() {
                return Ok(None);
            }
            Err(cause::SHARE_NOT_GRANTED
                .found(format!("the gpuyard agent does not answer on this node: {error}"))
                .to_string())
        };
        match ask_once().unwrap_or_else(away) {
            Err(_) if start.elapsed() < PATIENCE => sleep(Duration::from_millis(200)),
            answer => return answer.map_err(|reason| anyhow!(reason)),
        }
    }
}
