//! Stands in for an API server that is too large to run here. It lists, and its watches stay silent.

use std::{
    collections::HashMap,
    io::{BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use anyhow::Result;
use serde_json::json;

use super::client::read_head;

const PAGE: usize = 500;

/// `lists` has each resource's objects, as JSON. Returns the port.
pub(super) fn serve(lists: HashMap<&'static str, Vec<String>>) -> Result<u16> {
    let (listener, lists) = (TcpListener::bind("127.0.0.1:0")?, Arc::new(lists));
    let port = listener.local_addr()?.port();
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let lists = lists.clone();
            thread::spawn(move || converse(&socket, &lists));
        }
    });
    Ok(port)
}

fn converse(mut socket: &TcpStream, lists: &HashMap<&str, Vec<String>>) -> Result<()> {
    let mut reader = BufReader::new(socket);
    while let Some((line, length)) = read_head(&mut reader)? {
        reader.read_exact(&mut vec![0; length])?;
        let target = line.split(' ').nth(1).unwrap_or_default();
        let body = match target.split_once('?').filter(|_| line.starts_with("GET")) {
            Some((_, query)) if query.contains("watch=true") => {
                socket.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")?;
                continue;
            }
            Some((path, query)) if query.contains("limit=") => {
                let all = path
                    .rsplit('/')
                    .next()
                    .and_then(|resource| lists.get(resource))
                    // None of the objects has a label that the controller selects by.
                    .filter(|_| !query.contains("labelSelector="))
                    .map_or(&[][..], Vec::as_slice);
                let from = query
                    .split('&')
                    .find_map(|pair| pair.strip_prefix("continue=")?.parse().ok())
                    .unwrap_or(0);
                let to = all.len().min(from + PAGE);
                let metadata = json!({ "resourceVersion": "1", "continue": (to < all.len()).then(|| to.to_string()) });
                format!(r#"{{"metadata":{metadata},"items":[{}]}}"#, all[from..to].join(","))
            }
            // The webhook's Secret and configuration.
            _ => r#"{"metadata":{}}"#.into(),
        };
        socket.write_all(
            format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
        )?;
    }
    Ok(())
}
