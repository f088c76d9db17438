//! How ttrpc's messages lie in NRI's multiplexer: two connections in one socket, one for each side's calls.

use anyhow::{Result, bail, ensure};

/// A frame starts with its connection and its length.
const FRAME_HEADER: usize = 8;
/// A message starts with its length, its stream, its kind and its flags.
const MESSAGE_HEADER: usize = 10;
const MAX_MESSAGE: usize = 4 << 20;
/// The runtime hangs up on a frame that is larger than its read buffer.
const MAX_FRAME: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Channel {
    TheirCalls = 1,
    OurCalls = 2,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Message {
    pub(crate) channel: Channel,
    pub(crate) stream: u32,
    pub(crate) body: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Decoder {
    /// What has been read from the socket, and is no whole frame yet.
    pub(crate) input: Vec<u8>,
    /// What has come on each channel. A frame need not hold a whole message.
    pending: [Vec<u8>; 2],
}

impl Message {
    /// The frames of a call of ours, or of a reply to one of theirs.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let kind = if self.channel == Channel::OurCalls { 1 } else { 2 };
        let head = [self.body.len() as u32, self.stream].map(u32::to_be_bytes);
        let frame = |bytes: &[u8]| {
            let head = [self.channel as u32, bytes.len() as u32].map(u32::to_be_bytes);
            [head.as_flattened(), bytes].concat()
        };
        [head.as_flattened(), &[kind, 0], &self.body]
            .concat()
            .chunks(MAX_FRAME)
            .flat_map(frame)
            .collect()
    }
}

impl Decoder {
    /// Gives nothing until `input` has the rest of a message.
    pub(crate) fn decode(&mut self) -> Result<Option<Message>> {
        loop {
            for (channel, pending) in
                [Channel::TheirCalls, Channel::OurCalls].into_iter().zip(&mut self.pending)
            {
                let Some((length, stream)) = two_words(pending) else { continue };
                ensure!(length as usize <= MAX_MESSAGE, "it sent a message of {length} bytes");
                if let Some(body) = take(pending, MESSAGE_HEADER, length) {
                    return Ok(Some(Message { channel, stream, body }));
                }
            }
            let (channel, length) = match two_words(&self.input) {
                None => return Ok(None),
                Some((channel @ 1..=2, length))
                    if length as usize <= MESSAGE_HEADER + MAX_MESSAGE =>
                {
                    (channel, length)
                }
                Some(_) => bail!("it sent a malformed frame"),
            };
            let Some(frame) = take(&mut self.input, FRAME_HEADER, length) else { return Ok(None) };
            self.pending[channel as usize - 1].extend(frame);
        }
    }
}

fn two_words(bytes: &[u8]) -> Option<(u32, u32)> {
    let [first, second, ..] = bytes.as_chunks().0[..] else { return None };
    Some((u32::from_be_bytes(first), u32::from_be_bytes(second)))
}

/// Removes a header and what follows it, once all of that has come.
fn take(bytes: &mut Vec<u8>, header: usize, length: u32) -> Option<Vec<u8>> {
    let end = header + length as usize;
    (bytes.len() >= end).then(|| bytes.drain(..end).skip(header).collect())
}
