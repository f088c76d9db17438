//! A small HTTP server, bounded in connections, size and time.

pub mod monitoring;

use std::{
    convert::Infallible,
    future, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Response, StatusCode,
    body::{Bytes, Incoming},
    header::{self, HeaderName, HeaderValue},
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
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

const MAX_HEAD: usize = 64 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// These headers are set so that no other site's page can embed or run what is served.
const HEADERS: [(&str, &str); 4] = [
    ("cache-control", "no-store"),
    ("content-security-policy", "default-src 'self'; frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
];

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    connections: usize,
    body: usize,
    idle: Duration,
    life: Duration,
}

/// The limits for the control plane's calls. A body can be twice the largest object, since a review has the old
/// one too. Go's clients close an idle connection before we do.
pub const CALLS: Limits = Limits {
    connections: 1024,
    body: 8 << 20,
    idle: Duration::from_secs(120),
    life: Duration::from_secs(3600),
};
/// The limits for what is only read.
pub const PAGES: Limits = Limits {
    connections: 64,
    body: 0,
    idle: Duration::from_secs(10),
    life: Duration::from_secs(30),
};

pub struct Request {
    pub path: String,
    pub host: String,
    pub peer: IpAddr,
    /// The bearer token.
    pub token: Option<String>,
    pub body: Bytes,
}

pub struct Page {
    status: StatusCode,
    content_type: &'static str,
    body: Bytes,
}

/// Nothing for a path that does not exist. An error is the client's.
pub type Reply = Result<Option<Page>>;

pub fn page(content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    Ok(Some(Page { status: StatusCode::OK, content_type, body: body.into() }))
}

pub fn json(value: &impl serde::Serialize) -> Reply {
    page("application/json", serde_json::to_vec(value)?)
}

/// The answer for the kubelet's probes. `awaited` is what the service still waits for.
pub fn probe(awaited: Option<&str>) -> Reply {
    Ok(Some(match awaited {
        Some(what) => text(StatusCode::SERVICE_UNAVAILABLE, &format!("waiting for {what}")),
        None => text(StatusCode::OK, "ok"),
    }))
}

fn text(status: StatusCode, line: &str) -> Page {
    Page { status, content_type: "text/plain", body: format!("{line}\n").into() }
}

/// Listens on both address families, where the node has both.
pub async fn listen_everywhere(port: u16) -> Result<TcpListener> {
    let addresses: [SocketAddr; 2] =
        [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind(&addresses[..]).await.with_context(|| format!("cannot listen on port {port}"))
}

/// Opens a connection, for a listener without TLS.
pub fn plain(socket: TcpStream) -> future::Ready<io::Result<TcpStream>> {
    future::ready(Ok(socket))
}

/// Opens connections with that chain of certificates and its key, both in PEM.
pub fn acceptor(chain: &[u8], key: &[u8]) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>()?;
    #[expect(
        deprecated,
        reason = "kube uses ring too, and the alternative brings a second TLS library"
    )]
    let config = ServerConfig::builder_with_provider(ring::default_provider().into())
        .with_safe_default_protocol_versions()?;
    let key = PrivateKeyDer::from_pem_slice(key)?;
    Ok(Arc::new(config.with_no_client_auth().with_single_cert(chain, key)?).into())
}

/// `open` may wrap the connection in TLS.
pub async fn serve<Stream, Opening, Answering>(
    listener: TcpListener,
    limits: Limits,
    open: impl Fn(TcpStream) -> Opening,
    answer: impl Fn(Request) -> Answering + Clone + Send + Sync + 'static,
) -> Infallible
where
    Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    Opening: Future<Output = io::Result<Stream>> + Send + 'static,
    Answering: Future<Output = Reply> + Send,
{
    let connections = Arc::new(Semaphore::new(limits.connections));
    loop {
        let permit = connections.clone().acquire_owned().await;
        let Ok((socket, peer)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        _ = socket.set_nodelay(true);
        let (opening, answer) = (open(socket), answer.clone());
        tokio::spawn(async move {
            if let Ok(Ok(stream)) = timeout(TIME_LIMIT, opening).await {
                let service =
                    service_fn(|request| respond(request, peer.ip(), limits, answer.clone()));
                let mut connection = pin!(
                    http1::Builder::new()
                        .timer(TokioTimer::new())
                        .header_read_timeout(limits.idle)
                        .max_buf_size(MAX_HEAD)
                        .serve_connection(TokioIo::new(stream), service)
                );
                // Nothing else would end one whose client never reads its reply.
                if timeout(limits.life, &mut connection).await.is_err() {
                    connection.as_mut().graceful_shutdown();
                    _ = timeout(TIME_LIMIT, connection).await;
                }
            }
            drop(permit);
        });
    }
}

async fn respond<Answering: Future<Output = Reply>>(
    request: hyper::Request<Incoming>,
    peer: IpAddr,
    limits: Limits,
    answer: impl Fn(Request) -> Answering,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (head, body) = request.into_parts();
    let header = |name| head.headers.get(name)?.to_str().ok();
    let host = header(header::HOST).unwrap_or_default().into();
    let token =
        header(header::AUTHORIZATION).and_then(|it| Some(it.strip_prefix("Bearer ")?.into()));
    let work = async move {
        let body =
            Limited::new(body, limits.body).collect().await.map_err(|error| anyhow!(error))?;
        answer(Request { path: head.uri.path().into(), host, peer, token, body: body.to_bytes() })
            .await
    };
    let Page { status, content_type, body } = match timeout(TIME_LIMIT, work).await {
        Ok(Ok(Some(page))) => page,
        Ok(Ok(None)) => text(StatusCode::NOT_FOUND, "no such path"),
        Ok(Err(error)) => text(StatusCode::BAD_REQUEST, &format!("{error:#}")),
        Err(_) => text(StatusCode::SERVICE_UNAVAILABLE, "timed out"),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    for (name, value) in HEADERS.into_iter().chain([("content-type", content_type)]) {
        response
            .headers_mut()
            .insert(HeaderName::from_static(name), HeaderValue::from_static(value));
    }
    Ok(response)
}
