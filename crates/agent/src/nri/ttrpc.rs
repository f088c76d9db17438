//! ttrpc, over NRI's multiplexer: two connections in one socket, one for each side's calls.

use anyhow::{Result, ensure};
use gpuyard_api::nri::{Call, Reply};
use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

const THEIR_CALLS: u32 = 1;
const OUR_CALLS: u32 = 2;
/// Length, stream, kind and flags.
const HEADER: usize = 10;
const MAX_MESSAGE: usize = 4 << 20;
/// The runtime hangs up on a frame that is larger than its read buffer.
const MAX_FRAME: usize = 4096;

pub(super) enum Incoming {
    Call(u32, Call),
    Reply(Reply),
}

pub(super) struct Connection {
    socket: UnixStream,
    /// What has come of their calls, and of their replies. A frame need not hold a whole message.
    pending: [Vec<u8>; 2],
}

impl Connection {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self { socket, pending: Default::default() }
    }

    /// A session has one call of ours.
    pub(super) async fn call(&mut self, call: &Call) -> Result<()> {
        self.send(OUR_CALLS, 1, 1, call).await
    }

    pub(super) async fn reply(&mut self, stream: u32, reply: &Reply) -> Result<()> {
        self.send(THEIR_CALLS, stream, 2, reply).await
    }

    async fn send(
        &mut self,
        connection: u32,
        stream: u32,
        kind: u8,
        message: &impl Message,
    ) -> Result<()> {
        let length = message.encoded_len() as u32;
        let whole = [
            [length, stream].map(u32::to_be_bytes).as_flattened(),
            &[kind, 0],
            &message.encode_to_vec(),
        ]
        .concat();
        for frame in whole.chunks(MAX_FRAME) {
            let head = [connection, frame.len() as u32].map(u32::to_be_bytes);
            self.socket.write_all(&[head.as_flattened(), frame].concat()).await?;
        }
        Ok(())
    }

    pub(super) async fn receive(&mut self) -> Result<Incoming> {
        loop {
            if let Some((stream, body)) = take_message(&mut self.pending[0])? {
                return Ok(Incoming::Call(stream, Call::decode(&*body)?));
            }
            if let Some((_, body)) = take_message(&mut self.pending[1])? {
                return Ok(Incoming::Reply(Reply::decode(&*body)?));
            }
            let (connection, length) =
                (self.socket.read_u32().await?, self.socket.read_u32().await? as usize);
            ensure!(
                [THEIR_CALLS, OUR_CALLS].contains(&connection) && length <= HEADER + MAX_MESSAGE,
                "it sent a malformed frame"
            );
            let pending = &mut self.pending[connection as usize - 1];
            let start = pending.len();
            pending.resize(start + length, 0);
            self.socket.read_exact(&mut pending[start..]).await?;
        }
    }
}

fn take_message(pending: &mut Vec<u8>) -> Result<Option<(u32, Vec<u8>)>> {
    let [length, stream, ..] = pending.as_chunks().0[..] else { return Ok(None) };
    let (length, stream) = (u32::from_be_bytes(length) as usize, u32::from_be_bytes(stream));
    ensure!(length <= MAX_MESSAGE, "it sent a message of {length} bytes");
    Ok((pending.len() >= HEADER + length)
        .then(|| (stream, pending.drain(..HEADER + length).skip(HEADER).collect())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call() -> Call {
        Call { method: "Configure".into(), ..Call::default() }
    }

    /// That call, on stream 7, in frames of `size` bytes.
    fn framed(size: usize) -> Vec<u8> {
        let head = [call().encoded_len() as u32, 7].map(u32::to_be_bytes);
        let message = [head.as_flattened(), &[1, 0], &call().encode_to_vec()].concat();
        let frame = |piece: &[u8]| {
            [[THEIR_CALLS, piece.len() as u32].map(u32::to_be_bytes).as_flattened(), piece].concat()
        };
        message.chunks(size).flat_map(frame).collect()
    }

    /// With a runtime that sends `bytes` and hangs up.
    async fn connected(bytes: &[u8]) -> Connection {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(bytes).await.unwrap();
        Connection::new(ours)
    }

    fn is_the_call(incoming: Result<Incoming>) -> bool {
        matches!(incoming, Ok(Incoming::Call(7, received)) if received == call())
    }

    #[tokio::test]
    async fn a_call_arrives_however_it_is_cut_into_frames() {
        for size in 1..=HEADER + call().encoded_len() {
            assert!(is_the_call(connected(&framed(size)).await.receive().await));
        }
    }

    #[tokio::test]
    async fn damage_costs_no_earlier_call_and_no_unbounded_memory() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut damaged = framed(random.usize(1..30));
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..damaged.len());
                damaged[at] = random.u8(..);
            }
            let mut connection = connected(&[framed(5), damaged].concat()).await;
            assert!(is_the_call(connection.receive().await));
            while connection.receive().await.is_ok() {}
            assert!(
                connection.pending.iter().all(|bytes| bytes.len() < 2 * (HEADER + MAX_MESSAGE))
            );
        }
    }
}
