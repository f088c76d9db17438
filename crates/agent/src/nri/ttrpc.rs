//! NRI's calls and replies, over the runtime's socket.

use anyhow::{Result, ensure};
use gpuyard_api::nri::{Call, Reply};
use prost::Message as _;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use super::framing::{Channel, Decoder, Message};

pub(super) enum Incoming {
    Call(u32, Call),
    Reply(Reply),
}

pub(super) struct Connection {
    socket: UnixStream,
    decoder: Decoder,
}

impl Connection {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self { socket, decoder: Decoder::default() }
    }

    /// A session has one call of ours.
    pub(super) async fn call(&mut self, call: &Call) -> Result<()> {
        let message = Message { channel: Channel::OurCalls, stream: 1, body: call.encode_to_vec() };
        Ok(self.socket.write_all(&message.encode()).await?)
    }

    pub(super) async fn reply(&mut self, stream: u32, reply: &Reply) -> Result<()> {
        let message = Message { channel: Channel::TheirCalls, stream, body: reply.encode_to_vec() };
        Ok(self.socket.write_all(&message.encode()).await?)
    }

    pub(super) async fn receive(&mut self) -> Result<Incoming> {
        loop {
            if let Some(Message { channel, stream, body }) = self.decoder.decode()? {
                return Ok(match channel {
                    Channel::TheirCalls => Incoming::Call(stream, Call::decode(&*body)?),
                    Channel::OurCalls => Incoming::Reply(Reply::decode(&*body)?),
                });
            }
            ensure!(self.socket.read_buf(&mut self.decoder.input).await? > 0, "it hung up");
        }
    }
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
            [
                [Channel::TheirCalls as u32, piece.len() as u32]
                    .map(u32::to_be_bytes)
                    .as_flattened(),
                piece,
            ]
            .concat()
        };
        message.chunks(size).flat_map(frame).collect()
    }

    /// A connection with a runtime that sends `bytes` and hangs up.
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
        for size in 1..=10 + call().encoded_len() {
            assert!(is_the_call(connected(&framed(size)).await.receive().await));
        }
    }

    #[tokio::test]
    async fn damage_costs_no_earlier_call() {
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
        }
    }
}
