//! `gpuyard ui`

use std::{
    net::{Ipv4Addr, TcpListener},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use gpuyard_client::{Target, live, overview::Scope};
use gpuyard_http::{self as http, Reply, Request};
use serde_json::json;

const ASSETS: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("ui/index.html")),
    ("/page.css", "text/css", include_str!("ui/page.css")),
    ("/page.js", "text/javascript", include_str!("ui/page.js")),
    ("/icon.svg", "image/svg+xml", include_str!("ui/icon.svg")),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// On 127.0.0.1; 0 takes any free one
    #[arg(long, default_value_t = 9401)]
    port: u16,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn run(Args { port, target }: Args) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .with_context(|| format!("cannot listen on port {port}; choose another with --port"))?;
    listener.set_nonblocking(true)?;
    let scope = Scope::default();
    let latest = tokio::sync::watch::Sender::new(Arc::<[u8]>::from(serde_json::to_vec(
        &live::load(&target, &scope)?,
    )?));
    println!("Open http://{} in a browser. Ctrl-C ends it.", listener.local_addr()?);
    gpuyard_client::block_on(async {
        let served = latest.subscribe();
        let route = move |request| std::future::ready(answer(&request, &served.borrow()));
        tokio::spawn(http::serve(listener.try_into()?, http::PAGES, http::plain, route));
        live::follow(&target, &scope, |live| {
            let bytes = live.map_or_else(
                |error| serde_json::to_vec(&json!({ "error": format!("{error:#}") })),
                |live| serde_json::to_vec(&live),
            );
            bytes.map(|bytes| latest.send_replace(bytes.into())).is_ok()
        })
        .await
    })
}

fn answer(Request { path, host, .. }: &Request, cluster: &Arc<[u8]>) -> Reply {
    // Another site could point a name of its own at 127.0.0.1, and so pass for this page's origin.
    let name = host.rsplit_once(':').map_or(&**host, |(name, _)| name);
    ensure!(
        ["127.0.0.1", "localhost"].contains(&name),
        "this page answers only to 127.0.0.1 and localhost"
    );
    match ASSETS.iter().find(|asset| asset.0 == path) {
        Some(&(_, kind, text)) => http::page(kind, text),
        None if path == "/cluster.json" => http::page("application/json", cluster.to_vec()),
        None => Ok(None),
    }
}
