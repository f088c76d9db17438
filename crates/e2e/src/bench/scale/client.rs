//! HTTP to loopback, with nothing between the clock and the socket.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// `kubectl proxy`'s.
pub(super) const API: u16 = 8001;

/// HTTP/1.0, so that no reply is chunked.
pub(super) fn send(port: u16, method: &str, path: &str, body: &str) -> Result<String> {
    let mut socket = TcpStream::connect(("127.0.0.1", port))?;
    let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
    let head = format!(
        "{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/{kind}\r\nContent-Length: {}",
        body.len()
    );
    socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
    let (mut reply, mut text) = (BufReader::new(socket), String::new());
    let (status, _) = read_head(&mut reply)?.context("no reply")?;
    reply.read_to_string(&mut text)?;
    ensure!(status.contains(" 20"), "{method} {path}: {status} {text}");
    Ok(text)
}

pub(super) fn call(method: &str, path: &str, body: &Value) -> Result<Value> {
    Ok(serde_json::from_str(&send(
        API,
        method,
        path,
        &if body.is_null() { String::new() } else { body.to_string() },
    )?)?)
}

/// The first line, and the body's length. Nothing once the peer has hung up.
pub(super) fn read_head(reader: &mut impl BufRead) -> Result<Option<(String, usize)>> {
    let lines: Vec<_> = reader
        .lines()
        .take_while(|line| !line.as_ref().is_ok_and(String::is_empty))
        .collect::<Result<_, _>>()?;
    let length = lines
        .iter()
        .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    Ok(lines.into_iter().next().map(|first| (first, length.unwrap_or(0))))
}
