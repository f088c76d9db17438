//! A plugin's side of NRI, from its registration on.

use anyhow::{Result, bail};
use gpuyard_api::nri as wire;
use prost::Message;
use tokio::net::UnixStream;

use super::ttrpc::{Connection, Incoming};

const UNIMPLEMENTED: i32 = 12;
const UNAVAILABLE: i32 = 14;

/// Each must be answered before the next is taken.
pub(super) enum Request {
    /// The runtime's pods and containers, which come once.
    Existing(wire::Existing),
    Create(wire::Event),
    Start(wire::Event),
    PostStart(wire::Event),
}

pub(super) struct Session {
    connection: Connection,
    events: i32,
    /// The stream of the last call.
    stream: u32,
    /// It is known before the first request.
    pub(super) runtime: wire::Runtime,
}

impl Session {
    /// The runtime calls its plugins in the order of their indexes.
    pub(super) async fn open(
        socket: UnixStream,
        index: &str,
        name: &str,
        events: &[i32],
    ) -> Result<Self> {
        let mut connection = Connection::new(socket);
        let payload = wire::Registration { name: name.into(), index: index.into() }.encode_to_vec();
        let (service, method) = (wire::RUNTIME_SERVICE.into(), "RegisterPlugin".into());
        connection.call(&wire::Call { service, method, payload }).await?;
        Ok(Self {
            connection,
            events: events.iter().map(|event| 1 << (event - 1)).sum(),
            stream: 0,
            runtime: wire::Runtime::default(),
        })
    }

    pub(super) async fn next(&mut self) -> Result<Request> {
        // The list comes in pieces, and a container's pod may be in another.
        let mut existing = wire::Existing::default();
        loop {
            let call;
            (self.stream, call) = match self.connection.receive().await? {
                Incoming::Call(stream, call) => (stream, call),
                Incoming::Reply(wire::Reply { status: Some(status), .. }) if status.code != 0 => {
                    bail!("it refuses the plugin: {}", status.message)
                }
                Incoming::Reply(_) => continue,
            };
            let payload = &call.payload[..];
            let reply = match call.method.as_str() {
                "Configure" => {
                    self.runtime = Message::decode(payload)?;
                    wire::Subscription { events: self.events }.encode_to_vec()
                }
                "Synchronize" => {
                    existing.more = false;
                    existing.merge(payload)?;
                    if !existing.more {
                        return Ok(Request::Existing(existing));
                    }
                    wire::ExistingNoted { more: true }.encode_to_vec()
                }
                "CreateContainer" => return Ok(Request::Create(Message::decode(payload)?)),
                "StartContainer" => return Ok(Request::Start(Message::decode(payload)?)),
                "PostStartContainer" => return Ok(Request::PostStart(Message::decode(payload)?)),
                "StateChange" => {
                    let wire::StateChange { event, pod, container } = Message::decode(payload)?;
                    let request = if event == wire::START_CONTAINER {
                        Request::Start
                    } else {
                        Request::PostStart
                    };
                    return Ok(request(wire::Event { pod, container }));
                }
                "Shutdown" => Vec::new(),
                other => {
                    self.reply(UNIMPLEMENTED, other.into(), Vec::new()).await?;
                    continue;
                }
            };
            self.answer(Ok(reply)).await?;
        }
    }

    /// The kubelet tries a refused container again, even in a pod that never restarts.
    pub(super) async fn answer(&mut self, outcome: Result<Vec<u8>>) -> Result<()> {
        match outcome {
            Ok(payload) => self.reply(0, String::new(), payload).await,
            Err(reason) => self.reply(UNAVAILABLE, format!("gpuyard: {reason}"), Vec::new()).await,
        }
    }

    async fn reply(&mut self, code: i32, message: String, payload: Vec<u8>) -> Result<()> {
        let reply = wire::Reply { status: Some(wire::Status { code, message }), payload };
        self.connection.reply(self.stream, &reply).await
    }
}
