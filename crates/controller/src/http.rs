//! A small JSON server, bounded in connections, size and time.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Request, Response, StatusCode,
    body::{Bytes, Incoming},
    header::{CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::{sleep, timeout},
};

const MAX_CONNECTIONS: usize = 1024;
/// Twice the largest object that the API server takes, since a review has the old one too.
const MAX_BODY: usize = 8 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// Longer than Go's clients keep an idle connection, so that it is they who close it.
const IDLE: Duration = Duration::from_secs(120);

/// Nothing for a path that does not exist. An error is the client's.
pub(crate) type Reply = Result<Option<Vec<u8>>>;

pub(crate) fn json(value: &impl serde::Serialize) -> Reply {
    Ok(Some(serde_json::to_vec(value)?))
}

/// On both address families, where the node has both.
pub(crate) async fn listen_everywhere(port: u16) -> Result<TcpListener> {
    let addresses: [SocketAddr; 2] =
        [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind(&addresses[..]).await.with_context(|| format!("cannot listen on port {port}"))
}

/// `open` may wrap the connection in TLS. `answer` gets the path and the body.
pub(crate) async fn serve<Stream, Opening, Answering>(
    listener: TcpListener,
    open: impl Fn(TcpStream) -> Opening,
    answer: impl Fn(String, Bytes) -> Answering + Clone + Send + Sync + 'static,
) -> Infallible
where
    Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    Opening: Future<Output = std::io::Result<Stream>> + Send + 'static,
    Answering: Future<Output = Reply> + Send,
{
    let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let permit = connections.clone().acquire_owned().await;
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        _ = socket.set_nodelay(true);
        let (opening, answer) = (open(socket), answer.clone());
        tokio::spawn(async move {
            if let Ok(Ok(stream)) = timeout(TIME_LIMIT, opening).await {
                let service = service_fn(|request| respond(request, answer.clone()));
                _ = http1::Builder::new()
                    .timer(TokioTimer::new())
                    .header_read_timeout(IDLE)
                    .serve_connection(TokioIo::new(stream), service)
                    .await;
            }
            drop(permit);
        });
    }
}

async fn respond<Answering: Future<Output = Reply>>(
    request: Request<Incoming>,
    answer: impl Fn(String, Bytes) -> Answering,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let path = request.uri().path().to_owned();
    let work = async move {
        let body = Limited::new(request.into_body(), MAX_BODY)
            .collect()
            .await
            .map_err(|error| anyhow!(error))?;
        answer(path, body.to_bytes()).await
    };
    let (status, kind, body) = match timeout(TIME_LIMIT, work).await {
        Ok(Ok(Some(body))) => (StatusCode::OK, "application/json", body),
        Ok(Ok(None)) => (StatusCode::NOT_FOUND, "text/plain", "no such path\n".into()),
        Ok(Err(error)) => (StatusCode::BAD_REQUEST, "text/plain", format!("{error:#}\n").into()),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "text/plain", "timed out\n".into()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    Ok(response)
}
