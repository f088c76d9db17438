//! The ports on which a service answers the kubelet's probes, and is scraped.

use std::{
    collections::HashMap,
    convert::Infallible,
    fs, future, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use hyper::StatusCode;
use tokio_rustls::TlsAcceptor;

use crate::{PAGES, Reply, Request, listen_everywhere, plain, text};

/// The first answers while the process does, and the second once it can do its work.
pub const HEALTH_PATH: &str = "/healthz";
pub const READY_PATH: &str = "/readyz";
/// `kubectl port-forward` comes from these. A mesh's sidecar passes anyone on, from another loopback address.
const OWN: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// This spares the API server most scrapes.
const ALLOWED_FOR: Duration = Duration::from_secs(120);
/// Tokens are checked one at a time, so that nobody can load the API server through us.
const BETWEEN_CHECKS: Duration = Duration::from_millis(200);

#[derive(Debug, Clone)]
pub struct Endpoint {
    pub port: u16,
    /// A folder with `tls.crt` and `tls.key`. With it, `port` answers the network only the probes, and
    /// the next port serves the rest over TLS.
    pub tls: Option<PathBuf>,
}

/// When each token was allowed each path.
type Allowed = Arc<Mutex<HashMap<(String, String), Instant>>>;

/// `may_get` says whether the bearer of a token may read a path.
pub async fn serve<Asking, Error>(
    Endpoint { port, tls }: Endpoint,
    may_get: fn(String, String) -> Asking,
    answer: impl Fn(&str) -> Reply + Clone + Send + Sync + 'static,
) -> Result<Infallible>
where
    Asking: Future<Output = Result<bool, Error>> + Send + 'static,
    Error: std::fmt::Display + 'static,
{
    let (is_secured, answer_openly, secure_port) =
        (tls.is_some(), answer.clone(), port.saturating_add(1));
    let open = move |Request { path, peer, .. }| {
        let is_probe = [HEALTH_PATH, READY_PATH].contains(&&*path);
        future::ready(if is_secured && !is_probe && !OWN.contains(&peer.to_canonical()) {
            Ok(Some(text(
                StatusCode::FORBIDDEN,
                &format!("this is served on port {secure_port}, over TLS"),
            )))
        } else {
            answer_openly(&path)
        })
    };
    let open = crate::serve(listen_everywhere(port).await?, PAGES, plain, open);
    let Some(folder) = tls else { return Ok(open.await) };

    let (allowed, pace) = (Allowed::default(), Arc::new(tokio::sync::Mutex::new(())));
    let guarded = move |Request { path, token, .. }| {
        let (allowed, pace, answer) = (allowed.clone(), pace.clone(), answer.clone());
        async move {
            let Some(token) = token else {
                return Ok(Some(text(StatusCode::UNAUTHORIZED, "send a bearer token")));
            };
            let key = (token, path.clone());
            let recent = || {
                let mut allowed = allowed.lock().unwrap_or_else(PoisonError::into_inner);
                allowed.retain(|_, since| since.elapsed() < ALLOWED_FOR);
                allowed
            };
            if !recent().contains_key(&key) {
                let _turn = pace.lock().await;
                tokio::time::sleep(BETWEEN_CHECKS).await;
                match may_get(key.0.clone(), path.clone()).await {
                    Ok(true) => _ = recent().insert(key, Instant::now()),
                    Ok(false) => {
                        return Ok(Some(text(
                            StatusCode::FORBIDDEN,
                            "this token may not get this nonResourceURL",
                        )));
                    }
                    Err(error) => {
                        return Ok(Some(text(
                            StatusCode::SERVICE_UNAVAILABLE,
                            &format!("cannot check the token: {error}"),
                        )));
                    }
                }
            }
            answer(&path)
        }
    };
    let accept = |socket| {
        let acceptor = identity(&folder).inspect_err(|error| tracing::warn!("{error:#}"));
        async { acceptor.map_err(io::Error::other)?.accept(socket).await }
    };
    let secure = crate::serve(listen_everywhere(secure_port).await?, PAGES, accept, guarded);
    Ok(tokio::join!(open, secure).0)
}

/// The files are read for each connection, so that a renewal needs no restart.
fn identity(folder: &Path) -> Result<TlsAcceptor> {
    let read =
        || crate::acceptor(&fs::read(folder.join("tls.crt"))?, &fs::read(folder.join("tls.key"))?);
    read().with_context(|| {
        format!("cannot use the tls.crt and tls.key in {} for the metrics", folder.display())
    })
}
