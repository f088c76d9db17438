//! gRPC over Unix sockets, with the messages of `gpuyard-api`.

use std::{future, path::Path, time::Duration};

use anyhow::{Context, Result};
use prost::Message;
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
    let service = service_fn(|asked: Request<Asked>| {
        future::ready(answer(asked.into_inner()).map(Response::new))
    });
    tonic::server::Grpc::new(ProstCodec::default()).unary(service, request).await
}
