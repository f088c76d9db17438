//! `gpuyard ui`

use std::{
    net::{Ipv4Addr, TcpListener},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use gpuyard_client::{Target, live, scope::Scope};
use gpuyard_http::{self as http, Reply, Request};
use serde_json::{Value, json};

const SCRIPT: &str = "text/javascript";
const ASSETS: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("ui/index.html")),
    ("/page.css", "text/css", include_str!("ui/page.css")),
    ("/icon.svg", "image/svg+xml", include_str!("ui/icon.svg")),
    ("/page.js", SCRIPT, include_str!("ui/page.js")),
    ("/cards.js", SCRIPT, include_str!("ui/cards.js")),
    ("/dom.js", SCRIPT, include_str!("ui/dom.js")),
    ("/model.js", SCRIPT, include_str!("ui/model.js")),
    ("/pods.js", SCRIPT, include_str!("ui/pods.js")),
];

/// The last that was fetched, or the last failure.
struct Latest {
    cluster: Value,
    at: Instant,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// On 127.0.0.1; 0 takes any free one
    #[arg(long, default_value_t = 9401)]
    port: u16,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn run(Args { port, scope, target }: Args) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .with_context(|| format!("cannot listen on port {port}; choose another with --port"))?;
    listener.set_nonblocking(true)?;
    let first = Latest { cluster: json!(live::load(&target, &scope)?), at: Instant::now() };
    let latest = tokio::sync::watch::Sender::new(first);
    println!("Open http://{} in a browser. Ctrl-C ends it.", listener.local_addr()?);
    gpuyard_client::block_on(async {
        let served = latest.subscribe();
        let route = move |request| std::future::ready(answer(&request, &served.borrow()));
        tokio::spawn(http::serve(listener.try_into()?, http::PAGES, http::plain, route));
        live::follow(&target, &scope, |live| {
            let cluster = live
                .map_or_else(|error| json!({ "error": format!("{error:#}") }), |live| json!(live));
            latest.send_replace(Latest { cluster, at: Instant::now() });
            true
        })
        .await
    })
}

fn answer(Request { path, host, .. }: &Request, Latest { cluster, at }: &Latest) -> Reply {
    // Another site could point a name of its own at 127.0.0.1, and so pass for this page's origin.
    let name = host.rsplit_once(':').map_or(&**host, |(name, _)| name);
    ensure!(
        ["127.0.0.1", "localhost"].contains(&name),
        "this page answers only to 127.0.0.1 and localhost"
    );
    match ASSETS.iter().find(|asset| asset.0 == path) {
        Some(&(_, kind, text)) => http::page(kind, text),
        None if path == "/cluster.json" => {
            let mut cluster = cluster.clone();
            cluster["ageSeconds"] = at.elapsed().as_secs().into();
            http::page("application/json", cluster.to_string())
        }
        None => Ok(None),
    }
}
