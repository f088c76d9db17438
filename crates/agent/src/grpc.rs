//! gRPC over Unix sockets, with the messages of `gpuyard-api`.

use std::{
    fs, future,
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use futures::TryFutureExt;
use prost::Message;
use tokio::net::UnixListener;
use tonic::{
    Request, Response, Status,
    body::Body,
    codegen::http::{self, uri::PathAndQuery},
    transport::{Channel, Endpoint},
};
use tonic_prost::ProstCodec;
use tower::service_fn;

/// The kubelet takes up to 10 s to dial back within a registration.
const TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) struct Client(tonic::client::Grpc<Channel>);

impl Client {
    pub(crate) async fn connect(socket: &Path) -> Result<Self> {
        let endpoint =
            Endpoint::from_shared(format!("unix://{}", socket.display()))?.timeout(TIMEOUT);
        let channel = endpoint
            .connect()
            .await
            .with_context(|| format!("cannot connect to {}", socket.display()))?;
        Ok(Self(tonic::client::Grpc::new(channel)))
    }

    pub(crate) async fn call<Reply>(
        &mut self,
        method: &'static str,
        request: impl Message + 'static,
    ) -> Result<Reply>
    where
        Reply: Message + Default + 'static,
    {
        self.0.ready().await?;
        let path = PathAndQuery::from_static(method);
        Ok(self.0.unary(Request::new(request), path, ProstCodec::default()).await?.into_inner())
    }
}

/// Answers a call that has one request and one reply.
pub(crate) async fn unary<Asked, Reply>(
    request: http::Request<Body>,
    answer: impl Fn(Asked) -> Result<Reply, Status>,
) -> http::Response<Body>
where
    Asked: Message + Default + 'static,
    Reply: Message + 'static,
{
    unary_async(request, |asked| future::ready(answer(asked))).await
}

/// As [`unary`], for an answer that takes its time.
pub(crate) async fn unary_async<Asked, Reply, Answer>(
    request: http::Request<Body>,
    answer: impl Fn(Asked) -> Answer,
) -> http::Response<Body>
where
    Asked: Message + Default + 'static,
    Reply: Message + 'static,
    Answer: Future<Output = Result<Reply, Status>>,
{
    let service =
        service_fn(|asked: Request<Asked>| answer(asked.into_inner()).map_ok(Response::new));
    tonic::server::Grpc::new(ProstCodec::default()).unary(service, request).await
}

/// A fresh name each time, since the kubelet refuses one that it believes is still connected.
pub(crate) fn listen(folder: &Path, prefix: &str) -> Result<(UnixListener, String)> {
    remove_sockets(folder, prefix);
    let name = format!("{prefix}{:x}.sock", SystemTime::UNIX_EPOCH.elapsed()?.as_micros());
    Ok((UnixListener::bind(folder.join(&name))?, name))
}

pub(crate) fn remove_sockets(folder: &Path, prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(prefix) {
            _ = fs::remove_file(entry.path());
        }
    }
}
