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

    #[tokio::test]
    async fn a_call_arrives_however_it_is_cut_into_frames() {
        let call = Call { method: "Configure".into(), ..Call::default() };
        let message = [
            &(call.encoded_len() as u32).to_be_bytes(),
            &[0, 0, 0, 7, 1, 0][..],
            &call.encode_to_vec(),
        ]
        .concat();
        for size in 1..=message.len() {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            for piece in message.chunks(size) {
                theirs
                    .write_all(
                        &[
                            [THEIR_CALLS, piece.len() as u32].map(u32::to_be_bytes).as_flattened(),
                            piece,
                        ]
                        .concat(),
                    )
                    .await
                    .unwrap();
            }
            assert!(
                matches!(Connection::new(ours).receive().await.unwrap(), Incoming::Call(7, received) if received == call)
            );
        }
    }
}
